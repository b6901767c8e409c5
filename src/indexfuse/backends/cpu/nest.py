"""Decides how one kernel runs: which loops are vectors, which are shared among threads, and what is prefetched."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from indexfuse.backends.cpu import byte_tables
from indexfuse.backends.cpu.loops import accesses, byte_lookup, fitness, flatten, step_along
from indexfuse.backends.cpu.target import Target
from indexfuse.ir import build
from indexfuse.ir.build import ONE, TRUE, ZERO
from indexfuse.ir.dtypes import BOOL, INDEX
from indexfuse.ir.expr import Expr, Exprs, contains, extent, find, is_ragged, walk
from indexfuse.ir.kernel import Kernel
from indexfuse.ir.operations import OPERATIONS, Op
from indexfuse.ir.polynomial import add_all, bounds, multiply_all, split_by, terms
from indexfuse.ir.search import counts, settles
from indexfuse.schedule.splitting import OF_CHUNKS

_SHORT_AXIS = 16
_STREAMING_BYTES = 16 << 20  # a larger result and its source would not both stay in the cache
_HEAVY_POINT = 128  # work that outweighs sifting a point
_MANY_LOADS = 8  # in one point of a scatter
_SMALL_BODY = 16  # operations
_LONG_FORMULA = 10  # operations for each load and store
_SUM_BYTES = 256  # of running sums: half of AVX2's registers
_PREFETCH_BYTES = 4096
_MAX_PREFETCH_STEPS = 16
_SEARCHES = 16  # at once, since each step waits for the load before it
_SHORT_RAGGED = 256
_USUAL_RAGGED = 32  # a guess at the length of a ragged loop


@dataclass(frozen=True)
class Lookahead:
    """Rows that an index array picks are fetched while earlier ones are worked on."""

    loop: Expr
    later: Expr  # a variable for the point `distance` steps further along that loop
    distance: Expr
    offsets: dict[Expr, Expr]  # for a load or the target: its offset at the later point
    of_rows: bool  # then only whole vectors prefetch


@dataclass(frozen=True)
class Nest:
    """A vector spans `widths[k]` points of the loop `row`, times all the points of the short loop `column`."""

    kernel: Kernel
    shared: Exprs  # the leading loops, which threads divide
    work: Exprs  # factors of a rough count of the bytes moved, or the equivalent in arithmetic
    row: Expr | None = None
    widths: tuple[int, ...] = (1,)  # widest first; each takes what the one before left over
    column: Expr | None = None
    unrolled: bool = False  # the points of a width are scalars, one after another
    overlaps: bool = False  # the last vector may redo points of the one before, instead of leaving a tail
    pads: bool = False  # a short row is padded to a vector and a long one overlaps, so there is no scalar code
    reduction_widths: tuple[tuple[Expr, tuple[int, ...]], ...] = ()  # of those with vectors along their own last loop
    # For a scatter: a coordinate of the target and its axis's size. Each thread takes the points in its own range.
    owned: tuple[Expr, Expr] | None = None
    # The first loop runs over a list of the points that pass this test, and that the thread owns.
    sieve: Expr | None = None
    lookahead: Lookahead | None = None
    read_ahead: Exprs = ()  # loads that run along `row`, and are prefetched
    streams: Expr = build.FALSE  # when the target is too large to stay in the cache
    is_rare: bool = False  # it is compiled quickly rather than well


def arrange(logical: Kernel, target: Target, *, is_rare: bool = False) -> Nest:
    kernel = flatten(logical, target.has_float16)
    sequential = kernel.ordered | {kernel.counter and kernel.counter.loop}
    shared = tuple(takewhile(lambda loop: loop not in sequential and not extent(loop).variables, kernel.loops))
    nest = Nest(kernel, shared, _work(kernel))
    if is_rare:
        return replace(nest, is_rare=True)
    scatters_rows = len(kernel.loops) > 1 and kernel.ordered == {kernel.loops[0]} and not kernel.counter
    if scatters_rows and kernel.where.variables <= kernel.ordered:
        owned = _owned(kernel)
        if owned or kernel.where is not TRUE:
            sieve, kernel = kernel.where, replace(kernel, where=TRUE)
            nest = replace(nest, kernel=kernel, owned=owned, sieve=sieve)
    if target.has_avx2 and kernel.target and not kernel.ordered and _is_idempotent(kernel):
        written = multiply_all((*map(_largest, kernel.loops), build.const(kernel.target.dtype.itemsize)))
        nest = replace(nest, streams=build.less(_STREAMING_BYTES, written))
    nest = _vectorised(replace(nest, lookahead=_lookahead(kernel)), target)
    return replace(nest, read_ahead=_read_ahead(nest))


def _read_ahead(nest: Nest) -> Exprs:
    """The contiguous loads to prefetch. Among scattered accesses, the processor's own prefetching falls behind."""
    kernel, row = nest.kernel, nest.row
    if (
        row is None
        or kernel.counter
        or kernel.ordered
        or not any(step_along(load, row) is None for load in accesses(kernel))
    ):
        return ()
    plain = [
        load
        for load in kernel.loads()
        if {row} == load.variables == set(kernel.loops) - {nest.column} and not find(load.args, Op.LOAD)
    ]
    return tuple(load for load in plain if step_along(load, row) is build.const(load.dtype.itemsize))


