"""Traces the passes of a compiled loop. Each statement is traced once for each set of types that it can meet."""

import ast
import operator
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from types import CodeType, FunctionType

from indexfuse._errors import TraceError
from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX
from indexfuse.ir.expr import Expr, Site, known_before_running
from indexfuse.ir.graph import Count, Map
from indexfuse.ir.procedure import SourceLoop, Turn
from indexfuse.regions import names
from indexfuse.regions.hooks import DONE, Hooked
from indexfuse.regions.joins import Joins, State
from indexfuse.regions.kinds import Values, is_scalar, leaves, scalar_expr
from indexfuse.regions.objects import contents_of_objects
from indexfuse.regions.outlining import outlined_code
from indexfuse.regions.sequences import Passes
from indexfuse.regions.steps import Step, inputs_of
from indexfuse.trace.array import TracedArray
from indexfuse.trace.location import line_of, names_a_stand_in, was_met_by_user, was_raised_by_user
from indexfuse.trace.paths import Paths
from indexfuse.trace.recording import assume, can_decide, current, decide, new_node
from indexfuse.trace.refusals import REFUSALS, refuse
from indexfuse.trace.script import Script
from indexfuse.transform.lifting.effects import CARRIES

_ITEM = ".item"
_MAX_TURNS = 32  # of one loop
_MAX_ARRAY_TURNS = 6  # that differ in nothing but their arrays
_MOST_PASSES = 1 << 20  # that count for one loop, so that a product of counts cannot overflow
_MOST_BRIEF_PASSES = 1 << 24
_PYTHONS_ERRORS = (IndexError, ValueError, ArithmeticError, UnboundLocalError)


