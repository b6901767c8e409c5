"""`f.explain`: the graph, the kernels and the temporaries of a call."""

import math
from dataclasses import dataclass, field
from typing import Any

from indexfuse import _pipeline
from indexfuse.backends.cpu import target
from indexfuse.backends.cpu.entry import emit
from indexfuse.backends.cpu.nest import Nest
from indexfuse.ir import build
from indexfuse.ir.expr import Expr, extent, find
from indexfuse.ir.graph import Nonzero
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.plan import Allocate, Free, Launch, Plan
from indexfuse.ir.polynomial import multiply_all
from indexfuse.ir.printing import Printer
from indexfuse.trace.tracer import Trace


@dataclass(frozen=True)
class ExplainedKernel:
    source: str = field(repr=False)  # LLVM IR


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: list[ExplainedKernel]  # those that this call would launch
    temporary_bytes: int  # at the peak, if every mask is all true
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(traced: Trace) -> Explanation:
    plan = _pipeline.schedule(traced.graph)
    emitted = emit(plan, traced.signature.words, target.host())
    printer = Printer({param.value.number: param.value.name for param in traced.examples})
    sizes = _Sizes(traced.examples)
    kernels, steps = [], []
    for step in plan.steps:
        if not isinstance(step, Launch):
            steps += printer.step(step)
        elif sizes.value(step.only_if):
            nest, source = emitted.kernels[step]
            kernels.append(ExplainedKernel(source))
            steps += [f"kernel {len(kernels)} ({_strategy(nest)})", *_indented(printer.step(step))]
    peak = sizes.peak(plan)
    temporaries = [f"{printer.array(buffer)}, {sizes.bytes(buffer):,} bytes" for buffer in plan.temporaries()]
    lines = [
        *("Graph", *_indented(printer.graph(traced.graph))),
        *("Plan", *_indented(steps)),
        *(f"Temporaries: {peak:,} bytes", *_indented(temporaries)),
    ]
    return Explanation(kernels, peak, "\n".join(lines))


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _strategy(nest: Nest) -> str:
    columns = extent(nest.column).value if nest.column else 1
    lanes = max([1 if nest.unrolled else nest.widths[0] * columns, *[width for _, width in nest.reduction_widths]])
    threads = "threads own ranges of the target" if nest.owned else "threaded" if nest.shared else "one thread"
    return ", ".join([f"{lanes} lanes" if lanes > 1 else "scalar", threads, *["prefetching"] * bool(nest.lookahead)])


class _Sizes:
    """Sizes in the example call. A mask counts as all true, and any other size read from an array as 0."""

    def __init__(self, examples: dict[Expr, Any]) -> None:
        self._values = dict(examples)

    def value(self, expr: Expr) -> Any:
        for size in find([expr], "size"):
            self._values[size] = self.value(multiply_all(size.value.over)) if isinstance(size.value, Nonzero) else 0
        return build.evaluate(expr, self._values)

    def bytes(self, buffer: Buffer) -> int:
        return int(math.prod(map(self.value, buffer.shape))) * buffer.dtype.itemsize

    def peak(self, plan: Plan) -> int:
        live = peak = 0
        for step in plan.steps:
            if isinstance(step, Allocate | Free) and step.buffer not in plan.results:
                live += self.bytes(step.buffer) * (1 if isinstance(step, Allocate) else -1)
                peak = max(peak, live)
        return peak
