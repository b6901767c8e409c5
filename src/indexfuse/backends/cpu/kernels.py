"""One Nest as an LLVM function: `i32 kernel(frame, box, failure)`.

`box` holds the start and stop, for this task, of each shared loop or of the owned range. A failed check puts its
site and two numbers in `failure`, and returns 1.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from indexfuse.backends.cpu import memory, reductions
from indexfuse.backends.cpu.assembler import Function, Module, Value, Variable, constant, constants, vector_type
from indexfuse.backends.cpu.frame import Frame
from indexfuse.backends.cpu.loops import accesses
from indexfuse.backends.cpu.nest import Nest
from indexfuse.backends.cpu.target import Target
from indexfuse.backends.cpu.values import Values
from indexfuse.ir.build import FALSE, TRUE
from indexfuse.ir.expr import Expr, extent, is_ragged
from indexfuse.ir.kernel import Counter
from indexfuse.ir.statements import Assign, Body, Branch, For, Parallel, Store, stores_in

Visit = Callable[[Value], None]
BOX = Value("%box", "ptr")
_BATCH = 1024  # points that a thread sifts for its own before it works on them


def emit_kernel(module: Module, name: str, nest: Nest, frame: Frame, target: Target) -> str:
    signature = f"internal i32 @{name}(ptr noalias %frame, ptr noalias %box, ptr noalias %failure) nounwind"
    function = Function(module, name, signature + " noinline optnone" * nest.is_rare)
    emit_nest(function, nest, frame, target)
    function.line("ret i32 0")
    return function.finish()


def emit_nest(function: Function, nest: Nest, frame: Frame, target: Target, visit: Visit | None = None) -> None:
    """With `visit`, a scalar nest stores nothing, and generates that for the address of each of its targets."""
    _Emitter(function, nest, frame, target, visit).run(nest.kernel.statement().body)


class _Emitter:
    """Generates a kernel's statements, with each loop threaded, vectorised or sifted as the Nest says."""

    def __init__(self, function: Function, nest: Nest, frame: Frame, target: Target, visit: Visit | None) -> None:
        self._visit = visit
        self._function, self._nest, self._kernel, self._target = function, nest, nest.kernel, target
        self._values = Values(function, frame, target, partial(reductions.reduce, dict(nest.reduction_widths)))
        kernel = nest.kernel
        self._values.written = kernel.target.value if kernel.target else None
        self._values.lookahead = nest.lookahead
        self._carried: dict[Expr, Variable] = {}
        self._streams = None if nest.streams is FALSE else self._values.of(nest.streams)
        if nest.column:
            self._values.bind_column(nest.column)

    def _box(self, position: int) -> Value:
        return self._function.pure(f"load i64, {self._function.address(BOX, constant(position), 'i64')}", "i64", 1)

    def run(self, body: Body) -> None:
        for statement in body:
            match statement:
                case Parallel((loop,), inner):
                    self._loop(loop, inner, {})
                case For(loop, inner, carried):
                    self._loop(loop, inner, carried)
                case Branch():
                    self._branch(statement)
                case Assign((store,)):
                    self._store(store)
                case _:
                    raise AssertionError("a CPU kernel has one variable in a loop, and one store in an assignment")

    def _branch(self, branch: Branch) -> None:
        evaluated = [expr for store in stores_in(branch) for expr in (store.value, store.target) if expr]
        with self._values.where(branch.condition, *evaluated) as mask:
            if mask and (counter := self._kernel.counter):
                self._compress(counter, mask)
            else:
                self.run(branch.body)

    def _compress(self, counter: Counter, mask: Value) -> None:
        """Does at once, for all the lanes that the mask keeps, the store at the count and the count's increment."""
        function, values, kernel = self._function, self._values, self._kernel
        assert kernel.target
        count = values.of(counter.variable)
        room = function.binary("sub", values.of(counter.stop), count)
        value, place = values.spread(kernel.value, (mask.lanes, 1)), values.place(kernel.target)
        stored = memory.compress_store(function, place, value, mask, room, self._target)
        self._carried[counter.variable].set(function.binary("add", count, stored))

    def _loop(self, loop: Expr, body: Body, carried: dict[Expr, Expr]) -> None:
        nest, values = self._nest, self._values

        def one_pass() -> None:
            for variable in carried:
                values.bind(variable, self._carried[variable].get())
            self.run(body)

        if loop is nest.column:  # its points are lanes of every vector
            return one_pass()
        start, stop = constant(0), values.of(extent(loop))
        if loop in nest.shared:
            start, stop = (self._box(2 * nest.shared.index(loop) + end) for end in range(2))
        self._carried |= {variable: Variable(self._function, values.of(first)) for variable, first in carried.items()}
        if loop is nest.row:
            return (self._padded_loop if nest.pads else self._vector_loops)(loop, start, stop, one_pass)
        sieve = nest.sieve if loop is self._kernel.loops[0] else None
        with self._sifted(loop, stop, sieve) if sieve else self._points(loop, start, stop):
            return one_pass()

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
        function = self._function
        has_points = function.when(function.binary("icmp slt", start, stop)) if is_ragged(loop) else nullcontext()
        with has_points, function.loop(start, stop) as position:
            self._values.bind(loop, position)
            self._look_ahead(loop, position, stop)
            yield

    @contextmanager
    def _sifted(self, loop: Expr, stop: Value, sieve: Expr) -> Iterator[None]:
        """Loops over the points that pass the sieve and that this task owns. Listing them first avoids a branch."""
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
            self._values.lookahead = None  # there is no later point until the list is made
            count = keep(first, end, False, owns if sieve is TRUE else partial(self._values.of, sieve))
            if owned and sieve is not TRUE:
                count = keep(constant(0), count, True, owns)
            self._values.lookahead = self._nest.lookahead
            # Guarded, since what the sieve leaves out must not be checked.
            with (
                function.when(function.binary("icmp sgt", count, constant(0))),
                function.loop(constant(0), count) as position,
            ):
                self._values.bind(loop, self._entry(listed, position))
                self._look_ahead(loop, position, count, listed)
                yield

    def _vector_loops(self, loop: Expr, start: Value, stop: Value, one_pass: Callable[[], None]) -> None:
        function, earliest = self._function, start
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
                        one_pass()
            start = end

    def _padded_loop(self, loop: Expr, start: Value, stop: Value, one_pass: Callable[[], None]) -> None:
        """A short row goes through the stack. To mask every load instead makes a long one three times as slow."""
        function, values, [width], target = self._function, self._values, self._nest.widths, self._kernel.target
        last = function.intrinsic("smax", function.binary("sub", stop, constant(width)), start)
        length = function.binary("sub", stop, start)
        is_short = function.binary("icmp slt", length, constant(width))
        lengths = function.shuffle(function.convert("trunc", length, "i16"), [0] * width)
        inside = function.binary("icmp slt", constants(range(width), "i16"), lengths)
        if self._streams:
            self._streams = function.select(is_short, constant(0, "i1"), self._streams)
        with function.range(start, stop, width) as position:
            first = function.intrinsic("smin", position, last)
            self._look_ahead(loop, first, function.binary("add", last, constant(1)))
            values.bind_row(loop, first, width)
            places = {load: values.place(load) for load in accesses(self._kernel) if loop in load.variables}
            slots = {load: function.stack(vector_type(place.element, width)) for load, place in places.items()}
            with function.when(is_short, rare=True):
                for load in [*places][:-1]:
                    memory.pad(function, places[load], inside, slots[load])
            for load, slot in slots.items():
                values.bind((memory.Place, load), function.select(is_short, slot, places[load].base))
            one_pass()
            with function.when(is_short, rare=True):
                assert target
                memory.unpad(function, places[target], inside, slots[target])

    def _read_ahead(self, loop: Expr, first: Value, width: int) -> None:
        with self._function.scope():
            self._values.bind_row(loop, first, width)
            for load in self._nest.read_ahead:
                memory.read_ahead(self._function, self._values.place(load))

    def _store(self, store: Store) -> None:
        target, values, tile = store.target, self._values, self._values.tile
        assert store.where is TRUE and not store.op
        if target is None:
            values.of(store.value)
        elif target in self._carried:
            self._carried[target].set(values.of(store.value))
        elif self._visit:
            self._visit(values.place(target).pointer(self._function, 0))
        else:
            span = tile.span(target, store.value, self._kernel.where)
            value = values.spread(store.value, span)
            if target not in self._kernel.loads():
                values.prefetch(target, to_write=True)
            place = values.place(target, span)
            if tile.mask:
                memory.store_where(self._function, place, value, values.spread(tile.mask, span), self._target)
            else:
                memory.store(self._function, place, value, self._streams)
