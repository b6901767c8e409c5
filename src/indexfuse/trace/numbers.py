"""Python ints and floats whose value is known only when the call runs: sizes and scalar arguments."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from indexfuse._errors import TraceError
from indexfuse.ir import build
from indexfuse.ir.build import convert
from indexfuse.ir.dtypes import BOOL, FLOAT64, INDEX, INT64
from indexfuse.ir.expr import MAX_SIZE, Expr, known_before_running, walk
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import bounds
from indexfuse.trace.counters import stays_between
from indexfuse.trace.protocols import Traced
from indexfuse.trace.recording import can_decide, current, decide, ensure
from indexfuse.trace.refusals import refuse
from indexfuse.trace.scalars import UFUNCS
from indexfuse.trace.text import placeholder

_SURELY_FITS = 2.0**62
_EXACT_IN_FLOAT = 2**53
_MAX_UNROLLED_CHAIN = 100  # operations; each step's check repeats all the steps before it


class Number(Traced):
    """Stands for a Python int, float or bool. It is no subclass of those, or `range` would use it without a guard."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def python_type(self) -> type:
        return {INDEX: int, FLOAT64: float, BOOL: bool}[self.expr.dtype]

    def concrete(self) -> Any:
        return current().guards.concrete(self.expr)

    def __bool__(self) -> bool:
        return decide(convert(self.expr, BOOL))

    def __index__(self) -> int:
        current().progress.note_index()
        return operator.index(self.concrete())

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete()) if known_before_running(self.expr) else placeholder("<traced number>")

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec) if known_before_running(self.expr) else repr(self)

    def __getattr__(self, name: str) -> Any:
        getattr(self.python_type(), name)
        return getattr(self.concrete(), name)

    def __pos__(self) -> Any:
        return operator.mul(self, 1)

    def __neg__(self) -> Any:
        return operator.mul(self, -1)

    def __invert__(self) -> Any:
        return ~self.concrete() if self.expr.dtype is FLOAT64 else operator.sub(-1, self)

    def __abs__(self) -> Any:
        if self.expr.dtype is FLOAT64:
            return number(build.apply(Op.ABSOLUTE, self.expr))
        return extreme(max, [+self, -self])

    def __floor__(self) -> Any:
        return to_int(self.expr, Op.FLOOR)

    def __ceil__(self) -> Any:
        return to_int(self.expr, Op.CEIL)

    def __trunc__(self) -> Any:
        return to_int(self.expr)

    def __round__(self, digits: int | None = None) -> Any:
        return to_int(self.expr, Op.RINT) if digits is None else round(self.concrete(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


def number(expr: Expr) -> Any:
    """What the user's code sees. A condition on sizes is decided at once, so that it is a real bool."""
    if expr.op is Op.CONST:
        return expr.value
    current().progress.note_number()
    expr = loop.held(expr) if (loop := current().loop) else expr
    return decide(expr) if expr.dtype is BOOL and can_decide(expr) else Number(expr)


def is_number(value: object) -> TypeGuard[Number | int | float]:
    return isinstance(value, Number | int | float) and not isinstance(value, np.generic)


def number_type(value: object) -> type:
    if isinstance(value, Traced):
        return value.python_type()
    return next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))


def expr_of(value: Any) -> Expr:
    if isinstance(value, Number):
        return value.expr
    return build.const(value, {bool: BOOL, int: INDEX, float: FLOAT64}[number_type(value)])


def concrete(value: object) -> Any:
    return value.concrete() if isinstance(value, Number) else value


def is_huge(value: object) -> bool:
    return isinstance(value, int) and not INDEX.low <= value <= INDEX.high


def within(condition: Expr) -> bool:
    """Whether 64-bit arithmetic may stand in for Python's. If not, the caller uses the guarded values."""
    if can_decide(condition):
        return decide(condition)
    message = "A Python number that is computed in the call is too large, or not finite. Keep it a NumPy scalar."
    if current().request.prefers_unrolling and sum(1 for _ in walk([condition])) > _MAX_UNROLLED_CHAIN:
        refuse("The number comes from array contents, so unrolling does not work it out", "Keep it a NumPy scalar")
    ensure(condition, TraceError, message)
    return True


def _small(value: Expr) -> Expr:
    return build.less(build.apply(Op.ABSOLUTE, value), _SURELY_FITS)


def to_int(value: Expr, rounding: Op = Op.TRUNC) -> Any:
    """As `int`, `math.floor`, `math.ceil` or `round`."""
    if value.dtype.kind != "f":
        fits = value.dtype.high <= INDEX.high or within(build.less_equal(value, INDEX.high))
        return number(convert(value, INDEX)) if fits else current().guards.concrete(value)
    value = convert(value, FLOAT64)
    if not within(_small(value)):
        return (round if rounding == Op.RINT else getattr(math, rounding))(current().guards.concrete(value))
    return number(convert(build.apply(rounding, value), INDEX))


