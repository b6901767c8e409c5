"""One Nest as an LLVM function: `i32 kernel(frame, box, failure)`.

`box` holds the start and stop, for this task, of each shared loop or of the owned range. A failed check puts its
site and two numbers in `failure`, and returns 1.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from indexfuse.backends.cpu import memory, reductions
from indexfuse.backends.cpu.assembler import Function, Module, Value, Variable, constant
from indexfuse.backends.cpu.frame import Frame
from indexfuse.backends.cpu.nest import Nest
from indexfuse.backends.cpu.target import Target
from indexfuse.backends.cpu.values import Values
from indexfuse.ir.build import FALSE, TRUE
from indexfuse.ir.expr import Expr, extent

_BOX = Value("%box", "ptr")
_BATCH = 1024  # points that a thread sifts for its own before it works on them


def emit_kernel(module: Module, name: str, nest: Nest, frame: Frame, target: Target) -> str:
    signature = f"internal i32 @{name}(ptr noalias %frame, ptr noalias %box, ptr noalias %failure) nounwind"
    function = Function(module, name, signature)
    _Emitter(function, nest, frame, target).level(0)
    function.line("ret i32 0")
    return function.finish()


class _Emitter:
    def __init__(self, function: Function, nest: Nest, frame: Frame, target: Target) -> None:
        self._function, self._nest, self._kernel, self._target = function, nest, nest.kernel, target
        self._values = Values(function, frame, target, partial(reductions.reduce, dict(nest.reduction_widths)))
        kernel = nest.kernel
        self._values.written = kernel.target.value if kernel.target else None
        self._values.lookahead = nest.lookahead
        self._loops = tuple(loop for loop in kernel.loops if loop is not nest.column)
        deciding = kernel.where.variables | {kernel.counter and kernel.counter.loop}
        deepest = max((k + 1 for k, loop in enumerate(kernel.loops) if loop in deciding), default=0)
        self._where_depth = min(deepest, len(self._loops))
        self._count: Variable | None = None
        if nest.column:
            self._values.bind_column(nest.column)

    def _box(self, position: int) -> Value:
        return self._function.pure(f"load i64, {self._function.address(_BOX, constant(position), 'i64')}", "i64", 1)

    def level(self, depth: int) -> None:
        """All that runs inside the first `depth` loops."""
        kernel = self._kernel
        if depth != self._where_depth:
            self._inside(depth)
            return
        with self._values.where(kernel.where, kernel.value, *filter(None, [kernel.target])) as mask:
            if not kernel.counter or not self._count:
                self._inside(depth)
                return
            count = self._count.get()
            room = self._function.binary("sub", self._values.of(kernel.counter.stop), count)
            self._values.bind(kernel.counter.variable, count)
            if mask and kernel.target:
                value, place = self._values.spread(kernel.value, (mask.lanes, 1)), self._values.place(kernel.target)
                stored = memory.compress_store(self._function, place, value, mask, room, self._target)
                self._count.set(self._function.binary("add", count, stored))
                return
            with self._function.when(self._function.binary("icmp sgt", room, constant(0))):
                self._inside(depth)
                self._count.set(self._function.binary("add", count, constant(1)))

    def _inside(self, depth: int) -> None:
        if depth == len(self._loops):
            self._store()
            return
        loop, nest, function = self._loops[depth], self._nest, self._function
        start, stop = constant(0), self._values.of(extent(loop))
        if loop in nest.shared:
            start, stop = self._box(2 * depth), self._box(2 * depth + 1)
        if self._kernel.counter and loop is self._kernel.counter.loop:
            self._count = Variable(function, self._values.of(self._kernel.counter.start))
        if loop is nest.row:
            self._vector_loops(depth, start, stop)
            return
        with self._sifted(loop, stop, nest.sieve) if nest.sieve and not depth else self._points(loop, start, stop):
            self.level(depth + 1)

    def _look_ahead(self, loop: Expr, position: Value, stop: Value, listed: Value | None = None) -> None:
        lookahead, function = self._nest.lookahead, self._function
        if lookahead and lookahead.loop is loop:
            later = function.binary("add", position, self._values.of(lookahead.distance))
            later = function.intrinsic("smin", later, function.binary("sub", stop, constant(1)))
            self._values.bind(lookahead.later, self._entry(listed, later) if listed else later)

    def _entry(self, listed: Value, position: Value) -> Value:
        return self._function.here(f"load i64, {self._function.address(listed, position, 'i64')}", "i64")

    @contextmanager
    def _points(self, loop: Expr, start: Value, stop: Value) -> Iterator[None]:
        with self._function.loop(start, stop) as position:
            self._values.bind(loop, position)
            self._look_ahead(loop, position, stop)
            yield

    @contextmanager
    def _sifted(self, loop: Expr, stop: Value, sieve: Expr) -> Iterator[None]:
        """The points that are this task's to do, in order. Listing them first avoids a branch."""
        function, listed, owned = self._function, self._function.stack(f"[{_BATCH} x i64]"), self._nest.owned

        def keep(start: Value, end: Value, from_list: bool, test: Callable[[], Value]) -> Value:
            found = Variable(function, constant(0))
            with function.when(function.binary("icmp slt", start, end)), function.loop(start, end) as position:
                point, count = self._entry(listed, position) if from_list else position, found.get()
                self._values.bind(loop, point)
                function.store(point, function.address(listed, count, "i64"))
                found.set(function.binary("add", count, function.convert("zext", test(), "i64")))
            return found.get()

        def owns() -> Value:
            assert owned
            place, length = (
                function.binary("sub", end, self._box(0)) for end in (self._values.of(owned[0]), self._box(1))
            )
            return function.binary("icmp ult", place, length)

        with function.loop(constant(0), stop, _BATCH) as first:
            end = function.intrinsic("smin", function.binary("add", first, constant(_BATCH)), stop)
            count = keep(first, end, False, owns if sieve is TRUE else partial(self._values.of, sieve))
            if owned and sieve is not TRUE:
                count = keep(constant(0), count, True, owns)
            # Guarded, since what the sieve leaves out must not be checked.
            with (
                function.when(function.binary("icmp sgt", count, constant(0))),
                function.loop(constant(0), count) as position,
            ):
                self._values.bind(loop, self._entry(listed, position))
                self._look_ahead(loop, position, count, listed)
                yield

    def _vector_loops(self, depth: int, start: Value, stop: Value) -> None:
        function, loop, earliest = self._function, self._loops[depth], start
        for width in self._nest.widths:
            last = function.binary("sub", stop, constant(width))
            overlaps = self._nest.overlaps and width == self._nest.widths[-2]
            if overlaps:
                end = function.select(function.binary("icmp sle", earliest, last), stop, start)
            else:
                whole = function.binary("and", function.binary("sub", stop, start), constant(-width))
                end = function.binary("add", start, whole)
            with function.range(start, end, width) as position:
                first = function.intrinsic("smin", position, last) if overlaps else position
                self._look_ahead(loop, first, function.binary("add", last, constant(1)))
                if width == self._nest.widths[0]:
                    self._read_ahead(loop, first, width)
                for step in range(width if self._nest.unrolled else 1):
                    with function.scope():
                        point = function.binary("add", first, constant(step))
                        self._values.bind_row(loop, point, 1 if self._nest.unrolled else width)
                        self.level(depth + 1)
            start = end

    def _read_ahead(self, loop: Expr, first: Value, width: int) -> None:
        with self._function.scope():
            self._values.bind_row(loop, first, width)
            for load in self._nest.read_ahead:
                memory.read_ahead(self._function, self._values.place(load))

    def _store(self) -> None:
        kernel, values, function = self._kernel, self._values, self._function
        if kernel.target is None:
            values.of(kernel.value)
            return
        tile = values.tile
        span = tile.span(kernel.target, kernel.value, kernel.where)
        value = values.spread(kernel.value, span)
        if kernel.target not in kernel.loads():
            values.prefetch(kernel.target, to_write=True)
        mask = values.spread(tile.mask, span) if tile.mask else None
        streams = None if self._nest.streams is FALSE else values.of(self._nest.streams)
        memory.store(function, values.place(kernel.target, span), value, mask, streams)
