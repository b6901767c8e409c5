"""A finished Graph as a function again, so that a later call can differentiate what an earlier one computed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX, UNSIGNED
from indexfuse.ir.expr import Expr, find
from indexfuse.ir.graph import Graph, Input, Leaf, Map, Node, relinked
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import multiply_all
from indexfuse.ir.signature import Fetch
from indexfuse.trace.array import TracedArray
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import integer_value
from indexfuse.trace.recording import can_decide, current, decide, new_node
from indexfuse.transform.derivatives import NotDifferentiableError, without_detached
from indexfuse.transform.gradient import pull_back
from indexfuse.transform.residuals import Residuals, residuals_of


class Replay:
    """The part of a trace that leads to `ends`, kept to be run again in another trace on new inputs."""

    def __init__(self, ends: Sequence[Node]) -> None:
        recording = current()
        self._graph = _leading_to(ends).rewritten(recording.guards.equalities)
        self._sites = tuple(recording.checks.sites)
        self.inputs = [node for node in self._graph.nodes if isinstance(node, Input)]
        exprs = [expr for node in self._graph.nodes for expr in (*node.shape, *node.domain, *node.exprs())]
        params, sizes = find(exprs, Op.PARAM), {size for node in self.inputs for size in node.shape}
        self._others = [param for param in params if param not in sizes]
        self.numbers = [build.cast(_as_integer(param), INDEX) for param in self._others]
        equalities = [
            guard
            for guard in map(build.substituter(recording.guards.equalities), recording.guards.lines)
            if guard.op is Op.EQUAL
        ]
        self._facts = [guard for guard in equalities if set(params).issuperset(find([guard], Op.PARAM))]

    def __call__(self, arrays: Sequence[TracedArray], numbers: Sequence[object]) -> tuple[list[Node], list[Node]]:
        """Adds the nodes to a trace that has no check yet. Gives those for the inputs, and those for the ends."""
        recording, given = current(), list(zip(self.inputs, arrays, strict=True))
        nodes: dict[Node, Node] = {node: new_node(Leaf, node.dtype, a.sizes, a.element()) for node, a in given}
        sizes = [pair for node, array in given for pair in zip(node.shape, array.sizes, strict=True)]
        params = {old: new for old, new in sizes if old.op is Op.PARAM}
        params.update(
            (param, _from_integer(integer_value(n), param)) for param, n in zip(self._others, numbers, strict=True)
        )
        rewrite = build.rewriter(lambda expr: relinked(expr, nodes), params)
        for fact in (*[build.equal(rewrite(old), new) for old, new in sizes], *map(rewrite, self._facts)):
            decide(fact)
        recording.checks.sites += self._sites
        for node in self._graph.nodes:
            if node not in nodes:
                nodes[node] = replace(node.rewritten(rewrite, nodes), number=len(recording.graph.nodes))
                recording.graph.nodes.append(nodes[node])
        recording.checks.nodes.update(dict.fromkeys(nodes[check] for check in self._graph.checks))
        return [nodes[node] for node in self.inputs], [nodes[result.node] for result in self._graph.results]


def _as_integer(param: Expr) -> Expr:
    return build.bitcast(param, UNSIGNED[param.dtype.bits]) if param.dtype.kind == "f" else param


def _from_integer(value: Expr, param: Expr) -> Expr:
    if param.dtype.kind == "f":
        return build.bitcast(build.cast(value, UNSIGNED[param.dtype.bits]), param.dtype)
    return build.maximum(value, 0) if param.value.low >= 0 else build.convert(value, param.dtype)


def _leading_to(ends: Sequence[Node]) -> Graph:
    """An index has been checked in the forward pass, and is checked again only where it is used."""
    graph = current().graph_of(list(ends))
    checks = tuple(node for node in graph.checks if not (isinstance(node, Map) and node.body.op is Op.INDEX))
    return replace(graph, checks=checks)


def with_saved(ends: Sequence[Node], saved: Mapping[Node, TracedArray]) -> list[Node]:
    """Copies of `ends` that read the saved arrays, and no longer compute the nodes that those hold."""
    recording, copies = current(), dict[Node, Node]()
    rewrite = build.rewriter(lambda expr: relinked(expr, copies))
    for node in recording.graph_of(list(ends)).pruned().nodes:
        copies[node] = node
        if node in saved:
            shape = tuple(map(rewrite, node.shape))
            for size, own in zip(shape, saved[node].sizes, strict=True):
                ensure_equal(own, size, RuntimeError, "A tensor has changed since the forward pass: {0} is now {1}")
            copies[node] = new_node(Map, node.dtype, shape, saved[node].window.read(build.axes(shape)))
        elif any(copies[operand] is not operand for operand in node.operands()):
            copies[node] = replace(node.rewritten(rewrite, copies), number=len(recording.graph.nodes))
            recording.graph.nodes.append(copies[node])
    recording.checks.nodes = {copies.get(check, check): None for check in recording.checks.nodes}
    return [copies[node] for node in ends]


def _volatile(nodes: Sequence[Node], clones: set[Node]) -> set[Node]:
    """What eager PyTorch would keep apart from a tensor that its caller may update before the backward pass.

    Those are clones, values computed from a buffer, and a few rows gathered from an argument such as a memory bank.
    """
    capture, guards, found = current().capture, current().guards, set(clones)
    attributes = {word for k, word in capture.addresses.items() if capture.lookups[k].fetch is Fetch.ATTRIBUTE}
    views: set[Node] = {node for node in nodes if isinstance(node, Input) and node.buffer.number in attributes}
    for node in nodes:
        reads = find(node.values(), Op.READ)
        if type(node) is Map and (body := without_detached(node.body)).op is Op.READ and len(reads) == 1:
            views.update([node] * (body.node in views))
        elif any(read.node in views for read in reads):
            found.add(node)
        for read in reads if type(node) is Map else ():
            if isinstance(source := read.node, Input) and source.dtype.kind == "f" and find(read.args, Op.READ):
                is_smaller = build.less_equal(multiply_all(node.shape), multiply_all(source.shape))
                found.update([node] * bool(can_decide(is_smaller) and guards.example(is_smaller)))
    return found


def residuals(
    ends: Sequence[Node], sources: Sequence[Node], active: set[Node], overwritten: set[Node], clones: set[Node]
) -> Residuals:
    """What the gradient of `ends` needs of this trace, found by building one."""
    recording = current()
    forward = list(recording.graph.nodes)
    leaves = [new_node(Leaf, end.dtype, end.shape, build.const(1, end.dtype)) for end in ends]
    seeds = [(end, leaf.read(build.axes(end.shape))) for end, leaf in zip(ends, leaves, strict=True)]
    try:
        needed = [g for g in pull_back(recording.graph, recording.guards.are_equal, sources, seeds) if g]
    except NotDifferentiableError:  # which the backward pass reports
        needed = list(ends)
    needed += leaves  # the size of a cotangent is checked even if it has no effect, and may come from a mask
    return residuals_of(_leading_to(needed).pruned(), forward, active, overwritten, _volatile(forward, clones))
