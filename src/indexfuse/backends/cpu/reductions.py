"""Loops for `reduce`. The order of a sum depends only on its sizes, so results repeat for any thread count."""

from contextlib import ExitStack

from indexfuse.backends.cpu import memory
from indexfuse.backends.cpu.arithmetic import operate
from indexfuse.backends.cpu.assembler import Value, Variable, constant
from indexfuse.backends.cpu.loops import step_along
from indexfuse.backends.cpu.values import Span, Tile, Values
from indexfuse.ir import build
from indexfuse.ir.dtypes import BOOL, UNSIGNED
from indexfuse.ir.expr import Expr, extent, find, is_ragged
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import is_short
from indexfuse.ir.search import counts, settles

_RUN = 16  # float additions in a row before the rounding error is put aside; NumPy's pairwise sum has the same
_WIDE_RUN = 32  # where each lane is a sum of its own, which NumPy adds up in one long run
_AHEAD_ALONG, _AHEAD_ACROSS = 4096, 512  # bytes


class _Total:
    """Combines partial results. A float sum also keeps the errors of doing so, and adds them at the end."""

    def __init__(self, values: Values, expr: Expr, identity: Value) -> None:
        self._function, self._op, self._dtype = values.function, expr.value, expr.dtype
        self.running = Variable(values.function, identity)
        is_float_sum = expr.value is Op.ADD and expr.dtype.kind == "f"
        self.error = Variable(values.function, identity) if is_float_sum else None

    def combine(self, a: Value, b: Value) -> Value:
        return operate(self._function, self._op, self._dtype, a, b)

    def include(self, part: Value) -> None:
        binary, old = self._function.binary, self.running.get()
        new = self.combine(old, part)
        self.running.set(new)
        if self.error:
            taken = binary("fsub", new, old)
            lost = binary("fadd", binary("fsub", old, binary("fsub", new, taken)), binary("fsub", part, taken))
            self.error.set(binary("fadd", self.error.get(), lost))

    def result(self) -> Value:
        value = self.running.get()
        if self.error is None:
            return value
        error = self.error.get()  # NaN once the sum is infinite
        usable = self._function.binary("fcmp ord", error, error)
        return self._function.select(usable, self._function.binary("fadd", value, error), value)


def reduce(widths: dict[Expr, tuple[int, ...]], values: Values, expr: Expr) -> Value:
    """Generates a reduction: one in each lane if lanes differ, and else one with `widths[expr]` lanes of its own."""
    function, (*outer, last) = values.function, expr.args[2:]
    across = values.tile.touches(expr)
    condition = None if across else settles(expr)
    if expr.dtype is BOOL and not condition:  # LLVM would pack and unpack a vector of bools in every pass
        in_bytes = build.reduce(expr.value, build.cast(expr.args[0], UNSIGNED[8]), expr.args[2:], expr.args[1])
        value = reduce({in_bytes: widths.get(expr, ())}, values, in_bytes)
        return function.convert("trunc", value, "i1")
    total = _Total(values, expr, values.spread(build.identity(expr.value, expr.dtype), values.tile.span(expr)))
    own_widths = (*widths.get(expr, ()), 1)
    if not (across or outer) and _is_one_run(extent(last), own_widths[0]):
        total.error = None  # there is nothing to combine
    is_open = Variable(function, constant(1, "i1"))
    has_points = build.all_of(*[build.less(0, extent(loop)) for loop in expr.args[2:]])
    with function.when(values.of(has_points)), ExitStack() as loops:
        if not across:
            values.bind(Tile, Tile())
        for loop in outer:
            values.bind(loop, loops.enter_context(function.loop(constant(0), values.of(extent(loop)))))
        start, stop = constant(0), values.of(extent(last))
        for position, width in enumerate((1,) if across or build.keeps_order(expr) else own_widths):
            end = function.binary("and", stop, constant(-width))
            if condition:
                _search(values, expr, condition, total, is_open, start, end, width)
            elif not across and (counted := counts(expr)):
                _count(values, counted, last, total, start, end, width)
            else:
                _accumulate(values, expr, total, start, end, None if across else width, is_tail=position > 0)
            start = end
    return total.result()


def _is_one_run(length: Expr, width: int) -> bool:
    return length.op is Op.CONST and length.value <= width * _RUN and not length.value % width


