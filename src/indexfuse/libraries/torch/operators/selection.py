"""Operators that gather and scatter by index. Unlike `x[i]`, nearly all refuse a negative index."""

from dataclasses import replace

import numpy as np
import torch

from indexfuse.ir import build
from indexfuse.ir.dtypes import FLOAT32
from indexfuse.ir.expr import Expr, Exprs
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import multiply_all
from indexfuse.libraries.numpy.indexing import checked_index, resolve
from indexfuse.libraries.numpy.joining import along, stack
from indexfuse.libraries.numpy.searching import count_before
from indexfuse.libraries.numpy.selection import take_along, write
from indexfuse.libraries.torch.dtypes import cast, result_dtype, wide, widened
from indexfuse.libraries.torch.indexing import scalar_as
from indexfuse.libraries.torch.memory import in_order
from indexfuse.libraries.torch.operators.views import broadcast_tensors
from indexfuse.libraries.torch.session import refuse_for_gradients
from indexfuse.libraries.torch.table import dim_of, operator, run, update, writable
from indexfuse.trace.array import TracedArray, fresh_array, scalar_type
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import Operand
from indexfuse.trace.protocols import call
from indexfuse.trace.recording import assume, current, ensure
from indexfuse.trace.storage import Access

_REDUCTIONS = {
    "sum": Op.ADD,
    "add": Op.ADD,
    "mean": Op.ADD,
    "prod": Op.MULTIPLY,
    "multiply": Op.MULTIPLY,
    "amax": Op.MAXIMUM,
    "amin": Op.MINIMUM,
}


def positions(index: TracedArray) -> TracedArray:
    if index.dtype.name not in ("int32", "int64"):
        raise RuntimeError(f"Expected dtype int32 or int64 for index, not {index.dtype}")
    return index


def _with_an_axis(tensor: TracedArray) -> TracedArray:
    return tensor if tensor.ndim else tensor[None]


def _vector(index: TracedArray) -> TracedArray:
    if index.ndim > 1:
        raise IndexError("Index is supposed to be a vector")
    return _with_an_axis(positions(index))


@operator("index_select")
def index_select(input: TracedArray, dim: int, index: TracedArray) -> TracedArray:
    taken = take_along(_with_an_axis(input), _vector(index), dim_of(input, dim), wraps=False)
    return taken if input.ndim else taken.reshape(())


def _fit(index: TracedArray, tensor: TracedArray, free: int | None = None) -> None:
    """Checks that the index is no larger than the tensor, on every axis but `free`."""
    if index.ndim != tensor.ndim:
        raise RuntimeError("Index tensor must have the same number of dimensions as the other tensors")
    for axis, (own, size) in enumerate(zip(index.sizes, tensor.sizes, strict=True)):
        message = f"Size does not match at dimension {axis}: the index has {{0}}, not at most {{1}}"
        if axis != free:
            ensure(build.any_of(build.less_equal(own, size), _is_empty(index)), RuntimeError, message, own, size)


def _is_empty(index: TracedArray) -> Expr:
    return build.any_of(*[build.equal(size, 0) for size in index.sizes])


def _is_ignored(index: TracedArray, *tensors: TracedArray) -> bool:
    """PyTorch checks neither the dtype nor the rank of an empty index."""
    is_valid = index.dtype.name in ("int32", "int64") and all(max(t.ndim, 1) == index.ndim for t in tensors)
    return not is_valid and assume(_is_empty(index))


def _elementwise_access(input: TracedArray, axis: int, index: TracedArray) -> Access:
    """Each point keeps its own coordinates, but for one that the index gives."""
    _fit(positions(index), input, axis)
    point, value = build.axes(index.sizes), index.element()
    # An index that is expanded along the features picks whole rows, and is read and checked once for each.
    kept = [k for k, v in enumerate(point) if v in value.variables or not assume(build.less(0, index.sizes[k]))]
    own, over = tuple(point[k] for k in kept), tuple(index.sizes[k] for k in kept)
    value = build.substitute(value, dict(zip(own, build.axes(over), strict=True)))
    place = checked_index(value, input.sizes[axis], axis, over, wraps=False)
    current().checks.keep(place)
    coord = place.read(own) if place.body.op is Op.INDEX else build.at_coords(over, own)(place.body)
    return Access(index.sizes, build.with_item(point, axis, coord), (axis,))


@operator("gather")
def gather(input: TracedArray, dim: int, index: TracedArray, *, sparse_grad: bool = False) -> TracedArray:
    if sparse_grad:
        refuse_for_gradients("sparse_grad=True")
    source, axis = _with_an_axis(input), dim_of(input, dim)
    if _is_ignored(index, input):
        return source.ravel()[:0].reshape(index.shape).copy()
    access = _elementwise_access(source, axis, _with_an_axis(index))
    return fresh_array(access.shape, source.window.read(access.coords), input.dtype).reshape(index.shape)


