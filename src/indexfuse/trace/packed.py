"""Dtypes that kernels lack. An element of one is *packed* from *words*, which are numbers of a type that kernels have.

A complex number is two floats, a datetime or timedelta one int64, and a record or anything else some unsigned integers.
Only the tracer knows of them: nodes hold the words, along one more axis if an element has several.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from indexfuse.ir import build
from indexfuse.ir.dtypes import BY_NAME, FLOAT32, FLOAT64, INT64, UNSIGNED, DType
from indexfuse.ir.expr import Expr, Exprs, intern
from indexfuse.ir.operations import Op
from indexfuse.trace.refusals import refuse

NumpyDType = np.dtype[Any]
_COMPLEX_WORDS = {"complex64": FLOAT32, "complex128": FLOAT64}


@dataclass(frozen=True, eq=False, repr=False)
class Packed(DType):
    """Its `kind` is "c", "M" or "m" as in NumPy, or "V" for a dtype whose words are just its bytes."""

    original: NumpyDType
    word: DType

    @cached_property
    def numpy(self) -> NumpyDType:
        return self.original

    @cached_property
    def count(self) -> int:
        return self.bits // self.word.bits

    @cached_property
    def place(self) -> Expr:
        """The variable that runs over the words of an element."""
        return build.variable("word", build.const(self.count))

    @cached_property
    def last_axis(self) -> Exprs:
        """What a node adds to an array's shape."""
        return (build.const(self.count),) * (self.count > 1)

    @cached_property
    def runs(self) -> list[range]:
        """The words that hold data. The gaps in a record may be another view's fields, so they are never written."""
        if self.kind != "V":
            return [range(self.count)]
        runs: list[range] = []
        for offset, dtype in sorted(_leaves(self.original), key=lambda leaf: leaf[0]):
            start, stop = offset // self.word.itemsize, (offset + dtype.itemsize) // self.word.itemsize
            if runs and start <= runs[-1].stop:
                start, stop = runs[-1].start, max(stop, runs.pop().stop)
            runs.append(range(start, stop))
        return runs


_PLAIN = {kind.numpy: kind for kind in BY_NAME.values() if not kind.is_half}


def is_packed(dtype: NumpyDType) -> bool:
    return dtype.name not in BY_NAME and dtype.itemsize > 0 and not dtype.hasobject and not dtype.subdtype


def element_type(dtype: NumpyDType) -> DType:
    """The type of an array's elements, packed or not."""
    if plain := _PLAIN.get(dtype):  # NumPy takes microseconds to give a name
        return plain
    if dtype.name in BY_NAME:
        return BY_NAME[dtype.name]
    if not is_packed(dtype):
        refuse(f"The dtype {dtype} is not supported", "Use one of a fixed size that holds no Python objects")
    return packed_type(dtype)


@cache
def packed_type(dtype: NumpyDType) -> Packed:
    if word := INT64 if dtype.kind in "Mm" else _COMPLEX_WORDS.get(dtype.name):
        is_own = dtype.isnative  # the byte order is a matter for loads and stores
        return Packed(dtype.name, dtype.kind, 8 * dtype.itemsize, dtype, word) if is_own else packed_type(native(dtype))
    # Every number in a record is whole words.
    sizes = [size for offset, leaf in _leaves(dtype) for size in (offset, word_dtype(leaf.base, True).itemsize)]
    return Packed(str(dtype), "V", 8 * dtype.itemsize, dtype, UNSIGNED[8 * math.gcd(8, dtype.itemsize, *sizes)])


def native(dtype: NumpyDType) -> NumpyDType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def word_dtype(dtype: NumpyDType, is_leaf: bool = False) -> NumpyDType:
    """The dtype of the words as they lie in memory. For a dtype that is not packed, itself."""
    if not is_packed(dtype):
        return dtype
    if is_leaf and dtype.kind not in "Mm" and dtype.name not in _COMPLEX_WORDS:
        return np.dtype(f"u{math.gcd(8, dtype.itemsize)}")
    kind = packed_type(dtype)
    return kind.word.numpy if kind.kind == "V" or dtype.isnative else kind.word.numpy.newbyteorder()


def _leaves(dtype: NumpyDType, offset: int = 0) -> Iterator[tuple[int, NumpyDType]]:
    """The fields that are not records, at any depth, each with its offset."""
    if (fields := dtype.base.fields) is None:
        yield offset, dtype
        return
    for start in range(offset, offset + dtype.itemsize, dtype.base.itemsize or 1):
        for field, place, *_ in fields.values():
            yield from _leaves(field, start + place)


def as_words(word: NumpyDType, value: Any) -> np.ndarray:
    """A real array or scalar as a view of its words."""
    array = np.asarray(value)
    return (array if array.itemsize == word.itemsize else array[..., None]).view(word)


def pack(kind: DType, words: Expr) -> Expr:
    return intern(Op.PACKED, kind, (words,))


def unpack(element: Expr) -> Expr:
    """The words of an element, as an Expr of its type's `place`."""
    if element.op is Op.SELECT:
        return build.select(element.args[0], *map(unpack, element.args[1:]))
    assert element.op is Op.PACKED
    return element.args[0]


def from_words(kind: Packed, *words: Expr) -> Expr:
    chosen = words[-1]
    for position in reversed(range(len(words) - 1)):
        chosen = build.select(build.equal(kind.place, position), words[position], chosen)
    return pack(kind, chosen)


def words_of(element: Expr) -> Exprs:
    """Each word of an element. One that is not packed is its own."""
    if not isinstance(kind := element.dtype, Packed):
        return (element,)
    return tuple(build.substitute(unpack(element), {kind.place: build.const(k)}) for k in range(kind.count))


def constant(value: np.ndarray | np.generic) -> Expr:
    """The element that a real 0-d array holds."""
    kind = element_type(value.dtype)
    if not isinstance(kind, Packed):
        return build.const(value.item(), kind)
    return from_words(kind, *[build.const(word, kind.word) for word in as_words(word_dtype(value.dtype), value).flat])
