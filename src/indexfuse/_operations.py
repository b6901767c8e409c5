"""ATen's named operations. Each is a jitted function, so it works on its own and inside `jit` alike."""

from typing import Any

import numpy as np

from indexfuse._jit import Operation
from indexfuse.ir import build
from indexfuse.trace.array import TracedArray, scalar_type
from indexfuse.trace.broadcasting import broadcast_shapes, ensure_equal
from indexfuse.trace.conversion import as_array, integer_value
from indexfuse.trace.library.elementwise import apply_ufunc, elementwise, operand, output_array, promoted, typed
from indexfuse.trace.library.selection import take_along
from indexfuse.trace.library.shapes import axis_index
from indexfuse.trace.numbers import is_number, number_type
from indexfuse.trace.recording import current
from indexfuse.trace.scalars import truncated_divide


def _indices(value: Any) -> TracedArray:
    indices = as_array(value, np.dtype(np.intp) if isinstance(value, list) and not value else None)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be of an integer type, not {indices.dtype}")
    return indices


@Operation
def index_select(x: Any, dim: int, index: Any) -> Any:
    """The slices of `x` along `dim` that the 1-D `index` lists. A negative index is an IndexError.

    >>> index_select(np.arange(6).reshape(2, 3), 1, np.array([2, 0]))
    array([[2, 0],
           [5, 3]])
    """
    array, indices = as_array(x), _indices(index)
    if indices.ndim > 1:
        raise IndexError(f"index must be 1-D, not {indices.ndim}-D")
    return take_along(array, indices if indices.ndim else indices[None], axis_index(dim, array.ndim), wraps=False)


@Operation
def embedding(weight: Any, indices: Any, *, padding_idx: int | None = None) -> Any:
    """The rows of the 2-D `weight` that `indices`, of any rank, list. A negative index is an IndexError.

    As in PyTorch, `padding_idx` must name a row, and does not change the values that are looked up.

    >>> embedding(np.arange(6).reshape(3, 2), np.array([[2], [0]])).shape
    (2, 1, 2)
    """
    table = as_array(weight)
    if table.ndim != 2:
        raise ValueError(f"weight must be 2-D, not {table.ndim}-D")
    if padding_idx is not None:
        row, rows = integer_value(padding_idx), table.sizes[0]
        inside = build.between(row, build.subtract(0, rows), build.subtract(rows, 1))
        current().ensure(inside, IndexError, "padding_idx {0} is out of bounds for {1} rows", row, rows)
    return take_along(table, _indices(indices), 0, wraps=False)


def _exact_output(out: Any, a: Any, b: Any) -> TracedArray | None:
    """Unlike NumPy, these operations do not broadcast their operands to the shape of `out`."""
    target = output_array(out)
    if target is not None:
        shape = broadcast_shapes(*[value.sizes for value in map(operand, (a, b)) if isinstance(value, TracedArray)])
        if target.ndim != len(shape):
            raise ValueError(f"out has {target.ndim} axes but the result has {len(shape)}, and out is never resized")
        for given, size in zip(target.sizes, shape, strict=True):
            ensure_equal(given, size, ValueError, "an axis of out has size {0}, not {1}, and out is never resized")
    return target


def _scaled(ufunc: np.ufunc, a: Any, b: Any, alpha: Any, out: Any) -> Any:
    target = _exact_output(out, a, b)
    if type(alpha) is not int or alpha != 1:
        dtype = promoted(operand(a), operand(b))
        if not is_number(alpha):
            alpha = as_array(alpha).item()
        if dtype.kind in "biu" and number_type(alpha) is float:
            if alpha % 1 != 0:
                raise TypeError(f"alpha must be a whole number for operands of the type {dtype}")
            alpha = alpha.__trunc__()
        b = apply_ufunc(np.multiply, typed(operand(b), dtype), as_array(alpha, dtype), dtype=dtype)
    return apply_ufunc(ufunc, a, b, out=target)


@Operation
def add(a: Any, b: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """`a + alpha * b`, broadcast, in the dtype of `a + b`."""
    return _scaled(np.add, a, b, alpha, out)


@Operation
def sub(a: Any, b: Any, *, alpha: float = 1, out: Any = None) -> Any:
    """`a - alpha * b`, broadcast, in the dtype of `a - b`."""
    return _scaled(np.subtract, a, b, alpha, out)


@Operation
def mul(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a * b`, broadcast."""
    return apply_ufunc(np.multiply, a, b, out=_exact_output(out, a, b))


@Operation
def div(a: Any, b: Any, *, rounding_mode: str | None = None, out: Any = None) -> Any:
    """`a / b`, broadcast. A `rounding_mode` of "trunc" or "floor" rounds the quotient, and keeps integers integers.

    >>> div(np.array([-7, 7]), 2, rounding_mode="trunc")
    array([-3,  3])
    """
    if rounding_mode not in (None, "trunc", "floor"):
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    target = _exact_output(out, a, b)
    if rounding_mode != "trunc":
        return apply_ufunc(np.floor_divide if rounding_mode else np.divide, a, b, out=target)
    operands = [operand(a), operand(b)]
    dtype = np.promote_types(promoted(*operands), np.int8) if promoted(*operands).kind == "b" else promoted(*operands)
    kind = scalar_type(dtype)
    if not kind.is_integer:
        return apply_ufunc(np.trunc, apply_ufunc(np.divide, a, b), out=target)
    quotient = elementwise(
        [typed(value, dtype) for value in operands],
        lambda _, elements: truncated_divide(*[build.convert(element, kind) for element in elements]),
        dtype,
    )
    return apply_ufunc(np.positive, quotient, out=target)
