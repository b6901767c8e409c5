"""Cases that tests of more than one area run."""

import numpy as np
from compare import FLOATS, check, seq

import indexfuse as ix

INDEX, COLUMN = np.array([0, 2]), np.array([[0], [1], [2]])
MASK5, MASK7, MASK56 = np.arange(5) % 2 == 0, np.arange(7) % 3 == 0, seq(5, 6) % 3 == 0
KEYS = [
    *[(), 0, -5, 5, ..., None, True, False, np.True_, np.array(True), np.array(1), np.int8(1), [], [[]], range(2)],
    *[[0, 2], [[0, 1], [2, 3]], [True, False, True, False, True], [INDEX, INDEX], [np.array(0), np.array(1)]],
    *[
        MASK5,
        MASK56,
        np.zeros(0, bool),
        (MASK56, INDEX[:1]),
        (..., MASK7),
        (MASK5, slice(None), MASK7),
        (MASK5, COLUMN),
    ],
    *[(1, 2, 3), (1, 2, 3, ...), (1, 2, np.array(3)), (np.array(0), slice(None), INDEX), (0, ..., INDEX), (9, [])],
    *[np.s_[0, :, INDEX], np.s_[:, INDEX, ..., INDEX], np.s_[:, 0, None, INDEX], np.s_[0, :, True], ([9], [])],
    *[np.s_[:, COLUMN, INDEX], np.s_[COLUMN, ::-2, INDEX], np.s_[[9], 0:0], (True, False), (True, INDEX, True)],
    *[(0, 0, 0, 0), (..., ...), 1.0, "a", np.array([0.0]), [0.5], [None, 0], slice(1.0, 2), slice(None, None, 0)],
    *[2**63, 2**70, MASK7, (INDEX, [0, 1, 2]), slice(INDEX, None), [[0], [0, 1]]],
]


def check_large_masks(density, dtype):
    def masked(x, m, values):
        picked = x[m]
        x[m] = values[: len(picked)]
        return picked, picked[picked > 50], np.nonzero(m), len(picked), picked.astype(int).sum()

    rng = np.random.default_rng(0)
    x, values = rng.integers(100, size=(2, 300_007)).astype(dtype)
    check(masked, x, rng.random(x.shape) < density, values)


def check_masks_in_runs(dtype):
    """Vectors that are empty, full and mixed, in each layout."""

    def assign(x, m, y):
        x[m] = y[m]

    rng = np.random.default_rng(0)
    mask = rng.random(1003) < np.repeat([0, 1, 0.5, 1, 0.02], 201)[:1003]
    x, y = rng.integers(100, size=(2, 1003, 3)).astype(dtype)
    for view in (lambda a: a.ravel()[:1003], lambda a: a.ravel()[1002::-1], lambda a: a[:, 1], lambda a: a):
        check(lambda x, m, y, view=view: assign(view(x), m, view(y)), x, mask, y)


def check_half_float_casts():
    for dtype in FLOATS[:2]:
        halves = np.arange(2**16, dtype=np.uint16).view(dtype)
        check(lambda x: x.astype(np.float64), halves)
        with np.errstate(invalid="ignore"):
            middles = (halves[:-1].astype(np.float64) + halves[1:].astype(np.float64)) / 2
        for wide in (np.float32, np.float64):
            exact = middles[np.abs(middles) < 1e38].astype(wide)
            near = np.concatenate([exact, np.nextafter(exact, wide(0)), np.nextafter(exact, wide(np.inf))])
            check(lambda x, dtype: x.astype(dtype), near, dtype)


def long_formula(x, y):
    return np.exp(x * 0.01 - y) + np.log(x + 1) ** 1.5


def check_long_formulas_on_short_rows():
    """Such rows are padded to a vector. An element's value must not depend on the length of its row."""
    jitted = ix.jit(long_formula, strict=True)
    for dtype in ("f2", "f4", "f8", ">f4"):
        x, y = (seq(3, 70) % 50).astype(dtype), (seq(70) % 3).astype(dtype)
        whole = check(jitted, x, y, ulps=16).result
        for length in (0, *range(17, 35), 69):
            assert jitted(x[:, :length], y[:length]).tobytes() == whole[:, :length].tobytes()
        for length in range(35):
            assert jitted(x[1, :length], y[:length]).tobytes() == whole[1, :length].tobytes()
