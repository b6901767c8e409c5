"""Scalar types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: str  # as in NumPy: "b", "i", "u" or "f"
    bits: int

    @cached_property
    def itemsize(self) -> int:
        return self.bits // 8

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype("int64" if self is INDEX else self.name)

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @cached_property
    def is_half(self) -> bool:
        """Half floats are only moved, selected and cast. Their arithmetic is done in float32."""
        return self.kind == "f" and self.bits == 16

    @cached_property
    def low(self) -> int:
        return -(1 << self.bits - 1) if self.kind == "i" else 0

    @cached_property
    def high(self) -> int:
        return 1 if self.kind == "b" else self.low + (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "b", 8)
SIGNED = {bits: DType(f"int{bits}", "i", bits) for bits in (8, 16, 32, 64)}
UNSIGNED = {bits: DType(f"uint{bits}", "u", bits) for bits in (8, 16, 32, 64)}
INT32, INT64, UINT16, UINT32, UINT64 = SIGNED[32], SIGNED[64], UNSIGNED[16], UNSIGNED[32], UNSIGNED[64]
FLOAT16, BFLOAT16 = DType("float16", "f", 16), DType("bfloat16", "f", 16)
FLOAT32, FLOAT64 = DType("float32", "f", 32), DType("float64", "f", 64)

# Sizes, coordinates and Python ints. Unlike int64 its values never wrap, so it can be simplified as algebra.
INDEX = DType("index", "i", 64)

BY_NAME = {
    dtype.name: dtype for dtype in (BOOL, *SIGNED.values(), *UNSIGNED.values(), FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
}
