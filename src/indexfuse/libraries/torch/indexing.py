"""ATen's indexing: integers and slices make a view first, and NumPy's rules apply the arrays to that."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from indexfuse.ir import build
from indexfuse.ir.dtypes import FLOAT64, INDEX
from indexfuse.ir.graph import Order
from indexfuse.ir.operations import Op
from indexfuse.libraries.numpy.creation import assigned_element
from indexfuse.libraries.numpy.indexing import Selection, resolve
from indexfuse.libraries.numpy.selection import gather, write
from indexfuse.libraries.torch.dtypes import cast
from indexfuse.libraries.torch.table import operator, refuse_expanded, update, writable
from indexfuse.trace.array import NumpyDType, TracedArray, scalar_type
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import SEQUENCES, Operand, as_array, integer_value
from indexfuse.trace.numbers import Number, expr_of, is_huge, is_number, number, number_type
from indexfuse.trace.recording import ensure

Indices = Sequence[TracedArray | None]  # for each leading axis; None leaves it whole

_WHOLE = slice(None)
_MAX_TUPLE_LIKE = 31


def _as_tuple(key: object) -> tuple[object, ...]:
    """PyTorch still reads a short list that holds more than numbers as a tuple."""
    if (
        isinstance(key, list)
        and len(key) <= _MAX_TUPLE_LIKE
        and any(item is None or item is ... or isinstance(item, (*SEQUENCES, TracedArray, slice)) for item in key)
    ):
        return tuple(key)
    return key if isinstance(key, tuple) else (key,)


def _integer(value: object) -> object:
    if isinstance(value, TracedArray) and value.dtype.kind in "iu":
        return number(integer_value(value.reshape(())))
    return value


def _parse(item: object) -> object:
    if isinstance(item, slice):
        return slice(*map(_integer, (item.start, item.stop, item.step)))
    if is_huge(item):
        raise IndexError(f"index {item} is out of bounds")
    if isinstance(item, str):
        raise TypeError("a string is not a valid index")
    if is_number(item) and number_type(item) is bool:
        return as_array(item)
    if isinstance(item, SEQUENCES):
        item = as_array(item)
        item = item if item.dtype == bool else cast(item, np.dtype(np.int64))
    if not isinstance(item, TracedArray):
        return item
    if item.dtype == np.uint8:
        return item.astype(bool)
    if item.dtype.name not in ("bool", "int32", "int64") and (item.ndim or item.dtype.kind not in "iu"):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    return item if item.ndim else _integer(item)


def _consumed(item: object) -> int:
    """How many axes of the tensor the item indexes."""
    return item.ndim if _is_mask(item) else int(item is not None and item is not ...)


def _split(array: TracedArray, key: object) -> tuple[TracedArray, Indices]:
    """The view that the integers and slices make, and the arrays that are left to index it with."""
    items = list(map(_parse, _as_tuple(key)))
    spare, axis = array.ndim - sum(map(_consumed, items)), 0
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {array.ndim}")
    basic: list[object] = []
    arrays: list[TracedArray | None] = []
    for item in items:
        count = min(spare, array.ndim - axis) if item is ... else _consumed(item)
        axis += count
        if isinstance(item, TracedArray):
            basic += [_WHOLE if count else None] * max(count, 1)
            arrays.append(item if count else item[None])
        else:
            basic += [_WHOLE] * count if item is ... else [item]
            arrays += [None] * (count if item is ... else item is None or isinstance(item, slice))
    return array[(*basic, ...)], arrays if any(item is not None for item in arrays) else []


def _select(view: TracedArray, indices: Indices) -> Selection:
    key = tuple(_WHOLE if item is None else _parse(item) if item.ndim else item for item in indices)
    axis = 0
    for item in key:
        for own, size in zip(item.sizes if _is_mask(item) else (), view.sizes[axis:], strict=False):
            ensure_equal(
                own, size, IndexError, "The shape of the mask does not match that of the tensor: {0} is not {1}"
            )
        axis += _consumed(item)
    return resolve(view.sizes, key)


def _is_mask(item: object) -> TypeGuard[TracedArray]:
    return isinstance(item, TracedArray) and item.dtype == bool


@operator("index", "_unsafe_index")
def index(input: TracedArray, indices: Indices) -> TracedArray:
    selection = _select(input, indices)
    return gather(input, selection, order=Order.C if input.window.order() is Order.C else None)


@operator("__getitem__")
def get_item(input: TracedArray, key: object) -> TracedArray:
    view, indices = _split(input, key)
    return index(view, indices) if indices else view


def scalar_as(value: Operand, dtype: NumpyDType) -> TracedArray:
    """A value to store as `dtype`. A number must fit, but an unsigned type also takes the negatives of its range."""
    if not is_number(value):
        return cast(value, dtype)
    kind, expr = scalar_type(dtype), expr_of(value)
    message = f"value cannot be converted to type {dtype} without overflow"
    if kind.is_integer and expr.dtype is FLOAT64:
        ensure(build.between(expr, kind.low, kind.high), RuntimeError, message)
    elif kind.is_integer and expr.dtype is INDEX and kind.bits < 64:
        ensure(build.between(expr, kind.low or -kind.high, kind.high), RuntimeError, message)
    return cast(Number(expr), dtype)


@update("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    input: TracedArray, indices: Indices, values: TracedArray, accumulate: bool = False, unsafe: bool = False
) -> None:
    if len(indices) > input.ndim:  # a mask with no dimensions counts too
        raise IndexError(f"too many indices for tensor of dimension {input.ndim} (got {len(indices)})")
    _put(input, indices, values, accumulate)


def _put(
    input: TracedArray, indices: Indices, values: TracedArray, accumulate: bool = False, *, drops_ones: bool = False
) -> None:
    """With `drops_ones`, the values may have extra leading axes of size 1."""
    selection, given = _select(input, indices), [item for item in indices if item is not None]
    is_masked_fill = len(given) == 1 and given[0].dtype.name in ("bool", "uint8") and not accumulate
    is_one_value = build.equal(integer_value(values.size), 1) if is_masked_fill else build.FALSE
    if values.ndim > len(selection.access.shape) and not drops_ones:
        ensure(is_one_value, RuntimeError, "shape mismatch: the values have more dimensions than the indexing result")
    if values.dtype != input.dtype:
        message = f"Index put requires the source and destination dtypes match, got {values.dtype} and {input.dtype}"
        ensure(is_one_value, RuntimeError, message)
    element = assigned_element(cast(values, input.dtype), selection.access.shape)
    selection.check()
    write(input, selection.access, element, Op.ADD if accumulate else None)


@operator("__setitem__")
def set_item(input: TracedArray, key: object, value: object) -> None:
    if not (is_number(value) or isinstance(value, TracedArray)):
        raise TypeError(f"can't assign a {type(value).__name__} to a tensor")
    values = scalar_as(value, input.dtype) if is_number(value) else as_array(value)
    if key is False:
        return
    view, indices = _split(input, key)
    if indices and key is not True:
        refuse_expanded(view)
        _put(writable(view), indices, values, drops_ones=True)
    else:
        writable(view)[...] = values