def _reduce_into(
    target: TracedArray, access: Access, element: Expr, reduce: str | None, include_self: bool, rounds_once: bool
) -> None:
    """Half floats are rounded after each update, unless the operator `rounds_once`, at its end."""
    if reduce is not None and reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce argument must be one of sum, prod, mean, amax or amin, got {reduce}")
    op = _REDUCTIONS.get(reduce or "")
    if rounds_once and element.dtype.is_half and op in (Op.ADD, Op.MULTIPLY):
        _reduce_into(totals := wide(target), access, build.convert(element, FLOAT32), reduce, include_self, False)
        target[...] = totals
        return
    if op and not include_self:
        write(target, access, build.identity(op, element.dtype), None)
    write(target, access, element, op)
    if reduce == "mean":
        counts_in_halves = element.dtype.is_half and target.ndim == 1  # as PyTorch's index_reduce does
        counts = call(np.full, target.shape, int(include_self), target.dtype if counts_in_halves else np.int32)
        write(counts, access, build.const(1, scalar_type(counts.dtype)), Op.ADD)
        counts = call(np.maximum, counts, 1)
        target[...] = target // counts if target.dtype.kind in "iu" else target / cast(counts, widened(target.dtype))


def _same_dtype(input: TracedArray, source: TracedArray) -> TracedArray:
    if input.dtype != source.dtype:
        raise RuntimeError(f"Expected the source to have the dtype {input.dtype}, not {source.dtype}")
    return _with_an_axis(source)


@update("scatter_reduce")
def scatter_reduce(
    input: TracedArray, dim: int, index: TracedArray, src: Operand, reduce: str | None, *, include_self: bool = True
) -> None:
    target, index, axis = _with_an_axis(input), _with_an_axis(index), dim_of(input, dim)
    sources = [_same_dtype(input, src)] if isinstance(src, TracedArray) else []
    if _is_ignored(index, input, *sources):
        return
    for source in sources:
        _fit(index, source)
    element = sources[0].window.read(build.axes(index.sizes)) if sources else scalar_as(src, input.dtype).element()
    _reduce_into(target, _elementwise_access(target, axis, index), element, reduce, include_self, rounds_once=True)


update("scatter")(
    lambda input, dim, index, src=None, *, value=None, reduce=None: scatter_reduce(
        input, dim, index, value if src is None else src, reduce
    )
)
update("scatter_add")(lambda input, dim, index, src: scatter_reduce(input, dim, index, src, "sum"))


def _slices_of(
    input: TracedArray, dim: int, index: TracedArray, source: TracedArray, *, copies: bool = False
) -> tuple[TracedArray, Access, Expr]:
    """The target, the slices of it that the index lists, and the source's element at each of their points."""
    target, axis, listed = _with_an_axis(input), dim_of(input, dim), _vector(index)
    slices = _same_dtype(input, source)
    selection = resolve(target.sizes, along(axis, listed), wraps=False)
    if not source.ndim and (copies or not axis):
        ensure_equal(listed.sizes[0], build.ONE, IndexError, "A source with no dimensions takes one index, not {0}")
    if (slices.ndim != target.ndim) if copies else (source.ndim != input.ndim):
        error = IndexError if copies and source.ndim and input.ndim else RuntimeError
        raise error("The source must have as many dimensions as the tensor")
    for k in sorted(range(target.ndim), key=lambda k: k == axis):  # PyTorch counts the indices last
        message = f"The source has size {{0}} at dimension {k}, where {{1}} is expected"
        error = IndexError if copies and k == axis else RuntimeError
        ensure_equal(slices.sizes[k], selection.access.shape[k], error, message)
    selection.check()
    return target, selection.access, slices.window.read(build.axes(selection.access.shape))