def _largest(loop: Expr) -> Expr:
    if is_ragged(loop):
        return build.const(min(bounds(extent(loop))[1], _USUAL_RAGGED))
    size = extent(loop)
    return build.substitute(size, dict.fromkeys(size.variables, ZERO))


def _weight(roots: Exprs) -> Expr:
    """A rough count of the work at one point."""
    total = [ONE]
    for expr in walk(roots, lambda e: e.op is Op.REDUCE or bool(e.variables)):
        if expr.op is Op.REDUCE:
            total.append(build.multiply(multiply_all(map(_largest, expr.args[2:])), 4))
        elif expr.op in (Op.LOAD, Op.INDEX, Op.CLAMP):
            total.append(build.const(expr.dtype.itemsize))
        elif expr.op is Op.FOLD:
            total.append(build.multiply(_largest(expr.args[3]), 16))
        elif expr.op in OPERATIONS and (OPERATIONS[expr.op].cost > 1 or expr.op is Op.MULTIPLY_ADD):
            total.append(build.const(OPERATIONS[expr.op].cost))
    return add_all(total)


def _work(kernel: Kernel) -> Exprs:
    return (*map(_largest, kernel.loops), _weight((kernel.where, kernel.value, *filter(None, [kernel.target]))))


def _is_short(loop: Expr) -> bool:
    return extent(loop).op is Op.CONST and 0 < extent(loop).value <= _SHORT_AXIS


def _owned(kernel: Kernel) -> tuple[Expr, Expr] | None:
    """The coordinate by which threads divide a scatter. Each reads all the indices, so points must have much to do."""
    first, row = kernel.loops[0], build.volume(kernel.loops[1:])
    work = build.multiply(row, _weight((kernel.value,)))
    if not kernel.target or (work.op is Op.CONST and row.value < _SHORT_AXIS and work.value < _HEAVY_POINT):
        return None
    atoms = [atom for product in terms(kernel.target.args[0]) for atom in product]
    picked = [atom for atom in atoms if atom.op in (Op.INDEX, Op.CLAMP) and atom.variables == {first}]
    # With two index arrays, two points collide only if both agree, so either one may divide the work.
    plain = not find([kernel.target], Op.QUOT, Op.REM) or len(picked) == 1
    return (picked[0], picked[0].args[1]) if picked and plain else None


def _lookahead(kernel: Kernel) -> Lookahead | None:
    binders = [loop for reduction in find(kernel.exprs(), Op.REDUCE) for loop in reduction.args[2:]]
    rows = [load for load in accesses(kernel) if _picks_rows(load, (*kernel.loops[-1:], *binders))]
    of_rows = bool(rows)
    if not rows and kernel.ordered and len(kernel.loads()) >= _MANY_LOADS:
        # The processor's own window holds too few such points to overlap their misses.
        rows = [load for load in accesses(kernel) if _is_picked(load)]
    picking = {v for load in rows for index in find([load], Op.INDEX, Op.CLAMP) for v in index.variables}
    loop = next((loop for loop in reversed(kernel.loops) if loop in picking and not _is_short(loop)), None)
    if loop is None or kernel.where is not TRUE:
        return None
    later = build.variable("later", extent(loop))
    # The address is only a hint, so its index needs no check.
    ahead = build.rewriter(lambda e: e.args[0] if e.op in (Op.INDEX, Op.CLAMP) else e, {loop: later})
    inner = [v for v in (*kernel.loops[kernel.loops.index(loop) + 1 :], *binders) if v in rows[0].variables]
    row_bytes = build.multiply(multiply_all(map(_largest, inner)), rows[0].dtype.itemsize)
    distance = build.minimum(build.add(build.quot(_PREFETCH_BYTES, row_bytes), 1), _MAX_PREFETCH_STEPS)
    offsets = {load: ahead(load.args[0]) for load in rows if loop in load.variables}
    return Lookahead(loop, later, distance, offsets, of_rows) if not any(extent(v).variables for v in binders) else None


