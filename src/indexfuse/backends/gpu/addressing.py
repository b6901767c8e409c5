"""The last pass over a Shader: coordinates become offsets or texels, and the grid becomes one thread number.

A thread takes four neighbouring points. Where they lie in one texel, their four fetches simplify to the same Expr,
so moving whole texels needs no rule of its own. Three more operations come from here:

    texel    the texel at `args` of the texture of the Buffer `value`
    lane     lane `args[1]` of the texel `args[0]`
    lanes    a texel made of its four `args`
"""

from dataclasses import replace
from functools import partial

from indexfuse.backends.elementary import lower_elementary
from indexfuse.backends.gpu import textures
from indexfuse.backends.gpu.narrowing import is_uniform
from indexfuse.backends.gpu.shader import LANES, Shader, Store, at_position, long_divisions
from indexfuse.backends.halves import lower_half_cast
from indexfuse.backends.merging import merged
from indexfuse.ir import build
from indexfuse.ir.build import TRUE, ZERO, loop
from indexfuse.ir.dtypes import INDEX, INT64, DType
from indexfuse.ir.expr import Expr, Exprs, extent, find, intern, walk
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.polynomial import add_all, bounds, from_terms, terms

TEXEL = DType("texel", "u", 128)


def base_of(buffer: Buffer) -> Expr:
    """Where the array starts in its binding, in elements."""
    return intern("given", INDEX, value=buffer)


def _in_elements(stride: Expr, itemsize: int) -> Expr:
    if all(factor % itemsize == 0 for factor in terms(stride).values()):
        return from_terms({atoms: factor // itemsize for atoms, factor in terms(stride).items()})
    return build.cast(build.apply("right_shift", build.cast(stride, INT64), itemsize.bit_length() - 1), INDEX)


def addressed(shader: Shader, layouts: dict[Buffer, str]) -> Shader:
    """`layouts` names the buffers that are textures. The result's grid is one loop."""

    def address(expr: Expr) -> Expr:
        if expr.op != "load":
            if is_uniform(expr):
                return expr
            return lower_elementary(lower_half_cast(expr, has_float16=False), has_fallback=False)
        buffer = expr.value
        if buffer in layouts:
            position, lane = textures.locate(expr.args, buffer.shape, layouts[buffer])
            return intern("lane", expr.dtype, (intern("texel", TEXEL, position, buffer), lane))
        steps = [_in_elements(stride, expr.dtype.itemsize) for stride in buffer.strides]
        return intern("load", expr.dtype, (add_all([base_of(buffer), *map(build.multiply, expr.args, steps)]),), buffer)

    texture = next((target for target in shader.targets() if target.value in layouts), None)
    shader = shader.rewritten(build.rewriter(address))
    if texture:
        packed = textures.PACKED_AXIS[layouts[texture.value]]
        shader = _by_texels(shader, texture.args[packed] if len(texture.args) >= -packed else ZERO)
    else:
        shader = _merge_grid(shader)
        if axis := _lane_axis(shader):
            shader = _with_lanes(shader, axis)
    thread = loop("thread", build.volume(shader.grid))
    return replace(shader.rewritten(at_position(shader.grid, thread)), grid=(thread,))


def _merge_grid(shader: Shader) -> Shader:
    for position in reversed(range(len(shader.grid) - 1)):
        if both := merged(shader.grid[position], shader.grid[position + 1], shader.exprs()):
            grid = (*shader.grid[:position], both[0], *shader.grid[position + 2 :])
            shader = replace(shader.rewritten(both[1]), grid=build.loops_of(grid))
    return shader


def _lane_axis(shader: Shader) -> Expr | None:
    """The loop along which four points share the most reads. They must share every condition and loop too."""
    folds = find(shader.exprs(), "fold")
    fixed = shader.where.variables.union(*[fold.args[3].variables | fold.args[1].variables for fold in folds])
    reads = find(shader.operands(), "load", "texel")

    def shared_bytes(loop: Expr) -> int:
        in_one_texel = [read for read in reads if read.op == "texel" and build.quot(loop, LANES) in walk(read.args)]
        return sum(read.dtype.itemsize for read in reads if loop not in read.variables or read in in_one_texel)

    free = [loop for loop in reversed(shader.grid) if loop not in fixed and bounds(extent(loop))[1] >= LANES]
    return max(free, key=shared_bytes) if free and not shader.serial and not long_divisions(shader) else None


def _with_lanes(shader: Shader, packed: Expr) -> Shader:
    """One copy of the stores for each of four points along `packed`. A point past its end checks and stores nothing."""
    size = extent(packed)
    group = build.variable("group", build.ceil_quot(size, LANES))
    stores = []
    for lane in range(LANES):
        point = build.add(build.multiply(group, LANES), lane)
        is_whole = size.op == "const" and size.value % LANES == 0
        active = TRUE if not lane or is_whole else build.less(point, size)

        copy = shader.rewritten(build.rewriter(partial(_for_lane, packed, lane, active)))
        copy = copy.rewritten(build.substituter({packed: point}))
        stores += [replace(store, where=build.all_of(store.where, active)) for store in copy.stores]
    grid: Exprs = build.loops_of(group if v is packed else v for v in shader.grid)
    return replace(shader, grid=grid, stores=tuple(stores))


def _for_lane(packed: Expr, lane: int, active: Expr, expr: Expr) -> Expr:
    if expr.op == "carried":
        return intern("carried", expr.dtype, expr.args, lane)  # the lanes' folds share a loop, but not their values
    if expr.op not in ("index", "require") or packed not in expr.variables:
        return expr
    harmless = ZERO if expr.op == "index" else TRUE
    return build.rebuild(expr, (build.select(active, expr.args[0], harmless), *expr.args[1:]))


def _by_texels(shader: Shader, packed: Expr) -> Shader:
    """The shader's one store fills a texture. Padding lanes get zeros."""
    if packed is not ZERO:
        shader = _with_lanes(shader, packed)
    first = shader.stores[0]
    assert first.target
    zero = build.const(0, first.value.dtype)
    values = [build.select(store.where, store.value, zero) for store in shader.stores] + [zero] * (LANES - 1)
    return replace(shader, stores=(Store(first.target.args[0], intern("lanes", TEXEL, tuple(values[:LANES]))),))
