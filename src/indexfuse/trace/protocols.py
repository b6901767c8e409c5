"""The registry of supported NumPy functions, and the hooks by which NumPy itself reaches it."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import product
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np

from indexfuse._errors import TraceError
from indexfuse.ir.graph import LibraryCall
from indexfuse.runtime import _native
from indexfuse.trace.location import UserGlobals
from indexfuse.trace.packed import is_packed, packed_type
from indexfuse.trace.recording import current
from indexfuse.trace.refusals import MAX_RANK, REFUSALS, refuse

if TYPE_CHECKING:
    from indexfuse.trace.array import TracedArray
    from indexfuse.trace.capture import Capture, Found

F = TypeVar("F", bound=Callable[..., object])

# Keyed by NumPy's function, by (ufunc, method name), or by the name of an ndarray method that has no function.
IMPLEMENTATIONS: dict[object, Callable[..., object]] = {}
NO_VALUE = vars(np)["_NoValue"]  # what NumPy's functions pass for an argument that was left out
QUIET: set[object] = set()  # those that only move elements, so NumPy's error state cannot matter
NEUTRAL: dict[tuple[object, str], tuple[object, ...]] = {}  # by function and keyword, the values that change nothing
# By function and kind of packed dtype: its implementation for those, or None if that is the usual one.
FOR_PACKED: dict[tuple[object, str], Callable[..., object] | None] = {}
# By package, for libraries whose arrays do not follow NumPy's rules. Each is loaded when the code first meets it.
RULES: dict[str, Callable[[], "Rules"]] = {}
_KIND_NAMES = {"c": "complex numbers", "M": "datetimes", "m": "timedeltas", "V": "records, text or raw bytes"}
_PLAIN_NUMBERS = {"c": ".real and .imag", "M": '.view("i8")', "m": '.view("i8")', "V": "a field, or a view as numbers"}


class Rules(Protocol):
    """What the tracer asks of such a library."""

    def stand_in_for(self, value: object) -> object:
        """The stand-in for a function, class or constant. None if it is to be traced as the user's code is."""

    def captured(self, capture: "Capture", found: "Found") -> object:
        """The stand-in for one of its arrays or decorated functions. None for anything else."""

    def function_of(self, instance: object, call: FunctionType) -> object:
        """The function that does the work of `call`, the library's own `__call__`, for this instance at present."""

    def wrap(self, array: "TracedArray") -> "Traced": ...

    def call(self, name: str, /, *args: object, **kwargs: object) -> object:
        """One of its operators."""


