"""Functions that are not exact: within 4 ULP of the true value, with NumPy's special cases."""

import numpy as np
import pytest
from compare import FLOATS, INEXACT, assert_identical, awkward, check
from shared_cases import check_long_formulas_on_short_rows

import indexfuse as ix

UFUNCS = [*INEXACT, np.power]


def _applied(ufunc, *operands):
    return ufunc(*operands)


def _samples(rng, dtype, count):
    limits = np.finfo(dtype)
    signs, near_one = rng.choice([-1, 1], count), 1 + rng.normal(size=count) * 10 ** rng.uniform(-8, -1, count)
    anywhere = signs * 2 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, count)
    near_turns = np.pi / 2 * rng.integers(-(10**5), 10**5, count)
    scales = [rng.uniform(-scale, scale, count) for scale in (1, 10, 120, 800, 1e7)]
    return rng.permutation(np.concatenate([*scales, anywhere, signs * near_one, near_turns]).astype(dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_accuracy(device, ufunc, dtype):
    rng = np.random.default_rng(0)
    operands = [_samples(rng, dtype, 4000) for _ in range(ufunc.nin)]
    actual = ix.jit(_applied)(ufunc, *operands)
    with np.errstate(all="ignore"):
        expected = ufunc(*[x.astype(np.longdouble) for x in operands]).astype(actual.dtype)
    kept, ulps = np.ones(len(actual), bool), 4
    if ufunc in (np.logaddexp, np.logaddexp2):
        kept &= (np.maximum(*operands) >= 0) & (expected > 0.1)  # elsewhere NumPy's formula, and ours, loses digits
    if device != "cpu":
        magnitudes = np.abs([*operands, expected])
        kept &= (magnitudes > np.finfo(dtype).tiny * 2**24).all(axis=0)  # subnormals may be flushed to zero
        if ufunc in (np.sin, np.cos, np.tan):
            kept &= (magnitudes[0] < 1e4) & (magnitudes[1] > 1e-3) & (magnitudes[1] < 1e3)
        ulps = 32 if ufunc in (np.power, np.float_power) else ulps
    assert kept.sum() > 2000
    assert_identical(actual[kept], expected[kept], ulps)


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("i2")], ids=str)
def test_special_values(device, dtype):
    values = awkward(dtype)
    if device != "cpu":
        values = values[~np.isfinite(values) | (values == 0) | ((np.abs(values) > 1e-9) & (np.abs(values) < 9))]
    grid = [grid.ravel() for grid in np.meshgrid(values, values)]
    for ufunc in INEXACT:
        ulps = 16 if ufunc in (np.logaddexp, np.logaddexp2, np.float_power) else 4
        check(_applied, ufunc, *grid[: ufunc.nin], ulps=ulps)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_division_at_every_magnitude(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 20_000), dtype) >> rng.integers(
        limits.bits, size=(2, 20_000), dtype=dtype
    )
    order = np.argsort(np.abs(a.astype(float)))  # so that whole vectors are small
    jitted = ix.jit(lambda a, b: (a // b, a % b, (a * b) // b, a // 7, a % 100))
    for divisor in (b, b[order], *map(int, b[:30])):
        check(jitted, a[order], divisor)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rounding_at_every_magnitude(device, dtype):
    x = (2.0 ** np.arange(-3, 66)[:, None] + [0, 0.25, 0.5, 0.75, 1.5]).astype(dtype)
    check(lambda x: (np.rint(x), np.floor(x), np.ceil(x), np.trunc(x), *np.modf(x)), np.stack([x, -x]))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "u8"])
def test_integer_powers_with_small_and_huge_exponents(device, dtype):
    exponents = np.array([*range(70), 127, np.iinfo(dtype).max], dtype)
    check(_applied, np.power, np.arange(-5, 40).astype(dtype)[:, None], exponents)
    check(lambda x, n: x[:, None] ** n[:0].sum(dtype=dtype) + x**n, exponents, exponents[::-1])


def test_small_whole_powers_are_exact(device):
    for dtype in ("f4", "f8"):
        check(_applied, np.power, np.arange(-9, 10, dtype=dtype)[:, None], np.arange(8, dtype=dtype))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_remainders_are_exact(dtype):
    rng = np.random.default_rng(0)
    b = _samples(rng, dtype, 3000)
    with np.errstate(over="ignore"):
        multiples = b * np.round(2 ** rng.uniform(0, 26, len(b))).astype(dtype)
    for a in (_samples(rng, dtype, 3000), multiples, np.nextafter(multiples, 0)):
        check(lambda a, b: (np.fmod(a, b), *divmod(a, b)), a, b)


def test_rows_shorter_than_a_vector():
    check_long_formulas_on_short_rows()
