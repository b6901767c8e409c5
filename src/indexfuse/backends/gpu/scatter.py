"""Kernels whose points can write the same element. Each strategy gives the result of taking them in order.

Assignment: the last point for each destination is found by an atomic maximum, and only that one stores.
32-bit integer updates commute, so they are atomics. Any other update is sorted by destination, and one thread
applies all that go to one element.
"""

from collections.abc import Callable

from indexfuse.backends.gpu import scans
from indexfuse.backends.gpu.shader import (
    ROUND,
    Repeat,
    Shader,
    Step,
    Store,
    at_position,
    longest_loop,
    scratch,
    with_scratch,
)
from indexfuse.ir import build
from indexfuse.ir.build import add, cast, const, fold, less, loop
from indexfuse.ir.dtypes import INDEX, INT32, UINT32
from indexfuse.ir.expr import Expr, extent
from indexfuse.ir.kernel import Buffer, Kernel
from indexfuse.ir.polynomial import multiply_all


def scatter(kernel: Kernel, target: Expr) -> list[Step]:
    same_type = kernel.value.dtype is target.dtype
    # A wider integer gives the same low bits, unless it is compared.
    wraps_alike = kernel.value.dtype.is_integer and kernel.op not in ("minimum", "maximum")
    if kernel.op not in (None, "multiply") and target.dtype in (INT32, UINT32) and (same_type or wraps_alike):
        return [
            Shader(kernel.loops, (Store(target, cast(kernel.value, target.dtype), atomic=kernel.op),), kernel.where)
        ]
    strategy = _Scatter(kernel, target)
    return strategy.in_order() if kernel.op else strategy.last_wins()


class _Scatter:
    """The loops are split in two. Those of an `entry` pick the `key`; those of a row only move along from there."""

    def __init__(self, kernel: Kernel, target: Expr) -> None:
        self._kernel, self._target = kernel, target
        picking = kernel.ordered | kernel.where.variables
        for _ in target.args:
            picking = picking.union(*[coord.variables for coord in target.args if coord.variables & picking])
        self._entry = tuple(v for v in kernel.loops if v in picking)
        self._row = tuple(v for v in kernel.loops if v not in picking)
        axes = [axis for axis, coord in enumerate(target.args) if coord.variables & picking]
        sizes = tuple(target.value.shape[axis] for axis in axes)
        self._key, self._keys = build.ravel(tuple(target.args[axis] for axis in axes), sizes), multiply_all(sizes)
        self._position, self._entries = (
            build.ravel(self._entry, tuple(map(extent, self._entry))),
            build.volume(self._entry),
        )

    def last_wins(self) -> list[Step]:
        kernel, winners = self._kernel, scratch(INT32, self._keys)
        winner, own = winners.load((self._key,)), cast(self._position, INT32)
        return with_scratch(
            [winners],
            [
                Shader(self._entry, (Store(winner, const(0, INT32)),), kernel.where),
                Shader(self._entry, (Store(winner, own, atomic="maximum"),), kernel.where),
                Shader(kernel.loops, (Store(self._target, kernel.value, build.equal(winner, own)),), kernel.where),
            ],
        )

    def in_order(self) -> list[Step]:
        """A segment is a run of equal keys in the sorted list. An entry that `where` leaves out sorts last."""
        entries, slots = self._entries, build.minimum(self._entries, add(self._keys, 1))
        keys, order = scratch(INT32, entries), scratch(INT32, entries)
        ends, starts = scratch(INT32, add(entries, 1)), scratch(INT32, add(slots, 1))
        own_key, place = keys.load((self._position,)), loop("place", entries)
        listed = (
            Store(own_key, cast(self._keys, INT32)),
            Store(order.load((self._position,)), cast(self._position, INT32)),
        )
        following = add(place, 1)
        differs = build.not_equal(
            keys.load((place,)), keys.load((build.minimum(following, build.subtract(entries, 1)),))
        )
        is_last = build.any_of(differs, build.equal(following, entries))
        boundaries = (
            Store(starts.load((add(_number(ends, place), 1),)), cast(following, INT32), is_last),
            Store(starts.load((build.ZERO,)), const(0, INT32), build.equal(place, 0)),
        )

        # A thread takes at most `length` updates. A longer segment holds a multiple of `length`, by which it is found.
        length = longest_loop(self._kernel.exprs())
        slot, mark = loop("segment", slots), loop("mark", build.ceil_quot(entries, length))
        marked = _number(ends, build.multiply(mark, length))
        is_first_mark = less(build.subtract(build.multiply(mark, length), _number(starts, marked)), length)

        def updates(thread: Expr, segment: Expr, skipped: Expr, where: Expr) -> Shader:
            first = add(_number(starts, segment), skipped)
            count = build.minimum(build.subtract(_number(starts, add(segment, 1)), first), length)
            live = build.all_of(where, less(0, count), less(_number(keys, first), self._keys))
            return self._updates(thread, lambda step: _number(order, add(first, step)), count, live)

        later = updates(mark, marked, build.multiply(add(ROUND, 1), length), is_first_mark)
        steps = [
            Shader(self._entry, listed),
            Shader(self._entry, (Store(own_key, cast(self._key, INT32)),), self._kernel.where),
            *scans.sort(keys, order, self._keys),
            Shader((place,), (Store(ends.load((place,)), cast(is_last, INT32)),)),
            *scans.prefix_sum(ends),  # now the number of each place's segment
            Shader((place,), boundaries),
            updates(slot, slot, build.ZERO, less(slot, _number(ends, entries))),
            Repeat(build.subtract(extent(mark), 1), [later]),
        ]
        return with_scratch([keys, order, ends, starts], steps)

    def _updates(self, thread: Expr, entry_at: Callable[[Expr], Expr], count: Expr, where: Expr) -> Shader:
        step = loop("update", count)
        target = at_position(self._entry, entry_at(build.ZERO))(self._target)
        update = self._kernel.rewritten(at_position(self._entry, entry_at(step)))
        return Shader((thread, *self._row), (Store(target, fold(target, step, update.combined)),), where)


def _number(table: Buffer, position: Expr) -> Expr:
    """An entry of a list of positions. By way of an unsigned type, it is known not to be negative."""
    return cast(cast(table.load((position,)), UINT32), INDEX)
