"""Compiled code on disk, and the warning about compiling again and again."""

import inspect
import subprocess
import sys
import warnings

import numpy as np
import pytest
from compare import check, seq

import indexfuse as ix
from indexfuse.backends.cpu import cache


@pytest.fixture
def generated(monkeypatch, tmp_path):
    """With an empty cache, lists the sources that reach LLVM."""
    sources, object_code = [], cache.object_code
    monkeypatch.setenv("INDEXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        cache, "object_code", lambda source, target: sources.append(source) or object_code(source, target)
    )
    return sources


def test_a_second_process_generates_no_code(generated):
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
    assert len(generated) == 2 and cache.folder().stat().st_mode & 0o077 == 0


def test_a_cache_that_cannot_be_written_is_only_a_miss(generated):
    cache.folder().write_text("a file where the folder would be")
    check(lambda x: x + 1, seq(3))
    assert len(generated) == 1


def test_repeated_recompiling_warns_once_and_names_the_line():
    @ix.jit
    def repeated(x, n):
        for _ in range(n):
            x = x + 1
        return x

    with pytest.warns(RuntimeWarning, match=r"(?s)repeated keeps being compiled.*for _ in range\(n\)") as caught:
        for n in range(25):
            repeated(seq(2), n)
    assert len(caught) == 1


def test_new_dtypes_and_ranks_do_not_warn():
    jitted = ix.jit(lambda x: x + x)
    with warnings.catch_warnings(action="error"):
        for dtype in "bhilfd":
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
