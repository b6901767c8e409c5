"""Code for CPUs other than this one: narrower and wider x86, and aarch64 under qemu-user."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from compare import check
from random_programs import as_writes, check_program
from shared_cases import (
    check_half_float_casts,
    check_large_masks,
    check_long_formulas_on_short_rows,
    check_masks_in_runs,
)
from workloads import WORKLOADS

from indexfuse.api import pipeline
from indexfuse.backends.cpu import target
from indexfuse.backends.cpu.entry import emit
from indexfuse.trace.recording import Request
from indexfuse.trace.tracer import trace

X86 = "x86_64-unknown-linux-gnu"
AVX512 = target.Target(X86, "znver4", "+avx2,+f16c,+avx512f,+avx512bw,+avx512vbmi2")
AARCH64 = target.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
NATIVE = Path(__file__).parents[2] / "src/indexfuse/runtime/native"


def _with_wide_vectors():
    """AVX-512's decisions, which LLVM then carries out with the vectors that this CPU has."""
    wide = target.Target(target.host().triple, target.host().cpu, target.host().features)
    vars(wide).update(vector_bytes=64, has_compress=True)
    return wide


@pytest.mark.skipif(platform.machine() != "x86_64" or not target.host().has_avx2, reason="needs AVX2")
@pytest.mark.parametrize(
    "chosen",
    [target.Target(X86, "x86-64", ""), target.Target(X86, "haswell", "+avx2,+f16c"), _with_wide_vectors()],
    ids=["sse2", "avx2", "wide"],
)
def test_other_x86_targets(chosen, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: chosen)
    check_half_float_casts()
    for dtype in ("u1", "f4", "f8"):
        check_large_masks(0.5, dtype)
        check_masks_in_runs(dtype)
    check_long_formulas_on_short_rows()
    assert sum(map(check_program, range(1000, 1040))) >= 38


def _emitted(function, args, chosen):
    traced = trace(function, args, {}, Request())
    return traced, emit(pipeline.schedule(traced.graph, "cpu"), len(traced.signature.params), chosen)


def test_workloads_compile_to_avx512():
    for name in ("mask_select", "mask_assign", "embedding_bag", "normalize_pixels", "bilinear_sample"):
        function, make_args = WORKLOADS[name]
        source = _emitted(function, make_args(np.random.default_rng(0)), AVX512)[1].source
        assert "%zmm" in AVX512.machine.emit_assembly(target.optimised(source, AVX512))


@pytest.fixture(scope="module")
def on_aarch64(tmp_path_factory):
    """Makes a function that writes its arguments run on an emulated aarch64."""
    compiler, emulator = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
    if not (compiler and emulator):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs gcc-aarch64-linux-gnu and qemu-user")
    folder = tmp_path_factory.mktemp("aarch64")
    sources = [
        Path(__file__).with_name("run_elsewhere.c"),
        *[NATIVE / f"{name}.c" for name in ("pool", "memory", "sort", "system_posix")],
    ]
    subprocess.run([compiler, "-O1", "-r", f"-I{NATIVE}", *sources, "-o", folder / "runtime.o"], check=True)

    def run(function, *args):
        traced, emitted = _emitted(function, args, AARCH64)
        (folder / "plan.o").write_bytes(target.object_code(emitted.source, AARCH64))
        subprocess.run([compiler, "-static", "runtime.o", "plan.o", "-lm", "-o", "plan"], cwd=folder, check=True)
        frame, addresses, buffers = np.zeros(emitted.frame.length, np.int64), [], []
        for param, value in traced.examples.items():
            if isinstance(value, np.ndarray):
                addresses.append(param.value.number)
                buffers.append(value.base)
                value = sum(map(len, buffers[:-1])) + value.ctypes.data - value.base.ctypes.data
            frame[param.value.number :].view(param.dtype.numpy)[0] = value
        counts = [len(frame), len(addresses), sum(map(len, buffers))]
        data = b"".join(part.tobytes() for part in (np.array(counts), frame, np.array(addresses, np.int64), *buffers))
        memory = subprocess.run([emulator, folder / "plan"], input=data, capture_output=True, check=True).stdout
        for buffer in buffers:
            buffer[:], memory = np.frombuffer(memory, np.uint8, len(buffer)), memory[len(buffer) :]

    return run


@pytest.mark.parametrize("first", [2000, 2020])
def test_random_programs_on_aarch64(on_aarch64, first):
    checked = 0
    for function, reference, args in filter(None, map(as_writes, range(first, first + 20))):
        check(lambda *a, f=function: on_aarch64(f, *a), *args, reference=reference, compiled=False)
        checked += 1
    assert checked >= 15
