"""What a compiled `for` loop runs over: a count of passes, and the item of each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from indexfuse._errors import TraceError
from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX
from indexfuse.ir.expr import MAX_SIZE, Expr, contains
from indexfuse.ir.graph import Size
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import bounds
from indexfuse.trace.array import TracedArray
from indexfuse.trace.conversion import integer_value, is_integer
from indexfuse.trace.counters import stays_between
from indexfuse.trace.numbers import is_huge, number
from indexfuse.trace.recording import current, ensure, shared_node
from indexfuse.trace.standins import real_of

_PRANGE = "numba.misc.special", "prange"  # in Python, a call of it gives a range


@dataclass(frozen=True)
class Passes:
    count: Expr
    item: Callable[[Expr], object]
    is_listed: bool = False  # the items are Python's, so each pass is traced on its own
    has_array: bool = False


class Call:
    """`range(...)` or the like in a loop's header. It is made only if the loop turns out to be unrolled."""

    def __init__(self, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def made(self) -> Any:
        return self.function(*[arg.made() if isinstance(arg, Call) else arg for arg in self.args], **self.kwargs)

    def __iter__(self) -> Iterator[object]:
        items: Iterator[object] = iter(self.made())
        return items


def described(function: Any, /, *args: object, **kwargs: object) -> object:
    is_prange = isinstance(real := real_of(function), type) and (real.__module__, real.__name__) == _PRANGE
    call = Call(function := range if is_prange else function, args, kwargs)
    return call if any(function is known for known in _KINDS) else call.made()


def passes_of(value: object) -> Passes | None:
    """None for anything but an array, a range, a tuple or a list, or one of the calls on those."""
    if isinstance(value, TracedArray) and value.ndim:
        return Passes(value.sizes[0], lambda position: value[number(position)], has_array=True)
    if isinstance(value, list | tuple):
        return Passes(build.const(len(value)), lambda position: value[position.value], is_listed=True)
    if isinstance(value, range):
        return _range(value.start, value.stop, value.step)
    return _KINDS[value.function](*value.args, **value.kwargs) if isinstance(value, Call) else None


def moderate(value: Expr) -> Expr:
    """A Python int, checked to be small enough that a few such can be added with no check for overflow."""
    low, high = bounds(value)
    if low >= -MAX_SIZE and high <= MAX_SIZE and not contains(value, Op.READ):
        return value
    if stays_between(value, -MAX_SIZE, MAX_SIZE):
        return value
    message = "A Python int in a loop is too large. Keep it a NumPy scalar."
    ensure(build.between(value, -MAX_SIZE, MAX_SIZE), TraceError, message)
    is_known = current().guards.can_decide(value)
    return (
        build.minimum(build.maximum(value, -MAX_SIZE), MAX_SIZE)
        if is_known
        else shared_node(Size, INDEX, (), (), value).size
    )


def _range(*args: object, **kwargs: object) -> Passes | None:
    if kwargs or not 1 <= len(args) <= 3 or not all(is_integer(arg) and not is_huge(arg) for arg in args):
        return None
    given = [moderate(integer_value(arg)) for arg in args]
    start, stop, step = (*([build.ZERO] if len(given) == 1 else []), *given, build.ONE)[:3]
    ensure(build.not_equal(step, 0), ValueError, "range() arg 3 must not be zero")
    span = build.select(build.less(step, 0), build.subtract(start, stop), build.subtract(stop, start))
    count = build.ceil_quot(build.maximum(span, 0), build.maximum(build.apply(Op.ABSOLUTE, step), 1))
    return Passes(count, lambda position: number(build.add(start, build.multiply(step, position))))


def _zip(*args: object, strict: object = False) -> Passes | None:
    parts = [part for part in map(passes_of, args) if part]
    if not parts or len(parts) < len(args) or len({part.is_listed for part in parts}) > 1:
        return None
    count = parts[0].count
    for part in parts[1:]:
        if strict:  # Python raises only after the passes that it can make
            ensure(build.equal(part.count, count), TraceError, "The lengths in a strict zip differ.")
        count = build.minimum(count, part.count)
    has_array = any(part.has_array for part in parts)
    return Passes(count, lambda position: tuple(part.item(position) for part in parts), parts[0].is_listed, has_array)


def _enumerate(iterable: object = None, start: object = 0) -> Passes | None:
    if not (inner := passes_of(iterable)) or not is_integer(start) or is_huge(start):
        return None
    first = moderate(integer_value(start))

    def item(position: Expr) -> object:
        return number(build.add(first, position)), inner.item(position)

    return Passes(inner.count, item, inner.is_listed, inner.has_array)


def _reversed(sequence: object = None) -> Passes | None:
    is_iterator = isinstance(sequence, Call) and sequence.function is not range
    if is_iterator or not (inner := passes_of(sequence)):
        return None
    last = build.subtract(inner.count, 1)
    return Passes(inner.count, lambda at: inner.item(build.subtract(last, at)), inner.is_listed, inner.has_array)


_KINDS: dict[object, Callable[..., Passes | None]] = {
    range: _range,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
}
