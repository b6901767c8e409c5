"""Exprs as LLVM values. An Expr is a vector if it depends on a variable that has lanes, and else a scalar."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np

from indexfuse.backends.cpu import byte_tables, memory
from indexfuse.backends.cpu.arithmetic import cast, element_type, operate
from indexfuse.backends.cpu.assembler import Function, Value, Variable, constant, constants
from indexfuse.backends.cpu.frame import Frame
from indexfuse.backends.cpu.loops import byte_lookup
from indexfuse.backends.cpu.memory import Place
from indexfuse.backends.cpu.nest import Lookahead
from indexfuse.backends.cpu.target import Target
from indexfuse.ir import build
from indexfuse.ir.dtypes import BOOL
from indexfuse.ir.expr import Expr, Exprs, contains, extent, intern, needs_valid_position
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.operations import OPERATIONS, Op
from indexfuse.ir.polynomial import Terms, bounds, from_terms, terms

FRAME, FAILURE = Value("%frame", "ptr"), Value("%failure", "ptr")

_SLOW = {
    Op.REDUCE,
    Op.FOLD,
    Op.FALLBACK,
    Op.MULTIPLY_ADD,
    *[op for op, operation in OPERATIONS.items() if operation.cost >= 8],
}  # worth a branch to skip

Span = tuple[int, int]  # a value's lanes: rows, times columns


@dataclass(frozen=True)
class Tile:
    """The points that one vector covers."""

    row: Expr | None = None
    rows: int = 1
    column: Expr | None = None
    mask: Expr | None = None  # holds for the lanes that take part

    def span(self, *exprs: Expr) -> Span:
        rows = columns = 1
        for expr in exprs:
            rows = self.rows if self.row in expr.variables else rows
            columns = extent(self.column).value if self.column and self.column in expr.variables else columns
        return rows, columns

    def touches(self, expr: Expr) -> bool:
        return self.row in expr.variables or self.column in expr.variables


def first_of(row: Expr) -> Expr:
    """A scalar variable for the first of the row's lanes."""
    return intern(Op.VAR, row.dtype, row.args, f"first_{row.value}")


@dataclass(frozen=True)
class _Offset:
    uniform: Exprs  # added together
    per_row: int
    per_column: int
    varying: Expr | None
    scale: int


