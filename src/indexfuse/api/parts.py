"""The dispatchers inside a split function, one for each region and each call, and the record that they share."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from types import CodeType, FunctionType

from indexfuse._errors import NotCompiledWarning
from indexfuse.api import pipeline
from indexfuse.api.compiling import COMPILING, Binder, Branches, Options, types_of
from indexfuse.api.devices import device_for
from indexfuse.api.tolerance import Tolerant, as_it_is
from indexfuse.ir.plan import Plan
from indexfuse.regions import steps
from indexfuse.regions.glances import holds_array, may_make_arrays
from indexfuse.regions.obstacles import LITTLE_WORK, Obstacle, loss_in
from indexfuse.regions.report import COMPILED, PYTHON, Listing, Notes
from indexfuse.regions.splitting import Split, Splitter, function_in
from indexfuse.regions.steps import Step, Tree
from indexfuse.trace.arguments import is_array
from indexfuse.trace.functions import Inlined
from indexfuse.trace.location import describe_line, is_standard, with_line
from indexfuse.trace.recording import Request
from indexfuse.trace.script import Allowance
from indexfuse.trace.source import source_of
from indexfuse.trace.tracer import Args, Keywords, Trace

_MAX_OBJECTS = 1000  # that a part finds on each call
# These bound the time of a first call.
_MAX_TRACES = 400
_MAX_COMPILED_NODES = 1200
_MAX_DEPTH = 8
_NO_SOURCE = "Its source is not at hand, so it runs in Python as a whole. Define it in a file or a notebook."
_SPENT = "The function has more to compile than is done at once. Put ix.jit on its helpers too."


class Splits:
    """All that one jitted function has left to Python, and the host of its split functions."""

    lock: AbstractContextManager[object] = COMPILING

    def __init__(self, options: Options, loop_notes: Notes, on_change: Callable[[], None]) -> None:
        self.loop_notes = loop_notes
        self.options = replace(options, errors="raise")  # a region must know whether it has failed
        self.splitters: list[Splitter] = []
        self.plain: dict[CodeType, str] = {}  # the functions that could not be split, with the reason
        self.whole_helpers: dict[CodeType, None] = {}
        self.refused: dict[CodeType, str] = {}
        self.traces = self.nodes = 0
        self.allowance = Allowance()
        self.has_compiled = self._has_warned = False
        self._trees: dict[CodeType, Tree] = {}
        self._alike: dict[Hashable, Splitter] = {}
        self._long_loops: list[tuple[Split, Step]] = []
        self._on_change = on_change

    def binder_for(self, callee: object, obstacle: Obstacle, caller: Split | None, args: Args) -> Binder:
        """Calls with the same obstacle and kinds of array share their regions, so a new trip count compiles nothing."""
        function = function_in(callee)
        if function is None:
            return as_it_is
        source = source_of(function.__code__, function.__globals__)
        problem = steps.problem_with(source) if source else _NO_SOURCE
        self._on_change()
        if source is None or problem:
            if caller is None or caller.owner.scope is function.__globals__:
                self.plain.setdefault(function.__code__, f"{problem} {obstacle.reason}")
            return as_it_is
        if source.code not in self._trees or self._trees[source.code].source.code is not function.__code__:
            self._trees[source.code] = Tree(replace(source, code=function.__code__), function)
        tree = self._trees[source.code]
        key = (tree, id(function.__globals__), caller, obstacle.reason, types_of(args))
        if self._alike.get(key) not in self.splitters:
            self._alike[key] = Splitter(tree, function, self, caller)
            self.splitters.append(self._alike[key])
        return self._alike[key]

    def note_refusal(self, obstacle: Obstacle) -> None:
        if not obstacle.is_error:
            self.refused = dict.fromkeys(obstacle.callees, obstacle.reason) | self.refused

    def forget(self, binder: Binder) -> None:
        self.splitters = [splitter for splitter in self.splitters if splitter is not binder]

    def region(self, function: FunctionType, statements: int, give_up: Callable[[Obstacle], None]) -> "_Region":
        return _Region(function, self, statements, give_up)

    def site(self, caller: Split, close: Callable[[], None]) -> "_Site":
        return _Site(self, caller, close)

    def note_change(self, long_loop: tuple[Split, Step] | None = None) -> None:
        self._long_loops += filter(None, [long_loop])
        self._on_change()

    def settle(self, has_returned: bool) -> None:
        """Once a call has ended, calls to helpers in which nothing is compiled become plain calls again."""
        with self.lock:
            for splitter in self.splitters:
                splitter.settle(has_returned)
                for site in splitter.split.open_sites(splitter.tree.steps).values():
                    if has_returned and isinstance(site, _Site) and site.has_run and not site.is_worthwhile():
                        site.close()
            for splitter in self.splitters:
                splitter.write()

    def warn(self, name: str, obstacle: Obstacle | None) -> None:
        """Gives the one NotCompiledWarning, if it is due. `obstacle` is that of the whole function."""
        loops = [(split, step) for split, step in self._long_loops if not split.has_compiled([*step.within()])]
        self._long_loops = []
        if self._has_warned or not (loops or (obstacle and not self.has_compiled)):
            return
        if loops:
            split, loop = loops[0]
            reasons = [split.reasons.get(step, LITTLE_WORK) for step in loop.within()]
            reason = next((reason for reason in reasons[1:] if reason != LITTLE_WORK), reasons[0]).partition("\n")[0]
            line = describe_line(split.tree.source.code, loop.origin.lineno)
            message = with_line(f"A long loop in {name} ran in Python. {reason}", line)
        else:
            assert obstacle
            message = f"Nothing in {name} was compiled, so it runs as plain Python. {obstacle.reason}"
        self._has_warned = True
        warnings.warn(f"{message}\n  Its report() tells more.", NotCompiledWarning, stacklevel=3)

    def listings(self) -> list[Listing]:
        """One for the function, then one for each helper with something compiled. A caller's line explains the rest."""
        splits: dict[CodeType, list[Split]] = defaultdict(list)
        for splitter in self.splitters:
            is_own = splitter.caller is None or splitter.scope is self.splitters[0].scope
            if is_own or splitter.split.has_compiled(splitter.tree.steps):
                splits[splitter.tree.source.code].append(splitter.split)
        return [
            *map(Listing.of_splits, splits.values()),
            *[Listing.of_whole(code, PYTHON, reason) for code, reason in self.plain.items()],
            *[Listing.of_whole(code, COMPILED) for code in self.whole_helpers if code not in splits],
        ]


