"""Exponentials, logarithms and trigonometry as plain arithmetic, so that they vectorise on every device.

Each reduces its argument to a short range and sums a Taylor series there. One more operation comes from here:

    fallback  `args[1]`; but where `args[0]` holds, the operation `value` on `args[2:]`, done the slow and exact way
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from indexfuse.ir import build
from indexfuse.ir.dtypes import FLOAT32, FLOAT64, UNSIGNED
from indexfuse.ir.expr import Expr, intern

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944")
_LOG10_2 = Fraction("0.301029995663981195213738894724493026768189881462108541310427")


class _Real:
    """An Expr with operators, for writing formulas. It may hold a float's bits, or a condition."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def like(self, value: "_Real | float") -> Expr:
        return value.expr if isinstance(value, _Real) else build.const(self.dtype.numpy.type(value).item(), self.dtype)

    def apply(self, op: str, *others: "_Real | float") -> "_Real":
        return _Real(build.apply(op, self.expr, *map(self.like, others)))

    def pick(self, if_true: "_Real | float", if_false: "_Real | float") -> "_Real":
        typed = if_true if isinstance(if_true, _Real) else if_false
        assert isinstance(typed, _Real)
        return _Real(build.select(self.expr, typed.like(if_true), typed.like(if_false)))

    def bits(self) -> "_Real":
        return _Real(build.bitcast(self.expr, UNSIGNED[self.dtype.bits]))

    def real(self) -> "_Real":
        return _Real(build.bitcast(self.expr, FLOAT32 if self.dtype.bits == 32 else FLOAT64))

    def times_plus(self, factor: "_Real | float", term: "_Real | float") -> "_Real":
        return self.apply("multiply_add", factor, term)

    def __getattr__(self, name: str) -> Any:
        return partial(self.apply, name)