@lru_cache(64)  # every load asks twice, for each vector width
def _split(offset: Expr, tile: Tile) -> _Offset:
    """Sorts the terms of an offset by how they vary from lane to lane."""
    uniform: Terms = {}
    varying: Terms = {}
    for atoms, factor in terms(offset).items():
        if atoms not in ((tile.row,), (tile.column,)):
            (varying if any(tile.span(atom) != (1, 1) for atom in atoms) else uniform)[atoms] = factor
    per_row, per_column = (terms(offset).get((v,), 0) if v else 0 for v in (tile.row, tile.column))
    if tile.row and per_row:
        uniform[(first_of(tile.row),)] = per_row
    scale = math.gcd(8, *varying.values())
    scaled = from_terms({atoms: factor // scale for atoms, factor in varying.items()})
    parts = tuple(from_terms({atoms: factor}) for atoms, factor in uniform.items())
    return _Offset(parts, per_row, per_column, scaled if varying else None, scale)


class Values:
    def __init__(
        self, function: Function, frame: Frame, target: Target, reduce: "Callable[[Values, Expr], Value]"
    ) -> None:
        self.function, self._frame, self._target, self._reduce = function, frame, target, reduce
        self.written: Buffer | None = None  # loads of it stay where they are
        self.lookahead: Lookahead | None = None
        self.bind(Tile, Tile())

    def bind(self, key: object, value: object) -> None:
        self.function.scopes[-1].known[key] = value

    def _lookup(self, key: object) -> object:
        for scope in reversed(self.function.scopes):
            if key in scope.known:
                return scope.known[key]
        return None

    @property
    def tile(self) -> Tile:
        tile = self._lookup(Tile)
        assert isinstance(tile, Tile)
        return tile

    def bind_row(self, row: Expr, first: Value, rows: int) -> None:
        function = self.function
        self.bind(Tile, replace(self.tile, row=row, rows=rows))
        self.bind(first_of(row), first)
        self.bind(row, function.binary("add", function.shuffle(first, [0] * rows), constants(range(rows))))

    def bind_column(self, column: Expr) -> None:
        self.bind(Tile, replace(self.tile, column=column))
        self.bind(column, constants(range(extent(column).value))._replace(level=self.function.depth))

    @contextmanager
    def where(self, condition: Expr, *evaluated: Expr) -> Iterator[Value | None]:
        """Limits the block to the points where the condition holds. Yields the mask, if the condition is a vector."""
        if condition is build.TRUE:
            yield None
            return
        holds = self.of(condition)
        branches = holds.lanes == 1 or any(needs_valid_position(e) or contains(e, *_SLOW) for e in evaluated)
        with self.function.when(self.function.any(holds)) if branches else self.function.scope():
            if holds.lanes > 1:
                self.bind(Tile, replace(self.tile, mask=condition))
            yield holds if holds.lanes > 1 else None

    def spread(self, expr: Expr, span: Span) -> Value:
        """The Expr's value, repeated to fill the span."""
        return self._widen(self.of(expr), self.tile.span(expr), span)

    def _widen(self, value: Value, own: Span, span: Span) -> Value:
        if own == span:
            return value
        if value.lanes == 1:
            return self.function.shuffle(value, [0] * (span[0] * span[1]))
        lanes = [row % own[0] * own[1] + column % own[1] for row in range(span[0]) for column in range(span[1])]
        return self.function.shuffle(value, lanes)

    def of(self, root: Expr) -> Value:
        if isinstance(found := self._lookup(root), Value):
            return found
        stack = [root]
        while stack:
            expr = stack[-1]
            if self._lookup(expr) is None:
                pending = [operand for operand in self._operands(expr) if self._lookup(operand) is None]
                if pending:
                    stack += reversed(pending)
                    continue
                value = self._compute(expr)
                # It is remembered only while its variables keep their meaning.
                self.function.scopes[max(value.level, self._level(expr))].known[expr] = value
            stack.pop()
        found = self._lookup(root)
        assert isinstance(found, Value)
        return found

    def _level(self, expr: Expr) -> int:
        scopes = self.function.scopes
        levels = reversed(range(len(scopes))) if expr.variables else ()
        return next((k for k in levels if not scopes[k].known.keys().isdisjoint(expr.variables)), 0)

    def _operands(self, expr: Expr) -> Exprs:
        if expr.op is Op.LOAD:
            offset = _split(expr.args[0], self.tile)
            return (*offset.uniform, offset.varying) if offset.varying else offset.uniform
        if expr.op is Op.FALLBACK:
            return expr.args[:2]
        assert expr.op is not Op.VAR, "a variable is used outside its loop"
        return () if expr.op is Op.REDUCE else expr.args[2].args[2:] if expr.op is Op.FOLD else expr.args

    def _compute(self, expr: Expr) -> Value:
        function, op = self.function, expr.op
        if op is Op.CONST:
            number = np.array(expr.value, expr.dtype.numpy).view(np.int16).item() if expr.dtype.is_half else expr.value
            return constant(number, element_type(expr.dtype))
        if op in (Op.PARAM, Op.SIZE, Op.GIVEN):
            word = self.word(expr, "i8" if expr.dtype is BOOL else element_type(expr.dtype))
            return function.binary("icmp ne", word, constant(0, "i8")) if expr.dtype is BOOL else word
        if op is Op.LOAD:
            if (
                self._target.has_avx2
                and self.tile.span(expr) == (byte_tables.LANES, 1)
                and (lookup := byte_lookup(expr))
            ):
                return self._look_up_bytes(expr, *lookup)
            self.prefetch(expr)
            hoist = expr.buffer is not self.written
            return memory.load(function, self.place(expr), hoist=hoist)
        if op in (Op.REDUCE, Op.FOLD, Op.INDEX, Op.CLAMP, Op.REQUIRE):
            operands = [self.of(operand).level for operand in self._operands(expr)]
            with function.at(max(function.guard_level, self._level(expr), *operands)):
                return (
                    self._reduce(self, expr)
                    if op is Op.REDUCE
                    else (self._fold if op is Op.FOLD else self._valid)(expr)
                )
        if op is Op.FALLBACK:
            return self._fallback(expr)
        if op is Op.AGAIN:
            return self.of(expr.args[0])._replace(level=function.depth)
        span = self.tile.span(expr)
        args = [self.spread(arg, span) for arg in expr.args]
        if op is Op.SELECT:
            return function.select(*args)
        if op is Op.CAST:
            return cast(function, args[0], expr.args[0].dtype, expr.dtype)
        if op is Op.BITCAST:
            return function.convert("bitcast", args[0], element_type(expr.dtype))
        if len(args) <= 2 or op is Op.MULTIPLY_ADD:
            return operate(function, op, expr.args[0].dtype, *args)
        # The terms that change least are combined first, so that their sum leaves the inner loops.
        return reduce(lambda a, b: operate(function, op, expr.dtype, a, b), sorted(args, key=lambda arg: arg.level))

    def _look_up_bytes(self, load: Expr, start: Expr, place: Expr) -> Value:
        table = self.function.address(self.word(load.buffer, "ptr"), self.of(start))
        places = self.function.convert("trunc", self.of(place), "i8")
        return byte_tables.look_up(self.function, table, self.of(place.args[1]), places, self._target)

    def _fallback(self, expr: Expr) -> Value:
        function, span = self.function, self.tile.span(expr)
        is_rare, usual = (self.spread(arg, span) for arg in expr.args[:2])
        with function.at(max(is_rare.level, usual.level, self._level(expr))):
            result = Variable(function, usual)
            with function.when(function.any(is_rare), rare=True):
                result.set(function.select(is_rare, self.spread(expr.args[2], span), usual))
            return result.get()

    def _fold(self, expr: Expr) -> Value:
        function, (step, _, carried, over), span = self.function, expr.args, self.tile.span(expr)
        state = Variable(function, self.spread(carried.args[0], span))
        size = self.of(extent(over))
        with (
            function.when(function.binary("icmp sgt", size, constant(0))),
            function.loop(constant(0), size) as position,
        ):
            self.bind(over, position)
            self.bind(carried, state.get())
            state.set(self.spread(step, span))
        return state.get()

    def word(self, item: Buffer | Expr, element: str) -> Value:
        if isinstance(item, Buffer) and isinstance(given := self._lookup(item), Value):  # in a procedure
            return given
        pointer = self.function.address(FRAME, constant(self._frame.word(item)), "i64")
        return self.function.pure(f"load {element}, {pointer}", element, 1)

    def _wrapped(self, expr: Expr, value: Value, size: Value) -> Value:
        if bounds(expr.args[0])[0] >= 0 or (expr.op is Op.INDEX and not expr.site.wraps):
            return value
        function = self.function
        is_negative = function.binary("icmp slt", value, constant(0, "i64", value.lanes))
        return function.select(is_negative, function.binary("add", value, size), value)

    def _valid(self, expr: Expr) -> Value:
        """Generates a check or a clamp. A scalar index is nearly always in range, which one branch can tell."""
        function = self.function
        general = self._clamped if expr.op is Op.CLAMP else self._checked
        low, high = bounds(expr.args[0])
        if (
            expr.op is Op.INDEX
            and self.tile.span(expr) != (1, 1)
            and low >= 0
            and high < 1 << 16
            and not self.tile.mask
        ):
            # A table with an entry for every value of a narrow type needs no check.
            value, size = map(self.of, expr.args)
            if size.lanes == 1:
                with function.when(function.binary("icmp sle", size, constant(high))):
                    self._checked(expr, value._replace(level=function.depth))
                return value._replace(level=function.depth)
        if expr.op is Op.REQUIRE or self.tile.span(expr) != (1, 1):
            return general(expr)._replace(level=function.depth)  # so that no load by it is moved above this place
        value, size = map(self.of, expr.args)
        result = Variable(function, value)
        with function.when(function.binary("icmp uge", value, size), rare=True):
            result.set(general(expr, function.here(f"freeze {value}", "i64")))
        return result.get()

    def _clamped(self, expr: Expr, value: Value | None = None) -> Value:
        own, size = (self.spread(arg, self.tile.span(expr)) for arg in expr.args)
        last = self.function.binary("sub", size, constant(1, "i64", size.lanes))
        return self.function.intrinsic("umin", self._wrapped(expr, value or own, size), last)

    def _checked(self, expr: Expr, value: Value | None = None) -> Value:
        """Generates a check, which returns from the kernel if an active lane fails."""
        function, span, mask = self.function, self.tile.span(expr), self.tile.mask
        args = [self.spread(arg, span) for arg in expr.args]
        args[0] = value or args[0]
        if expr.op is Op.INDEX:
            result = self._wrapped(expr, *args)
            fails = function.binary("icmp uge", result, args[1])
        else:
            result, fails = args[0], operate(function, Op.INVERT, BOOL, args[0])
        if mask is not None and fails.lanes > 1:
            result = function.select(fails, constant(0, result.element, result.lanes), result)
            both = self.tile.span(expr, mask)
            fails = function.binary("and", self._widen(fails, span, both), self.spread(mask, both))
            span = both
        with function.when(function.any(fails), rare=True):
            first = function.bits(fails)._replace(level=function.depth)
            lane = function.intrinsic("cttz", first, constant(1, "i1")) if fails.lanes > 1 else constant(0)
            details = [function.lane(self.spread(arg, span), lane) for arg in expr.args[-2:]]
            for position, word in enumerate((constant(expr.site.number), *details)):
                function.store(word, function.address(FAILURE, constant(position), "i64"))
            function.exit(constant(1, "i32"))
        return result

    def place(self, load: Expr, span: Span | None = None, at: Expr | None = None) -> Place:
        """Where the lanes of a load lie; or those of its buffer at another offset."""
        offset, (rows, columns) = _split(at or load.args[0], self.tile), span or self.tile.span(load)
        base = self.word(load.buffer, "ptr")
        for part in sorted(map(self.of, offset.uniform), key=lambda value: value.level):
            base = self.function.address(base, part)
        offsets = [
            row * offset.per_row + column * offset.per_column for row in range(rows) for column in range(columns)
        ]
        varying = self.spread(offset.varying, (rows, columns)) if offset.varying else None
        if at is None and isinstance(moved := self._lookup((Place, load)), Value):  # for a padded row
            base = moved
        return Place(load.buffer, base, offsets, varying, offset.scale, load.dtype)

    def prefetch(self, load: Expr, *, to_write: bool = False) -> None:
        ahead = self.lookahead
        if ahead and load in ahead.offsets and (self.tile.span(load) != (1, 1) or not ahead.of_rows):
            memory.prefetch(self.function, self.place(load, at=ahead.offsets[load]), to_write=to_write)
