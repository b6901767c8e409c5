"""`ix.jit` on other libraries' functions, unchanged: whether it agrees with the plain call, and how much faster it is.

python benchmarks/on_libraries.py [--sizes N ...] [--report] [--cache FOLDER] [PART_OF_A_NAME ...]
"""

import argparse
import copy
import dataclasses
import os
import statistics
import tempfile
import time
import warnings
from pkgutil import resolve_name

import numpy as np
from library_functions import FUNCTIONS, Call

import indexfuse as ix

SIZES = (1_000, 30_000, 1_000_000)
ROUNDS = 3  # the two take turns, so that a busy moment does not fall on one alone


def leaves(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def agrees(ours, theirs):
    """In type, shape and dtype, and in value as far as another order of sums allows."""
    for a, b in zip(leaves(ours), leaves(theirs), strict=True):
        x, y = np.asarray(a), np.asarray(b)
        if type(a) is not type(b) or (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        is_float = y.dtype.kind in "fc"
        tolerance = np.finfo(y.dtype).eps ** 0.5 if is_float else 0
        scale = np.abs(y[np.isfinite(y)]).max(initial=0) if is_float else 0
        if not (np.allclose(x, y, tolerance, tolerance * scale, True) if is_float else np.array_equal(x, y)):
            return False
    return True


def least_seconds(function, call, budget):
    samples, end = [], time.perf_counter() + budget
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        function(*call.args, **call.kwargs)
        samples.append(time.perf_counter() - start)
    return min(samples)


def measure(name, size, budget):
    """Whether they agree, the speed-up, the seconds that the first call adds, and the jitted function."""
    made, plain = FUNCTIONS[name](np.random.default_rng(0), size), resolve_name(name)
    call, jitted = made if isinstance(made, Call) else Call(made, {}), ix.jit(plain)
    ours, theirs = copy.deepcopy(call), copy.deepcopy(call)
    expected, start = plain(*theirs.args, **theirs.kwargs), time.perf_counter()
    first = jitted(*ours.args, **ours.kwargs)
    first_seconds = time.perf_counter() - start
    arrays = [[leaf for leaf in leaves(each.args) if isinstance(leaf, np.ndarray)] for each in (ours, theirs)]
    is_right = agrees(first, expected) and agrees(*arrays) and agrees(jitted(*call.args, **call.kwargs), expected)
    rounds = [[least_seconds(function, call, budget) for function in (plain, jitted)] for _ in range(ROUNDS)]
    plain_seconds, our_seconds = map(min, zip(*rounds, strict=True))
    return is_right, plain_seconds / our_seconds, first_seconds - plain_seconds, jitted


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--budget", type=float, default=0.02, help="seconds for each turn")
    parser.add_argument("--report", action="store_true", help="print what stayed in Python")
    parser.add_argument("--cache", help="a disk cache to keep, so that a second run shows what a later process takes")
    options, rows = parser.parse_intermixed_args(), []
    warnings.simplefilter("ignore")
    print(f"| Function | {' | '.join(f'{size:,}' for size in options.sizes)} | First call | Whole |")
    for name in FUNCTIONS:
        if not options.parts or any(part in name for part in options.parts):
            with tempfile.TemporaryDirectory() as empty:
                os.environ["INDEXFUSE_CACHE_DIR"] = options.cache or empty
                rights, gains, firsts, (*_, jitted) = zip(
                    *[measure(name, n, options.budget) for n in options.sizes], strict=True
                )
            rows.append((all(rights), gains, max(firsts)))
            cells = [
                f"`{name}`",
                *[f"{gain:.2f}" for gain in gains],
                f"{max(firsts):.2f} s",
                "yes" * jitted.report().whole,
            ]
            print(f"| {' | '.join(cells)} |{'' if all(rights) else ' WRONG'}", flush=True)
            if options.report:
                print(jitted.report())
    rights, gains, firsts = zip(*rows, strict=True)
    by_size, every = list(zip(*gains, strict=True)), [gain for row in gains for gain in row]
    print(f"{sum(rights)} of {len(rows)} agree. Geometric mean {statistics.geometric_mean(every):.2f}", end=" ")
    print(f"({', '.join(f'{statistics.geometric_mean(column):.2f}' for column in by_size)} by size).")
    print(f"Lowest {min(every):.2f}; {sum(gain < 0.9 for gain in every)} of {len(every)} are under 0.9.")
    print(f"A first call adds {statistics.median(firsts):.3f} s at the median, and {max(firsts):.2f} s at most.")


if __name__ == "__main__":
    main()
