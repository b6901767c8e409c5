"""A Procedure as an LLVM function: `i32 procedure(runtime, frame, failure, start, stop, buffers...)`."""

import math
from dataclasses import replace
from functools import partial

from indexfuse.backends.cpu import reductions
from indexfuse.backends.cpu.assembler import Function, Module, Value, Variable, constant
from indexfuse.backends.cpu.frame import Frame
from indexfuse.backends.cpu.kernels import emit_nest
from indexfuse.backends.cpu.loops import flatten
from indexfuse.backends.cpu.nest import Nest, arrange
from indexfuse.backends.cpu.services import PAUSE, RUNTIME, SAVE, serve, written
from indexfuse.backends.cpu.target import PROCEDURE, Target
from indexfuse.backends.cpu.values import FAILURE, FRAME, Values
from indexfuse.ir import build
from indexfuse.ir.expr import Expr, extent, find
from indexfuse.ir.kernel import Buffer, Kernel
from indexfuse.ir.operations import Op
from indexfuse.ir.plan import Perform, buffers_of
from indexfuse.ir.procedure import Block

_BETWEEN_PAUSES = 1 << 20  # passes and elements


def emit_procedure(module: Module, number: int, step: Perform, frame: Frame, target: Target) -> tuple[str, str]:
    """Gives the function's name and its source. It takes the step's buffers, and writes none that another overlaps."""
    name, buffers = f"{PROCEDURE}{number}", buffers_of(step)
    pointers = [Value(f"%buffer{position}", "ptr") for position in range(len(buffers))]
    bounds = Value("%start", "i64"), Value("%stop", "i64")
    params = [RUNTIME, f"ptr noalias {FRAME.name}", FAILURE, *bounds, *[f"ptr noalias {p.name}" for p in pointers]]
    function = Function(module, name, f"internal i32 @{name}({', '.join(map(str, params))}) nounwind noinline")
    function.scopes[0].known.update(zip(buffers, pointers, strict=True))
    for buffer in dict.fromkeys(load.buffer for load in find(step.procedure.exprs(), Op.LOAD) if load.buffer.on_stack):
        size = math.prod(each.value for each in buffer.shape) * buffer.dtype.itemsize
        function.scopes[0].known[buffer] = function.stack(f"[{size} x i8], align 8")
    for variable, value in zip(step.procedure.bounds, bounds, strict=False):
        function.line(f"store {value}, {function.scopes[0].known[variable.buffer]}")
    emitter = _Emitter(function, frame, target, step.procedure.work is None, step.procedure.logs)
    # A value that does not change is written before the scope that asks for it, so all blocks share one scope.
    with function.scope(guarded=True):
        function.line("br label %block0")
        for block in step.procedure.blocks:
            emitter.block(block)
    return name, function.finish()


def emit_task(module: Module, procedure: str, step: Perform, frame: Frame) -> str:
    """A kernel for the pool, which runs a range of the passes. Gives its name."""
    name = f"task_of_{procedure}"
    function = Function(module, name, f"internal i32 @{name}({FRAME}, ptr %box, {FAILURE}) nounwind")
    words = [(Value("%box", "ptr"), 0, "i64"), (Value("%box", "ptr"), 1, "i64")]
    words += [(FRAME, frame.word(buffer), "ptr") for buffer in buffers_of(step)]
    loaded = [
        function.here(f"load {kind}, {function.address(base, constant(k), 'i64')}", kind) for base, k, kind in words
    ]
    arguments = ", ".join(map(str, ("ptr null", FRAME, FAILURE, *loaded)))
    function.line(f"ret {function.here(f'call i32 @{procedure}({arguments})', 'i32')}")
    function.finish()
    return name


class _Emitter:
    def __init__(self, function: Function, frame: Frame, target: Target, pauses: bool, logs: frozenset[Buffer]) -> None:
        self._function, self._frame, self._target, self._pauses = function, frame, target, pauses
        self._values = Values(function, frame, target, partial(reductions.reduce, {}))
        self._fuel = Variable(function, constant(_BETWEEN_PAUSES))
        in_order = sorted(logs, key=lambda buffer: buffer.number)
        self._logs = {b: written(function, b, self._values.word(b, "ptr"), self._value) for b in in_order}

    def _value(self, expr: Expr) -> Value:
        return self._values.of(flatten(Kernel((), expr), self._target.has_float16).value)

    def block(self, block: Block) -> None:
        function = self._function
        function.line(f"block{block.number}:")
        if self._pauses and block.passes is not build.ZERO:
            with function.scope(guarded=True):
                self._pause_when_due(self._value(block.passes))
        for kernel in block.kernels:
            if kernel.target and kernel.target.buffer in self._logs:
                self._log(kernel, self._logs[kernel.target.buffer])
            if kernel.value is not kernel.target or kernel.op:
                with function.scope(guarded=True):  # nothing that it has loaded may be used after a later store
                    self._kernel(kernel)
        with function.scope(guarded=True):
            labels = ", ".join(f"label %block{target}" for target in block.targets)
            condition = f"{self._value(block.condition)}, " if len(block.targets) > 1 else ""
            function.line(f"br {condition}{labels}" if labels else "ret i32 0")

    def _log(self, kernel: Kernel, array: Value) -> None:
        """Saves the elements that the kernel is about to write, unless all of the array is saved."""
        function = self._function
        is_logged = function.convert("trunc", function.here(f"load i64, {array}", "i64"), "i1")
        touching = replace(kernel, value=build.const(0, kernel.value.dtype), op=None)
        with function.when(is_logged, rare=True), function.when(self._value(kernel.has_points())):
            nest = Nest(flatten(touching, self._target.has_float16), (), ())
            emit_nest(function, nest, self._frame, self._target, partial(serve, function, SAVE, array))

    def _kernel(self, kernel: Kernel) -> None:
        loops = [*kernel.loops, *[loop for each in find([kernel.value], Op.REDUCE) for loop in each.args[2:]]]
        if not loops:
            nest = Nest(flatten(kernel, self._target.has_float16), (), ())
            emit_nest(self._function, nest, self._frame, self._target)
            return
        self._spend(self._value(build.volume(loop for loop in loops if not extent(loop).variables)))
        nest = arrange(kernel, self._target)
        sieve = None if nest.sieve is build.TRUE else nest.sieve  # that one only picks a thread's own points
        nest = replace(nest, shared=(), owned=None, sieve=sieve, streams=build.FALSE)
        with self._function.when(self._value(kernel.has_points())):
            emit_nest(self._function, nest, self._frame, self._target)

    def _spend(self, amount: Value) -> Value:
        self._fuel.set(left := self._function.binary("sub", self._fuel.get(), amount))
        return left

    def _pause_when_due(self, passes: Value) -> None:
        function = self._function
        with function.when(function.binary("icmp slt", self._spend(passes), constant(0)), rare=True):
            serve(function, PAUSE)
            self._fuel.set(constant(_BETWEEN_PAUSES))
