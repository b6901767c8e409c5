"""Where the user's code is in a trace, and how much it has done. Limits on that keep compiling short."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import NoReturn

from indexfuse.trace.location import Place, is_in_loop, user_frames, user_place
from indexfuse.trace.refusals import MAX_OPERATIONS, limit_operations, refuse

# Where Python can run a loop instead, it is unrolled only so far. One whose trip count is a run-time number would be
# compiled again for each count, so it is unrolled less far.
_FIXED_LIMITS, _COUNTED_LIMITS = (400, 800), (32, 300)  # passes, and nodes
_MAX_NODES = 3000
_MAX_NUMBERS = 3000
_MAX_LOOKUPS = 50_000  # of a module's members, each of which is ten times slower than in Python
SHORT_LOOP = 32  # passes; a longer loop is compiled as one if it can be


class Progress:
    def __init__(
        self, is_tolerant: bool, may_ask_for_loops: bool, unrolled: dict[Hashable, str] | None, spends_arrays: bool
    ) -> None:
        """A trace first unrolls every loop. With `unrolled` it compiles them, but for those, which have a reason."""
        self.statement = 0  # of a region
        self.first_write: int | None = None  # the statement that first wrote to an argument
        self.active: set[int] = set()  # the statements that called a library's function
        self._origins: list[tuple[Place | None, int]] = []  # for each node, the user's line and the statement
        self.products: list[int] = []  # the statements that multiply a large argument by a vector
        self.gradient_ends: list[int] = []  # the statement of each result that autograd would record
        self.guesses: list[int] = []  # the statement of each
        self.originals: dict[CodeType, CodeType] = {}  # the user's own code, by that which is traced
        self.unrolled, self.asks_for_loops, self.is_in_loop = unrolled, False, False
        self.loop_notes: dict[tuple[str, int], str] = {}  # for the report, by file and line
        self.failed_loop: Hashable = None  # the one that stopped this trace, as it could not be compiled
        self.spends_arrays = spends_arrays  # as `regions/exits.py` says
        self.loop_problem = ""  # why the last loop that is being unrolled was not compiled
        self.programs = self.operations = self._numbers = self._lookups = self._depth = 0
        self._is_tolerant, self._may_ask_for_loops, self._may_count_passes = is_tolerant, may_ask_for_loops, False
        self._passes: Counter[tuple[int, ...]] = Counter()

    def offer_loop(self) -> None:
        """Called where unrolling goes badly. If that is in a loop, it ends the trace for one that compiles loops."""
        if self._may_ask_for_loops and any(map(is_in_loop, user_frames())):
            self.asks_for_loops = True
            refuse("The loop is not unrolled", "It is compiled instead")

    def refuse_loop(self, problem: str) -> NoReturn:
        self.offer_loop()
        remedy = "Python runs it, and only the array work in its body is compiled"
        refuse(f"{problem}, and was not compiled: {self.loop_problem}" if self.loop_problem else problem, remedy)

    def note_index(self) -> None:
        """A run-time number is used as a Python int, perhaps as a trip count."""
        self.offer_loop()
        self._may_count_passes = True

    def note_node(self, number: int) -> None:
        limit_operations(number + 1)
        self._origins += [(user_place(), self.statement)] * (number + 1 - len(self._origins))

    def origin(self, number: int) -> tuple[Place | None, int]:
        """The line and the statement that made a node. A gradient's last nodes have no line."""
        return self._origins[number] if number < len(self._origins) else (None, self.statement)

    def note_number(self) -> None:
        self._numbers += 1
        limit_operations(self._numbers, 5 * MAX_OPERATIONS)
        if self._numbers > _MAX_NUMBERS:
            self._note_long_loop()

    def note_lookup(self) -> None:
        self._lookups += 1
        if self._lookups > _MAX_LOOKUPS:
            self._note_long_loop()

    def _note_long_loop(self) -> None:
        self.offer_loop()
        if self._is_tolerant and any(map(is_in_loop, user_frames())):
            self.refuse_loop("The loop is too long to unroll")
        elif self._is_tolerant:
            refuse(
                "The call has too many operations or Python numbers", "If a long list holds them, make it an ndarray"
            )

    @contextmanager
    def operation(self) -> Iterator[None]:
        """Wraps a call of a library's function. Calls are counted as well as nodes, since a view adds no node."""
        self.operations += 1
        self.active.add(self.statement)
        limit_operations(self.operations, 2 * MAX_OPERATIONS)
        if (self._is_tolerant or self._may_ask_for_loops) and not (self._depth or self.is_in_loop):
            self._passes[stack := tuple([n for f in user_frames() for n in (id(f.f_code), f.f_lasti)])] += 1
            passes, nodes = self._passes[stack], len(self._origins)
            most_passes, most_nodes = _COUNTED_LIMITS if self._may_count_passes else _FIXED_LIMITS
            if passes > SHORT_LOOP:
                self.offer_loop()
            if passes > most_passes or (passes > 4 and nodes > most_nodes) or nodes > _MAX_NODES:
                self._note_long_loop()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
