"""Reductions, prefix sums and sorting, as levels of shaders in which each thread takes one block."""

from indexfuse.backends.gpu.shader import (
    ROUND,
    Repeat,
    Shader,
    Step,
    Store,
    Swap,
    at_position,
    longest_loop,
    scratch,
    with_scratch,
)
from indexfuse.ir import build
from indexfuse.ir.build import ONE, carried, cast, const, fold, loop
from indexfuse.ir.dtypes import INDEX, INT32
from indexfuse.ir.expr import Expr, Exprs, extent
from indexfuse.ir.kernel import Buffer, Kernel, blocked
from indexfuse.ir.polynomial import add_all

_RUN = 16  # a thread adds runs of this length, and then those, which is as accurate as NumPy's pairwise sum
_BLOCK = _RUN * _RUN
_LEVELS = 4  # of such blocks cover 2**32 elements
_SORT_BLOCK = 512
_DIGIT_BITS = 8


def reduce(loops: Exprs, reduction: Expr, target: Buffer, levels: int = _LEVELS) -> list[Step]:
    """`target` is in C order, so it has the layout of a list of partial results with one entry."""
    op, (body, where, *over) = reduction.value, reduction.args
    count, start = build.volume(over), build.identity(op, reduction.dtype)
    size = min(_BLOCK, longest_loop((body, where)))
    blocks = build.maximum(build.ceil_quot(count, size), 1)
    block = loop("block", blocks)
    first = build.multiply(block, size)
    run, within, position = blocked("run", build.minimum(build.subtract(count, first), size), const(_RUN))
    at = at_position(tuple(over), build.add(first, position))
    run_total = fold(start, within, lambda total: build.apply(op, total, at(body)), at(where))
    partial = scratch(target.dtype, blocks, *map(extent, loops))
    store = Store(partial.load((block, *loops)), fold(start, run, lambda total: build.apply(op, total, run_total)))
    steps: list[Step] = [Shader((block, *loops), (store,)), Swap(partial, target)]
    if levels > 1 or size < _BLOCK:
        again = build.reduce(op, partial.load((block, *loops)), [block])
        rest = [Swap(partial, target), *reduce(loops, again, target, levels - (size == _BLOCK))]
        steps.append(Repeat(build.less(1, blocks), rest))
    return with_scratch([partial], steps)


def scan(kernel: Kernel, along: Expr, target: Expr, *, exclusive: bool = False, levels: int = _LEVELS) -> list[Step]:
    """Sums each block, scans those sums, and then scans each block from the sum before it."""
    assert kernel.op
    op, size = kernel.op, min(_BLOCK, longest_loop((kernel.value,)))
    block, within, position = blocked(f"scan{levels}", extent(along), const(size))
    at, start = build.substituter({along: position}), build.identity(op, kernel.value.dtype)
    grid = (block, *[v for v in kernel.loops if v is not along])
    sums = scratch(start.dtype, *map(extent, grid))
    earlier = sums.load((build.maximum(build.subtract(block, 1), 0), *grid[1:]))
    before = carried(build.select(build.less(0, block), earlier, start), within)
    after = build.apply(op, before, at(kernel.value))
    store = Store(at(target), build.convert(before if exclusive else after, target.dtype))
    steps: list[Step] = [Shader(grid, (store,), serial=within, carry=(before, after))]
    if levels > 1:
        own = sums.load(grid)
        totals = Shader(
            grid, (Store(own, fold(start, within, lambda total: build.apply(op, total, at(kernel.value)))),)
        )
        rest = scan(Kernel(grid, own, own, op), block, own, levels=levels - (size == _BLOCK))
        steps.insert(0, Repeat(build.less(ONE, extent(block)), [totals, *rest]))
    return with_scratch([sums], steps)


def prefix_sum(counts: Buffer) -> list[Step]:
    """Replaces each of a list of counts by the sum of those before it."""
    each = loop("each", counts.shape[0])
    count = counts.load((each,))
    return scan(Kernel((each,), cast(count, INT32), count, "add"), each, count, exclusive=True)


def sort(keys: Buffer, values: Buffer, largest: Expr) -> list[Step]:
    """A stable radix sort of both lists by `keys`, none of which exceeds `largest`."""
    [length] = keys.shape
    block, within, position = blocked("sort", length, const(_SORT_BLOCK))
    counts = scratch(INT32, build.multiply(extent(block), 1 << _DIGIT_BITS))
    moved = [scratch(INT32, length), scratch(INT32, length)]
    shifted = build.apply("right_shift", keys.load((position,)), cast(build.multiply(ROUND, _DIGIT_BITS), INT32))
    digit = cast(build.apply("bitwise_and", shifted, (1 << _DIGIT_BITS) - 1), INDEX)
    count = counts.load((build.add(build.multiply(digit, extent(block)), block),))
    counted = Store(count, build.add(count, 1))
    moves = [
        Store(to.load((cast(count, INDEX),)), old.load((position,)))
        for old, to in zip((keys, values), moved, strict=True)
    ]
    each = loop("each", counts.shape[0])
    one_pass: list[Step] = [
        Shader((each,), (Store(counts.load((each,)), const(0, INT32)),)),
        Shader((block,), (counted,), serial=within),
        *prefix_sum(counts),
        Shader((block,), (*moves, counted), serial=within),
        *map(Swap, (keys, values), moved),
    ]
    passes = add_all(cast(build.less_equal(1 << bits, largest), INDEX) for bits in range(0, 32, _DIGIT_BITS))
    return with_scratch([counts, *moved], [Repeat(passes, one_pass)])
