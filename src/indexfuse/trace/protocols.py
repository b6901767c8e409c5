"""The registry of supported NumPy functions, and the hooks by which NumPy itself reaches it."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from indexfuse.trace.location import UserGlobals
from indexfuse.trace.recording import MAX_OPERATIONS, current, limit_operations, refuse

F = TypeVar("F", bound=Callable[..., Any])

# Keyed by NumPy's function, by (ufunc, method name), or by the name of an ndarray method that has no function.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*originals: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def name_of(original: Any) -> str:
    if isinstance(original, tuple):
        return f"{name_of(original[0])}.{original[1]}"
    if isinstance(original, str):
        return f"ndarray.{original}"
    module = getattr(original, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np', 1)}.{original.__name__}"


_signature = cache(inspect.signature)


def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    implementation = IMPLEMENTATIONS.get(original)
    if implementation is None:
        refuse(
            f"{name_of(original)} is not supported",
            "Write it with the functions in docs/functions.md, or call it outside the jitted function",
        )
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        refuse(
            f"{name_of(original)} does not compile with these arguments ({error})",
            "Write it without them, or call it outside the jitted function",
        )
    current().calls += 1  # a view adds no node
    limit_operations(current().calls, 2 * MAX_OPERATIONS)
    return implementation(*args, **kwargs)


def contents_of(value: Any) -> Any:
    return value.contents() if isinstance(value, Traced) else value


def like(value: Any, contents: Any) -> Any:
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
        """As NumPy's functions see it. That is itself, unless it stands for a tensor."""
        return self

    def like(self, contents: Any) -> Any:
        """The inverse, for other contents."""
        return contents

    def __float__(self) -> float:
        return float(self.concrete())

    def __int__(self) -> int:
        return int(self.concrete())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call(ufunc if method == "__call__" else (ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        refuse(
            "A traced value was passed to code that needs its contents",
            "Call that code outside the jitted function",
        )
