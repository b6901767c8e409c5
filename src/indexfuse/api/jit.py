"""`ix.jit`, and the jitted function that it gives."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import astuple, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from indexfuse._errors import TraceError
from indexfuse.api import pickling
from indexfuse.api.blame import is_likely_real, must_be_raised
from indexfuse.api.compiling import COMPILING, MAX_VARIANTS, Binder, Branches, Compiling, Failure, Options
from indexfuse.api.devices import check_name, device_for
from indexfuse.api.explain import Explanation, explain
from indexfuse.api.failures import Checks
from indexfuse.api.parts import Splits
from indexfuse.api.tolerance import Tolerant, as_it_is
from indexfuse.api.torch_imports import meet_dynamo
from indexfuse.regions.obstacles import Obstacle
from indexfuse.regions.report import COMPILED, LEGEND, Listing, Report
from indexfuse.regions.splitting import Splitter, function_in
from indexfuse.runtime import _native
from indexfuse.trace.checks import WrongGuessError
from indexfuse.trace.differentiation import gradient_of
from indexfuse.trace.functions import Inlined
from indexfuse.trace.recording import Request, is_tracing
from indexfuse.trace.specs import holds_spec, with_open_numbers
from indexfuse.trace.tracer import Args, Keywords, Trace, trace

P = ParamSpec("P")
R = TypeVar("R")

_MAX_OBJECTS = 20_000


class CacheInfo(NamedTuple):
    compiles: int
    hits: int


class Strict(Compiling, Inlined, Generic[P, R]):
    """A jitted function that compiles each kind of call whole, or raises."""

    _max_variants: int | None = MAX_VARIANTS

    class _Bound(functools.partial[Any]):
        """A jitted method with its instance. Calling a `partial` runs no Python."""

        def explain(self, *args: object, **kwargs: object) -> Explanation:
            return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined,no-any-return]

        def __reduce__(self) -> tuple[Any, ...]:
            return getattr, (self.args[0], self.__name__)

        def __getattr__(self, name: str) -> Any:
            return self.args[0] if name == "__self__" else getattr(self.func, name)

    def __init__(
        self, function: Callable[P, R], device: str | None = None, errors: str = "raise", deterministic: bool = True
    ) -> None:
        super().__init__(function, Options(device, errors, deterministic))
        functools.update_wrapper(self, function, updated=())
        if "torch" in sys.modules:
            meet_dynamo()

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __repr__(self) -> str:
        return f"<indexfuse.jit of {self._function!r}>"

    def __getattr__(self, name: str) -> Any:
        """The plain function's own attributes, which its code may read, are shared with it."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_shared = not (name.startswith("_") or hasattr(type(self), name)) and type(self._function) is FunctionType
        if is_shared:
            setattr(self._function, name, value)
        else:
            super().__setattr__(name, value)

    def cache_info(self) -> CacheInfo:
        """How many variants were compiled, and how many calls found theirs ready."""
        return CacheInfo(len(self._variants), self._hits)

    def explain(self, *args: object, **kwargs: object) -> Explanation:
        """What a call with these arguments, or with `ix.Spec`s for them, would do. Nothing is run or written."""
        if holds_spec((args, kwargs)):
            args, kwargs = with_open_numbers((args, kwargs))
        with COMPILING:
            traced = trace(self._function, args, kwargs, self._request(args))
            if traced.error:
                raise traced.error
            return explain(traced, device_for(traced.signature, self._options.device), self._options.deterministic)

    def report(self) -> Report:
        """Which lines the calls so far have compiled, and why the others ran in Python."""
        function, name = function_in(self._function), self._watch.name
        if not self._variants:
            return Report(False, f"No call of {name} has compiled yet.")
        listing = f"\n\n{Listing.of_whole(function.__code__, COMPILED).text(self._loop_notes)}" if function else ""
        return Report(True, f"Every call of {name} compiled whole.{listing}")

    @functools.cached_property
    def _twin(self) -> Any:
        return pickling.twin_of(self._function)

    @functools.cached_property
    def _token(self) -> bytes:
        return os.urandom(16)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """No compiled code is sent."""
        return pickling.reduced(self, *astuple(self._options))


class Operation(Strict[P, R]):
    """One of our own functions. It serves every dtype and rank in the process, so its variants are not limited."""

    _max_variants = None


