"""What a loop writes and checks, found by running one pass of it on symbols.

A value that has no node yet is a GIVEN Expr, whose `value` is a Reading, a Total or a Checked.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from indexfuse._errors import TraceError
from indexfuse.ir import build
from indexfuse.ir.build import TRUE, convert
from indexfuse.ir.dtypes import INDEX
from indexfuse.ir.expr import MAX_SIZE, Expr, Exprs, contains, extent, find, intern, known_before_running, walk
from indexfuse.ir.graph import Node
from indexfuse.ir.kernel import Kernel
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import bounds, split_by
from indexfuse.ir.procedure import Block, SourceLoop, Turn, in_order
from indexfuse.transform.lifting.masks import ALWAYS, Conditions, Mask, NotLiftableError

CARRIES = "a pass needs a value from the one before"
_PICKS = "it picks where to write in an array that a pass makes"
_COMMUTING = (Op.ADD, Op.MULTIPLY, Op.MINIMUM, Op.MAXIMUM, Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR)
_SMALL_STEP = 1 << 16  # a Python int that grows by less in each pass cannot come near 64 bits
Values = dict[Expr, Expr]  # of variables, of the elements of small arrays, and of counters


class Level(NamedTuple):
    """One loop of a nest."""

    variable: Expr
    count: Expr  # type: ignore[assignment]
    mask: Mask  # where the loop is reached
    earlier_writes: int  # tells it from a like loop beside it


Scope = tuple[Level, ...]  # outermost first


class Write(NamedTuple):
    scope: Scope
    mask: Mask
    coords: Exprs
    op: Op | None
    value: Expr


@dataclass(frozen=True)
class Reading:
    """The element at the Expr's args of an array from outside the loop, after these writes."""

    memory: Node
    writes: tuple[Write, ...]
    scope: Scope
    number = 0


@dataclass(frozen=True)
class Total:
    """What a variable holds after a loop in `scope` has made these updates. The Expr's first arg is its start."""

    scope: Scope
    writes: tuple[Write, ...]
    in_any_order: bool = False
    number = 1


@dataclass(frozen=True)
class Checked:
    """The coordinate that an index names, or that a condition holds. The Expr has the args of that check."""

    scope: Scope
    op: Op
    number = 2


class _Way(NamedTuple):
    block: Block
    mask: Mask
    values: Values


class _Pass(NamedTuple):
    """One run of a loop's body, from one of its heads."""

    head: Turn
    ends: dict[Hashable, Expr]  # each variable's next value, in the type that it ends with
    drifts: dict[Hashable, Mask]  # where it takes that type
    writes: dict[Node, tuple[Write, ...]]


def _is_known(expr: Expr) -> bool:
    return known_before_running(expr) and not contains(expr, Op.GIVEN)


def _holds(expr: Expr, part: Expr) -> bool:
    return part in find([expr], part.op)


