"""The CPU that code is generated for, and LLVM's part in generating it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import count
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from indexfuse.runtime.cache import cached
from indexfuse.runtime.system import at_fork, c_functions

PROCEDURE = "procedure"  # starts the name of a function that is one
_LIBRARIES_PER_LINKER = 16
_MATHS = ("ceil", "cos", "exp2", "floor", "fmod", "pow", "rint", "sin", "tan", "trunc")  # what LLVM may call
C_FUNCTIONS = ("memcpy", "memmove", "memset", "ldexp", *_MATHS, *[f"{name}f" for name in _MATHS])
_BOUND = c_functions(C_FUNCTIONS)

# Any thread may hold llvmlite's lock, as the collector unloads code. A forked child would wait for it for ever.
_lock = llvm.ffi.lib._lock
at_fork(before=_lock.__enter__, in_parent=_lock.__exit__, in_child=_lock.__exit__)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def has_jit_link(self) -> bool:
        """Whether llvmlite has JITLink, which maps a library as one block. The other linker scatters its sections."""
        return "windows" not in self.triple

    @cached_property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512bw") else 32 if self._has("avx2") else 16

    @cached_property
    def has_float16(self) -> bool:
        return self._has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def has_avx2(self) -> bool:
        return self._has("avx2")

    @cached_property
    def least_masked_bytes(self) -> float:
        """The narrowest elements that can be loaded and stored under a mask."""
        return 1 if self._has("avx512bw") else 4 if self.has_avx2 else math.inf

    @cached_property
    def has_slow_masked_stores(self) -> bool:
        """Before AVX-512, AMD's take longer than a store for each lane."""
        return self.cpu.startswith("znver") and not self._has("avx512bw")

    @cached_property
    def has_compress(self) -> bool:
        return self._has("avx512vbmi2")

    @cached_property
    def has_byte_permutes(self) -> bool:
        """Whether bytes can be permuted across a whole 64-byte register."""
        return self._has("avx512vbmi2")

    @cached_property
    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        reloc, model = ("pic", "small") if self.has_jit_link else ("static", "large")  # large code reaches any address
        return target.create_target_machine(self.cpu, self.features, opt=2, reloc=reloc, codemodel=model)


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM lists none on Apple silicon, where the CPU's name implies them
        features = ""
    triple = llvm.get_process_triple()
    # With ELF objects LLVM still follows Windows' calling convention and probes the stack. COFF's have 32-bit offsets.
    return Target(f"{triple}-elf" if "windows" in triple else triple, llvm.get_host_cpu_name(), features)


@cache
def _passes() -> Any:
    """The few clean-up passes that the emitter's code needs. They are shared, as llvmlite never frees them."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _builder(target: Target) -> Any:
    return llvm.create_pass_builder(target.machine, llvm.create_pipeline_tuning_options(speed_level=2))


def optimised(source: str, target: Target) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())  # a context keeps every constant that it has seen
    module.triple, module.data_layout = target.triple, str(target.machine.target_data)
    _passes().run(module, _builder(target))
    if f"@{PROCEDURE}" in source:  # its variables are in memory, and its invariants in its loops, until LLVM moves them
        for function in (each for each in module.functions if each.name.startswith(PROCEDURE)):
            builder = _builder(target)
            builder.getFunctionPassManager().run(function, builder)
    return module


def object_code(source: str, target: Target) -> bytes:
    return bytes(target.machine.emit_object(optimised(source, target)))


def cached_object_code(key: str, target: Target, source: Callable[[], str] | None = None) -> bytes:
    """`source` must follow from the key. Without it, the key is the source."""
    return cached(f"{llvmlite.__version__}\n{target}\n{key}", lambda: object_code(source() if source else key, target))


@lru_cache(1)
def _linker(generation: int) -> Any:
    """A linker for a few libraries. It keeps 9 kB for each that it has loaded, until the last one is freed."""
    return llvm.create_lljit_compiler(host().machine, use_jit_link=host().has_jit_link)


_libraries = count()


def load(code: bytes, symbols: tuple[str, ...]) -> Any:
    """Maps symbols to their addresses, which stay valid for as long as the result lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in _BOUND.items():
        builder.import_symbol(name, address)
    for symbol in symbols:
        builder.export_symbol(symbol)
    number = next(_libraries)
    return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"indexfuse{number}")