class Jitted(Strict[P, R], Tolerant):
    """A jitted function that does what the plain one does. What does not compile whole is split."""

    def __new__(cls, function: Callable[P, R], *options: Any) -> Any:
        is_gradient = isinstance(function, functools.partial) and function.func is gradient_of  # in an old pickle
        return Strict(function, *options) if is_gradient else super().__new__(cls)

    @functools.cached_property
    def _splits(self) -> Splits:
        return Splits(self._options, self._loop_notes, functools.partial(setattr, self, "_is_unsettled", True))

    _after_error: _native.Variant | None = None
    _expects_error = _has_misjudged = False  # a call was left to Python for it to raise; one such call did not
    _reruns: tuple[str, ...] = ()  # why calls that started compiled ran in Python

    def _request(self, args: Args) -> Request:
        return replace(super()._request(args), max_objects=_MAX_OBJECTS, allowance=self._splits.allowance)

    def _binder(self, obstacle: Obstacle, args: Args) -> Binder:
        self._is_unsettled = True
        self._splits.note_refusal(obstacle)
        return self._splits.binder_for(self._function, obstacle, None, args)

    def _stopped(self, traced: Trace, args: Args, kwargs: Keywords) -> Binder:
        """An error in the trace may be real, or may come from code that stand-ins do not suit."""
        error = traced.error
        if not isinstance(error, TraceError):
            self._alike.clear()
            if must_be_raised(traced, args):
                self._raise_its_error(traced, args, kwargs)
            if is_likely_real(traced) and not self._has_misjudged:
                self._is_unsettled = self._expects_error = True
                return as_it_is
        binder = super()._stopped(traced, args, kwargs)
        self._after_error = None if isinstance(error, TraceError) else self._variants[-1]
        return binder

    def _fail(self, checks: Checks, failure: Failure, args: Args, kwargs: Keywords) -> Binder | Branches:
        if checks.may_be_caught or checks.sites[failure[0]].error in (TraceError, WrongGuessError):
            return super()._fail(checks, failure, args, kwargs)
        try:
            return Compiling._fail(self, checks, failure, args, kwargs)
        except TraceError as error:  # an earlier check, of a number that has outgrown 64 bits
            return self._rerun(str(error))

    def _rerun(self, reason: str) -> Binder:
        if reason and reason not in self._reruns:
            self._reruns += (reason,)
        return as_it_is

    def _settle(self, has_returned: bool) -> None:
        """The dispatcher calls this after a call in which more was found out."""
        self._splits.settle(has_returned)
        self._has_misjudged |= self._expects_error and has_returned
        self._is_unsettled = self._expects_error = False
        if self._after_error and not has_returned:  # the error was real, so good input must not take this way
            self._after_error.is_retired, self._obstacle = True, None
            self._fallbacks.clear()
            self._splits.forget(self._last_binder)
        self._after_error = None
        for variant in self._variants:
            if variant.binder is as_it_is or (isinstance(variant.binder, Splitter) and variant.binder.is_idle()):
                variant.binder = None  # the dispatcher then calls the plain function at once
        if has_returned:
            self._splits.warn(self._watch.name, None if self._is_compiled else self._obstacle)

    def report(self) -> Report:
        listings, name = self._splits.listings(), self._watch.name
        if not (listings or self._reruns or self._obstacle):
            return super().report()
        summary = [f"Calls of {name} ran in Python, in whole or in part."]
        summary += ["Others compiled whole."] if any(variant.returns for variant in self._variants) else []
        summary += [f"At least one ran in Python as a whole. {reason}" for reason in self._reruns]
        if self._obstacle and not any(listing.gives(self._obstacle.reason) for listing in listings):
            summary.append(self._obstacle.reason)
        summary += [LEGEND] if listings else []
        return Report(
            False, "\n\n".join(["\n".join(summary), *[each.text(self._loop_notes, listings) for each in listings]])
        )


@overload
def jit(
    f: Callable[P, R],
    *,
    device: str | None = None,
    deterministic: bool = True,
    errors: str = "raise",
    strict: bool = False,
) -> Strict[P, R]: ...
@overload
def jit(
    *, device: str | None = None, deterministic: bool = True, errors: str = "raise", strict: bool = False
) -> Callable[[Callable[P, R]], Strict[P, R]]: ...
def jit(
    f: object = None,
    *,
    device: str | None = None,
    deterministic: bool = True,
    errors: str = "raise",
    strict: bool = False,
) -> Any:
    """Compiles the array work of a function or method into fused kernels. It does what the plain function does.

    >>> import numpy as np, indexfuse as ix
    >>> ix.jit(lambda x, i: x[i] * 2)(np.arange(5), np.array([4, 0]))
    array([8, 0])

    What cannot be compiled runs in Python, and `report()` says which lines and why. With `strict=True` it is a
    `TraceError` instead.

    It runs where its arguments are. With `device="vulkan"` or `"cuda"`, host arrays are uploaded, and results and
    writes are brought back. On a GPU, `errors="defer"` skips the wait for errors, which `ix.synchronize()` then raises.
    Results repeat bit for bit, unless `deterministic=False` lets CUDA add floats with atomics.
    """
    if errors not in ("raise", "defer"):
        raise ValueError(f"errors must be 'raise' or 'defer', not {errors!r}")
    check_name(device or "cpu")
    if f is None:
        return functools.partial(jit, device=device, deterministic=deterministic, errors=errors, strict=strict)
    kind = Strict if strict else Jitted
    if isinstance(f, staticmethod | classmethod):
        return type(f)(kind(f.__func__, device, errors, deterministic))
    if is_tracing():
        return f
    if not callable(f):
        raise TypeError(f"jit takes a function, not {type(f).__name__}")
    jitted = kind(f, device, errors, deterministic)
    if "torch" in sys.modules and isinstance(f, sys.modules["torch"].nn.Module):
        return importlib.import_module("indexfuse.api.torch_modules").JittedModule(f, jitted)
    return jitted
