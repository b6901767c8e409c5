"""The Graph: a program as pure arrays, with no mutation, implicit broadcast or implicit cast.

A node's Exprs name its coordinates by `axes(node.domain)`, and other nodes by `read` and `size`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain
from typing import ClassVar, NamedTuple, Self, TypeVar, cast

from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX, DType
from indexfuse.ir.expr import MAX_SIZE, Expr, Exprs, find, intern, walk
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.operations import Op
from indexfuse.ir.procedure import Procedure

Rewrite = Callable[[Expr], Expr]


@dataclass(frozen=True, eq=False)
class Node:
    number: int  # its place in program order
    dtype: DType
    shape: Exprs

    @property
    def domain(self) -> Exprs:
        """The shape over which the node's Exprs are evaluated."""
        return self.shape

    def exprs(self) -> Exprs:
        return ()

    def values(self) -> Exprs:
        """Those of its Exprs that give elements, as opposed to coordinates and sizes."""
        return self.exprs()

    def rewritten(self, rewrite: Rewrite, nodes: "dict[Node, Node]") -> Self:
        """A copy with `rewrite` applied to its Exprs, that refers to `nodes[n]` where it referred to n."""
        return replace(self, shape=tuple(map(rewrite, self.shape)))

    def operands(self) -> "Iterator[Node]":
        return (expr.node for expr in find((*self.shape, *self.domain, *self.exprs()), Op.READ, Op.SIZE))

    def read(self, coords: Exprs) -> Expr:
        return intern(Op.READ, self.dtype, coords, self)


@dataclass(frozen=True, eq=False)
class Input(Node):
    """An argument, as it is when the call starts."""

    buffer: Buffer

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        buffer = replace(
            self.buffer, shape=tuple(map(rewrite, self.shape)), strides=tuple(map(rewrite, self.buffer.strides))
        )
        return replace(self, shape=buffer.shape, buffer=buffer)


@dataclass(frozen=True, eq=False)
class Table(Node):
    """An array written out in the program. Its elements, in C order, are known before any kernel runs."""

    elements: Exprs

    def exprs(self) -> Exprs:
        return self.elements

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(self, elements=tuple(map(rewrite, self.elements)))


@dataclass(frozen=True, eq=False)
class Map(Node):
    """`body` at every coordinate. Constants, arithmetic, gathers, broadcasts and reshapes are all Maps."""

    body: Expr

    def exprs(self) -> Exprs:
        return (self.body,)

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(self, shape=tuple(map(rewrite, self.shape)), body=rewrite(self.body))


@dataclass(frozen=True, eq=False)
class Blank(Map):
    """An uninitialised array. An element that is read before it is written may be anything."""


@dataclass(frozen=True, eq=False)
class Leaf(Map):
    """A copy of a value that gradients are taken by. Constant folding does not look through it."""


@dataclass(frozen=True, eq=False)
class Workspace(Map):
    """An array that belongs to one loop of the user's, which changes it in place."""

    is_blank: bool = False  # it starts with any contents
    is_sparse: bool = False  # the loop may touch little of it, so a copy of it all may not pay

    @property
    def base(self) -> Node | None:
        """The node that it is a plain copy of."""
        is_plain = self.body.op is Op.READ and self.body.args == build.axes(self.shape)
        return self.body.node if is_plain and self.body.node.shape == self.shape else None


class Routine(NamedTuple):
    """A function of the arrays' own library. `function(*operands, result)` fills in the result."""

    name: str
    function: Callable[..., object]


@dataclass(frozen=True, eq=False)
class Whole(Node):
    """A node that needs its arguments whole and in memory, so nothing is fused into it."""

    arguments: tuple[Node, ...]

    def exprs(self) -> Exprs:
        return tuple(node.read(node.shape) for node in self.arguments)  # they stand for all the elements

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(super().rewritten(rewrite, nodes), arguments=tuple(nodes[node] for node in self.arguments))


@dataclass(frozen=True, eq=False)
class UserLoop(Whole):
    """A loop of the user's. It reads its arguments, and writes the Workspaces among them. It has no value itself."""


@dataclass(frozen=True, eq=False)
class Program(UserLoop):
    """A loop over elements or short rows, which is one native function."""

    procedure: Procedure

    def exprs(self) -> Exprs:
        return (*super().exprs(), *find(self.procedure.exprs(), Op.SIZE))

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(super().rewritten(rewrite, nodes), procedure=self.procedure.rewritten(rewrite))


