"""Threads, processes, signals and the end of the interpreter."""

import multiprocessing
import os
import signal
import sysconfig
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from compare import output_of_python, seq

import indexfuse as ix

PRELUDE = """
import os, signal, sys, threading, time, numpy as np, indexfuse as ix
x, i = np.arange(1000.0), np.arange(1_000_000) % 1000
def fresh(k):
    return ix.jit(eval(f"lambda x, i: np.exp(x[i] * 0) * {k}"))
def forever(work):
    started = threading.Event()
    def loop():
        for k in range(1 << 60):
            work(k), started.set()
    threading.Thread(target=loop, daemon=True).start()
    started.wait()
"""


@ix.jit
def shifted(x, i):
    return x[i] + 1


def is_right(k):
    x, i = seq(1000, dtype=["f4", "f8", "i4"][k % 3]), np.arange(200_000) % 1000
    return np.array_equal(shifted(x, i), x[i] + 1)


def test_threads_compile_and_call_at_once():
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_right, range(60)))
    assert shifted.cache_info().compiles == 3


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_threads_may_write_one_array_through_disjoint_masks(dtype):
    @ix.jit
    def count(x, mask):
        x[mask] += 1

    x, mask = np.zeros(300_000, dtype), np.random.default_rng(0).random(300_000) < 0.5
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda own: [count(x, own) for _ in range(200)], [mask, ~mask]))
    assert (x == 200).all()


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    assert output_of_python(PRELUDE + "fresh(1)(x, i)\nprint(sys._is_gil_enabled())") == "False\n"


def test_threads_replace_what_a_call_captures():
    """Each replacement frees an array that a call may be about to read."""
    code = """
def closed_over():
    cell = np.ones(4)
    def replace(k):
        nonlocal cell
        global named
        cell, named, listed[:], keyed["key"] = np.ones(4), np.ones(4), [np.ones(4)], np.ones(4)
    return replace, ix.jit(lambda: cell + named + listed[0] + keyed["key"], strict=True)
listed, keyed, (replace, total) = [], {}, closed_over()
replace(0), total()
forever(replace)
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(3) as pool:
    print(set(pool.map(lambda _: sum(int(total()[0]) for _ in range(30_000)), range(3))), total.cache_info())
"""
    assert output_of_python(PRELUDE + code, timeout=120) == "{120000} CacheInfo(compiles=1, hits=90000)\n"


def test_threads_split_explain_and_run_eagerly_at_once():
    def split(x, seen):
        y = np.exp(x * 0) + x
        seen.append(len(y))
        return y * 2 + 1

    jitted, together = ix.jit(split, strict=False), threading.Barrier(4)

    def work(k):
        x, seen = seq(5, dtype=["f4", "f8"][k % 2]), []
        together.wait()
        for _ in range(5):
            with np.errstate(all=["warn", "raise"][k // 2]):
                assert np.array_equal(jitted(x, seen), x * 2 + 3)
            assert len(ix.jit(lambda x: x[::-1] * k).explain(x).kernels) == 1
            assert np.array_equal((ix.asarray(x)[1:] - k).numpy(), x[1:] - k)
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[5] * 5] * 4


def test_each_thread_gets_its_own_error():
    jitted, together = ix.jit(lambda x, i: x[i] + x[i + 1]), threading.Barrier(4)

    def fail(k):
        together.wait()
        for _ in range(20):
            with pytest.raises(IndexError, match=f"index {100 + k} is"):
                jitted(seq(9), np.append(np.zeros(200_000, int), 100 + k))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fail, range(4)))


def test_workers_round_as_the_caller_does():
    import torch

    halve, tiny = ix.jit(lambda x: x * 0.5), np.full(2_000_000, 1e-39, "f4")
    for flushes in (True, False):
        torch.set_flush_denormal(flushes)
        halves = [halve(tiny) for _ in range(5)]
        torch.set_flush_denormal(False)
        assert [np.count_nonzero(half) for half in halves] == [0 if flushes else len(tiny)] * 5


def test_spawned_processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(shifted, seq(3), np.array([2])).result().tolist() == [4]


@pytest.mark.posix
def test_forking_while_other_threads_compile_and_call():
    code = """
import warnings
warnings.filterwarnings("ignore", ".* is multi-threaded")  # from Python 3.12
warm = fresh(1)
forever(lambda k: warm(x, i)), forever(lambda k: fresh(k)(x, i))
for k in range(8):
    time.sleep(0.01 * k)
    if not os.fork():
        signal.alarm(60)
        os._exit(int(warm(x, i).sum() + fresh(-k)(x, i).sum() != (1 - k) * len(i)))
    print(os.wait()[1], end="")
"""
    assert output_of_python(PRELUDE + code, timeout=120) == "0" * 8


@pytest.mark.parametrize("work", ["warm(x, i)", "fresh(k)(x, i)"])
def test_exiting_while_other_threads_work(work):
    code = f"warm = fresh(1)\nfor _ in range(2): forever(lambda k: {work})\ntime.sleep({{}})\nprint('done')"
    for delay in (0.003, 0.011, 0.027):
        assert output_of_python(PRELUDE + code.format(delay), timeout=120) == "done\n"


@pytest.mark.posix
def test_ctrl_c_at_any_moment_leaves_the_function_usable():
    code = """
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
sys.unraisablehook = lambda dropped: signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)  # as Python does in a finaliser
fresh(0)(x, i)
for k in range(25):
    jitted = fresh(k)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + 0.002 * k)
        while True:
            jitted(x, i)
    except KeyboardInterrupt:
        other = threading.Thread(target=lambda: print(int(jitted(x, i).mean()), end=" "))
        other.start(), other.join()
"""
    assert output_of_python(PRELUDE + code, timeout=120).split() == list(map(str, range(25)))


@pytest.mark.linux
def test_our_threads_take_no_signals_and_follow_the_limit():
    code = """
def status(field):
    tasks = [f"/proc/self/task/{task}/status" for task in set(os.listdir("/proc/self/task")) - others]
    return [line.split()[1] for task in tasks for line in open(task) if line.startswith(field)]
import threadpoolctl
with threadpoolctl.threadpool_limits(4): pass
others, cores = set(os.listdir("/proc/self/task")), os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(cores)])
fresh(1)(x, i)
print(ix.get_num_threads(), len(status("SigBlk")))
os.sched_setaffinity(0, cores)
print(ix.get_num_threads() == len(cores))
ix.set_num_threads(3)
fresh(1)(x, i)
print([int(mask, 16) >> signal.SIGINT - 1 & 1 for mask in status("SigBlk")])
"""
    assert output_of_python(PRELUDE + code, timeout=120) == "1 0\nTrue\n[1, 1]\n"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_threadpoolctl_limits_the_threads():
    before = ix.get_num_threads()
    for options in ({"limits": 5}, {"limits": 5, "user_api": "indexfuse"}):
        with threadpoolctl.threadpool_limits(**options):
            assert ix.get_num_threads() == 5
        assert ix.get_num_threads() == before
    [ours] = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "indexfuse"]
    assert (ours["num_threads"], ours["version"]) == (before, ix.__version__)


def test_the_thread_count_can_come_from_the_environment():
    code = "import indexfuse; print(indexfuse.get_num_threads())"
    assert output_of_python(code, env=os.environ | {"INDEXFUSE_NUM_THREADS": "5"}) == "5\n"
