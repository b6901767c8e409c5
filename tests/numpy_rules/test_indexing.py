"""The index grammar, for reading, assigning and updating."""

import itertools

import numpy as np
import pytest
from compare import INTEGERS, LAYOUTS, check, laid_out, seq
from shared_cases import KEYS, check_large_masks, check_masks_in_runs

import indexfuse as ix

pytestmark = pytest.mark.usefixtures("device")


BOUNDS = [None, *range(-6, 7), 2**63 - 1, -(2**63), 2**70]
STEPS = [None, 1, 2, 3, -1, -2, -3, 2**63 - 1, -(2**63), 0]


def test_every_small_slice():
    def read_and_write(x, start, stop, step):
        taken = x[start:stop:step].copy()
        x[start:stop:step] = -taken
        return taken, x[start:stop:step]

    jitted = ix.jit(read_and_write)
    for size, start, stop, step in itertools.product(range(5), BOUNDS, BOUNDS, STEPS[:-1]):
        ours, theirs = seq(size), seq(size)
        actual, expected = jitted(ours, start, stop, step), read_and_write(theirs, start, stop, step)
        assert [a.tolist() for a in (ours, *actual)] == [a.tolist() for a in (theirs, *expected)]
    assert jitted.cache_info().compiles == 3 * 3 * 2  # each is None, a 64-bit int, or a larger one


@pytest.mark.parametrize("step", STEPS[:7])
def test_constant_slices(step):
    for start in (None, -3, 0, 2):
        jitted = ix.jit(eval(f"lambda x: [x[{start}:stop:{step}] + 0 for stop in (None, -3, -1, 0, 2)]"))
        for size in range(6):
            check(jitted, seq(size))
        assert jitted.cache_info().compiles == 1


def test_slice_bounds_from_arrays():
    jitted = ix.jit(lambda x, bounds: (x[bounds[0] : bounds[1] : bounds[2]], x[: bounds[1, ...]].sum()))
    for bounds in itertools.product([-9, -2, 0, 3], [-9, -1, 4, 9], [-2, 0, 1, 3]):
        check(jitted, seq(6), np.array(bounds))
    assert jitted.cache_info().compiles == 1


