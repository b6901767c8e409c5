"""Times the workloads beside NumPy, and prints a Markdown table.

python benchmarks/against_numpy.py [WORKLOAD ...]
"""

import argparse
import statistics
import time

import numpy as np
from timing import assert_agree, machine, result_of, seconds_per_call, show_time, use_an_empty_cache
from workloads import WORKLOADS

import indexfuse as ix


def measure(name):
    function, make_args = WORKLOADS[name]
    jitted = ix.jit(function)
    theirs, ours = make_args(np.random.default_rng(0)), make_args(np.random.default_rng(0))
    start = time.perf_counter()
    actual = result_of(jitted, ours)
    first_call = time.perf_counter() - start
    assert_agree(actual, result_of(function, theirs))
    del actual
    return *seconds_per_call((function, theirs), (jitted, ours)), first_call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    print(machine(), "\n\n| Workload | NumPy | indexfuse | Speed-up | First call |\n|---|--:|--:|--:|--:|")
    ratios, first_calls = [], []
    for name in parser.parse_args().workloads:
        theirs, ours, first_call = measure(name)
        ratios.append(theirs / ours)
        first_calls.append(first_call)
        cells = (name, show_time(theirs), show_time(ours), f"{theirs / ours:.1f}x", f"{first_call * 1e3:.0f} ms")
        print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x, "
        f"median first call {statistics.median(first_calls) * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    with use_an_empty_cache():
        main()
