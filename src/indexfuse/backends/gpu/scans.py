"""Reductions, prefix sums and sorting, as levels of shaders in which each thread takes one block."""

from indexfuse.backends.gpu.shader import (
    ROUND,
    Repeat,
    Shader,
    Step,
    Store,
    Swap,
    at_position,
    carried,
    fold,
    longest_loop,
    loop,
    scratch,
    with_scratch,
)
from indexfuse.ir import build
from indexfuse.ir.build import ONE, cast, const
from indexfuse.ir.dtypes import INDEX, INT32
from indexfuse.ir.expr import Expr, Exprs, extent
from indexfuse.ir.kernel import Buffer, blocked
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


def prefix_sum(counts: Buffer, levels: int = _LEVELS) -> list[Step]:
    """Replaces each of a list of counts by the sum of those before it."""
    block, within, position = blocked("scan", counts.shape[0], const(_BLOCK))
    sums, count = scratch(INT32, extent(block)), cast(counts.load((position,)), INT32)
    zero = const(0, INT32)
    before = carried(build.select(build.less(0, block), sums.load((block,)), zero), within)
    store = Store(counts.load((position,)), cast(before, counts.dtype))
    steps: list[Step] = [Shader((block,), (store,), serial=within, carry=(before, build.add(before, count)))]
    if levels > 1:
        total = Store(sums.load((block,)), fold(zero, within, lambda so_far: build.add(so_far, count)))
        steps.insert(
            0, Repeat(build.less(ONE, extent(block)), [Shader((block,), (total,)), *prefix_sum(sums, levels - 1)])
        )
    return with_scratch([sums], steps)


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
    each = loop(0, counts.shape[0])
    one_pass: list[Step] = [
        Shader((each,), (Store(counts.load((each,)), const(0, INT32)),)),
        Shader((block,), (counted,), serial=within),
        *prefix_sum(counts),
        Shader((block,), (*moves, counted), serial=within),
        *map(Swap, (keys, values), moved),
    ]
    passes = add_all(cast(build.less_equal(1 << bits, largest), INDEX) for bits in range(0, 32, _DIGIT_BITS))
    return with_scratch([counts, *moved], [Repeat(passes, one_pass)])
