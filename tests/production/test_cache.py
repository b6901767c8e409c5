"""Compiled code on disk, and the warning about compiling again and again."""

import ctypes
import inspect
import itertools
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from compare import check, output_of_python, seq

import indexfuse as ix
from indexfuse.backends.cpu import program as cpu_program
from indexfuse.backends.cpu import target
from indexfuse.runtime import cache


@pytest.fixture
def generated(monkeypatch, tmp_path):
    """With an empty cache, lists the sources that reach LLVM."""
    sources, object_code = [], target.object_code
    monkeypatch.setenv("INDEXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(target, "object_code", lambda source, cpu: sources.append(source) or object_code(source, cpu))
    return sources


def test_a_second_process_generates_no_code(generated, monkeypatch):
    monkeypatch.setattr(cpu_program, "emit", None)
    program = "lambda x, i: np.exp(x[i] * x[0]).sum(1)[i > 0]"
    code = f"import numpy as np, indexfuse as ix; ix.jit({program})(np.ones((30, 40)), np.arange(3))"
    subprocess.run([sys.executable, "-c", code], check=True)
    check(eval(program), np.zeros((50, 20)), np.arange(7))
    assert not generated
    command = [sys.executable, "-m", "indexfuse", "cache", "clear"]
    (cache.folder() / "notes.txt").write_text("not ours")
    assert "Removed 1 " in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert [path.name for path in cache.folder().iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?", lambda data: b""])
def test_a_damaged_entry_is_replaced(generated, damage):
    check(lambda x: x + 1, seq(3))
    [entry] = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        check(lambda x: x + 1, seq(3))
    assert len(generated) == 2


@pytest.mark.parametrize(
    "make", [lambda path: os.mkfifo(path), os.mkdir, lambda path: path.touch(0o600) or os.truncate(path, 1 << 36)]
)
@pytest.mark.posix
def test_something_else_in_the_place_of_an_entry(generated, make):
    check(lambda x: x + 1, seq(3))
    [entry] = cache.entries()
    entry.unlink(), make(entry)
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 2 and cache.clear() <= 1


def test_a_cache_that_cannot_be_written_is_only_a_miss(generated):
    cache.folder().write_text("a file where the folder would be")
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 1


@pytest.mark.posix
def test_a_full_disk_and_a_kill_in_mid_write_leave_nothing_that_is_used(generated):
    code = """
import resource, signal, numpy as np, indexfuse as ix
signal.signal(signal.SIGXFSZ, signal.{})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0)), resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(ix.jit(lambda x: x + 1)(np.ones(1, "f4")))
"""
    assert output_of_python(code.format("SIG_IGN")) == "[2.]\n" and not list(cache.folder().iterdir())
    assert subprocess.run([sys.executable, "-c", code.format("SIG_DFL")]).returncode == -signal.SIGXFSZ
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 1 and cache.clear() == 2 and not list(cache.folder().iterdir())


def test_processes_write_and_trim_at_once(generated):
    code = """
import numpy as np, indexfuse as ix
from indexfuse.runtime import cache
cache.MAX_BYTES, cache._BYTES_BETWEEN_TRIMS = 8000, 1
print([int(ix.jit(eval(f"lambda x: x + {k % 12}"))(np.zeros(1))[0]) for k in range(36)])
"""
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(output_of_python, [code] * 3)) == {f"{[*range(12)] * 3}\n"}
    sizes = [entry.stat().st_size for entry in cache.entries()]
    assert sum(sizes) <= 8000 + 3 * max(sizes) and len(sizes) < 12


def test_each_cpu_has_entries_of_its_own(generated):
    source, here = "define i32 @f() {\n ret i32 0\n}", target.host()
    for each in [here, replace(here, cpu="generic"), replace(here, features="")] * 2:
        target.cached_object_code(source, each)
    assert len(generated) == len(cache.entries()) == 3


def test_another_version_of_the_compiler_has_entries_of_its_own(generated, monkeypatch):
    check(lambda x: x + 1, seq(3))
    monkeypatch.setattr(cpu_program, "_GENERATOR", "another")
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 2


@pytest.mark.parametrize(
    "functions",
    [
        (lambda x, i: x * 0.0, lambda x, i: x * -0.0),
        (lambda x, i: x[i], lambda x, i: np.bincount(i)),
        (lambda x, i: x - x[::-1], lambda x, i: x[::-1] - x),
        (lambda x, i: (x[x > 1], x[x > 2] * 2), lambda x, i: (x[x > 2], x[x > 1] * 2)),
        (lambda x, i: x.max(), lambda x, i: x.min()),
    ],
)
def test_programs_that_are_nearly_alike_do_not_share_an_entry(generated, functions):
    for function, dtype in itertools.product(functions * 2, ("<f4", ">f4")):
        check(function, seq(5, dtype=dtype), np.array([0, -1]))
    assert len(generated) == len(set(generated)) >= 4


def test_programs_that_differ_in_names_and_library_calls_share_one(generated):
    matrix = np.eye(9) * 2 + seq(9, 9, dtype="f8") / 1000
    check(lambda x: np.linalg.inv(x), matrix)
    check(lambda y: np.linalg.pinv(y), matrix)
    check(lambda z: np.linalg.inv(z), matrix)
    assert 1 <= len(generated) <= 2


def test_an_entry_is_not_run_under_another_name(generated):
    check(lambda x: x + 1, seq(3))
    [first] = cache.entries()
    check(lambda x: x + 2, seq(3))
    [second] = set(cache.entries()) - {first}
    second.write_bytes(first.read_bytes())
    check(lambda x: x + 2, seq(3))
    assert len(generated) == 3


@pytest.mark.posix
def test_an_entry_is_not_run_if_others_could_have_written_it(generated, monkeypatch):
    check(lambda x: x + 1, seq(3))
    [entry] = cache.entries()
    assert entry.stat().st_mode & 0o077 == cache.folder().stat().st_mode & 0o077 == 0
    entry.chmod(0o666)
    check(lambda x: x + 1, seq(3))
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 3


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_an_entry_is_not_run_if_its_access_list_lets_everyone_write(generated):
    for _ in range(2):
        check(lambda x: x + 1, seq(3))
    [entry], security, open_to_all = cache.entries(), ctypes.windll.advapi32, ctypes.c_void_p()
    parse, access_list = security.ConvertStringSecurityDescriptorToSecurityDescriptorW, 4
    assert len(generated) == 1 and parse("D:(A;;FA;;;WD)", 1, ctypes.byref(open_to_all), None)
    assert security.SetFileSecurityW(str(entry), access_list, open_to_all)
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 2


def test_repeated_recompiling_warns_once_and_names_the_line():
    @ix.jit
    def repeated(x, n):
        return x + len(str(n))

    with pytest.warns(RuntimeWarning, match=r"(?s)repeated keeps being compiled.*len\(str\(n\)\)") as caught:
        for n in range(25):
            repeated(seq(2), n)
    assert len(caught) == 1


def test_new_dtypes_and_ranks_do_not_warn():
    jitted = ix.jit(lambda x: x + x)
    with warnings.catch_warnings(action="error"):
        for dtype in "bhiqfd":
            for rank in range(3):
                jitted(np.ones((20,) * rank, dtype))
    assert jitted.cache_info().compiles == 18


def test_a_jitted_function_looks_like_the_original_and_is_inlined():
    def scale(x: np.ndarray, by: float = 2.0) -> np.ndarray:
        """Scales."""
        return x * by

    jitted = ix.jit(scale)
    assert (jitted.__name__, jitted.__doc__, inspect.signature(jitted)) == (
        "scale",
        "Scales.",
        inspect.signature(scale),
    )
    assert len(ix.jit(lambda x: jitted(jitted(x), by=3.0)).explain(seq(3)).kernels) == 1
    assert jitted.cache_info().compiles == 0
