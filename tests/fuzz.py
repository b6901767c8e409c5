"""Runs many random programs on every core, and prints each one that fails, shrunk. A crash or a hang is a failure."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).with_name("support")))

import cuda_simulator
from random_loop_programs import check_loop_program
from random_programs import check_program
from random_split_programs import check_split_program

BATCH = 250  # programs for one process
LONGEST = 12  # lines
HANG_SECONDS = 600
AGREED, REFUSED, FAILED = 1, 2, 3
PROCESSES = multiprocessing.get_context("spawn")


def _error_of(check, without):
    try:
        check(without=without)
    except Exception as error:
        return error
    return None


def shrunk(check, error):
    """The error of the shortest program that still fails in the same way."""
    without = set()
    for line in reversed(range(1, LONGEST)):
        shorter = _error_of(check, without | {line})
        if type(shorter) is type(error) and type(shorter.__cause__) is type(error.__cause__):
            without, error = without | {line}, shorter
    return error


def _work(options, seeds, outcomes):
    if options.torch:
        from random_torch_programs import check_torch_program
    if options.device == "cuda":
        cuda_simulator.start()  # unless there is a GPU
    faulthandler.enable()
    for position in range(list(outcomes).index(0), len(seeds)):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        seed, tester = seeds[position], check_torch_program if options.torch else check_program
        tester = check_split_program if options.split else check_loop_program if options.loops else tester
        # Extreme sizes compile again, which doubles the time.
        check = partial(tester, seed, extremes=seed % 4 == 0, device=options.device)
        try:
            outcomes[position] = AGREED if check() else REFUSED
        except Exception as error:
            outcomes[position] = FAILED
            print(f"\nSeed {seed} failed:", *traceback.format_exception(shrunk(check, error), limit=-3), flush=True)


def run_batch(options, seeds):
    outcomes = PROCESSES.RawArray("b", len(seeds))
    while 0 in outcomes:
        worker = PROCESSES.Process(target=_work, args=(options, seeds, outcomes))
        worker.start()
        worker.join()
        if 0 in outcomes:
            position = list(outcomes).index(0)
            outcomes[position] = FAILED
            print(f"\nSeed {seeds[position]} ended its process with status {worker.exitcode}", flush=True)
    return list(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=1_000_000, help="seed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--torch", action="store_true", help="PyTorch's rules, not NumPy's")
    parser.add_argument("--split", action="store_true", help="with Python steps, branches and loops; not strict")
    parser.add_argument("--loops", action="store_true", help="with loops over elements; not strict")
    options, outcomes = parser.parse_args(), []
    seeds = range(options.first, options.first + options.count)
    # The programs share a cache, so a plan that is taken for another fails too.
    with TemporaryDirectory() as os.environ["INDEXFUSE_CACHE_DIR"], ThreadPoolExecutor(os.cpu_count()) as threads:
        for batch in threads.map(partial(run_batch, options), [seeds[k:][:BATCH] for k in range(0, len(seeds), BATCH)]):
            outcomes += batch
            agreed, refused, failed = map(outcomes.count, (AGREED, REFUSED, FAILED))
            print(f"{len(outcomes)} programs: {agreed} agree, {refused} were refused, {failed} failed", flush=True)
    sys.exit(FAILED in outcomes)


if __name__ == "__main__":
    main()