@pytest.mark.parametrize("key", KEYS, ids=lambda key: " ".join(repr(key).split())[:40])
def test_key(key):
    def assign(x, key):
        x[key] = -1

    def augment(x, key):
        x[key] *= 3

    check(lambda x, key: x[key], seq(5, 6, 7), key)
    check(assign, seq(5, 6, 7), key)
    check(augment, seq(5, 6, 7), key)
    check(lambda x, key: np.add.at(x, key, 2), seq(5, 6, 7), key)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_index_dtypes(dtype):
    limits = np.iinfo(dtype)
    jitted = ix.jit(lambda x, i: x[i])
    for values in ([0, 99, 5] * 9, [limits.max] * 20, [limits.min] * 20, [3] * 17 + [100]):
        check(jitted, seq(100), np.array(values, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    def mixed(x, index, mask, out):
        out[index] += x[index] * 2
        out[mask] = x[mask]
        return x[:, index], x[1:, ::2], x.sum(axis=0), x.max(axis=1), x * x

    args = seq(21, 37), np.array([3, 0, -1, 7] * 5, np.int16), seq(21, 37) % 3 == 0, seq(21, 37, dtype="f8")
    check(mixed, *[laid_out(array, layout) for array in args])


def test_zero_strides_read_only_and_memory_mapped(tmp_path):
    check(lambda x, i: (x[i] + 1, x[1:]), np.broadcast_to(seq(20), (3, 20)), np.broadcast_to(1, (4,)))
    mapped = np.memmap(tmp_path / "table", np.float32, "w+", shape=(5, 3))
    ix.jit(lambda x, i: np.add.at(x, i, 1))(mapped, np.array([1, 1]))
    assert np.fromfile(tmp_path / "table", np.float32).tolist() == [0] * 3 + [2] * 3 + [0] * 9


def test_bools_that_are_not_zero_or_one():
    mask = np.array([0, 2, 255, 1] * 10, np.uint8).view(bool)
    assert ix.jit(lambda x, m: x[m & m])(seq(40), mask).tolist() == seq(40)[mask].tolist()


@pytest.mark.parametrize("ufunc", [np.add, np.subtract, np.multiply, np.minimum, np.maximum])
@pytest.mark.parametrize(("target", "values"), [("f4", "f4"), ("f4", "f8"), ("i4", "f4"), ("f2", "f2"), ("u1", "i8")])
def test_ufunc_at_applies_updates_in_order(ufunc, target, values):
    rng = np.random.default_rng(0)
    jitted = ix.jit(lambda x, i, v: ufunc.at(x, i, v))
    for row in [(), (3,), (40,)]:
        x, v = seq(50, *row, dtype=target), (1 + rng.random((3000, *row)) / 50).astype(values)
        check(jitted, x, rng.integers(-50, 50, 3000), v)


def test_overlapping_right_side_is_copied_first():
    def spread(x):
        x[::2] = x[:3]

    def reference(x):
        x[::2] = x[:3].copy()

    check(spread, seq(6), reference=reference)


def test_ufunc_at_broadcasts_values_for_a_2d_index():
    args = np.zeros(3), np.array([[0, 1], [1, 2]]), np.array([1.0, 10.0])
    ix.jit(lambda x, i, v: np.add.at(x, i, v))(*args)
    assert args[0].tolist() == [1, 11, 10]


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_masks_at_sizes_that_use_threads(density, dtype):
    check_large_masks(density, dtype)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f4", "c16"])
def test_masks_in_runs(dtype):
    check_masks_in_runs(dtype)


def test_masked_out_indices_are_not_checked():
    def scatter_live(out, slot, values):
        out[slot[slot < 9]] = values[slot < 9]
        return values[slot[slot < 9]]

    slot = np.array([3, 99, 0, 2**40, 8] * 8)
    check(scatter_live, np.zeros(9), slot, seq(40))
    check(scatter_live, np.zeros(0), np.full(40, 99), seq(40))


def test_sizes_from_masks_broadcast_at_run_time():
    jitted = ix.jit(lambda x, a, b: x[x > a] + x[x > b])
    for a, b in itertools.product([0, 3, 4, 5], repeat=2):
        check(jitted, seq(5), a, b)
    assert jitted.cache_info().compiles == 1


@pytest.mark.parametrize("axis", [None, 0, 1, -1, 3])
def test_take_and_take_along_axis(axis):
    x = seq(4, 3, 5)
    for index in (np.array([[2, -1]]), np.array(1), [], 2, np.array([7]), np.array([True]), np.array([1.0])):
        check(lambda x, i: np.take(x, i, axis), x, index)
    check(lambda x, i: np.take_along_axis(x, i, axis), x, np.argsort(-x, axis) if axis != 3 else x)
    check(lambda x, i: np.take_along_axis(x, i, axis), x, np.array([[[2]]]))


def test_take_skips_checks_where_numpy_does():
    jitted = ix.jit(lambda x, i: x.take(i, axis=1))
    for shape in [(0, 30, 20), (2, 30, 0), (2, 30, 20)]:
        check(jitted, np.zeros(shape), np.array([31]))


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("layout", ["c", "fortran"])
def test_reducing_what_a_mask_selects(dtype, layout):
    def program(x, rows, columns):
        return x[:, columns].sum(0), x[:, columns].any(0), x[rows].sum(1), x[rows].sum(0), x.T[columns].sum(1)

    check(program, laid_out(seq(37, 300, dtype=dtype), layout), seq(37) % 3 > 0, seq(300) % 5 > 1)


def test_masks_compress_every_width_beside_every_other():
    sizes = ["u1", "f2", "i4", "f8"]
    arrays = [(np.arange(300) * 7 % 11).astype(dtype) for dtype in sizes]
    check(lambda xs: [(x[y > 4], x[y[::-1] > x]) for x in xs for y in xs] + [np.flatnonzero(x) for x in xs], arrays)
    check(lambda xs, i: [(x[i][y > 4], (y > 2)[x > 4]) for x in xs for y in xs], arrays, np.arange(300)[::-1])


def test_tables_of_bytes():
    jitted, image = ix.jit(lambda table, image: table[image]), (np.arange(1000) * 77 % 256).astype("u1")
    for size in (1, 100, 128, 255, 256, 300):
        for places in (image, image % min(size, 255), image.astype("u2")):
            check(jitted, (np.arange(size) * 3).astype("i1"), places)
    tables = np.random.default_rng(0).integers(256, size=(2, 256), dtype="u1")
    check(lambda tables, x: np.where(x > 9, tables[1][tables[0][x]], 7), tables, image.reshape(8, -1)[:, 3:])


def test_positions_from_nonzero_are_written_in_any_order(device):
    def f(x, y):
        large = np.where(x % 3 > 0)
        y[large] = x[large]
        np.add.at(y, large[0], 1)

    check(f, seq(300), -seq(300))
    assert "in order" not in str(ix.jit(f).explain(seq(300), -seq(300))).partition("Source of")[0]