def _exact_floats(*operands: Expr) -> bool:
    integers = [operand for operand in operands if operand.dtype is INDEX]
    return within(build.all_of(*[build.between(value, -_EXACT_IN_FLOAT, _EXACT_IN_FLOAT) for value in integers]))


def _integer_arithmetic(ufunc: np.ufunc, a: Expr, b: Expr) -> Any:
    if ufunc in (np.add, np.subtract, np.multiply):
        result = UFUNCS[ufunc](a, b)
        low, high = bounds(result)
        if (low >= INDEX.low and high <= INDEX.high) or stays_between(result, -MAX_SIZE, MAX_SIZE):
            return result
        return result if within(_small(UFUNCS[ufunc](convert(a, FLOAT64), convert(b, FLOAT64)))) else None
    if ufunc in (np.floor_divide, np.remainder):
        if bounds(a)[0] >= 0 and bounds(b)[0] >= 0:
            return (build.quot if ufunc is np.floor_divide else build.rem)(a, b)
        if not within(build.less(INDEX.low, a)):
            return None
    elif ufunc in (np.power, np.left_shift):
        base, factor = (a, build.ONE) if ufunc is np.power else (build.const(2), a)
        estimate = build.apply(Op.POWER, convert(base, FLOAT64), convert(b, FLOAT64))
        if not within(build.all_of(build.less_equal(0, b), _small(build.multiply(estimate, convert(factor, FLOAT64))))):
            return None
    elif ufunc is np.right_shift and not within(build.less_equal(0, b)):
        return None
    return convert(UFUNCS[ufunc](convert(a, INT64), convert(b, INT64)), INDEX)


def _arithmetic(ufunc: np.ufunc, a: Expr, b: Expr) -> Any:
    """An operator on two numbers. None if Python's result is a big or complex number, or an error."""
    if a.dtype is b.dtype is BOOL and ufunc in _BITWISE[:3]:
        return UFUNCS[ufunc](a, b)
    a, b = [convert(value, INDEX) if value.dtype is BOOL else value for value in (a, b)]
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        ensure(build.not_equal(b, 0), ZeroDivisionError, "division by zero")
    if a.dtype is b.dtype is INDEX and ufunc is not np.divide:
        return UFUNCS[ufunc](a, b) if ufunc in _COMPARISONS else _integer_arithmetic(ufunc, a, b)
    rounds_once = ufunc in _COMPARISONS or a.dtype is b.dtype
    if ufunc in _BITWISE or (rounds_once and not _exact_floats(a, b)):
        return None
    a, b = convert(a, FLOAT64), convert(b, FLOAT64)
    if ufunc is np.power:
        power = build.apply(Op.POWER, a, b)
        return power if within(build.less(build.apply(Op.ABSOLUTE, power), 1e300)) else None
    return UFUNCS[ufunc](a, b)


def extreme(choose: Callable[..., object], values: list[object]) -> Any:
    """`min` or `max`, without a guard where all the values have one type."""
    if not all(is_number(value) and not is_huge(value) for value in values) or len({*map(number_type, values)}) != 1:
        return choose(values)
    best, *others = map(expr_of, values)
    for other in others:
        if best.dtype is INDEX:
            best = (build.minimum if choose is min else build.maximum)(best, other)
        else:
            best = build.select(build.less(other, best) if choose is min else build.less(best, other), other, best)
    return number(best)


def _operator(name: str, ufunc: np.ufunc, reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: object, *modulus: object) -> Any:
        if modulus:
            return pow(*map(concrete, (self, other, *modulus)))
        if type(other) is complex:
            from indexfuse.trace.complexes import Complex

            return getattr(operator, f"__{name}__")(*(self, Complex.of(other))[:: -1 if reflected else 1])
        if not is_number(other):
            return NotImplemented
        is_nan = isinstance(other, float) and math.isnan(other)
        if name == "eq" and is_nan and can_decide(self.expr) and not decide(build.equal(self.expr, self.expr)):
            refuse("A container compares NaNs by identity, which the trace cannot", "Use `is`, or math.isnan")
        if is_huge(other) and not known_before_running(self.expr):
            refuse("A Python int that is computed in the call meets one beyond int64", "Keep a hash in np.uint64")
        a, b = (other, self) if reflected else (self, other)
        result = None if is_huge(other) else _arithmetic(ufunc, expr_of(a), expr_of(b))
        return getattr(operator, f"__{name}__")(concrete(a), concrete(b)) if result is None else number(result)

    return method


COMPARISON_OPERATORS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
ARITHMETIC_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = tuple(COMPARISON_OPERATORS.values())
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift)

for _name, _ufunc in (COMPARISON_OPERATORS | ARITHMETIC_OPERATORS).items():
    setattr(Number, f"__{_name}__", _operator(_name, _ufunc, reflected=False))
for _name, _ufunc in ARITHMETIC_OPERATORS.items():
    setattr(Number, f"__r{_name}__", _operator(_name, _ufunc, reflected=True))
