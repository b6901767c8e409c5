"""Exprs with operators, for writing formulas."""

from collections.abc import Callable
from functools import partial
from typing import Any

from indexfuse.ir import build
from indexfuse.ir.dtypes import FLOAT32, FLOAT64, UNSIGNED, DType
from indexfuse.ir.expr import Expr


class Real:
    """It may hold a float, its bits, or a condition."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def like(self, value: "Real | float") -> Any:
        """A number takes this one's type."""
        if isinstance(value, Real):
            return value
        return Real(build.const(self.dtype.numpy.type(value).item(), self.dtype))

    def apply(self, op: str, *others: "Real | float") -> "Real":
        return Real(build.apply(op, self.expr, *[self.like(other).expr for other in others]))

    def pick(self, if_true: "Real | float", if_false: "Real | float") -> "Real":
        typed = if_true if isinstance(if_true, Real) else if_false
        assert isinstance(typed, Real)
        return Real(build.select(self.expr, typed.like(if_true).expr, typed.like(if_false).expr))

    def to(self, dtype: DType) -> Any:
        return Real(build.cast(self.expr, dtype))

    def bits(self) -> "Real":
        return Real(build.bitcast(self.expr, UNSIGNED[self.dtype.bits]))

    def real(self) -> "Real":
        return Real(build.bitcast(self.expr, FLOAT32 if self.dtype.bits == 32 else FLOAT64))

    def times_plus(self, factor: "Real | float", term: "Real | float") -> "Real":
        return self.apply("multiply_add", factor, term)

    def __getattr__(self, name: str) -> Any:
        return partial(self.apply, name)


def _define_operators() -> None:
    def method(op: str, swapped: bool) -> Callable[[Real, Any], Any]:
        return lambda a, b: a.like(b).apply(op, a) if swapped else a.apply(op, b)

    names = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "lshift": "left_shift"}
    names |= {"rshift": "right_shift", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
    for name, op in names.items():
        setattr(Real, f"__{name}__", method(op, False))
        setattr(Real, f"__r{name}__", method(op, True))
    for name, op, swapped in (("lt", "less", False), ("gt", "less", True)):
        setattr(Real, f"__{name}__", method(op, swapped))


_define_operators()
