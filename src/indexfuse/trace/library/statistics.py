"""Functions built on reductions and scans."""

import operator
from functools import partial
from typing import Any

import numpy as np

from indexfuse.ir import build
from indexfuse.ir.build import convert
from indexfuse.ir.dtypes import FLOAT32, INDEX
from indexfuse.ir.graph import Map, Scan
from indexfuse.trace.array import TracedArray, scalar_type
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import SEQUENCES, as_array, sizes_of, valid_size
from indexfuse.trace.library.shapes import axis_index, axis_indices, ravel
from indexfuse.trace.protocols import call, implements
from indexfuse.trace.recording import current, refuse
from indexfuse.trace.scalars import operation_for
from indexfuse.trace.storage import Access, Storage, View


@implements(np.var)
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    array = as_array(a)
    result_type = np.var(np.zeros(1, array.dtype), dtype=dtype).dtype
    array = array.astype(np.promote_types(result_type, np.float32))
    deviations = array - array.mean(axis, keepdims=True)
    count = 1
    for k in range(array.ndim) if axis is None else axis_indices(axis, array.ndim):
        count = count * array.shape[k]
    total = (deviations * deviations).sum(axis, keepdims=keepdims)
    return (total / call(np.maximum, count - ddof, 0).astype(total.dtype)).astype(result_type)


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    return call(np.sqrt, var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _position_of(extreme: Any, /, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """The first that equals the extreme, or the first NaN."""
    whole = as_array(a)
    array = ravel(whole) if axis is None or not whole.ndim else whole
    along = axis_index(axis or 0, array.ndim)
    is_best = (array == call(extreme, array, along, keepdims=True)) | (array != array)
    places = call(np.arange, array.shape[along])[(..., *[None] * (array.ndim - 1 - along))]
    first = call(np.where, is_best, places, INDEX.high).min(along, keepdims=keepdims and array is whole)
    return first[(None,) * whole.ndim] if keepdims and array is not whole else first


implements(np.argmax)(partial(_position_of, np.max))
implements(np.argmin)(partial(_position_of, np.min))


def _running(op: str, /, a: Any, axis: Any = None, dtype: Any = None) -> TracedArray:
    array = ravel(a) if axis is None or not as_array(a).ndim else as_array(a)
    dtype = getattr(np, op).accumulate(np.zeros(1, array.dtype), dtype=dtype).dtype
    kind = scalar_type(dtype)
    body = convert(convert(array.element(), kind), FLOAT32 if kind.is_half else kind)
    fields = (array.sizes, body, operation_for(op, kind), axis_index(axis or 0, array.ndim))
    return TracedArray(
        View.of(Storage(current().share(Scan, kind, array.sizes, *fields), array.window.is_c_ordered())), dtype
    )


def _accumulate(op: str, /, array: Any, axis: Any = 0, dtype: Any = None) -> TracedArray:
    return _running(op, array, operator.index(axis), dtype)


def _reduce(function: Any, /, array: Any, axis: Any = 0, **options: Any) -> Any:
    return call(function, array, axis, **options)


implements(np.cumsum)(partial(_running, "add"))
implements(np.cumprod)(partial(_running, "multiply"))
for _ufunc, _function in ((np.add, np.sum), (np.multiply, np.prod), (np.maximum, np.max), (np.minimum, np.min)):
    implements((_ufunc, "accumulate"))(partial(_accumulate, _ufunc.__name__))
    implements((_ufunc, "reduce"))(partial(_reduce, _function))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return as_array(a).astype(bool).sum(axis, keepdims=keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array = as_array(x)
    axes = tuple(range(array.ndim)) if axis is None else axis_indices(axis, array.ndim)
    if not (ord is None and axis is None) and (len(axes) not in (1, 2) or (len(axes) == 1 and isinstance(ord, str))):
        raise ValueError("Improper number of dimensions to norm, or an invalid order for them.")
    sizes = abs(array.astype(float) if array.dtype.kind in "biu" else array)
    if ord is None or ord == "fro" or (ord == 2 and len(axes) == 1):
        return call(np.sqrt, (sizes * sizes).sum(axes, keepdims=keepdims))
    if len(axes) == 2:
        refuse(f"The matrix norm of order {ord} is not supported", "Compute it outside the jitted function")
    if ord in (np.inf, -np.inf):
        return sizes.max(axes, keepdims=keepdims, initial=0) if ord > 0 else sizes.min(axes, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).astype(sizes.dtype).sum(axes, keepdims=keepdims)
    return (sizes**ord).sum(axes, keepdims=keepdims) ** (1 / ord)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    bins = as_array(x, np.dtype(np.intp) if isinstance(x, SEQUENCES) else None)
    amounts = as_array(1) if weights is None else as_array(weights).astype(float, casting="safe")
    if bins.ndim != 1 or amounts.ndim != (weights is not None):
        raise ValueError("bincount takes arrays of one dimension")
    bins = bins.astype(np.intp, casting="same_kind")
    for size in amounts.sizes:
        ensure_equal(size, bins.sizes[0], ValueError, "The weights and list don't have the same length.")
    valid_size(*sizes_of(minlength))
    counts = call(np.zeros, call(np.maximum, bins.max(initial=-1) + 1, minlength), amounts.dtype)
    recording, value = current(), convert(bins.element(), INDEX)
    site = recording.site(
        (value, "bincount"), ValueError, "bincount takes no negative elements, such as {0}", wraps=False
    )
    place = recording.share(Map, INDEX, bins.sizes, build.index(value, counts.sizes[0], site))
    recording.check(place)
    counts.window.write(
        Access(bins.sizes, (place.read(build.axes(bins.sizes)),), (0,)), amounts.element(bins.sizes), "add"
    )
    return counts


@implements(np.round, np.around)
def round_(a: Any, decimals: Any = 0) -> Any:
    array, decimals = as_array(a), operator.index(decimals)
    if array.dtype.kind in "iu" and decimals >= 0:
        return array.copy()[()]
    if not decimals:
        return call(np.rint, array)
    scale = 10.0 ** abs(decimals)
    rounded = call(np.rint, array * scale) / scale if decimals > 0 else call(np.rint, array / scale) * scale
    return rounded.astype(array.dtype)
