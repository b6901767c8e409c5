"""How every benchmark checks and times a contender."""

import os
import platform
import statistics
import tempfile
import time

import llvmlite.binding
import numpy as np

import indexfuse as ix

ROUNDS = 7
ROUND_SECONDS = 0.05
PAUSE_SECONDS = 0.01  # for the last contender's threads to stop spinning


def use_an_empty_cache():
    """Gives the folder, which lasts as long as the object."""
    folder = tempfile.TemporaryDirectory()
    os.environ["INDEXFUSE_CACHE_DIR"] = folder.name
    return folder


def result_of(function, args):
    """A function that returns nothing writes into its first argument."""
    result = function(*args)
    return args[0] if result is None else result


def assert_agree(actual, expected):
    """Sums may be taken in another order; all else is equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def _round(function, args, calls):
    time.sleep(PAUSE_SECONDS)
    function(*args)
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    return (time.perf_counter() - start) / calls


def seconds_per_call(*contenders):
    """For each (function, args), the median of several rounds. The contenders take turns, so noise hits all alike."""
    calls = [max(int(ROUND_SECONDS / _round(function, args, 2)), 1) for function, args in contenders]
    rounds = [[_round(*c, n) for c, n in zip(contenders, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def show_time(seconds):
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.2f} µs"


def machine():
    return (
        f"{llvmlite.binding.get_host_cpu_name()}, {ix.get_num_threads()} threads, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, llvmlite {llvmlite.__version__}"
    )