class _Part(Tolerant):
    """The dispatcher of a region or a helper, which is compiled only if that pays."""

    def __init__(self, function: object, splits: Splits, statements: int) -> None:
        super().__init__(function, splits.options)
        self._splits, self._statements, self._loop_notes = splits, statements, splits.loop_notes

    def _request(self, args: Args) -> Request:
        return replace(super()._request(args), is_part=True, allowance=self._splits.allowance, max_objects=_MAX_OBJECTS)

    def _grow(self, args: Args, kwargs: Keywords, misses: int, branches: Branches | None) -> Binder | None:
        splits = self._splits
        splits.traces += not self._is_compiled
        if not self._is_compiled and (splits.traces > _MAX_TRACES or splits.nodes > _MAX_COMPILED_NODES):
            return self._fall_back(Obstacle(_SPENT, None), None, args)
        return super()._grow(args, kwargs, misses, branches)

    def _finish(self, traced: Trace, args: Args, plan: Plan | None = None) -> Binder | None:
        try:
            device = device_for(traced.signature, self._options.device)
        except TypeError as error:  # the arrays are on several devices, which Python may yet accept
            return self._fall_back(Obstacle(str(error), None), traced, args)
        lowered = pipeline.lowered_for(traced.graph, device)
        planned = cache(partial(pipeline.schedule, lowered, device))
        # A part that is in use keeps its bounds, and only a GPU says what it cannot do.
        if not self._is_compiled and (
            obstacle := loss_in(traced, lowered if device == "cpu" else None, planned, self._statements)
        ):
            return self._fall_back(obstacle, traced, args)
        self._splits.nodes += 0 if self._is_compiled else len(traced.graph.nodes)
        self._splits.has_compiled = True
        return super()._finish(traced, args, planned())

    @property
    def obstacle(self) -> Obstacle | None:
        return self._obstacle

    def is_worthwhile(self) -> bool:
        return self._is_compiled