class Effects:
    def __init__(
        self,
        blocks: Sequence[Block],
        loops: Sequence[SourceLoop],
        memories: Container[Node],
        known: Values,
        assume: Callable[[Expr], bool],
    ) -> None:
        """`known` gives the first values of variables. Any node but the `memories` with a negative number is one."""
        self.conditions, self.failing = Conditions(), 0
        self.writes: dict[Node, tuple[Write, ...]] = defaultdict(tuple)
        self.checks: dict[Expr, tuple[Mask, Expr]] = {}  # by its Checked: where it is made, and its own Expr
        self.compares_floats = False  # a branch has become a minimum or maximum, which may give the other zero
        self._blocks, self._memories, self._entries = blocks, memories, {loop.entry: loop for loop in loops}
        self._assume = assume
        self._order = {block: position for position, block in enumerate(in_order(blocks))}
        self._run(_Way(blocks[0], ALWAYS, known), (), ())

    def _run(self, start: _Way, scope: Scope, stops: Container[Block], entered: Block | None = None) -> list[_Way]:
        """Follows every path until it ends, and gives those that reach one of the stops."""
        pending, stopped = {start.block: [start]}, list[_Way]()
        while pending:
            way = self._merged(pending.pop(min(pending, key=self._order.__getitem__)))
            is_loop = way.block in self._entries and way.block is not entered
            for following in self._loop(way, scope) if is_loop else self._through(way, scope):
                if following.mask:
                    (stopped if following.block in stops else pending.setdefault(following.block, [])).append(following)
        return stopped

    def _merged(self, ways: list[_Way]) -> _Way:
        shared = [key for key in ways[0].values if all(key in way.values for way in ways)]
        values = {key: self.conditions.chosen([(way.mask, way.values[key]) for way in ways]) for key in shared}
        return _Way(ways[0].block, reduce(int.__or__, [way.mask for way in ways]), values)

    def _through(self, way: _Way, scope: Scope) -> list[_Way]:
        block, mask, values = way
        for kernel in block.kernels:
            self._kernel(kernel, scope, mask, values)
        taken = self.conditions.mask(self._value(block.condition, scope, mask, values))
        sides = zip(block.targets, (mask & taken, mask & ~taken), strict=False)
        return [_Way(self._blocks[target], side, values) for target, side in sides]

    def _inside(self, scope: Scope, count: Expr, mask: Mask) -> Scope:
        variable = build.loop(f"level{len(scope)}", count if _is_known(count) else build.const(MAX_SIZE))
        return (*scope, Level(variable, count, mask, sum(map(len, self.writes.values()))))

    def _within(self, loops: Exprs, scope: Scope, mask: Mask, values: Values) -> tuple[Scope, Values]:
        for loop in loops:
            scope = self._inside(scope, self._value(extent(loop), scope, mask, values), mask)
            values = values | {loop: scope[-1].variable}
        return scope, values

    def _value(self, root: Expr, scope: Scope, mask: Mask, values: Values) -> Expr:
        def rule(expr: Expr) -> Expr:
            if expr.op in (Op.INDEX, Op.REQUIRE):
                checked = intern(Op.GIVEN, expr.dtype, expr.args, Checked(scope, expr.op))
                before, check = self.checks.get(checked, (0, expr))
                self.checks[checked] = before | mask, check
                self.failing |= mask if expr.args[0] is build.FALSE else 0
                return checked if expr.op is Op.INDEX else TRUE
            if expr.op is Op.READ and expr.node in self._memories:
                return self._reading(expr.node, expr.args, scope)
            if expr.op is Op.READ and expr.node.number < 0:
                return values.get(expr) or _picked(expr, values)
            return expr

        outside = [root, *[arg for expr in walk([root], lambda e: e.op is not Op.REDUCE) for arg in expr.args]]
        given = {expr: self._reduction(expr, scope, mask, values) for expr in outside if expr.op is Op.REDUCE}
        return build.rewriter(rule, values | given)(root)

    def _reading(self, memory: Node, coords: Exprs, scope: Scope) -> Expr:
        return intern(Op.GIVEN, memory.dtype, coords, Reading(memory, self.writes.get(memory, ()), scope))

    def _reduction(self, expr: Expr, scope: Scope, mask: Mask, values: Values) -> Expr:
        inner, values = self._within(expr.args[2:], scope, mask, values)
        term = Write(inner, mask, (), expr.value, self._value(expr.args[0], inner, mask, values))
        return _total(build.identity(expr.value, expr.dtype), Total(scope, (term,), in_any_order=True))

    def _kernel(self, kernel: Kernel, scope: Scope, mask: Mask, values: Values) -> None:
        target = kernel.target
        if target and target.node not in self._memories:
            if any(extent(loop).op is not Op.CONST for loop in kernel.loops):
                raise NotLiftableError(_PICKS)
            for point in product(*[map(build.const, range(extent(loop).value)) for loop in kernel.loops]):
                at = values | dict(zip(kernel.loops, point, strict=True))
                coords = tuple(self._value(coord, scope, mask, at) for coord in target.args)
                if any(coord.op is not Op.CONST for coord in coords):
                    raise NotLiftableError(_PICKS)
                place = target.node.read(coords) if coords else target
                values[place] = self._value(kernel.combined(target), scope, mask, at)
            return
        scope, values = self._within(kernel.loops, scope, mask, values)
        value = self._value(kernel.value, scope, mask, values)
        if target:
            coords = tuple(self._value(coord, scope, mask, values) for coord in target.args)
            self._write(target.node, Write(scope, mask, coords, kernel.op, value))

    def _write(self, memory: Node, write: Write) -> None:
        """An assignment that combines the old element with another value is kept as an update, which needs no read."""
        writes, (scope, mask, coords, op, value) = self.writes[memory], write
        old, reached = self._reading(memory, coords, scope), scope[-1].mask if scope else ALWAYS
        whole = self.conditions.chosen([(mask, value), (reached & ~mask, old)])
        updates = None if op else self._updates(whole, old, write._replace(mask=reached))
        if updates and all(each.op is updates[0].op and each.op and each.scope == scope for each in updates):
            made = updates
        else:
            made = [write]
        for new in made:
            last = writes[-1] if writes else None
            if last and (last.scope, last.coords, last.op) == (scope, coords, new.op) and not last.mask & new.mask:
                both = self.conditions.chosen([(last.mask, last.value), (new.mask, new.value)])
                writes, new = writes[:-1], new._replace(mask=last.mask | new.mask, value=both)
            writes += (new,)
        self.writes[memory] = writes

    def _updates(self, value: Expr, old: Expr, like: Write) -> list[Write] | None:
        """The writes that make `value` from `old`, in order. None if it is not made by such writes alone."""
        if value is old or not _holds(value, old):
            return [] if value is old else [like._replace(value=value)]
        if value.op is Op.SELECT and not _holds(value.args[0], old):
            taken = self.conditions.mask(value.args[0])
            yes, no = (
                self._updates(side, old, like._replace(mask=like.mask & where))
                for side, where in zip(value.args[1:], (taken, ~taken), strict=True)
            )
            return None if yes is None or no is None else yes + no
        if value.op is Op.GIVEN and isinstance(total := value.value, Total):
            before = self._updates(value.args[0], old, like)
            return (
                None
                if before is None
                else before + [each._replace(mask=each.mask & like.mask) for each in total.writes]
            )
        if (split := self._last_update(value, old)) is None:
            return None
        earlier, op, operand = split
        before = self._updates(earlier, old, like)
        return None if before is None or _holds(operand, old) else [*before, like._replace(op=op, value=operand)]

    def _last_update(self, value: Expr, old: Expr) -> tuple[Expr, Op, Expr] | None:
        if value.dtype is INDEX and value.op is Op.ADD:
            slope, rest = split_by(value, old)
            is_small = slope is build.ONE and max(map(abs, bounds(rest))) < _SMALL_STEP
            return (old, Op.ADD, rest) if is_small else None
        if (
            value.op is Op.CAST
            and value.args[0].op.scalar
            and convert(old, wide := value.args[0].dtype) in value.args[0].args
        ):
            if not np.can_cast(old.dtype.numpy, wide.numpy) or (old.dtype.bits == 64 and wide.kind != old.dtype.kind):
                return None  # an update that changes nothing would still round
            split = self._last_update(value.args[0], convert(old, wide))
            return split and (old, *split[1:])
        if value.op is Op.SELECT and value.args[0].op in (Op.LESS, Op.LESS_EQUAL) and value.args[2] is old:
            condition, new, _ = value.args
            op = {(old, new): Op.MAXIMUM, (new, old): Op.MINIMUM}.get((condition.args[0], condition.args[1]))
            self.compares_floats |= new.dtype.kind == "f"
            return (old, op, build.select(build.equal(new, new), new, build.identity(op, new.dtype))) if op else None
        if value.op is Op.SUBTRACT:
            return value.args[0], Op.ADD, build.apply(Op.NEGATIVE, value.args[1])
        if value.op in _COMMUTING and value.dtype is not INDEX:
            earlier, operand = value.args if _holds(value.args[0], old) else value.args[::-1]
            return earlier, value.op, operand
        return None

    def _loop(self, way: _Way, scope: Scope) -> Iterator[_Way]:
        """Gives the ways out of it. They differ in which variables have left the type that they started with."""
        loop = self._entries[way.block]
        assert loop.count
        inner = self._inside(scope, self._value(loop.count, scope, way.mask, way.values), way.mask)
        places = {each.block: each for each in (*loop.turns, *loop.heads)}
        [entered] = self._run(way, scope, places, entered=loop.entry)
        first, steady = places[entered.block].variables, loop.heads[-1].variables
        if any(each.variables.keys() != steady.keys() for each in places.values()) or any(
            v not in (first[name], steady[name]) for each in places.values() for name, v in each.variables.items()
        ):
            raise NotLiftableError("it sets a variable for use afterwards, or to several types")
        starts = {name: convert(entered.values[v], steady[name].dtype) for name, v in first.items()}
        olds = {name: intern(Op.GIVEN, v.dtype, (), f"{len(scope)} {name}") for name, v in steady.items()}

        before, passes = self.writes, []
        for head in loop.heads:
            self.writes = before.copy()
            symbols = {v: olds[name] for name, v in head.variables.items() if v is steady[name]}
            start = _Way(head.block, way.mask, entered.values | symbols | {loop.counter: inner[-1].variable})
            passes.append(self._pass(loop, head, start, inner))
        for each in passes:  # a pass must do the same, whatever types it starts with
            at_start = build.substituter(
                {olds[k]: starts[k] for k, v in each.head.variables.items() if v is not steady[k]}
            )
            is_alike = each.ends == {name: at_start(end) for name, end in passes[-1].ends.items()}
            if (
                not is_alike
                or each.writes != self.writes
                or any(passes[0].drifts.get(k) != m for k, m in each.drifts.items())
            ):
                raise NotLiftableError(CARRIES)

        totals, has_drifted = {}, {}
        for name, end in passes[-1].ends.items():
            updates = self._updates(end, olds[name], Write(inner, way.mask, (), None, end))
            if updates is None:
                raise NotLiftableError(CARRIES)
            totals[name] = _total(starts[name], Total(scope, tuple(updates))) if updates else starts[name]
        for name, mask in passes[0].drifts.items():
            drifted = _total(build.FALSE, Total(scope, (Write(inner, mask, (), Op.BITWISE_OR, TRUE),)))
            is_entered = build.less(0, inner[-1].count)
            is_entered = TRUE if _is_known(is_entered) and self._assume(is_entered) else is_entered
            has_drifted[name] = is_entered if mask | self.failing == way.mask | self.failing else drifted
            self.conditions.simpler[build.select(has_drifted[name], totals[name], starts[name])] = totals[name]
        self._drop_range_checks([old for old in olds.values() if old.dtype is INDEX])
        for turn in loop.turns:
            mask, values = way.mask, entered.values | {steady[name]: total for name, total in totals.items()}
            for name, condition in has_drifted.items():
                mask &= self.conditions.mask(
                    condition if turn.variables[name] is steady[name] else build.invert(condition)
                )
            yield _Way(self._blocks[turn.block.targets[-1]], mask, values)

    def _pass(self, loop: SourceLoop, head: Turn, start: _Way, scope: Scope) -> _Pass:
        turns, steady, given = {turn.block: turn for turn in loop.turns}, loop.heads[-1].variables, start.values.copy()
        ways = self._run(start, scope, turns)
        small_arrays = [key for key in given if key.op is Op.READ and key.args]
        if not ways or any(way.values[key] is not given[key] for way in ways for key in small_arrays):
            raise NotLiftableError(CARRIES)
        ends, drifts = {}, {name: 0 for name, variable in head.variables.items() if variable is not steady[name]}
        for name, last in steady.items():
            cases = []
            for way in ways:
                variable = turns[way.block].variables[name]
                if variable is last and name in drifts:
                    drifts[name] |= way.mask
                elif variable is not last and (name not in drifts or way.values[variable] is not given[variable]):
                    raise NotLiftableError("a variable changes its type more than once")
                cases.append((way.mask, convert(way.values[variable], last.dtype)))
            ends[name] = self.conditions.chosen(cases)
        return _Pass(head, ends, drifts, self.writes)

    def _drop_range_checks(self, counts: Sequence[Expr]) -> None:
        """Those of Python ints that take only small steps."""
        self.checks = {
            checked: (mask, check)
            for checked, (mask, check) in self.checks.items()
            if check.site.error is not TraceError or not any(_holds(check, count) for count in counts)
        }


def _total(start: Expr, total: Total) -> Expr:
    return intern(Op.GIVEN, start.dtype, (start, *[level.variable for level in total.scope]), total)


def _picked(read: Expr, values: Values) -> Expr:
    """An element of a small array, at coordinates that vary."""
    position, value = build.ravel(read.args, read.node.shape), build.const(0, read.dtype)
    for point in product(*[map(build.const, range(size.value)) for size in read.node.shape]):
        if element := values.get(read.node.read(point)):
            value = build.select(build.equal(position, build.ravel(point, read.node.shape)), element, value)
    return value