def _resized(values: Values, number: Value, element: str) -> Value:
    return values.function.convert("zext" if int(number.element[1:]) < int(element[1:]) else "trunc", number, element)


def _count(values: Values, condition: Expr, loop: Expr, total: _Total, start: Value, stop: Value, width: int) -> None:
    function = values.function
    with function.range(start, stop, width) as first:
        values.bind_row(loop, first, width)
        count = function.intrinsic("ctpop", function.bits(values.spread(condition, (width, 1))))
        total.include(_resized(values, count, total.running.get().element))


def _search(
    values: Values, expr: Expr, condition: Expr, total: _Total, is_open: Variable, start: Value, stop: Value, width: int
) -> None:
    """Stops at the first point at which the condition holds, and takes its value."""
    function, body, last = values.function, expr.args[0], expr.args[-1]
    position = Variable(function, start)
    goes_on = function.binary("and", is_open.get(), function.binary("icmp slt", start, stop))
    with function.when(goes_on, guarded=False), function.repeat() as again:
        first = position.get()
        with function.scope():  # the variable is bound again below
            values.bind_row(last, first, width)
            hits = values.spread(condition, (width, 1))._replace(level=function.depth - 1)
        position.set(following := function.binary("add", first, constant(width)))
        misses = function.binary("xor", function.any(hits), constant(1, "i1"))
        with function.when(function.any(hits), rare=True):
            is_open.set(constant(0, "i1"))
            if expr.dtype is BOOL:
                total.running.set(constant(expr.value is Op.BITWISE_OR, "i1"))
            else:
                lane = function.intrinsic("cttz", function.bits(hits)._replace(level=function.depth), constant(1, "i1"))
                values.bind_row(last, function.binary("add", first, _resized(values, lane, "i64")), 1)
                total.running.set(values.of(body.args[1]))
        again(function.binary("and", misses, function.binary("icmp slt", following, stop)))


def _read_ahead(values: Values, expr: Expr, span: Span) -> None:
    """Prefetches what a sum of wide vectors reads in order: further along its row, or the columns after these."""
    row, last = values.tile.row, expr.args[-1]
    if (
        row is None
        or is_ragged(last)
        or is_short(extent(last))
        or span[0] * expr.dtype.itemsize < 2 * memory.CACHE_LINE
    ):
        return
    for load in find(expr.args[:1], Op.LOAD):
        is_plain = {row, last} <= load.variables <= expr.variables | {last} and not find(load.args, Op.LOAD)
        if is_plain and len(load.variables) > 1 and step_along(load, row) is build.const(load.dtype.itemsize):
            memory.read_ahead(values.function, values.place(load), _AHEAD_ALONG if row is last else _AHEAD_ACROSS)


def _accumulate(
    values: Values, expr: Expr, total: _Total, start: Value, stop: Value, width: int | None, is_tail: bool
) -> None:
    """A tail is what a wider vector left over, which is short enough for one run."""
    function, (body, where, *_, last) = values.function, expr.args
    identity = build.identity(expr.value, expr.dtype)
    span = (width, 1) if width else values.tile.span(expr)
    run = width * _RUN if width else _WIDE_RUN
    has_runs = total.error and not is_tail
    with (
        function.range(start, stop, run)
        if has_runs
        else function.when(function.binary("icmp slt", start, stop), guarded=False)
    ) as run_start:
        first = run_start or start
        is_chain = build.keeps_order(expr)
        part = total.running if is_chain else Variable(function, values.spread(identity, span))
        end = function.intrinsic("smin", function.binary("add", first, constant(run)), stop) if has_runs else stop
        with function.loop(first, end, width or 1) as position:
            if width:
                values.bind_row(last, position, width)
            else:
                values.bind(last, position)
            _read_ahead(values, expr, span)
            with values.where(where, body) as mask:
                value = values.spread(body, span)
                if mask:
                    value = function.select(values.spread(where, span), value, values.spread(identity, span))
                part.set(total.combine(part.get(), value))
        value = part.get()
        while width and value.lanes > 1:
            lanes = list(range(value.lanes))
            value = total.combine(
                *[function.shuffle(value, lanes[k:][: value.lanes // 2]) for k in (0, value.lanes // 2)]
            )
        if not is_chain:
            total.include(value)