def _define_operators() -> None:
    def method(op: str, swapped: bool) -> Callable[[_Real, Any], _Real]:
        return lambda a, b: _Real(a.like(b)).apply(op, a) if swapped else a.apply(op, b)

    names = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "lshift": "left_shift"}
    names |= {"rshift": "right_shift", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
    for name, op in names.items():
        setattr(_Real, f"__{name}__", method(op, False))
        setattr(_Real, f"__r{name}__", method(op, True))
    for name, op, swapped in (("lt", "less", False), ("gt", "less", True)):
        setattr(_Real, f"__{name}__", method(op, swapped))


_define_operators()


def _constant(like: Any, number: float) -> Any:
    return _Real(like.like(number))


def _by_type(x: Any, single: Any, double: Any) -> Any:
    return single if x.dtype.bits == 32 else double


def _digits(x: Any) -> int:
    """Of the mantissa."""
    return int(_by_type(x, 23, 52))


def _bias(x: Any) -> int:
    return int(_by_type(x, 127, 1023))


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to it. All but the last are so short that their products with a small integer are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def _series(x: Any, coefficients: list[float]) -> Any:
    """In powers of x squared first, which halves the chain of dependent steps."""
    pairs = [x.times_plus(b, a) for a, b in zip(coefficients[::2], coefficients[1::2], strict=False)]
    *earlier, total = pairs + [_constant(x, coefficients[-1])] * (len(coefficients) % 2)
    for pair in reversed(earlier):
        total = total.times_plus(x * x, pair)
    return total


def _with_sign(magnitude: Any, like: Any) -> Any:
    return (magnitude.bits() ^ (like.bits() & 1 << like.dtype.bits - 1)).real()


def _within(x: Any, limit: float) -> Any:
    """NaN stays."""
    x = (x > limit).pick(limit, x)
    return (x < -limit).pick(-limit, x)


def _nearest(x: Any, scale: float) -> tuple[Any, Any]:
    """`x * scale` rounded to a whole number: as a float, and in two's complement."""
    shift = _constant(x, 1.5 * 2 ** _digits(x))
    shifted = x.times_plus(scale, shift)
    return shifted - shift, shifted.bits() - shift.bits()


def _small_expm1(r: Any) -> Any:
    return (r * r).times_plus(_series(r, [1 / math.factorial(k) for k in range(2, _by_type(r, 8, 14))]), r)


def _split_exp(x: Any, low: Any = None) -> tuple[Any, Any]:
    """`(p, k)` such that exp(x + low) is (1 + p) * 2**k."""
    whole, k = _nearest(x if low is None else x + low, float(1 / _LN2))
    for piece in _pieces(_LN2, _by_type(x, 14, 40), 2):
        x = whole.times_plus(-piece, x)
    return _small_expm1(x if low is None else x + low), k


def _scaled(value: Any, k: Any, halved: bool = False) -> Any:
    """`value * 2**k`, in two steps so that it overflows and underflows as it should."""
    both = k + (2 * _bias(value) - halved)
    return value * (both >> 1 << _digits(value)).real() * (both - (both >> 1) << _digits(value)).real()


def _exp(x: Any, halved: bool = False) -> Any:
    p, k = _split_exp(_within(x, _by_type(x, 110, 760)))
    return _scaled(p + 1, k, halved)


def _exp2(x: Any) -> Any:
    x = _within(x, _by_type(x, 160, 1100))
    whole, k = _nearest(x, 1)
    return _scaled(_small_expm1((x - whole) * float(_LN2)) + 1, k)


def _moderate_expm1(x: Any) -> Any:
    p, k = _split_exp(_within(x, 40))
    scale = (k + _bias(x) << _digits(x)).real()
    return p.times_plus(scale, scale - 1)


def _expm1(x: Any) -> Any:
    return x.equal(0).pick(x, (x > 39).pick(_exp(x), _moderate_expm1(x)))


def _tanh(x: Any) -> Any:
    t = _moderate_expm1(x.absolute() * 2)
    return _with_sign(t / (t + 2), x)


def _sinh(x: Any) -> Any:
    t = _moderate_expm1(x.absolute())
    return _with_sign((x.absolute() > 20).pick(_exp(x.absolute(), halved=True), (t + t / (t + 1)) * 0.5), x)


def _cosh(x: Any) -> Any:
    half = _exp(x.absolute(), halved=True)
    return half + 0.25 / half


def _split_log(x: Any) -> tuple[Any, Any]:
    """`(m, e)` such that a positive x is m * 2**e, with m within a factor of sqrt(2) of 1."""
    digits, large = _digits(x), _constant(x, 2 ** _digits(x))
    is_subnormal = x.bits() < 1 << digits
    normal = is_subnormal.pick((x.bits() | large.bits()).real() - large, x)  # its digits, as a whole number
    lowest = _constant(x, math.sqrt(0.5)).bits()
    moved = normal.bits() + ((_bias(x) << digits) - lowest)
    exponent = (moved >> digits | large.bits()).real() - (large + _bias(x))
    return ((moved & (1 << digits) - 1) + lowest).real(), is_subnormal.pick(
        exponent - (_bias(x) - 1 + digits), exponent
    )


def _log_tail(s: Any) -> Any:
    """`2 * atanh(s) / s - 2`."""
    return s * s * _series(s * s, [2 / k for k in range(3, _by_type(s, 11, 25), 2)])


def _log(x: Any, of_two: Fraction = _LN2, correction: Any = None) -> Any:
    """The logarithm whose value at 2 is given."""
    m, e = _split_log(x)
    f = m - 1
    s, half_square = f / (m + 1), f * f * 0.5
    rest = s.times_plus(half_square + _log_tail(s), half_square.negative())
    small = (rest if correction is None else rest + correction) + f
    high, low = _pieces(of_two, _by_type(x, 14, 40), 2)
    result = e.times_plus(high, e.times_plus(low, small if of_two == _LN2 else small * float(of_two / _LN2)))
    infinity = _constant(x, math.inf)
    is_zero = (x.bits() << 1).equal(0)
    special = is_zero.pick(infinity.negative(), x.equal(infinity).pick(infinity, math.nan))
    return (x.bits() - 1 < infinity.bits() - 1).pick(result, special)


def _log1p(x: Any) -> Any:
    u = x + 1
    return u.equal(1).pick(x, _log(u, correction=(x - (u - 1)) / u))


def _arcsinh(x: Any) -> Any:
    a = x.absolute()
    is_large = a > 2.0**28
    result = _log1p(is_large.pick(a - 1, a + a * a / (a.times_plus(a, 1).sqrt() + 1)))
    return _with_sign(is_large.pick(result + float(_LN2), result), x)


def _arccosh(x: Any) -> Any:
    t, is_large = x - 1, x > 2.0**28
    result = _log1p(is_large.pick(t, t + t.times_plus(t, t * 2).sqrt()))
    return (x < 1).pick(math.nan, is_large.pick(result + float(_LN2), result))


def _arctanh(x: Any) -> Any:
    a = x.absolute()
    return _with_sign(_log1p(a * 2 / (1 - a)) * 0.5, x)


def _cbrt(x: Any) -> Any:
    a = x.absolute()
    guess = _exp(_log(a) * (1 / 3))
    root = guess - (guess - a / (guess * guess)) * (1 / 3)
    return ((a > 0) & (a < math.inf)).pick(_with_sign(root, x), x)


def _quarter_turns(x: Any, turns: int) -> tuple[Any, Any, Any, Any]:
    """The sine and cosine of x less whole quarter turns; their count plus `turns`; and where that is inexact."""
    whole, count = _nearest(x, float(2 / _PI))
    r = x
    for piece in _pieces(_PI / 2, *_by_type(x, (8, 5), (33, 3))):
        r = whole.times_plus(-piece, r)
    square, terms = r * r, [(-1) ** (k // 2) / math.factorial(k) for k in range(2, _by_type(x, 11, 19))]
    sine = _with_sign((square * r.absolute()).times_plus(_series(square, terms[1::2]), r.absolute()), r)
    cosine = square.times_plus(_series(square, terms[::2]), 1)
    is_inexact = (x.absolute() > _by_type(x, 1e5, 1e6)) | (
        r.absolute() < whole.absolute() * _by_type(x, 2.0**-32, 2.0**-62)
    )
    return x.equal(0).pick(x, sine), cosine, count + turns, is_inexact


def _periodic(op: str, has_fallback: bool, x: Any) -> Any:
    sine, cosine, count, is_inexact = _quarter_turns(x, int(op == "cos"))
    is_odd = (count & 1).equal(1)
    if op == "tan":
        result = is_odd.pick(cosine.negative(), sine) / is_odd.pick(sine, cosine)
    else:
        result = (is_odd.pick(cosine, sine).bits() ^ (count >> 1 << x.dtype.bits - 1)).real()
    if has_fallback:
        return _Real(intern("fallback", x.dtype, (is_inexact.expr, result.expr, x.expr), op))
    # With no digits of the angle left, any value in range is as good as another.
    return (x.absolute() > 2.0 ** (_digits(x) - 2)).pick(x - x, result)


def _arctan2(y: Any, x: Any) -> Any:
    is_steep = x.absolute() < y.absolute()
    small, large = is_steep.pick(x, y).absolute(), is_steep.pick(y, x).absolute()
    is_far = small > large * math.tan(math.pi / 8)
    scale = (large > 1).pick(_constant(x, 0.5), 1)  # the sum below must not overflow
    t = is_far.pick(small * scale - large * scale, small) / is_far.pick(small * scale + large * scale, large)
    is_tie = small.equal(large)
    t, is_far = is_tie.pick(0, t), is_far | (is_tie & (large > 0))
    angle = (t * t * t).times_plus(_series(t * t, [(-1) ** (k // 2) / k for k in range(3, _by_type(x, 21, 45), 2)]), t)
    high, low = _pieces(_PI / 4, _digits(x) - 1, 2)
    eighths = is_far.pick(_constant(x, 1), 0)
    for flips, turn in ((is_steep, 2), (x.bits() > (1 << x.dtype.bits - 1) - 1, 4)):
        angle, eighths = flips.pick(angle.negative(), angle), flips.pick(turn - eighths, eighths)
    return _with_sign(eighths.times_plus(high, eighths.times_plus(low, angle)), y)


def _other_side(x: Any) -> Any:
    return ((1 - x) * (1 + x)).sqrt()


def _hypot(a: Any, b: Any) -> Any:
    largest, step = a.absolute().maximum(b.absolute()), _by_type(a, 2.0**90, 2.0**600)
    scale = (largest > math.sqrt(step)).pick(1 / step, (largest < 1 / math.sqrt(step)).pick(_constant(a, step), 1))
    length = (a * scale).times_plus(a * scale, (b * scale) * (b * scale)).sqrt() / scale
    return (a.absolute().equal(math.inf) | b.absolute().equal(math.inf)).pick(math.inf, length)


def _leading(x: Any) -> Any:
    """The first half of its digits. The product of two such is exact."""
    return (x.bits() >> _by_type(x, 12, 27) << _by_type(x, 12, 27)).real()


def _log_times(x: Any, y: Any) -> tuple[Any, Any, Any]:
    """`log(x) * y` in two parts, as it needs more digits than the type has; and a measure of its error."""
    m, e = _split_log(x)
    s, (ln2_high, ln2_low) = (m - 1) / (m + 1), _pieces(_LN2, _by_type(x, 14, 32), 2)
    s_high, divisor_high = _leading(s), _leading(m + 1)
    s_low = (m - 1 - s_high * divisor_high - s_high * (m - (divisor_high - 1))) / (m + 1)
    small = s_low * 2 + s * _log_tail(s) + e * ln2_low
    log_high = _leading(e * ln2_high + s_high * 2 + small)
    log_low = e * ln2_high - log_high + s_high * 2 + small
    return _leading(y) * log_high, (y - _leading(y)) * log_high + y * log_low, (y * s).absolute()


def _ordinary_power(x: Any, y: Any) -> Any:
    """For a positive base and a moderate result. All else takes the fallback."""
    if x.dtype is FLOAT32:
        base, exponent = (_Real(build.cast(value.expr, FLOAT64)) for value in (x, y))
        m, e = _split_log(base)
        s = (m - 1) / (m + 1)
        product = e.times_plus(float(_LN2), s * _series(s * s, [2 / k for k in range(1, 15, 2)])) * exponent
        whole, k = _nearest(product, float(1 / _LN2))
        grown = _series(whole.times_plus(-float(_LN2), product), [1 / math.factorial(n) for n in range(9)])
        is_tame = product.absolute() < 700
    else:
        product, low, error = _log_times(x, y)
        p, k = _split_exp(product, low)
        grown, is_tame = p + 1, (product.absolute() < 700) & (error < 16)
    result = build.cast((grown * (k + 1023 << 52).real()).expr, x.dtype)
    is_wild = (is_tame & (x > 0) & (x < math.inf)).invert()
    return _Real(intern("fallback", x.dtype, (is_wild.expr, result, x.expr, y.expr), "power"))


def _power(x: Any, y: Any) -> Any:
    """With all of C's special cases. Small whole powers are products, so that 3 ** 3 is 27."""
    a, n, one = x.absolute(), y.absolute(), _constant(x, 1)
    product, low, _ = _log_times(a, y)
    p, k = _split_exp(product, low)
    is_zero, is_whole = a.bits().equal(0), y.trunc().equal(y)
    extreme = ((a > 1) ^ (y > 0)).pick(0, _constant(x, math.inf))
    is_moderate = is_zero.invert() & (a < math.inf) & (product.absolute() < _by_type(x, 110, 760))
    factor, multiplied, left = (y < 0).pick(1 / a, a), one, n
    for _ in range(4):
        is_odd = (left * 0.5).trunc() < left * 0.5
        multiplied, factor, left = is_odd.pick(multiplied * factor, multiplied), factor * factor, (left * 0.5).trunc()
    is_short = is_whole & (n < 16) & (product.absolute() < 80)
    size = a.equal(1).pick(one, is_moderate.pick(is_short.pick(multiplied, _scaled(p + 1, k)), extreme))
    signed = (is_whole & ((n * 0.5).trunc() < n * 0.5)).pick(_with_sign(size, x), size)
    is_real = x.equal(x) & y.equal(y) & (is_whole | ((x < 0) & (a < math.inf)).invert())
    return (y.equal(0) | x.equal(1)).pick(one, is_real.pick(signed, math.nan))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": partial(_log, of_two=Fraction(1)),
    "log10": partial(_log, of_two=_LOG10_2),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": _arctanh,
    "arctan2": _arctan2,
    "arctan": lambda x: _arctan2(x, _constant(x, 1)),
    "arcsin": lambda x: _arctan2(x, _other_side(x)),
    "arccos": lambda x: _arctan2(_other_side(x), x),
    "cbrt": _cbrt,
    "hypot": _hypot,
}


def lower_elementary(expr: Expr, has_fallback: bool) -> Expr:
    """Without a fallback, `power` can be some tens of ULP off, and an angle beyond 100,000 loses digits."""
    formula = _FORMULAS.get(expr.op)
    if expr.op in ("sin", "cos", "tan"):
        formula = partial(_periodic, expr.op, has_fallback)
    elif expr.op == "power" and (expr.variables or not has_fallback):
        formula = _ordinary_power if has_fallback else _power
    lowered: Expr = formula(*map(_Real, expr.args)).expr if formula else expr
    return lowered
