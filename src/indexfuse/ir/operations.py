"""The table of scalar operations, and what each computes.

Operands have one type, which is also the result's unless the operation compares. Three more operations
change or ignore the type: `cast`, `bitcast` and `select`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from indexfuse.ir.dtypes import INDEX, DType


@dataclass(frozen=True)
class Operation:
    compute: Callable[..., Any]
    symbol: str = ""  # if it is printed between its operands
    compares: bool = False
    cost: int = 1
    exact: bool = True  # every implementation gives the same bits


def _truncated_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


ELEMENTARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot", "sin", "cos", "tan", "sinh", "cosh"),
    *("tanh", "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"),
)

OPERATIONS = {
    "add": Operation(np.add, "+"),
    "subtract": Operation(np.subtract, "-"),
    "multiply": Operation(np.multiply, "*"),
    "divide": Operation(np.divide, "/", cost=4),
    "negative": Operation(np.negative),
    "absolute": Operation(np.absolute),
    "minimum": Operation(np.minimum),
    "maximum": Operation(np.maximum),
    "sqrt": Operation(np.sqrt, cost=4),
    "floor": Operation(np.floor),
    "ceil": Operation(np.ceil),
    "trunc": Operation(np.trunc),
    "rint": Operation(np.rint),
    "less": Operation(np.less, "<", compares=True),
    "less_equal": Operation(np.less_equal, "<=", compares=True),
    "equal": Operation(np.equal, "==", compares=True),
    "bitwise_and": Operation(np.bitwise_and, "&"),
    "bitwise_or": Operation(np.bitwise_or, "|"),
    "bitwise_xor": Operation(np.bitwise_xor, "^"),
    "invert": Operation(np.invert),
    # The count is below the width.
    "left_shift": Operation(np.left_shift, "<<"),
    "right_shift": Operation(np.right_shift, ">>"),
    # An integer divisor is neither 0 nor -1.
    "truncated_divide": Operation(_truncated_divide, cost=8),
    "fmod": Operation(np.fmod, cost=16),
    "whole_power": Operation(lambda a, b: np.power(a, b & np.iinfo(b.dtype).max), cost=16),
    "gcd": Operation(np.gcd, cost=32),  # of unsigned integers
    # For coordinates: neither operand is negative, and dividing by 0 gives any value.
    "quot": Operation(lambda a, b: a // np.maximum(b, 1), "//", cost=4),
    "rem": Operation(lambda a, b: a % np.maximum(b, 1), "%", cost=4),
    "multiply_add": Operation(lambda a, b, c: a * b + c, exact=False),  # rounded once or twice
    "erf": Operation(np.vectorize(math.erf, otypes="d"), cost=16, exact=False),
    **{op: Operation(getattr(np, op), cost=16, exact=False) for op in ("power", *ELEMENTARY)},
}


def compute(op: str, dtype: DType, operands: Sequence[Any], types: Sequence[DType]) -> Any:
    """The result of one operation on Python numbers."""
    if op == "select":
        return operands[1] if operands[0] else operands[2]
    if types[0] is INDEX and op in ("add", "multiply"):
        return sum(operands) if op == "add" else int(np.prod(np.array(operands, object)))
    # An index may overflow where a guard or a select discards it. It then wraps, as in compiled code.
    operands = [(v - t.low) % 2**64 + t.low if t is INDEX else v for v, t in zip(operands, types, strict=True)]
    with np.errstate(all="ignore"):
        arrays = [np.array(value, source.numpy) for value, source in zip(operands, types, strict=True)]
        if op == "cast":
            result = arrays[0].astype(dtype.numpy)
        elif op == "bitcast":
            result = arrays[0].view(dtype.numpy)
        else:
            result = OPERATIONS[op].compute(*arrays)
    return result.item()
