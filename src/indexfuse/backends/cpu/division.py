"""Integer division by way of floats. CPUs divide integers one at a time, and floats a vector at a time."""

from indexfuse.ir import build
from indexfuse.ir.build import apply, bitcast, cast, const
from indexfuse.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from indexfuse.ir.expr import Expr, intern

_SHIFT = const(1.5 * 2**52, FLOAT64)  # adding it leaves a small whole number in the low bits
_SMALL = 2**48


def lower_division(expr: Expr) -> Expr:
    if expr.op not in ("truncated_divide", "fmod") or not expr.dtype.is_integer or not expr.variables:
        return expr
    a, b = expr.args
    if b.op == "const" and a.dtype.bits < 64:
        return expr  # LLVM multiplies by its inverse
    quotient = _wide_quotient(a, b) if a.dtype.bits == 64 else _quotient(a, b)
    return quotient if expr.op == "truncated_divide" else build.subtract(a, build.multiply(quotient, b))


def _ratio(a: Expr, b: Expr) -> Expr:
    """An inverse that is a shade too large lifts exact multiples to their quotient, and nothing else past one."""
    if b.variables:
        return apply("divide", a, b)
    return build.multiply(a, apply("divide", 1 + (2.0**-20 if a.dtype is FLOAT32 else 2.0**-50), b))


def _quotient(a: Expr, b: Expr) -> Expr:
    real = FLOAT32 if a.dtype.bits <= 16 else FLOAT64
    ratio = _ratio(cast(a, real), cast(b, real))
    return cast(ratio if a.dtype.high < 2**31 else _as_integer(ratio), a.dtype)


def _as_integer(ratio: Expr) -> Expr:
    return build.subtract(bitcast(build.add(apply("trunc", ratio), _SHIFT), INT64), bitcast(_SHIFT, INT64))


def _wide_quotient(a: Expr, b: Expr) -> Expr:
    def as_real(value: Expr) -> Expr:
        return build.subtract(bitcast(build.add(cast(value, INT64), bitcast(_SHIFT, INT64)), FLOAT64), _SHIFT)

    moved = [cast(build.add(value, _SMALL) if a.dtype is INT64 else value, UINT64) for value in (a, b)]
    is_large = build.not_equal(apply("right_shift", apply("bitwise_or", *moved), 49), 0)
    quick = cast(_as_integer(_ratio(as_real(a), as_real(b))), a.dtype)
    return intern("fallback", a.dtype, (is_large, quick, a, b), "truncated_divide")
