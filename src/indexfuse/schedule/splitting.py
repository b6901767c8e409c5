"""Kernels that become several."""

from collections.abc import Callable
from dataclasses import replace

from indexfuse.ir import build
from indexfuse.ir.build import TRUE
from indexfuse.ir.dtypes import BOOL, DType
from indexfuse.ir.expr import Expr, Exprs, extent, find
from indexfuse.ir.kernel import Buffer, Kernel, blocked
from indexfuse.ir.operations import Op
from indexfuse.ir.search import settles

NewBuffer = Callable[[DType, Exprs], Buffer]

CHUNK = "c"  # the label of the loops that `split_reduction` makes
OF_CHUNKS = "chunk"  # and of the one over their results
_ONE_VECTOR = 16  # elements
_CHUNK_ELEMENTS = 16384
_MIN_CHUNK_ROWS = 64  # where each chunk gives a row of partial results


def split_reduction(kernel: Kernel, new_buffer: NewBuffer) -> list[Kernel]:
    """Reduces chunks of the outermost axis, then their results. Chunks depend on sizes alone, so results repeat."""
    reduction = kernel.value
    if reduction.op is not Op.REDUCE or build.keeps_order(reduction) or kernel.where is not TRUE:
        return [kernel]
    if not kernel.loops and settles(reduction) and all(load.dtype is BOOL for load in kernel.loads()):
        return [kernel]  # a search of a mask usually ends before a second thread could start
    body, where, outermost, *others = reduction.args
    row = build.maximum(build.volume((*kernel.loops, *others)), 1)
    rows = build.maximum(build.quot(_CHUNK_ELEMENTS, row), _MIN_CHUNK_ROWS if kernel.loops else 1)
    if build.less_equal(extent(outermost), rows) is TRUE:
        return [kernel]
    chunk, within, position = blocked(CHUNK, extent(outermost), rows)
    in_chunk = build.substituter({outermost: position})
    loops = (chunk, *kernel.loops)
    partial = new_buffer(reduction.dtype, tuple(map(extent, loops)))
    first = build.reduce(reduction.value, in_chunk(body), (within, *others), in_chunk(where))
    each = build.variable(OF_CHUNKS, extent(chunk))
    second = build.reduce(reduction.value, partial.load((each, *kernel.loops)), [each])
    return [Kernel(loops, first, partial.load(loops)), replace(kernel, value=second)]


def stage_operands(kernel: Kernel, new_buffer: NewBuffer) -> list[Kernel]:
    """Makes a kernel that reads its own target act as if it had read everything first.

    The one safe read is of the element being written, where no other point writes it. Any operand with
    another read of the target is computed beforehand.
    """
    target = kernel.target
    if target is None or not kernel.loops:
        return [kernel]

    def is_unsafe(operand: Expr) -> bool:
        loads = [load for load in find([operand], Op.LOAD) if load.value is target.value]
        return any(load is not target or kernel.ordered for load in loads)

    stages = []

    def staged(operand: Expr, where: Expr) -> Expr:
        if not is_unsafe(operand):
            return operand
        counter = kernel.counter if where is not TRUE else None
        needed = operand.variables | where.variables | (set(kernel.loops[:2]) if counter else set())
        # A loop that is left out could be empty, and then nothing may be evaluated.
        loops = tuple(v if v in needed else build.variable(v.value, build.minimum(extent(v), 1)) for v in kernel.loops)
        point = tuple(v for v in kernel.loops if v in needed)
        shape = tuple(build.substitute(extent(v), dict.fromkeys(point, build.ZERO)) for v in point)
        load = new_buffer(operand.dtype, shape).load(point)
        stages.append(Kernel(build.loops_of(loops), operand, load, where=where, counter=counter))
        return load

    if kernel.counter and is_unsafe(kernel.where):
        # Only a counted kernel may have a loop whose length depends on another, so the mask is copied flat.
        (block, within), length = kernel.loops[:2], kernel.counter.block
        flat, copy = build.loop("flat", kernel.counter.size), new_buffer(kernel.where.dtype, (kernel.counter.size,))
        mask = build.substitute(kernel.where, {block: build.quot(flat, length), within: build.rem(flat, length)})
        stages.append(Kernel((flat,), mask, copy.load((flat,))))
        where = copy.load((build.add(build.multiply(block, length), within),))
    else:
        where = staged(kernel.where, TRUE)
    coords = []
    for coord, size in zip(target.args, target.value.shape, strict=True):
        coords.append(build.clamp(staged(coord, where), size) if is_unsafe(coord) else coord)
    value = staged(kernel.value, where)
    return [*stages, replace(kernel, value=value, target=target.value.load(tuple(coords)), where=where)]


def split_at_branches(kernel: Kernel, depth: int = 3) -> list[Kernel]:
    """A loop that chooses by `i < b`, as `concatenate` and `roll` do, becomes one loop for each side."""
    for choice in find(kernel.exprs(), Op.SELECT) if depth and kernel.target and not kernel.counter else ():
        condition = choice.args[0]
        if condition.op is not Op.LESS or condition.args[0] not in set(kernel.loops) - kernel.ordered:
            continue
        whole, bound = condition.args
        size = extent(whole)
        is_one_vector = whole is kernel.loops[-1] and size.op is Op.CONST and size.value <= _ONE_VECTOR
        if (
            is_one_vector
            or size.variables
            or bound.variables
            or find([bound], Op.LOAD)
            or find(kernel.exprs(), Op.REDUCE)
        ):
            continue
        cut, pieces = build.minimum(build.maximum(bound, 0), size), []
        for holds, start, length in ((TRUE, build.ZERO, cut), (build.FALSE, cut, build.subtract(size, cut))):
            part = build.variable(whole.value, length)
            body = replace(kernel, loops=()).rewritten(
                build.substituter({condition: holds, whole: build.add(start, part)})
            )
            loops = build.loops_of(part if loop is whole else loop for loop in kernel.loops)
            pieces += split_at_branches(replace(body, loops=loops), depth - 1)
        return pieces
    return [kernel]