class Stage(NamedTuple):
    """The straight-line code between two branches of a Staged loop.

    The buffer of each of its Inputs has the number of a cell. Its writes go to those cells, its results replace the
    cells `resized`, and then its numbers become the values of `variables`.
    """

    graph: "Graph"
    resized: tuple[int, ...]
    variables: Exprs


@dataclass(frozen=True, eq=False)
class Staged(UserLoop):
    """A loop over whole arrays. Cells hold them between stages: first its arguments, then any that are resized."""

    stages: tuple[Stage, ...]
    following: Expr  # the Variable for the number of the stage that runs next; past the last, the loop is over
    starts: tuple[tuple[Expr, Expr], ...]  # Variables, with their first values

    def exprs(self) -> Exprs:
        return (*super().exprs(), *[value for _, value in self.starts])

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        copy = super().rewritten(rewrite, nodes).with_graphs(lambda graph: graph.rewritten(rule=rewrite))
        return replace(copy, starts=tuple((variable, rewrite(value)) for variable, value in self.starts))

    def with_graphs(self, change: "Callable[[Graph], Graph]") -> Self:
        return replace(self, stages=tuple(stage._replace(graph=change(stage.graph)) for stage in self.stages))


@dataclass(frozen=True, eq=False)
class Outcome(Whole):
    """What its first argument, a Workspace, holds once its second, a UserLoop, has run."""


@dataclass(frozen=True, eq=False)
class Remainder(Whole):
    """What a resized cell of its argument, a Staged loop, holds in the end. Its sizes are Variables of that loop."""

    cell: int


@dataclass(frozen=True, eq=False)
class LibraryCall(Whole):
    """The result of a routine on whole arrays. The tracer records its subclasses, and lowering may keep them."""

    routine: Routine


@dataclass(frozen=True, eq=False)
class MatMul(LibraryCall):
    """The product of two stacks of matrices. Their other axes broadcast, and their elements take its dtype."""


@dataclass(frozen=True, eq=False)
class MatVec(MatMul):
    """A product of a matrix with very long rows, and one row or column. BLAS is faster at that too."""


@dataclass(frozen=True, eq=False)
class ComplexMatMul(LibraryCall):
    """As MatMul, of complex matrices. It and its arguments have a further axis, for the real and imaginary parts."""


@dataclass(frozen=True, eq=False)
class Zeros(LibraryCall):
    """Zeros of which few are written. The system gives pages of zeros only as they are touched, so none is filled."""


@dataclass(frozen=True, eq=False)
class Sort(Whole):
    """Its first argument sorted along the last axis, or the positions that sort it. It may keep only the first few.

    An argument with a further axis in front gives several keys for each position, the most significant first. Where the
    library can be called, a `routine` of the other arguments gives the result, so that ties fall as they do there.

    After lowering, the argument is a Workspace. A stable sort is then ours, of signed integers, and any other NumPy's.
    """

    gives_positions: bool
    is_stable: bool
    routine: Routine | None = None


@dataclass(frozen=True, eq=False)
class Concatenate(Node):
    """The `parts` in a row along `axis`. Each is an Expr of the axes of its own shape. Lowering replaces it."""

    axis: int
    lengths: Exprs
    parts: Exprs
    none_empty: bool  # guards say so, and every part may therefore be read at any point

    def exprs(self) -> Exprs:
        return (*self.lengths, *self.parts)

    def values(self) -> Exprs:
        return self.parts

    def pieces(self) -> Iterator[tuple[Expr, Exprs, Expr]]:
        """The start, the shape and the element of each part."""
        start = build.ZERO
        for length, part in zip(self.lengths, self.parts, strict=True):
            yield start, build.with_item(self.shape, self.axis, length), part
            start = build.add(start, length)

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        lengths, parts = tuple(map(rewrite, self.lengths)), tuple(map(rewrite, self.parts))
        return replace(super().rewritten(rewrite, nodes), lengths=lengths, parts=parts)


@dataclass(frozen=True, eq=False)
class Iteration(Node):
    """A node that evaluates `body` over a shape that is not its own."""

    over: Exprs
    body: Expr

    @property
    def domain(self) -> Exprs:
        return self.over

    def exprs(self) -> Exprs:
        return (self.body,)

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        shape, over = tuple(map(rewrite, self.shape)), tuple(map(rewrite, self.over))
        return replace(self, shape=shape, over=over, body=rewrite(self.body))


@dataclass(frozen=True, eq=False)
class Reduce(Iteration):
    """`body` combined by `op` along the axes `reduced` of the domain. The other axes make the shape."""

    op: Op
    reduced: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Scan(Iteration):
    """`body` combined by `op` with all before it along `axis`. The domain is the shape."""

    op: Op
    axis: int
    widens: bool = False  # float32 is accumulated in float64, on devices where that is cheap


