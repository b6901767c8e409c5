"""Dispatches one Shader on whatever memory its buffers have in this call."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexfuse._errors import DeviceError
from indexfuse.backends.gpu.addressing import addressed
from indexfuse.backends.gpu.device import HEADER_WORDS, Bindings, Device, Limits, Memory, Slot
from indexfuse.backends.gpu.narrowing import limits, narrowed
from indexfuse.backends.gpu.shader import MAX_ITERATIONS, Shader, iterations
from indexfuse.backends.host import Known, evaluator
from indexfuse.ir.dtypes import DType
from indexfuse.ir.expr import extent, find
from indexfuse.ir.kernel import Buffer

MAX_ELEMENTS = 2**31 - 2**16  # leaves room for the threads that fill up the last workgroup


@dataclass(frozen=True)
class Compiled:
    pipeline: Any
    reports: bool
    _evaluate: Callable[[Known], tuple[Any, ...]]
    _types: list[DType]

    def uniforms(self, known: Known, header: tuple[int, int]) -> tuple[int, bytes]:
        """The number of threads, and all the words."""
        threads, *values = self._evaluate(known)
        largest = max([threads, *values[len(self._types) :]])
        if largest > MAX_ELEMENTS:
            raise DeviceError(f"An operation spans {largest:,} elements, and a GPU takes under 2**31. Split the call.")
        return threads, struct.pack("4I", 0, threads, *header) + b"".join(map(_words, values, self._types))


def _words(value: Any, dtype: DType) -> bytes:
    if dtype.kind == "f":
        data: bytes = np.array(value, dtype.numpy).tobytes()
        return data.ljust(4, b"\0")
    size = max(dtype.itemsize, 4)
    return (int(value) % (1 << 8 * size)).to_bytes(size, "little")


def compile_shader(
    device: Device, shader: Shader, slot_of: dict[Buffer, int], slots: tuple[Slot, ...], guarded: bool
) -> Compiled:
    """A `guarded` shader does nothing if a check of its call has failed."""
    layouts = {buffer: slots[slot].layout for buffer, slot in slot_of.items() if slots[slot].layout != "buffer"}
    shader = addressed(shader, layouts)
    if iterations(shader) > MAX_ITERATIONS:
        raise DeviceError("One kernel has too many 64-bit divisions or float remainders for a GPU. Split the function.")
    final = narrowed(shader)
    uniforms, word = {}, HEADER_WORDS
    for uniform in find((*final.grid, *final.exprs()), "uniform"):
        uniforms[uniform], word = word, word + max(uniform.dtype.itemsize // 4, 1)
    reports = guarded or bool(find(final.exprs(), "require"))
    pipeline = device.compile(final, Bindings(slots, slot_of, uniforms, word, reports, guarded))
    evaluate = evaluator([extent(shader.grid[0]), *[uniform.value for uniform in uniforms], *limits(shader)])
    return Compiled(pipeline, reports, evaluate, [uniform.dtype for uniform in uniforms])


def pages_of(memory: Memory, within: Limits) -> int:
    return max(-(-memory.nbytes // within.page_bytes), 1) if memory.layout == "buffer" else 0


def share_bindings(device: Device, memories: list[Memory], written: set[Memory]) -> dict[Memory, tuple[Memory, int]]:
    """If there are too many bindings, copies the smallest inputs side by side. Gives their new places."""
    excess = sum(pages_of(memory, device.limits) for memory in memories) + 1 - device.limits.buffers  # 1: the status
    if excess <= 0:
        return {}
    inputs = [memory for memory in memories if memory not in written and pages_of(memory, device.limits) == 1]
    groups: list[list[Memory]] = [[]]
    for memory in sorted(inputs, key=lambda memory: memory.nbytes):
        if excess <= 0:
            break
        if sum(map(_aligned, [*groups[-1], memory])) > device.limits.page_bytes:
            groups.append([])
        excess -= bool(groups[-1])
        groups[-1].append(memory)
    if excess > 0:
        room = (device.limits.buffers - 1) * device.limits.page_bytes >> 20
        raise DeviceError(f"One kernel uses more memory than this device can bind, about {room} MiB. Split the call.")
    moved = {}
    for group in groups:
        shared, offset = device.allocate(sum(map(_aligned, group))), 0
        for memory in group:
            device.copy(memory, shared, offset)
            moved[memory], offset = (shared, offset), offset + _aligned(memory)
    return moved


def _aligned(memory: Memory) -> int:
    return -(-memory.nbytes // 16) * 16
