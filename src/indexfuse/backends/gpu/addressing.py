"""The last pass over a Shader: coordinates become offsets or texels, and the grid becomes one thread number.

A thread takes four neighbouring points. Where they lie in one texel, their four fetches simplify to the same Expr,
so moving whole texels needs no rule of its own. Three more operations come from here:

    texel    the texel at `args` of the texture of the Buffer `value`
    lane     lane `args[1]` of the texel `args[0]`
    lanes    a texel made of its four `args`
"""

from dataclasses import replace
from functools import partial

from indexfuse.backends.gpu import textures
from indexfuse.backends.gpu.shader import LANES, Shader, Store, at_position, loop
from indexfuse.backends.halves import lower_half_cast
from indexfuse.backends.merging import merged
from indexfuse.ir import build
from indexfuse.ir.build import TRUE, ZERO
from indexfuse.ir.dtypes import INDEX, INT64, DType
from indexfuse.ir.expr import Expr, Exprs, extent, find, intern
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.polynomial import add_all, from_terms, terms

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
            return lower_half_cast(expr, has_float16=False)
        buffer = expr.value
        if buffer in layouts:
            position, lane = textures.locate(expr.args, buffer.shape, layouts[buffer])
            return intern("lane", expr.dtype, (intern("texel", TEXEL, position, buffer), lane))
        steps = [_in_elements(stride, expr.dtype.itemsize) for stride in buffer.strides]
        return intern("load", expr.dtype, (add_all([base_of(buffer), *map(build.multiply, expr.args, steps)]),), buffer)

    texture = next((target for target in shader.targets() if target.value in layouts), None)
    shader = shader.rewritten(build.rewriter(address))
    if texture:
        axis = textures.PACKED_AXIS[layouts[texture.value]]
        shader = _by_texels(shader, texture.args[axis] if len(texture.args) >= -axis else ZERO)
    else:
        shader = _merge_grid(shader)
        if _can_take_several(shader):
            shader = _with_lanes(shader, shader.grid[-1])
    thread = loop("thread", build.volume(shader.grid))
    return replace(shader.rewritten(at_position(shader.grid, thread)), grid=(thread,))


def _merge_grid(shader: Shader) -> Shader:
    for position in reversed(range(len(shader.grid) - 1)):
        if both := merged(shader.grid[position], shader.grid[position + 1], shader.exprs()):
            grid = (*shader.grid[:position], both[0], *shader.grid[position + 2 :])
            shader = replace(shader.rewritten(both[1]), grid=build.loops_of(grid))
    return shader


def _can_take_several(shader: Shader) -> bool:
    """Worth it where the points share work: finding the thread's place, an index, or a loop."""
    if len(shader.grid) < 2 or shader.serial or shader.grid[-1] in shader.where.variables:
        return False
    last = shader.grid[-1]
    return not any(last in fold.args[3].variables | fold.args[1].variables for fold in find(shader.exprs(), "fold"))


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
