"""A list of numbers that a compiled loop appends to. It is an array with room to spare, and a length."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from indexfuse._errors import TraceError
from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX, INT64
from indexfuse.ir.expr import Expr
from indexfuse.ir.graph import Blank, Map
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import add_all, multiply_all
from indexfuse.trace.array import NumpyDType, TracedArray, scalar_type
from indexfuse.trace.numbers import expr_of, is_huge, is_number, number, number_type
from indexfuse.trace.protocols import Traced
from indexfuse.trace.recording import current, ensure, guess, new_node
from indexfuse.trace.refusals import refuse
from indexfuse.trace.storage import Access, Storage, View

_SPARE, _MOST = 1 << 16, 1 << 27  # items; room that is not used costs nothing
_FIRST = (build.ZERO,)


@Sequence.register  # so that a `match` asks for its length
class GrowingList(Traced):
    def __init__(self) -> None:
        self._length, self._seen = (
            Storage(new_node(Map, INT64, (build.ONE,), build.const(0, INT64))) for _ in range(2)
        )
        self._items: Storage | None = None
        self._kinds: list[type] = []  # of its items; `_seen` has a bit for each

    def python_type(self) -> type:
        return list

    def append(self, item: Any) -> None:
        loop, is_scalar = current().loop, isinstance(item, TracedArray) and item.is_scalar
        if not (loop and (is_scalar or (is_number(item) and not is_huge(item)))):
            refuse("Only numbers can be appended to this list, and only inside the loop", "Write into an array instead")
        kind = item.dtype.type if is_scalar else number_type(item)
        if self._items is None:
            self._items = _with_room(_widest(kind), loop.passes)
        if _widest(kind) != self._items.node.dtype.numpy:
            refuse("The list is given both ints and floats", "Convert them to one type")
        self._kinds += [kind] * (kind not in self._kinds)
        self._seen.write(Access((), _FIRST), build.const(1 << self._kinds.index(kind), INT64), Op.BITWISE_OR)
        place = loop.held(build.convert(self._length.read(_FIRST), INDEX))
        ensure(build.less(place, self._items.shape[0]), TraceError, "A list has outgrown the room that it was given.")
        value = build.convert(item.element() if is_scalar else expr_of(item), self._items.node.dtype)
        self._items.write(Access((), (place,)), value, None)
        self._length.write(Access((), _FIRST), build.convert(build.add(place, 1), INT64), None)

    def length(self) -> Any:
        return number(build.convert(self._length.read(_FIRST), INDEX))

    def __bool__(self) -> bool:
        return bool(self.length())

    @cached_property
    def items(self) -> TracedArray:
        """Those of a list that is returned."""
        if len(self._kinds) > 1:
            refuse(
                "The list that is returned holds numbers of several types", "Convert them to one, or return an array"
            )
        return self._filled().astype(self._kinds[0], copy=False)

    def _filled(self) -> TracedArray:
        if current().loop or self._items is None:
            self.concrete()
        return TracedArray(View.of(self._items), self._items.node.dtype.numpy)[: self.length()]

    def converter(self) -> Callable[[Any], object]:
        """Makes the real list from the real array of its items."""
        return list if issubclass(self._kinds[0], np.generic) else np.ndarray.tolist

    def as_array(self, dtype: NumpyDType | None) -> TracedArray:
        """NumPy takes the dtype from the items that are there, so an empty list gives floats."""
        items, dtypes = self._filled(), list(map(np.dtype, self._kinds))
        if dtype is not None:
            return items.astype(dtype) if dtype == np.float64 or dtype == np.result_type(*dtypes) else self.concrete()
        found: list[NumpyDType] = []
        for each in sorted(set(dtypes), key=lambda each: (-each.itemsize, each.name)):
            bits = sum(1 << position for position, other in enumerate(dtypes) if other == each)
            is_there = build.not_equal(build.apply(Op.BITWISE_AND, self._seen.read(_FIRST), bits), 0)
            matters = (
                np.result_type(*found, each) != np.result_type(*found) if found else {*dtypes} != {np.dtype(float)}
            )
            found += [each] * (matters and guess(is_there))
        return items.astype(np.result_type(*found) if found else float)

    def concrete(self, *args: object) -> NoReturn:
        refuse(
            "A list that a compiled loop fills can only be measured, returned or made an array", "Use np.array of it"
        )

    __getattr__ = __iter__ = __len__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = __reversed__ = concrete
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = __repr__ = __format__ = concrete
    __eq__ = __hash__ = concrete
    __array_ufunc__ = None  # type: ignore[assignment]  # so that NumPy's scalars leave `*` to it


def _widest(kind: type) -> NumpyDType:
    """The type in which the list keeps such items. It holds them exactly."""
    dtype = np.dtype(kind)
    return dtype if dtype == np.uint64 else np.dtype(np.int64 if dtype.kind in "biu" else np.float64)


def _with_room(dtype: NumpyDType, passes: Expr) -> Storage:
    """Room for two items for each pass and each element of an argument. Python takes over a call that needs more."""
    recording, kind = current(), scalar_type(dtype)
    sizes = [passes, *[multiply_all(array.sizes) for array in recording.capture.arrays.values()]]
    room = build.minimum(add_all([build.minimum(size, _MOST) for size in sizes]), _MOST)
    with recording.writing_to(None):
        return Storage(new_node(Blank, kind, (build.add(build.multiply(room, 2), _SPARE),), build.const(0, kind)))