def _declining(*args: object) -> None:
    """What a region gives when its statements are to run in Python."""


class _Region(_Part):
    def __init__(
        self, function: FunctionType, splits: Splits, statements: int, give_up: Callable[[Obstacle], None]
    ) -> None:
        super().__init__(function, splits, statements)
        self._give_up, self._declined = give_up, 0

    def _binder(self, obstacle: Obstacle, args: Args) -> Binder:
        self._splits.note_refusal(obstacle)
        return partial(self._decline, obstacle)

    def _decline(self, obstacle: Obstacle, function: object) -> object:
        self._declined += 1
        if self._declined >= 3 and 4 * self._declined > self._hits and not obstacle.is_error:
            self._give_up(obstacle)
            self._give_up = lambda obstacle: None
        return _declining

    def _rerun(self, reason: str) -> Binder:
        return lambda function: _declining


class _Site(_Part):
    """A call in a statement that stays in Python. A helper that it calls is compiled whole, or split in its turn."""

    def __init__(self, splits: Splits, caller: Split, close: Callable[[], None]) -> None:
        super().__init__(operator.call, splits, 1)
        self._calls_first_argument, self.has_run = True, False
        self._caller, self.close, self._splitters = caller, close, list[Splitter]()

    def _compile(
        self, args: Args, kwargs: Keywords, tried: int, misses: int, branches: Branches | None
    ) -> Binder | None:
        self.has_run = True
        self._splits.note_change()
        self._splits.has_compiled |= isinstance(args[0].func if isinstance(args[0], partial) else args[0], Inlined)
        if function := self._helper(args[0], (*args[1:], *kwargs.values())):
            if (reason := self._splits.refused.get(function.__code__)) and not self._variants:
                return self._fall_back(Obstacle(reason), None, args)
            binder = super()._compile(args, kwargs, tried, misses, branches)
            if binder is None:
                self._splits.whole_helpers[function.__code__] = None
            return binder
        if not self._variants:
            self.close()
        return self._fall_back(Obstacle(LITTLE_WORK, None), None, args)

    def _helper(self, callee: object, values: Args) -> FunctionType | None:
        """The function that is called, if it may do array work. One of another package must be given an array."""
        function, chain = function_in(callee), [self._caller.owner]
        while chain[-1].caller:
            chain.append(chain[-1].caller.owner)
        if function is None or len(chain) > _MAX_DEPTH or is_standard(function.__code__):
            return None
        module, own = (str(scope.get("__name__")) for scope in (function.__globals__, chain[-1].scope))
        package = module.partition(".")[0]
        is_closed = package in ("numpy", "indexfuse", "torch") and not module.startswith("torch.nn.modules")
        is_recursive = package != "torch" and any(each.tree.source.code is function.__code__ for each in chain)
        is_own = package == own.partition(".")[0]
        is_near = any(map(holds_array if is_own else is_array, (getattr(callee, "__self__", callee), *values)))
        is_near |= (
            is_own
            and (len(chain) == 1 or function.__globals__ is self._caller.owner.scope)
            and may_make_arrays(function)
        )
        return function if is_near and not (is_closed or is_recursive) else None

    def _binder(self, obstacle: Obstacle, args: Args) -> Binder:
        if obstacle.statement is None:
            return as_it_is
        self._splits.note_refusal(obstacle)
        binder = self._splits.binder_for(args[0], obstacle, self._caller, args)
        self._splitters += [binder] if isinstance(binder, Splitter) else []
        return binder

    def is_worthwhile(self) -> bool:
        return self._is_compiled or any(splitter.is_worthwhile() for splitter in self._splitters)