class Loop:
    """A *turn* decides whether there is another pass, and a *head* starts one. There is one for each set of types."""

    def __init__(
        self,
        hooked: Hooked,
        variables: Values,
        scope: dict[str, object],
        passes: Passes | None,
        paths: Paths,
        is_outermost: bool,
    ) -> None:
        self._tree, self._step, self._variables, self._scope = hooked.tree, hooked.step, variables, scope
        self._passes, self._paths, self._is_outermost, self.joins = passes, paths, is_outermost, Joins(paths, variables)
        self._script = paths if isinstance(paths, Script) else None
        self._stop = passes.count if passes else build.ZERO
        self._counter, self._next = self._counts()
        self._codes: dict[Hashable, CodeType] = {}
        self._turns: dict[frozenset[Hashable], State] = {}
        self._heads: dict[Hashable, State] = {}
        self._pending: list[Callable[[], None]] = []
        self._exits: list[State] = []
        node = self._step.node
        if isinstance(node, ast.For):
            item = ast.copy_location(ast.Name(_ITEM, ast.Load()), node.target)
            start: ast.stmt = ast.copy_location(ast.Assign([node.target], item), node.target)
        else:
            assert isinstance(node, ast.While)
            start = ast.copy_location(ast.Return(node.test), node.test)
        self._start = Step(-1, start, node, [], live_after=self._tree.variables)
        line = self._tree.source.code.co_filename, node.lineno
        self._source = SourceLoop(line, paths.new_block(), passes.count if passes else None, self._counter)

    def _counts(self) -> tuple[Expr, Expr]:
        """Variables for a pass, and for one that may be just past the last."""
        own, past = (self._paths.variable(Count, INDEX, (), (), build.add(self._stop, k)).size for k in (0, 1))
        return own, past

    def run(self) -> list[State]:
        """The ways out of the loop, with the variables that it has bound on each."""
        paths, passes, entry = self._paths, self._passes, self._source.entry
        outer = paths.passes
        self._count_passes()
        self._inside = self._most = paths.passes
        bound = {name: value for name, value in self._variables.items() if name in self._step.binds}
        if passes and passes.is_listed:
            self._unroll([State(paths.block, bound)], passes.count.value)
        else:
            paths.explore(paths.block, partial(paths.jump, entry))
            entry.passes = passes.count if passes and self._is_brief else build.ZERO
            paths.explore(entry, partial(self._enter, bound))
        while self._pending:
            self._pending.pop(0)()
        paths.passes = build.maximum(outer, self._most)
        if not self._exits:
            refuse("The loop never ends normally", "Give it a way out")
        return self.joins.joined(self._exits)

    def _enter(self, values: Values) -> None:
        passes, script, first = self._passes, self._script, build.ZERO
        is_known = passes is not None and known_before_running(passes.count)
        if script:
            script.loops.append(self._source)
        else:
            current().progress.loop_notes[self._source.line] = (
                "The loop runs its kernels in order, and threads share each large one."
            )
        if passes and is_known and self._is_outermost and script:  # a thread may be given any range of the passes
            script.count, script.bounds = passes.count, self._counts()
            first, self._stop = script.bounds
        elif self._is_outermost or not passes:
            self.keep_in_order("its count, or that of a loop inside it, is not known when it starts")
        elif is_known and can_decide(passes.count) and not decide(build.less(passes.count, _MOST_BRIEF_PASSES)):
            self.keep_in_order("a loop inside it is so long that it must pause for Ctrl-C")
        # Without a turn first, a variable that has another type after one pass cannot leave with its first.
        if (
            self._is_outermost
            and passes
            and self._step.binds & self._step.live_at_head
            and assume(build.less(0, passes.count))
        ):
            self._to_head(values, first)
        else:
            self._to_turn(values, first)

    def _unroll(self, states: list[State], count: int) -> None:
        for position in range(count):
            states = self.joins.joined([end for state in states for end in self._pass(state, build.const(position))])
        for state in states:
            self._finish(state)

    def _count_passes(self) -> None:
        may_end_early = any(step.exits - {names.CONTINUE} for step in self._step.blocks[0])
        if self._passes and can_decide(self._passes.count) and not may_end_early:
            product = build.multiply(self._paths.passes, build.minimum(self._passes.count, _MOST_PASSES))
            self._paths.passes = build.minimum(product, _MOST_PASSES**2)

    @cached_property
    def _is_brief(self) -> bool:
        """Whether it surely ends soon, and so need not pause. A pause keeps values out of registers."""
        passes, inside = self._passes, [node for step in self._step.blocks[0] for node in ast.walk(step.node)]
        if not (passes and self._script) or any(isinstance(node, (*names.LOOPS, ast.Slice)) for node in inside):
            return False
        return passes.has_array or assume(build.less(passes.count, _MOST_BRIEF_PASSES))

    def keep_in_order(self, reason: str) -> None:
        if self._script:
            self._script.why_in_order = self._script.why_in_order or reason

    def _live(self, values: Values, live: set[str]) -> Values:
        return {name: value for name, value in values.items() if name in live}

    def _to_turn(self, values: Values, position: Expr) -> None:
        values = self._live(values, self._step.live_at_head)
        if (key := self.joins.key(values)) not in self._turns:
            self._limit_turns(values)
            turn = self._turns[key] = self.joins.head(values)
            self._pending.append(partial(self._turn, turn))
            self._source.turns.append(self._described(turn))
            if self._is_outermost and values:
                self.keep_in_order(f"a pass needs {min(values)} from the one before, or it is used afterwards")
        self.joins.jump(self._turns[key], values, *[(self._next, position)] if self._passes else [])

    def _described(self, state: State) -> Turn:
        found = leaves(state.values)
        carried = [v for name, v in found.items() if not is_scalar(v) and v is not self._variables.get(str(name[0]))]
        if carried or not self._passes:
            self._source.obstacle = CARRIES if self._passes else "it has a `while`"
        return Turn(state.block, {name: scalar_expr(value) for name, value in found.items() if is_scalar(value)})

    def _limit_turns(self, values: Values) -> None:
        scalars = self.joins.key({name: value for name, value in values.items() if is_scalar(value)})
        has_arrays = any(isinstance(value, TracedArray) and not value.is_scalar for value in leaves(values).values())
        is_changing = has_arrays and sum(scalars <= key for key in self._turns) >= _MAX_ARRAY_TURNS
        if is_changing and self._script:
            self._script.leave_to_stages()
        if is_changing or len(self._turns) >= _MAX_TURNS:
            refuse("Each pass starts with other arrays or types than the one before", "Update arrays in place")

    def _turn(self, turn: State) -> None:
        def test() -> Values:
            if self._passes:
                return turn.values | {names.RETURN: decide(build.less(self._next, self._stop))}
            values = self._call(self._start, turn.values, {})
            return values | {names.RETURN: bool(values[names.RETURN])}

        states = self._explore(turn, test)
        for state in states:
            if state.values.pop(names.RETURN):
                self._paths.explore(state.block, partial(self._to_head, state.values, self._next))
            else:
                self._finish(state)

    def _to_head(self, values: Values, position: Expr) -> None:
        values = self._live(values, self._step.live_in_pass)
        if (key := self.joins.key(values)) not in self._heads:
            head = self._heads[key] = self.joins.head(values)
            head.block.passes = build.ZERO if self._is_brief else build.ONE
            self._pending.append(partial(self._head, head))
            self._source.heads.append(self._described(head))
        self.joins.jump(self._heads[key], values, *[(self._counter, position)] if self._passes else [])

    def _head(self, head: State) -> None:
        for block, values in self._pass(head, self._counter):
            self._paths.explore(block, partial(self._to_turn, values, build.add(self._counter, 1)))

    def _pass(self, start: State, position: Expr) -> list[State]:
        """The states in which a pass ends, and the loop goes on."""
        states, continued, passes = [start], list[State](), self._passes
        if passes:
            states = self._explore(start, lambda: self._call(self._start, start.values, {_ITEM: passes.item(position)}))
        for step in self._step.blocks[0]:
            self._paths.passes = self._inside
            states = self.joins.joined([end for state in states for end in self._advance(step, state, continued)])
            self._most = build.maximum(self._most, self._paths.passes)
        ends = [State(block, self._live(values, self._step.live_at_head)) for block, values in states + continued]
        return self.joins.joined(ends)

    def _finish(self, state: State) -> None:
        """Leaves the loop with no `break`."""
        has_else = bool(self._step.blocks[1])
        values = self._live(state.values, self._step.live_at_head if has_else else self._step.live_after)
        self._exits.append(State(state.block, values | {DONE: None} if has_else else values))

    def _advance(self, step: Step, state: State, continued: list[State]) -> list[State]:
        """Runs one statement. Gives the states that go on to the next."""
        states = []
        for block, values in self._explore(state, partial(self._call, step, state.values, {})):
            if names.RETURN in values or names.BREAK in values:
                self._source.obstacle = "it may end early"
                self.keep_in_order(self._source.obstacle * self._is_outermost)
            if names.RETURN in values:
                self._exits.append(State(block, self._live(values, {names.RETURN, *self._step.left_for})))
            elif names.BREAK in values:
                self._exits.append(State(block, self._live(values, self._step.live_after)))
            elif names.CONTINUE in values:
                continued.append(State(block, values))
            else:
                states.append(State(block, self._live(values, step.live_after)))
        return states

    def _call(self, step: Step, values: Values, more: Values) -> Values:
        variables = {name: value for name, value in self._variables.items() if name not in self._step.binds}
        variables |= values | more
        inputs = [*inputs_of(self._tree, [step], variables), *more]
        if (key := (step, *inputs)) not in self._codes:
            self._codes[key] = outlined_code(self._tree, [step], inputs, is_numbered=False)
        arguments = tuple(variables[name] for name in inputs)
        before = contents_of_objects(arguments, set())
        outputs: Values = FunctionType(self._codes[key], self._scope)(*arguments)
        after = contents_of_objects(arguments, set())
        if len(after) != len(before) or not all(map(operator.is_, after, before)):
            refuse("The loop changes a list, a dict or an object", "Write into an array instead", self._place(step))
        return values | outputs

    def _place(self, step: Step) -> tuple[CodeType, int]:
        return self._tree.source.code, step.node.lineno

    def _explore(self, state: State, action: Callable[[], Values]) -> list[State]:
        """A path that raises becomes a failed check, and goes no further."""

        def run() -> Values | None:
            texts = len(current().placeholders)
            try:
                return action()
            except BaseException as error:  # the path may be one that no call takes
                if REFUSALS.get() or isinstance(error, TraceError):
                    raise
                _fail_with(error, has_text=len(current().placeholders) > texts)
                del current().placeholders[texts:]
                return None

        ends = self._paths.explore(state.block, run)
        if refusals := REFUSALS.get():  # the user's code has caught one
            raise refusals[0]
        return [State(block, values) for block, values in ends if values is not None]


def _fail_with(error: BaseException, has_text: bool) -> None:
    """A plain `raise` gives the same error in the call. For any other, Python takes the call over if it may."""
    is_raised, is_users = was_raised_by_user(error), was_met_by_user(error) and not names_a_stand_in(error)
    if not (is_raised or isinstance(error, _PYTHONS_ERRORS) or (is_users and isinstance(error, Exception))):
        raise error
    checks, text = current().checks, error.args[0] if len(error.args) == 1 else None
    is_plain = type(error).__module__ == "builtins" and type(text) is str and not has_text
    escaped, line = str(text).replace("{", "{{").replace("}", "}}"), line_of(error)
    if is_plain and is_raised and isinstance(error, Exception):
        kind, message, line = type(error), escaped, ""
    elif is_plain and isinstance(error, _PYTHONS_ERRORS) and not current().request.is_tolerant:
        kind, message = type(error), f"{escaped} (any sizes are those of the call that was compiled)"
    else:
        kind = TraceError
        message = f"A compiled loop cannot raise this line's {type(error).__name__}. Test for it before the loop."
    checks.sites.append(site := Site(len(checks.sites), kind, message, line))
    body = build.require(build.FALSE, (), site)
    checks.keep(new_node(Map, body.dtype, (), body))
