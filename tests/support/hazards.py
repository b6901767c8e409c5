"""Calls that would crash a kernel that left its arrays. `test_memory_safety.py` runs them in a process of their own."""

import contextlib
import ctypes
import itertools
import mmap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import workloads
from compare import assert_identical, check, note, seq
from numpy.lib.array_utils import byte_bounds
from random_programs import REFERENCE, Program, define, subject_source
from shared_cases import long_formula

import indexfuse as ix

EXTREMES = [-(2**63), 1 - 2**63, -(2**62), -(2**32), -(2**31) - 1, 2**31, 2**32, 2**61 + 1, 2**63 - 1]


def guarded(array, at_end=True):
    """A copy with the same strides, whose last or first byte touches a protected page."""
    if not isinstance(array, np.ndarray) or not array.size:
        return array
    (low, high), page = byte_bounds(array), mmap.PAGESIZE
    length = -(-(high - low) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for offset in (0, page + length):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0)
    offset = page + (length - high + low) * at_end + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    copy[...], copy.flags.writeable = array, array.flags.writeable
    return copy


def _outcome(function, args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*args)
    except (IndexError, ValueError, TypeError, OverflowError):
        return None


def random_programs(seeds):
    for seed in seeds:
        program = Program(seed)
        jitted, reference = (
            ix.jit(define(subject_source(program.source), {}), strict=True),
            define(program.source, REFERENCE),
        )
        for at_end, bad in ((True, False), (False, False), (True, True)):
            ours, theirs = (
                [guarded(arg, at_end) for arg in program.arguments(program.sizes, seed, bad_indices=bad)] for _ in "ab"
            )
            with note(program.source), contextlib.suppress(ix.TraceError):
                assert_identical(_outcome(jitted, ours), _outcome(reference, theirs))


def every_tail():
    """Vectors of every width, at each length that leaves another tail."""
    for dtype, function in itertools.product(
        ("u1", "f2", "f4", "f8"),
        (
            lambda x, i: (
                x[i] * x[0],
                x[:, ::2] + 1,
                x[:, ::-1] * 2,
                x.T[i % x.shape[1]],
                x[x > 3],
                x[0][i % x.shape[1]] + 1,
            ),
            lambda x, i: (x[i].sum(0, dtype="f8"), x.max(1), np.add.at(x, i, x[i] * 0), x.__setitem__(x > 9, 1)),
        ),
    ):
        jitted = ix.jit(function, strict=True)
        for length, at_end in itertools.product([*range(17, 131), 3], (True, False)):
            args = seq(5, length, dtype=dtype) % 13, np.arange(length) % 5
            assert_identical(jitted(*[guarded(arg, at_end) for arg in args]), function(*args))
    padded = ix.jit(long_formula, strict=True)
    for dtype, length, at_end in itertools.product(("f4", "f8"), range(1, 34), (True, False)):
        x = seq(length, dtype=dtype) % 13
        assert_identical(padded(guarded(x, at_end), guarded(x, at_end)), padded(x, x))
    lookup = ix.jit(workloads.lookup_table, strict=True)
    for size in (1, 63, 65, 200, 256):
        args = seq(size, dtype="u1"), (np.arange(333) % size).astype("u1")
        assert_identical(lookup(*map(guarded, args)), args[0][args[1]])


def extreme_indices():
    x = guarded(seq(40, 20))
    uses = [
        lambda x, i: x[i],
        lambda x, i: x[i, i] * 2,
        lambda x, i: x[i].sum(0),
        lambda x, i: x.__setitem__((..., i), 0),
        lambda x, i: np.add.at(x, i, x[0].copy()),
        lambda x, i: np.take_along_axis(x[0], i, 0),
    ]
    for use in map(ix.jit(strict=True), uses):
        for value, position in itertools.product([*EXTREMES, 2**63, 2**64 - 1], (0, 37, 99)):
            index = np.zeros(100, np.uint64 if value >= 2**63 else np.int64)
            index[position] = value
            if value == 2**64 - 1:  # NumPy wraps it to -1, and so do we
                check(use, seq(40, 20), index)
            else:
                assert _outcome(lambda *args, use=use: [use(*args)], (x, guarded(index))) is None
    assert_identical(x, seq(40, 20))

    def sliced(x, *bounds):
        x[slice(*bounds)] += 1
        return x[slice(*bounds), slice(*bounds)] * 2

    jitted = ix.jit(sliced, strict=True)
    for bounds in itertools.product([*EXTREMES, -1, 3], repeat=3):
        assert_identical(jitted(guarded(seq(40, 20)), *bounds), sliced(seq(40, 20), *bounds))
    for bounds in itertools.product([np.uint64(2**64 - 1), np.uint64(2)], repeat=3):
        assert_identical(jitted(guarded(seq(40, 20)), *bounds), sliced(seq(40, 20), *bounds))


def sorts_and_segments():
    """At the sizes where the sort starts to use threads, and where a segment's window meets the array's ends."""

    def program(keys, counts):
        sums = np.add.reduceat(keys, np.cumsum(counts) - counts)
        return np.sort(keys), np.lexsort((keys, keys >> 40)), sums, np.repeat(sums, counts), keys.argmax()

    jitted, rng = ix.jit(program, strict=True), np.random.default_rng(0)
    for size, at_end in itertools.product((3, 17, 257, 4097, 65_536, 70_001), (False, True)):
        keys = rng.integers(2**62, size=size) >> rng.integers(63, size=size)
        args = keys, np.array([1, size - 2, 1])[:: 1 if at_end else -1].copy()
        assert_identical(jitted(*[guarded(arg, at_end) for arg in args]), program(*args))


def racing_writer(calls):
    """Another thread keeps changing the indices and the mask. Any answer or error will do, but no other memory."""
    n = 60_000
    x, rows, index, mask = map(guarded, (seq(n), seq(50, 20), np.zeros(n, int), np.zeros(n, bool)))
    is_over = threading.Event()

    def write():
        for turn in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            mask[:] = turn % 2
            index[turn % 7 :: 1009] = EXTREMES[turn % len(EXTREMES)]
            index[:] = turn % 50

    uses = [
        lambda: x[index] * 2,
        lambda: rows[index].sum(1),
        lambda: x.__setitem__(index, 1),
        lambda: np.add.at(rows, index, 0),
        lambda: x[mask],
        lambda: x.__setitem__(mask, x[::-1][mask]),
        lambda: x[np.nonzero(mask)[0]].cumsum(),
        lambda: rows[index[mask]],
        lambda: np.bincount(index % 50),
        lambda: np.bincount(np.minimum(np.abs(index) >> 1, 5 * n)),
        lambda: np.repeat(x, mask),
        lambda: np.argsort(index),
        lambda: np.unique(index, True, True, True),
        lambda: np.add.reduceat(x, index[:20]),
        lambda: np.repeat(index, index & 3),
        lambda: np.searchsorted(index, x),
    ]
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for use in map(ix.jit(strict=True), uses):
                for _ in range(calls):
                    _outcome(use, ())
        finally:
            is_over.set()
        writer.result()


def many_callers():
    """The pool and the allocator, shared by callers that fail, change the thread count and free large results."""
    jitted, x = ix.jit(lambda x, i: x[i][x[i] > 2] + 1, strict=True), seq(1000)

    def call(k):
        ix.set_num_threads(1 + k % 4)
        index = np.arange(50_000 * (1 + k % 5)) % 1000
        index[-1] = 5000 * (k % 7 == 0)
        assert_identical(_outcome(jitted, (x, index)), _outcome(jitted.__wrapped__, (x, index)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, range(120)))
    list(map(call, range(40)))