@dataclass(frozen=True, eq=False)
class Segment(Iteration):
    """`body` combined by `op` over ranges of the domain's `axis`, one for each coordinate of the shape's.

    `start` and `length` are Exprs of that coordinate. The ranges lie within the axis, and may overlap.
    """

    op: Op
    axis: int
    start: Expr
    length: Expr

    def exprs(self) -> Exprs:
        return (self.start, self.length, self.body)

    def values(self) -> Exprs:
        return (self.body,)

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(super().rewritten(rewrite, nodes), start=rewrite(self.start), length=rewrite(self.length))


@dataclass(frozen=True, eq=False)
class Repeat(Iteration):
    """A vector with a run of copies of `body` for each point of a 1-D domain. `ends` lists where each run ends."""

    ends: Node

    def operands(self) -> Iterator[Node]:
        yield self.ends
        yield from super().operands()

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(super().rewritten(rewrite, nodes), ends=nodes[self.ends])


@dataclass(frozen=True, eq=False)
class Scatter(Iteration):
    """`base`, with `body` written at `coords` for each point of the domain, in C order.

    With an `op`, the element becomes `op(old, body)`, computed in the body's type. Two points of the domain
    reach the same element only if they differ in none but the `colliding` axes.
    """

    base: Node
    coords: Exprs
    op: Op | None
    colliding: tuple[int, ...]
    keeps_order: bool = False  # even a GPU rounds as if it went point by point, since the user wrote a loop

    def exprs(self) -> Exprs:
        return (*self.coords, self.body)

    def values(self) -> Exprs:
        return (self.body,)

    def operands(self) -> Iterator[Node]:
        yield self.base
        yield from super().operands()

    def rewritten(self, rewrite: Rewrite, nodes: dict[Node, Node]) -> Self:
        return replace(
            super().rewritten(rewrite, nodes), base=nodes[self.base], coords=tuple(map(rewrite, self.coords))
        )


@dataclass(frozen=True, eq=False)
class Sized(Iteration):
    """A node that gives a number which later shapes may depend on."""

    low: ClassVar[int]

    @property
    def size(self) -> Expr:
        return intern(Op.SIZE, INDEX, value=self)


@dataclass(frozen=True, eq=False)
class Nonzero(Sized):
    """The flat positions in the domain where `body` holds: a list of length `size`. Its `shape` is unused."""

    low = 0


@dataclass(frozen=True, eq=False)
class Size(Sized):
    """The value of `body`, within MAX_SIZE either way, over an empty domain."""

    low = -MAX_SIZE


@dataclass(frozen=True, eq=False)
class Variable(Sized):
    """An int within MAX_SIZE either way, which a loop of the user's sets. It is in no Graph."""

    low = -MAX_SIZE


@dataclass(frozen=True, eq=False)
class Count(Variable):
    """A Variable from 0 up to, but not including, `body`. Most count the passes of a loop."""

    low = 0


class Order(Enum):
    """The memory order of an array: the last axis runs fastest in C, the first in Fortran."""

    C = "C"
    F = "F"

    def axes(self, rank: int) -> tuple[int, ...]:
        """From slowest to fastest."""
        return tuple(range(rank))[:: 1 if self is Order.C else -1]


@dataclass(frozen=True)
class Result:
    """A node that the call returns in a fresh array. No two results share a node."""

    node: Node
    swapped: bool = False  # in the other byte order
    order: Order | None = None  # without one, the scheduler picks


N = TypeVar("N", bound=Node)


