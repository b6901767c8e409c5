"""The trace in progress, and the functions by which a library's implementations add to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Protocol

from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX, DType
from indexfuse.ir.expr import MAX_SIZE, Expr, Exprs, contains, known_before_running
from indexfuse.ir.graph import Graph, GraphBuilder, N, Node, Result, Size
from indexfuse.ir.operations import Op
from indexfuse.trace.checks import Checks
from indexfuse.trace.guards import Guards
from indexfuse.trace.guesses import Guesses
from indexfuse.trace.paths import Paths
from indexfuse.trace.progress import Progress
from indexfuse.trace.refusals import MAX_RANK, refuse
from indexfuse.trace.script import Allowance, Script
from indexfuse.trace.staging import Staging

if TYPE_CHECKING:
    from indexfuse.trace.capture import Capture
    from indexfuse.trace.results import Results
    from indexfuse.trace.text import Placeholder


@dataclass(frozen=True)
class Request:
    """How a call is to be traced."""

    specialises: bool = True  # short axes become constants
    follows_errstate: bool = False  # NumPy's error state around the call counts, and not only blocks inside it
    jit: Callable[[Callable[..., object]], Callable[..., object]] | None = None  # compiles with the same options
    finish: Callable[[object], object] | None = None  # an export's: replaces the traced return value
    loops: "Loops | None" = None
    runs_programs: bool = True  # the device can run a loop over elements in order
    prefers_unrolling: bool = False  # a compiled loop has met a number that only Python can hold
    # The rest is for a call that Python can take over. `print`, long loops and the like are then left to it.
    is_tolerant: bool = False
    is_part: bool = False  # of a split function, whose later lines may write what this reads
    may_rerun: bool = False  # even once it has started, so a branch on contents can be guessed
    branches: tuple[bool, ...] = ()  # the sides to take at the first such branches
    unstable: frozenset[str] = frozenset()  # lines whose guards have failed too often
    allowance: Allowance | None = None  # shared by all its traces; without one, each loop has its own
    max_objects: int = 200_000  # that the dispatcher finds on each call


class Loops(Protocol):
    """The front end for loops, which works on the user's source."""

    def code_of(self, function: FunctionType) -> CodeType | None:
        """The function's code with a hook before each loop. None if it has no loop, or no source."""

    def hooks(self) -> dict[str, object]:
        """The globals that such code uses."""


class Session(Protocol):
    """What a library with rules of its own keeps during one trace."""

    def results(self, capture: "Capture", returned: object) -> "Results": ...


class Recording:
    def __init__(self, request: Request, capture: "Capture", is_static: bool, progress: Progress) -> None:
        self.request, self.capture, self.progress = request, capture, progress
        self.graph, self.guards = GraphBuilder(), Guards(is_static, request.unstable, progress.offer_loop)
        # The loops that are being recorded. One over elements may be inside one over whole arrays.
        self.script: Script | None = None
        self.staging: Staging | None = None
        self.checks = Checks(self.graph, self.guards, request.may_rerun)
        self.session: Session | None = None
        self.leaves: list[Node] = []  # the values that gradients are taken by
        self.placeholders: list[Placeholder] = []
        self.guesses = Guesses(self.checks, request.branches)

    @property
    def loop(self) -> Paths | None:
        return self.script or self.staging

    @contextmanager
    def writing_to(self, loop: Paths | None) -> Iterator[None]:
        """New nodes go to this loop for a while, or with None to the Graph."""
        before = self.script, self.staging
        if isinstance(loop, Script):
            self._set(loop, self.staging)
        else:
            self._set(None, loop if isinstance(loop, Staging) else None)
        try:
            yield
        finally:
            self._set(*before)

    def _set(self, script: Script | None, staging: Staging | None) -> None:
        self.script, self.staging = script, staging
        self.checks.builder, self.progress.is_in_loop = self.loop or self.graph, bool(self.loop)

    def graph_of(self, ends: list[Node]) -> Graph:
        """What has been recorded so far, with these nodes as its results."""
        return Graph(tuple(self.graph.nodes), (), tuple(self.checks.nodes), tuple(map(Result, ends)), (), ())


ACTIVE: ContextVar[Recording] = ContextVar("recording")
current = ACTIVE.get


def is_tracing() -> bool:
    return ACTIVE.get(None) is not None


def new_node(kind: type[N], dtype: DType, shape: Exprs, *fields: object) -> N:
    return _within_limits(shape).add(kind, dtype, shape, *fields)


def shared_node(kind: type[N], dtype: DType, shape: Exprs, *fields: object) -> N:
    """As `new_node`, but gives an earlier node if it is the same."""
    return _within_limits(shape).share(kind, dtype, shape, *fields)


def _within_limits(shape: Exprs) -> GraphBuilder:
    graph, script = current().graph, current().script
    if not script:
        current().progress.note_node(len(graph.nodes))
    if len(shape) > MAX_RANK:
        refuse(f"An array has more than {MAX_RANK} axes", "Merge some of them with reshape")
    return current().loop or graph


def can_decide(condition: Expr) -> bool:
    return current().guards.can_decide(condition)


def decide(condition: Expr) -> bool:
    """The condition's value in the example, under a guard. One on contents is guessed, unless the call is strict."""
    if (loop := current().loop) and not can_decide(condition):
        return loop.decide(condition)
    if current().request.may_rerun and not known_before_running(condition):
        return current().guesses.guess(condition, current().progress)
    return current().guards.decide(condition)


def guess(condition: Expr) -> bool:
    """As `decide`, for how a loop has ended. The condition is likely, and is guessed even in a strict call."""
    recording = current()
    if recording.loop or can_decide(condition):
        return decide(condition)
    if recording.request.finish:
        refuse(
            "The types of a loop's results depend on how it ends, and an export's are fixed",
            "Start each variable with the type that it ends with, or give a Dim a least size",
        )
    return recording.guesses.guess(condition, recording.progress, is_likely=True)


def assume(condition: Expr) -> bool:
    return current().guards.assume(condition)


def ensure(condition: Expr, error: type[Exception], message: str, *details: Expr, over: Exprs = ()) -> None:
    current().checks.ensure(condition, error, message, *details, over=over)


def as_size(value: Expr) -> Expr:
    """An index Expr in a form that shapes may hold: any array element in it is read out first."""
    return shared_node(Size, INDEX, (), (), limited(value)).size if contains(value, Op.READ) else value


def limited(value: Expr) -> Expr:
    """Clamped to where it still exceeds every size, but cannot overflow."""
    return build.minimum(build.maximum(value, -MAX_SIZE), MAX_SIZE)
