from collections.abc import Callable
from typing import Any

from indexfuse.ir.signature import Lookup, Output

class Variant:
    def __init__(
        self,
        lookups: tuple[Lookup, ...],
        outputs: tuple[Output, ...],
        words: tuple[int, int, int],
        applies: int | Callable[[bytes], bool],
        run: int | Callable[[tuple[Any, ...], bytes], tuple[Any, tuple[int, int, int] | None]],
        owner: Any,
        calls: tuple[Callable[[bytes], None], ...],
        library: Any,
    ) -> None: ...

class ArrayBase: ...

class Dispatcher:
    _function: Any
    _variants: list[Variant]
    _hits: int
    def __init__(self, function: Any) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any: ...
    def _add(self, variant: Variant, args: tuple[Any, ...]) -> None: ...
    def _check(
        self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int, int, int] | None: ...

def set_num_threads(count: int, /) -> None: ...
def get_num_threads() -> int: ...
def describe(value: Any, exporter: Any, dtypes: dict[int, Any]) -> tuple[Any, int]: ...