class GraphBuilder:
    """The nodes of a Graph under construction, in program order."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._shared: dict[tuple[object, ...], Node] = {}

    def add(self, kind: type[N], dtype: DType, shape: Exprs, *fields: object) -> N:
        self.nodes.append(node := kind(len(self.nodes), dtype, shape, *fields))
        return node

    def share(self, kind: type[N], dtype: DType, shape: Exprs, *fields: object) -> N:
        """As `add`, but gives an earlier node if it is the same. So equal masks have one count."""
        key = (kind, dtype, shape, fields)
        if key not in self._shared:
            self._shared[key] = self.add(kind, dtype, shape, *fields)
        return cast(N, self._shared[key])


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in program order
    guards: Exprs  # conditions on params under which the graph is the program
    checks: tuple[Node, ...]  # Maps and UserLoops that run whether or not they are used, because they can fail
    results: tuple[Result, ...]
    writes: tuple[tuple[Input, Node], ...]  # what each written argument holds in the end
    numbers: Exprs  # scalars that the caller needs to build its return value

    def pruned(self) -> "Graph":
        """Without the nodes that nothing needs."""
        needed: set[Node] = {*self.checks, *(result.node for result in self.results), *chain(*self.writes)}
        needed.update(expr.node for expr in find(self.numbers, Op.SIZE))
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.operands())
        return replace(
            self, nodes=tuple(node for node in self.nodes if node in needed and not isinstance(node, Variable))
        )

    def rewritten(
        self,
        replacements: Mapping[Expr, Expr] | None = None,
        rule: Rewrite = lambda expr: expr,
        expand: Callable[[Node], Sequence[Node]] = lambda node: (node,),
    ) -> "Graph":
        """A pruned copy, with `replacements` for params and `rule` applied to every Expr.

        `expand` then gives the nodes that take the place of each one. The last of them holds its value.
        """
        nodes: dict[Node, Node] = {}
        ordered: list[Node] = []
        rewrite = build.rewriter(lambda expr: rule(relinked(expr, nodes)), replacements)
        for node in self.pruned().nodes:
            ordered += expand(node.rewritten(rewrite, nodes))
            nodes[node] = ordered[-1]
        return Graph(
            tuple(ordered),
            self.guards,
            tuple(nodes[check] for check in self.checks),
            tuple(replace(result, node=nodes[result.node]) for result in self.results),
            tuple((cast(Input, nodes[argument]), nodes[value]) for argument, value in self.writes),
            tuple(map(rewrite, self.numbers)),
        ).pruned()

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those in the stages of its loops."""
        for node in self.nodes:
            yield node
            for stage in node.stages if isinstance(node, Staged) else ():
                yield from stage.graph.nodes

    def only_checks(self) -> "Graph":
        """Its checks in their own order, each after what it needs. An index's node may precede an earlier check's."""
        places = {node: place for place, node in enumerate(self.nodes)}
        ordered: dict[Node, None] = {}
        for check in self.checks:
            needed, pending = set[Node](), [check]
            while pending:
                if (node := pending.pop()) not in ordered and node not in needed and not isinstance(node, Variable):
                    needed.add(node)
                    pending += node.operands()
            ordered |= dict.fromkeys(sorted(needed, key=places.__getitem__))
        return replace(self, nodes=tuple(ordered), results=(), writes=(), numbers=())

    def data_inputs(self) -> set[Node]:
        """The arguments whose elements reach a result or are written, other than as an index or a mask."""
        reached = {*(result.node for result in self.results), *chain(*self.writes)}
        for node in reversed(self.nodes):
            if node in reached and not isinstance(node, Sized):
                reached.update([node.base] if isinstance(node, Scatter) else [])
                # The operands of a read are coordinates, so the walk stops at each.
                reached.update(e.node for value in node.values() for e in _outside_reads(value) if e.op is Op.READ)
        return {node for node in reached if isinstance(node, Input)}


def value_at(node: Map | Reduce, coords: Exprs, new_variable: Callable[[Expr], Expr]) -> Expr:
    """The formula for one element. `new_variable` gives an unused variable over the size of a reduced axis."""
    if isinstance(node, Map):
        return build.at_coords(node.shape, coords)(node.body)
    given, point = iter(coords), list[Expr]()
    for axis, size in enumerate(node.over):
        size = build.at_coords(node.over[:axis], tuple(point))(size) if size.variables else size  # a ragged axis
        point.append(new_variable(size) if axis in node.reduced else next(given))
    body = build.at_coords(node.over, tuple(point))(node.body)
    return build.reduce(node.op, body, [point[axis] for axis in node.reduced])


def chain_of(last: Node) -> list[Node]:
    """The values that lead to `last` by writes in place, oldest first. An Input that they start from is left out."""
    chain = [last]
    while True:
        match chain[-1]:
            case Scatter(base=base) if not isinstance(base, Input):
                chain.append(base)
            case Outcome(arguments=(base, _)) | Workspace(base=Scatter() | Outcome() as base):
                chain.append(base)
            case _:
                return chain[::-1]


def relinked(expr: Expr, nodes: Mapping[Node, Node]) -> Expr:
    """A read or size of an old node as one of its copy. The simplifier may hand back one that is new already."""
    is_old = expr.op in (Op.READ, Op.SIZE) and expr.value in nodes
    return intern(expr.op, expr.dtype, expr.args, nodes[expr.value]) if is_old else expr


def _outside_reads(body: Expr) -> list[Expr]:
    return [body, *(arg for expr in walk([body], lambda e: e.op is not Op.READ) for arg in expr.args)]