@update("index_reduce")
def index_reduce(
    input: TracedArray,
    dim: int,
    index: TracedArray,
    source: TracedArray,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> None:
    slices = _slices_of(input, dim, index, source, copies=not reduce)
    _reduce_into(*slices, reduce, include_self, rounds_once=False)


@update("index_add")
def index_add(input: TracedArray, dim: int, index: TracedArray, source: TracedArray, *, alpha: float = 1) -> None:
    scaled = source if type(alpha) is int and alpha == 1 else source * scalar_as(alpha, source.dtype)
    # In these cases PyTorch hands it to scatter_add.
    is_scatter = input.ndim > 1 and dim_of(input, dim) in (0, input.ndim - 1) and index.dtype == np.int64
    rounds_once = is_scatter and scalar_type(input.dtype).is_half and bool(alpha == 1)
    _reduce_into(*_slices_of(input, dim, index, scaled[...]), "sum", True, rounds_once)


update("index_copy")(lambda input, dim, index, source: index_reduce(input, dim, index, source, None))


@update("index_fill")
def index_fill(input: TracedArray, dim: int, index: TracedArray, value: Operand) -> None:
    if isinstance(value, TracedArray) and value.ndim:
        raise RuntimeError(f"index_fill_ takes a value with no dimensions, but it has {value.ndim}")
    _with_an_axis(input)[along(dim_of(input, dim), _vector(index))] = scalar_as(value, input.dtype)


@operator("masked_select")
def masked_select(input: TracedArray, mask: TracedArray) -> TracedArray:
    result_dtype(torch.masked_select, input, mask)
    values, chosen = broadcast_tensors(input, mask)
    return values[chosen]


@operator("masked_scatter_")
def masked_scatter_(input: TracedArray, mask: TracedArray, source: TracedArray) -> TracedArray:
    result_dtype(torch.masked_scatter, input, mask, source)
    chosen, values = call(np.broadcast_to, mask, input.shape), source.ravel()
    [count] = input[chosen].sizes
    message = "The source has fewer elements than the mask has ones"
    ensure(build.less_equal(count, values.sizes[0]), RuntimeError, message)
    writable(input)[chosen] = fresh_array((count,), values.window.read(build.axes((count,))), input.dtype)
    return input


operator("masked_scatter")(
    lambda input, mask, source: masked_scatter_(broadcast_tensors(input, mask)[0].copy(), mask, source)
)


@operator("nonzero")
def nonzero(input: TracedArray, *, as_tuple: bool = False) -> object:
    """PyTorch does not document the result's memory order, so it is left unknown."""
    found = call(np.nonzero, _with_an_axis(input))
    return found if as_tuple else in_order(stack(found, 1)[:, : input.ndim], None)


operator("argwhere")(lambda input: nonzero(input))


@update("put")
def put(input: TracedArray, index: TracedArray, source: TracedArray, accumulate: bool = False) -> None:
    if index.dtype != np.int64:
        raise RuntimeError(f"put_(): Expected a long tensor for index, but got {index.dtype}")
    places, values = index.ravel(), _same_dtype(input, source).ravel()
    ensure_equal(places.sizes[0], values.sizes[0], IndexError, "put_(): index has {0} elements, but source has {1}")
    (selection := resolve((multiply_all(input.sizes),), places)).check()
    access = replace(selection.access, coords=build.unravel(selection.access.coords[0], input.sizes))
    write(input, access, values.window.read(build.axes(access.shape)), Op.ADD if accumulate else None)


operator("take")(lambda input, index: call(np.take, input, positions(index)))
operator("take_along_dim")(
    lambda input, indices, dim=None: call(np.take_along_axis, input, indices.ravel() if dim is None else indices, dim)
)


@operator("one_hot")
def one_hot(tensor: TracedArray, num_classes: int = -1) -> TracedArray:
    classes = call(np.arange, tensor.max() + 1 if num_classes < 0 else num_classes)
    return cast(take_along(classes, tensor, 0, wraps=False)[..., None] == classes, np.dtype(np.int64))


@operator("bincount")
def bincount(input: TracedArray, weights: TracedArray | None = None, minlength: int = 0) -> TracedArray:
    return cast(call(np.bincount, input, weights, minlength), result_dtype(torch.bincount, input, weights))


def _ensure_same_sizes(wanted: Exprs, given: Exprs) -> None:
    if len(wanted) != len(given):
        raise RuntimeError("searchsorted's operands must have as many dimensions as its sequences")
    for a, b in zip(wanted, given, strict=True):
        ensure_equal(a, b, RuntimeError, "searchsorted's sequences have size {0} where another operand has {1}")


@operator("searchsorted")
def searchsorted(
    sorted_sequence: TracedArray,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: TracedArray | None = None,
) -> TracedArray:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError("searchsorted's side must be 'left' or 'right', and agree with `right`")
    dtype, side = result_dtype(torch.mul, sorted_sequence, input), side or ("right" if right else "left")
    edges, values = cast(sorted_sequence, dtype), cast(input, dtype)
    if edges.ndim <= 1:
        places = call(np.searchsorted, edges, values, side, sorter)
    else:
        _ensure_same_sizes(edges.sizes[:-1], values.sizes[:-1])
        if sorter is not None:
            _ensure_same_sizes(edges.sizes, sorter.sizes)
            edges = gather(edges, -1, sorter)
        places = count_before(edges, values, side)
    return places.astype(np.int32) if out_int32 else places


operator("bucketize")(lambda input, boundaries, **options: run("searchsorted", boundaries, input, **options))