def _is_picked(load: Expr) -> bool:
    indices = find([load], Op.INDEX, Op.CLAMP)
    return bool(indices) and not any(find(index.args, Op.INDEX, Op.CLAMP, Op.REDUCE, Op.CARRIED) for index in indices)


def _picks_rows(load: Expr, innermost: Exprs) -> bool:
    return _is_picked(load) and any(step_along(load, v) is build.const(load.dtype.itemsize) for v in innermost)


def _width(exprs: Exprs, loop: Expr, target: Target, vectors: int = 1) -> int:
    """The lanes that fill a register with the narrowest values, capped at four registers of the widest."""
    values = [expr for expr in walk(exprs) if loop in expr.variables]
    sizes = [e.dtype.itemsize for e in values if e.op is Op.LOAD or e.dtype not in (BOOL, INDEX)] or [4]
    widest = 8 if any(expr.op in (Op.INDEX, Op.CLAMP) for expr in values) else max(sizes)
    return min(vectors * target.vector_bytes // min(sizes), max(4, vectors) * target.vector_bytes // widest)


def _is_small(exprs: Sequence[Expr], loop: Expr) -> bool:
    return sum(1 for expr in walk(exprs) if loop in expr.variables) <= _SMALL_BODY


def _reduction_widths(reduction: Expr, target: Target) -> tuple[int, ...]:
    """A reduction's vector widths. A picked row is read in one step, since a short loop misleads prefetching."""
    body, loop = reduction.args[:2], reduction.args[-1]
    if _sets_a_length(loop, body):
        return ()
    if loop.value == OF_CHUNKS and not reduction.variables:
        return ()  # there is one result of a chunk for thousands of elements, so vectors would only lengthen the code
    if condition := settles(reduction) or counts(reduction):  # only that is a vector, and it is used as bits
        return _width((condition,), loop, target, 4), _width((condition,), loop, target, 1) // 2
    gathers = any(loop in index.variables for index in find(body, Op.INDEX, Op.CLAMP))
    if gathers and is_ragged(loop) and bounds(extent(loop))[1] <= _SHORT_RAGGED:
        return ()  # each further loop would end in a mispredicted branch, and gathers gain little from vectors
    is_row = reduction.variables and _is_small(body, loop) and not _is_short(loop)
    return tuple(_width(body, loop, target, vectors) for vectors in ((4, 1) if is_row else (2,)))


def _vectorised(nest: Nest, target: Target) -> Nest:
    kernel = nest.kernel
    exprs = (*kernel.exprs(), *filter(None, [kernel.target]))
    reductions = find(exprs, Op.REDUCE)
    along = [r for r in reductions if not (_is_short(r.args[-1]) and extent(r.args[-1]).value < 8)]
    nest = replace(nest, reduction_widths=tuple((r, _reduction_widths(r, target)) for r in along))
    if not kernel.loops or not _can_be_vector(kernel, kernel.loops[-1], exprs):
        return _unrolled(nest) if kernel.loops and not reductions and len(kernel.loads()) <= 3 else nest
    last = kernel.loops[-1]
    across = [r for r in reductions if last in r.variables]
    loads = find(across, Op.LOAD)
    # Windows overlap, so lanes across them read as well as lanes along one, and need no final sum.
    slides = any(fitness([load], last) > 0 < fitness([load], r.args[-1]) for r in across for load in find([r], Op.LOAD))
    if across and not slides and sum(fitness(find([r], Op.LOAD), r.args[-1]) for r in across) > fitness(loads, last):
        return nest
    if _is_short(last) and not (kernel.counter and last is kernel.counter.loop):
        row = kernel.loops[-2] if len(kernel.loops) > 1 else None
        regular = row and all(step_along(load, row) is not None for load in accesses(kernel))
        rows = target.vector_bytes // max(load.dtype.itemsize for load in accesses(kernel)) if accesses(kernel) else 1
        fits = extent(last).value < rows or extent(last).value < 4
        if row and regular and fits and not kernel.counter and not reductions and row not in kernel.ordered:
            return replace(nest, row=row, widths=(min(rows, 16), 1), column=last, overlaps=_is_idempotent(kernel))
        return replace(nest, column=last)
    if target.has_avx2 and any(map(byte_lookup, kernel.loads())) and not (kernel.counter or across):
        return replace(nest, row=last, widths=(byte_tables.LANES, 1), overlaps=_is_idempotent(kernel))
    only_gathers = kernel.value.op is Op.LOAD and step_along(kernel.value, last) is None
    if kernel.target and only_gathers and not (kernel.counter or contains(kernel.value, Op.SQRT)):
        return _unrolled(nest)  # packing lanes just to store them would add work
    widths = _row_widths(nest, exprs, across, target)
    if _can_pad(kernel, exprs, target):
        return replace(nest, row=last, widths=widths[:1], pads=True)
    return replace(nest, row=last, widths=widths, overlaps=_is_idempotent(kernel))


def _can_pad(kernel: Kernel, exprs: Exprs, target: Target) -> bool:
    """Whether it is a long formula of contiguous rows, in which a lane past the end can do no harm."""
    row = kernel.loops[-1]
    if kernel.target is None or kernel.where is not TRUE or not _is_idempotent(kernel):
        return False
    varying = [expr for expr in walk(exprs) if row in expr.variables]
    rows = {kernel.target, *[expr for expr in varying if expr.op is Op.LOAD]}
    return (
        len(varying) > _LONG_FORMULA * len(rows)
        and not any(expr.op in (Op.REDUCE, Op.FOLD, Op.INDEX, Op.CLAMP, Op.REQUIRE) for expr in varying)
        and all(step_along(load, row) is build.const(load.dtype.itemsize) for load in rows)
        and all(load.dtype.itemsize >= target.least_masked_bytes for load in rows)
    )


def _row_widths(nest: Nest, exprs: Exprs, across: list[Expr], target: Target) -> tuple[int, ...]:
    """The vector widths along the last loop. `across` are the reductions that have a sum in each lane."""
    kernel, row = nest.kernel, nest.kernel.loops[-1]
    width = _width(exprs, row, target)
    if kernel.counter:
        return width, 1
    if find(exprs, Op.FOLD) and not across:
        return _SEARCHES, 1
    is_small = _is_small(across or exprs, row)
    if across:
        # The sums stay in registers, so a wide vector spreads the cost of each index over more of them.
        widths = [width * _SUM_BYTES // target.vector_bytes, width] if is_small else [width]
    elif is_small and nest.lookahead and nest.lookahead.of_rows:
        widths = [_width(exprs, row, target, 4)]
    else:
        # Two vectors take one prefetch between them, or overlap their misses or their long chains of arithmetic.
        fills_a_line = is_small and target.vector_bytes == 32  # only whole cache lines can be streamed
        is_double = nest.lookahead or fills_a_line or find(exprs, Op.MULTIPLY_ADD, Op.SQRT)
        widths = [_width(exprs, row, target, 2) if is_double else width]
    if is_small and len(kernel.loops) > 1:  # each row has a tail
        widths += [narrower for narrower in (16, 4) if narrower < widths[-1]]
    return (*widths, 1)


def _unrolled(nest: Nest) -> Nest:
    return replace(nest, row=nest.kernel.loops[-1], widths=(4, 1), unrolled=True)


def _sets_a_length(loop: Expr, exprs: Exprs) -> bool:
    """Whether the length of an inner loop varies along this one. The lanes of a vector share their inner loops."""
    inner = [v for e in find(exprs, Op.REDUCE, Op.FOLD) for v in e.args[2:] if v.op is Op.VAR]
    return any(loop in extent(v).variables for v in inner)


def _can_be_vector(kernel: Kernel, loop: Expr, exprs: Exprs) -> bool:
    if loop in kernel.ordered or _sets_a_length(loop, exprs):
        return False
    counter = kernel.counter
    if counter is None or loop is not counter.loop:
        return True
    # A counted loop is a vector only as a plain compress: the count picks the place to store and nothing else.
    if kernel.target is None or loop not in kernel.where.variables or counter.variable in kernel.value.variables:
        return False
    slope, rest = split_by(kernel.target.args[0], counter.variable)
    return slope is build.const(kernel.target.dtype.itemsize) and not rest.variables


def _is_idempotent(kernel: Kernel) -> bool:
    reads_target = kernel.target and any(load.value is kernel.target.value for load in kernel.loads())
    return not (kernel.counter or reads_target)
