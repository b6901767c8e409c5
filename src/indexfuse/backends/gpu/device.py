"""What the plan runner needs from a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from indexfuse.backends.gpu.exclusion import DeviceLock
from indexfuse.backends.gpu.shader import Shader
from indexfuse.ir.dtypes import DType
from indexfuse.ir.expr import Expr
from indexfuse.ir.kernel import Buffer

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

# Every shader's uniforms start with these words: zero, the thread count, the dispatch's number in its call,
# and the one thread that may report a failure, or NONE.
HEADER_WORDS = 4
NONE = 2**32 - 1
# The status of a call: the first dispatch that failed, or NONE; its lowest failing thread; and from one such thread,
# the site and two 64-bit numbers.
STATUS = np.dtype([("dispatch", "u4"), ("thread", "u4"), ("site", "u4"), ("first", "i8"), ("second", "i8")])


@dataclass(frozen=True)
class Limits:
    """By default WebGPU's, which every device meets."""

    page_bytes: int = 128 << 20  # of one binding; a power of two
    buffers: int = 8  # bindings of one shader
    textures: int = 16
    texture_side: int = 2048
    workgroups: int = 65535  # along one dimension
    int64: bool = False  # without it, 64-bit division is a loop
    float64: bool = False  # needs int64 too


@dataclass(eq=False)
class Memory:
    """A buffer, in as many pages as bindings require, or a texture."""

    nbytes: int
    parts: list[Any] = field(default_factory=list)  # the device's own objects
    layout: str = "buffer"
    shape: tuple[int, ...] = ()  # of a texture's array
    dtype: DType | None = None
    address: int = 0  # where the host's description of an ix.Array has it start
    writes: int = 0  # calls that wrote it


class Slot(NamedTuple):
    """How one Memory is bound to a shader."""

    layout: str
    pages: int


@dataclass(frozen=True)
class Bindings:
    slots: tuple[Slot, ...]
    slot_of: dict[Buffer, int]
    uniforms: dict[Expr, int]  # the word at which each starts
    uniform_words: int
    reports: bool  # it has checks, or runs only if no earlier one has failed; the status is bound last
    after_commit: bool


class Device(Protocol):
    """Work is recorded, and starts at `submit`. A `write` takes effect before all that is recorded."""

    limits: Limits
    lock: DeviceLock

    def allocate(self, nbytes: int) -> Memory: ...
    def allocate_texture(self, extent: tuple[int, int, int], itemsize: int) -> Memory: ...
    def write(self, memory: Memory, data: Bytes) -> None: ...
    def copy(self, source: Memory, target: Memory, offset: int) -> None: ...
    def compile(self, shader: Shader, bindings: Bindings) -> Any: ...
    def dispatch(self, pipeline: Any, memories: Sequence[Memory], uniforms: bytes, threads: int) -> None: ...
    def submit(self, reads: Sequence[tuple[Memory, int, int]] = ()) -> list[Bytes]:
        """Waits only if there are ranges (memory, offset, length) to read."""
        ...

    def discard(self) -> None: ...
