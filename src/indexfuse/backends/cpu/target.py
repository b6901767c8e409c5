"""The CPU that code is generated for, and LLVM's part in generating it."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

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
    def has_compress(self) -> bool:
        return self._has("avx512vbmi2")

    @cached_property
    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, reloc="pic", codemodel="small")


@cache
def host() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def optimised(source: str, target: Target) -> Any:
    """The emitter has already vectorised and hoisted, so a few clean-up passes are enough."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(target.machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target.machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return module


def object_code(source: str, target: Target) -> bytes:
    return bytes(target.machine.emit_object(optimised(source, target)))


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(host().machine)


_libraries = count()


def load(code: bytes, symbols: tuple[str, ...]) -> Any:
    """Maps symbols to their addresses, which stay valid for as long as the result lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"indexfuse{next(_libraries)}")