def implements(*originals: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def takes(kinds: str, *originals: object) -> None:
    """Declares that the usual implementations are right for packed dtypes of these kinds. Any other refuses them."""
    FOR_PACKED.update(dict.fromkeys(product(originals, kinds)))


def implements_for(kinds: str, *originals: object) -> Callable[[F], F]:
    """Registers the implementation for calls that meet packed dtypes of these kinds."""

    def register(function: F) -> F:
        FOR_PACKED.update(dict.fromkeys(product(originals, kinds), function))
        return function

    return register


def packed_kinds(values: list[object]) -> set[str]:
    """Those in the values, and in the lists among them. It goes level by level, as a list may hold itself."""
    kinds = set()
    for _ in range(MAX_RANK):
        kinds |= {packed_kind(value) for value in values if type(value) not in (int, float)}
        lists = {id(value): value for value in values if isinstance(value, list | tuple)}
        if not (values := [item for items in lists.values() for item in items]):
            break
    return kinds - {""}


def packed_kind(value: object) -> str:
    """The kind of its dtype, if that is packed."""
    if isinstance(value, np.generic):
        return packed_type(value.dtype).kind if is_packed(value.dtype) and not isinstance(value, str) else ""
    return value.packed_kind() if isinstance(value, Traced) else "c" * isinstance(value, complex)


def _for_packed(original: object, kinds: set[str]) -> Callable[..., object] | None:
    found = {FOR_PACKED.get((original, kind)) for kind in kinds} - {None}
    if len(found) > 1 or any((original, kind) not in FOR_PACKED for kind in kinds):
        listed = " and ".join(_KIND_NAMES[kind] for kind in sorted(kinds))
        refuse(f"{name_of(original)} does not compile for {listed}", f"Call it on {_PLAIN_NUMBERS[min(kinds)]}")
    return next(iter(found), None)


def name_of(original: Any) -> str:
    if isinstance(original, tuple):
        return f"{name_of(original[0])}.{original[1]}"
    if isinstance(original, str):
        return f"ndarray.{original}"
    module = getattr(original, "__module__", None)  # SciPy's ufuncs have none
    return f"{module.replace('numpy', 'np', 1)}.{original.__name__}" if module else str(original.__name__)


@cache
def mismatch(function: Callable[..., object], positional: int, keywords: tuple[str, ...]) -> str:
    """Why `function` does not take such arguments. Empty if it does."""
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return ""


def call(original: object, /, *args: object, **kwargs: object) -> "TracedArray":
    """`dispatch`, for a function that gives one array."""
    return cast("TracedArray", dispatch(original, *args, **kwargs))


def dispatch(original: object, /, *args: object, **kwargs: object) -> object:
    """Runs the implementation of a NumPy function."""
    implementation = IMPLEMENTATIONS.get(original)
    if implementation is None:
        return followed(original, args, kwargs)
    if kinds := packed_kinds([*args, *kwargs.values()]):
        implementation = _for_packed(original, kinds) or implementation
    kwargs = {name: value for name, value in kwargs.items() if not _changes_nothing(original, name, value)}
    if problem := mismatch(implementation, len(args), tuple(kwargs)):
        refuse(f"{name_of(original)} does not compile with these arguments ({problem})", "Write it without them")
    if _native.raises_float_errors(None) and original not in QUIET and not current().session:
        refuse("np.errstate asks for floating-point errors, which kernels do not detect", 'Use "ignore" or "warn"')
    with current().progress.operation():
        return implementation(*args, **kwargs)


def _changes_nothing(original: object, keyword: str, value: object) -> bool:
    kind = value.python_type() if isinstance(value, Traced) else type(value)
    return value is NO_VALUE or any(kind is type(v) and value == v for v in NEUTRAL.get((original, keyword), ()))


def followed(original: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """A function that NumPy itself writes in Python is traced through, if all that it calls compiles.

    It was not written for stand-ins, so a complaint about a type counts as a refusal too.
    """
    function, refusals = getattr(original, "_implementation", original), REFUSALS.get()
    before, nodes = len(refusals), len(current().graph.nodes)
    if type(function) is FunctionType:
        with suppress(TraceError, TypeError, AttributeError), current().progress.operation():
            result = current().capture.follow(function)(*args, **kwargs)
            # Where most of the work is a sort or a product, NumPy knows best how to call those. But the rest of
            # `np.linalg` is a few lines around one of them.
            calls_library = any(isinstance(node, LibraryCall) for node in current().graph.nodes[nodes:])
            if len(refusals) == before and (
                function.__globals__["__name__"].startswith("numpy.linalg") or not calls_library
            ):
                return result
    del refusals[before:]
    return refuse(f"{name_of(original)} is not supported", "Write it with the functions in docs/functions.md")


def contents_of(value: object) -> Any:
    return value.contents() if isinstance(value, Traced) else value


def like(value: object, contents: "TracedArray") -> "Traced":
    return value.like(contents) if isinstance(value, Traced) else contents


class Traced:
    """A value of the trace. Code that reaches the real NumPy with one is sent back here, or stopped."""

    __slots__ = ()

    def python_type(self) -> type:
        """The type of the value that this stands for."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.python_type() if isinstance(sys._getframe(1).f_globals, UserGlobals) else type(self)

    def concrete(self) -> Any:
        """The value in the example, under a guard."""
        raise NotImplementedError

    def contents(self) -> Any:
        """The value as NumPy's functions see it: itself, or the array inside a tensor."""
        return self

    def packed_kind(self) -> str:
        """The kind of its dtype, if that is packed."""
        return ""

    def like(self, contents: "TracedArray") -> "Traced":
        """`contents` as a value of this kind: itself, or wrapped as a tensor."""
        return contents

    def __float__(self) -> float:
        return float(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __array_ufunc__(self, ufunc: object, method: str, *inputs: object, **kwargs: object) -> Any:
        return call(ufunc if method == "__call__" else (ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def __array__(self, *args: object, **kwargs: object) -> Any:
        refuse(
            "A traced value was passed to code that needs its contents", "Call that code outside the jitted function"
        )
