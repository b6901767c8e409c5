"""The IR's scalar operations in CUDA C. Functions that are not built in are those of `prelude.cuh`."""

import numpy as np

from indexfuse.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from indexfuse.ir.operations import ELEMENTARY, OPERATIONS

_OPERATORS = {op: f"{{0}} {operation.symbol} {{1}}" for op, operation in OPERATIONS.items() if operation.symbol}
_LIBRARY = {op: op.replace("arc", "a") for op in (*ELEMENTARY, "erf", "sqrt", "floor", "ceil", "trunc", "rint", "fmod")}
_LIBRARY |= {"power": "pow", "absolute": "fabs", "multiply_add": "fma"}
_OPERAND_COUNTS = {"hypot": 2, "arctan2": 2, "fmod": 2, "power": 2, "multiply_add": 3}


def _integers(bits: int) -> dict[str, str]:
    """Signed overflow is undefined in C, so all that can wrap is unsigned."""
    a, b = f"(u{bits}){{0}}", f"(u{bits}){{1}}"
    return _OPERATORS | {
        **{op: f"{a} {OPERATIONS[op].symbol} {b}" for op in ("add", "subtract", "multiply", "left_shift")},
        "negative": f"0 - {a}",
        "absolute": f"{{0}} > 0 ? {a} : 0 - {a}",
        "invert": "~{0}",
        "minimum": "{0} < {1} ? {0} : {1}",
        "maximum": "{0} < {1} ? {1} : {0}",
        "truncated_divide": "{0} / {1}",
        "fmod": "{0} % {1}",
        "quot": f"{a} / ({b} ? {b} : 1)",
        "rem": f"{a} % ({b} ? {b} : 1)",
        "gcd": "gcd({0}, {1})",
    }


def _floats(suffix: str, multiply: str) -> dict[str, str]:
    operands = {op: ", ".join(["{}"] * _OPERAND_COUNTS.get(op, 1)) for op in _LIBRARY}
    return _OPERATORS | {
        **{op: f"{function}{suffix}({operands[op]})" for op, function in _LIBRARY.items()},
        "multiply": f"{multiply}({{0}}, {{1}})",  # unlike `*` it is never fused with an addition
        "negative": "-{0}",
        "minimum": "{0} != {0} || {0} < {1} ? {0} : {1}",
        "maximum": "{0} != {0} || {1} < {0} ? {0} : {1}",
    }


TEMPLATES = {
    BOOL: _OPERATORS | {"invert": "!{0}"},
    **{dtype: _integers(dtype.bits) for dtype in (INT32, UINT32, INT64, UINT64)},
    FLOAT32: _floats("f", "__fmul_rn"),
    FLOAT64: _floats("", "__dmul_rn"),
}


def type_name(dtype: DType) -> str:
    return "bool" if dtype is BOOL else stored_name(dtype)


def stored_name(dtype: DType) -> str:
    """In memory a bool is a byte, of which any but 0 is true."""
    return f"{'u' if dtype.is_half or dtype is BOOL else dtype.kind}{dtype.bits}"


def from_bits(bits: str, dtype: DType) -> str:
    """The value whose bits are the low ones of an unsigned number."""
    if dtype.kind == "f" and not dtype.is_half:
        return f"bitcast<f{dtype.bits}>((u{dtype.bits}){bits})"
    return f"({type_name(dtype)}){bits}"


def literal(number: float, dtype: DType) -> str:
    if dtype is BOOL:
        return str(number).lower()
    if dtype is INT32 and number >= 0:
        return str(number)
    bits = np.array(number, dtype.numpy).view(f"u{dtype.itemsize}").item()
    return f"({from_bits(f'{bits:#x}u', dtype)})"


def cast(value: str, source: DType, dtype: DType) -> str:
    if FLOAT16 in (source, dtype):
        return f"{'to' if dtype is FLOAT16 else 'from'}_float16({value})"
    if source.kind != "f" or dtype.kind == "f":
        return f"({type_name(dtype)}){value}"
    # What does not fit is undefined in C, and would take its bounds check with it. As on x86 it is the lowest integer.
    through = INT32 if dtype.high <= INT32.high else INT64
    limit, lowest = literal(2.0 ** (through.bits - 1), source), literal(through.low, through)
    signed = f"{value} > -{limit} && {value} < {limit} ? ({type_name(through)}){value} : {lowest}"
    if dtype is UINT64:
        return f"{value} >= {limit} && {value} < 2 * {limit} ? (u64){value} : (u64)({signed})"
    return f"({type_name(dtype)})({signed})"
