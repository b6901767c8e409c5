"""A Plan as shaders whose threads are independent, and whose loops are short."""

from dataclasses import replace
from functools import cache

from indexfuse._errors import DeviceError
from indexfuse.backends.gpu import scans
from indexfuse.backends.gpu.scatter import scatter
from indexfuse.backends.gpu.shader import Repeat, Shader, Step, Store, scratch, with_scratch
from indexfuse.ir import build
from indexfuse.ir.build import carried, cast, fold, loop
from indexfuse.ir.dtypes import INDEX, INT32, DType
from indexfuse.ir.expr import Expr, extent, intern
from indexfuse.ir.kernel import Buffer, Counter, Kernel
from indexfuse.ir.plan import Call, Launch, Plan, PrefixSum


def lower(plan: Plan) -> list[Step]:
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Call):
            raise DeviceError(
                f"{step.name} is done by NumPy, so it cannot run on a GPU. Call it on host arrays, outside."
            )
        if isinstance(step, Launch):
            has_points = [build.less(0, extent(v)) for v in step.kernel.loops if not extent(v).variables]
            steps.append(Repeat(build.all_of(step.only_if, *has_points), _kernel(step.kernel)))
        else:
            steps += scans.prefix_sum(step.buffer) if isinstance(step, PrefixSum) else [step]
    return steps


def _kernel(kernel: Kernel) -> list[Step]:
    target = kernel.target
    if kernel.counter:
        return _counted(kernel, kernel.counter)
    if target and kernel.value.op == "reduce":
        return scans.reduce(kernel.loops, kernel.value, target.value)
    if target and kernel.scan:
        return scans.scan(kernel, kernel.scan, target)
    if target and kernel.ordered:
        return scatter(kernel, target)
    value = kernel.combined(target) if target else kernel.value
    return [Shader(kernel.loops, (Store(target, build.rewriter(_as_fold)(value)),), kernel.where)]


def _as_fold(expr: Expr) -> Expr:
    """The only reduction inside a kernel is the count of one block of a mask."""
    if expr.op != "reduce":
        return expr
    body, where, over = expr.args
    return fold(build.identity(expr.value, expr.dtype), over, lambda total: build.apply(expr.value, total, body), where)


def _counted(kernel: Kernel, counter: Counter) -> list[Step]:
    """Lists every point's count first. The kernel then needs no order."""
    block, within = kernel.loops[:2]
    counts, flat = scratch(INT32, counter.size), loop("flat", counter.size)
    count = carried(cast(counter.start, INT32), within)
    store = Store(counts.load((build.add(build.multiply(block, counter.block), within),)), count)
    listing = Shader((block,), (store,), serial=within, carry=(count, build.add(count, cast(kernel.where, INT32))))
    places = {block: build.quot(flat, counter.block), within: build.rem(flat, counter.block)}
    rewrite = build.substituter(places | {counter.variable: cast(counts.load((flat,)), INDEX)})
    body = replace(kernel, loops=(), counter=None).rewritten(rewrite)
    ordered = kernel.ordered - {block, within} | ({flat} if within in kernel.ordered else set())
    return with_scratch([counts], [listing, *_kernel(replace(body, loops=(flat, *kernel.loops[2:]), ordered=ordered))])


@cache
def copying(dtype: DType, rank: int) -> tuple[Shader, Buffer, Buffer]:
    """A shader that copies one array to another, and those two. With a texture on one side it packs or unpacks."""
    shape = tuple(intern("given", INDEX, value=axis) for axis in range(rank))
    source, target, point = scratch(dtype, *shape), scratch(dtype, *shape), build.axes(shape)
    return Shader(point, (Store(target.load(point), source.load(point)),)), source, target
