"""Vector loads and stores, for each pattern that the addresses of the lanes can have."""

from dataclasses import dataclass
from functools import cache

from indexfuse.backends.cpu.arithmetic import element_type
from indexfuse.backends.cpu.assembler import Function, Value, constant, mangled, vector_type
from indexfuse.backends.cpu.target import Target
from indexfuse.ir.dtypes import BOOL, DType
from indexfuse.ir.kernel import Buffer

CACHE_LINE = 64
_MAX_GAP = 4  # lanes this many elements apart are still loaded as one vector


@dataclass(frozen=True)
class Place:
    """Lane k is at `base + offsets[k] + varying[k] * scale`, in bytes."""

    buffer: Buffer
    base: Value
    offsets: list[int]
    varying: Value | None
    scale: int
    dtype: DType  # the buffer's, unless several of its elements are loaded as one

    @property
    def element(self) -> str:
        return "i8" if self.dtype is BOOL else element_type(self.dtype)

    def positions(self) -> list[int] | None:
        """Each lane's distance from the lowest, in elements, if they all lie close together."""
        itemsize, lowest = self.dtype.itemsize, min(self.offsets)
        if self.varying or any(offset % itemsize for offset in self.offsets):
            return None
        positions = [(offset - lowest) // itemsize for offset in self.offsets]
        return positions if max(positions) < _MAX_GAP * len(positions) else None

    def order(self) -> list[int] | None:
        """The lanes by rising address, if they lie side by side."""
        positions = self.positions()
        if positions is None or sorted(positions) != list(range(len(positions))):
            return None
        return sorted(range(len(positions)), key=positions.__getitem__)

    def lowest(self, function: Function) -> Value:
        return function.address(self.base, constant(min(self.offsets))) if min(self.offsets) else self.base

    def pointer(self, function: Function, lane: int) -> Value:
        pointer = function.address(self.base, constant(self.offsets[lane])) if self.offsets[lane] else self.base
        if self.varying is None:
            return pointer
        return function.address(pointer, function.lane(self.varying, constant(lane)), f"[{self.scale} x i8]")


def _swap_bytes(function: Function, value: Value, buffer: Buffer) -> Value:
    if not buffer.swapped or buffer.dtype.bits == 8:
        return value
    bits = function.convert("bitcast", value, f"i{buffer.dtype.bits}")
    return function.convert("bitcast", function.intrinsic("bswap", bits), value.element)


def load(function: Function, place: Place, *, hoist: bool = True) -> Value:
    def read(pointer: Value, lanes: int) -> Value:
        text = f"load {vector_type(place.element, lanes)}, {pointer}, align 1"
        if not hoist:
            return function.here(text, place.element, lanes)
        return function.pure(text, place.element, lanes, pointer, level=function.guard_level)

    positions = place.positions()
    if positions is None:  # scalar loads beat the gather instruction, even on a Zen 5
        value = function.pack([read(place.pointer(function, lane), 1) for lane in range(len(place.offsets))])
    else:
        value = function.shuffle(read(place.lowest(function), max(positions) + 1), positions)
    if place.dtype is BOOL:
        return function.binary("icmp ne", value, constant(0, "i8", value.lanes))
    return _swap_bytes(function, value, place.buffer)


def _as_stored(function: Function, value: Value, buffer: Buffer) -> Value:
    return function.convert("zext", value, "i8") if buffer.dtype is BOOL else _swap_bytes(function, value, buffer)


def store(function: Function, place: Place, value: Value, streams: Value | None) -> None:
    value, order = _as_stored(function, value, place.buffer), place.order()
    if not order:
        for lane in range(value.lanes):
            function.line(f"store {function.lane(value, constant(lane))}, {place.pointer(function, lane)}, align 1")
    elif streams and value.lanes * place.dtype.itemsize % CACHE_LINE == 0:
        _streaming_store(function, function.shuffle(value, order), place.lowest(function), streams)
    else:
        function.line(f"store {function.shuffle(value, order)}, {place.lowest(function)}, align 1")


def store_where(function: Function, place: Place, value: Value, mask: Value, target: Target) -> None:
    """A lane outside the mask is not written, not even with its old value, as it may be another thread's."""
    value, order = _as_stored(function, value, place.buffer), place.order()
    if order and place.dtype.itemsize >= target.least_masked_bytes and not target.has_slow_masked_stores:
        _masked_store(function, function.shuffle(value, order), place.lowest(function), function.shuffle(mask, order))
        return
    bits, goes_by_lane = function.bits(mask), function.any(mask)
    if order:  # masks often come in runs
        is_full = function.binary("icmp eq", bits, constant(-1, bits.element))
        goes_by_lane = function.binary("xor", goes_by_lane, is_full)
        with function.when(is_full):
            function.line(f"store {function.shuffle(value, order)}, {place.lowest(function)}, align 1")
    with function.when(goes_by_lane):
        _store_lanes(function, place, value, bits)


def _store_lanes(function: Function, place: Place, value: Value, bits: Value) -> None:
    """A lane whose bit is clear goes to a spare slot, since a branch for each would be mispredicted."""
    spare, zero = function.stack(value.element), constant(0, bits.element)
    bits = function.here(f"freeze {bits}", bits.element)  # or LLVM takes each bit out of the vector, which is slower
    for lane in range(value.lanes):
        is_set = function.binary("icmp ne", function.binary("and", bits, constant(1 << lane, bits.element)), zero)
        pointer = function.here(f"select {is_set}, {place.pointer(function, lane)}, {spare}, !unpredictable !2", "ptr")
        function.line(f"store {function.lane(value, constant(lane))}, {pointer}, align 1")


def _streaming_store(function: Function, value: Value, pointer: Value, streams: Value) -> None:
    """Stores aligned lines past the cache, which saves reading them. The atomic that ends a task fences them."""
    tested = function.select(streams, constant(CACHE_LINE - 1), constant(-1))  # no pointer is all zeros
    misplaced = function.binary("and", function.convert("ptrtoint", pointer, "i64"), tested)
    # Out of line, since a loop that streams waits for memory anyway.
    with function.when(function.binary("icmp eq", misplaced, constant(0)), rare=True):
        function.line(f"store {value}, {pointer}, align {CACHE_LINE}, !nontemporal !1")
    with function.when(function.binary("icmp ne", misplaced, constant(0))):
        function.line(f"store {value}, {pointer}, align 1")


def _masked_store(function: Function, value: Value, pointer: Value, mask: Value) -> None:
    function.line(
        function.declare(f"llvm.masked.store.{mangled(value)}.p0", "void", value, pointer, constant(1, "i32"), mask)
    )


def pad(function: Function, place: Place, inside: Value, slot: Value) -> None:
    """Copies the lanes `inside` a contiguous row to the slot. The others get 1, which takes no function's slow path."""
    ones = constant(1, place.element, inside.lanes)
    operands = place.base, constant(1, "i32"), inside, ones
    call = function.declare(f"llvm.masked.load.{mangled(ones)}.p0", ones.type, *operands)
    function.store(function.here(call, ones.element, ones.lanes), slot)


def unpad(function: Function, place: Place, inside: Value, slot: Value) -> None:
    value = function.here(f"load {vector_type(place.element, inside.lanes)}, {slot}", place.element, inside.lanes)
    _masked_store(function, value, place.base, inside)


def prefetch(function: Function, place: Place, *, to_write: bool) -> None:
    low, high = min(place.offsets), max(place.offsets)
    for offset in (*range(low, high, CACHE_LINE), high):  # the lanes need not start a line
        _prefetch_line(function, place.base, offset, to_write=to_write)


def read_ahead(function: Function, place: Place, distance: int = 2048) -> None:
    for offset in range(0, max(place.offsets) + 1, CACHE_LINE):
        _prefetch_line(function, place.base, distance + offset, to_write=False)


def _prefetch_line(function: Function, base: Value, offset: int, *, to_write: bool) -> None:
    hints = [constant(hint, "i32") for hint in (to_write, 3, 1)]
    function.line(function.declare("llvm.prefetch.p0", "void", function.address(base, constant(offset)), *hints))


def compress_store(function: Function, place: Place, value: Value, mask: Value, room: Value, target: Target) -> Value:
    """Stores the lanes that the mask keeps side by side, but no more than `room` of them. Gives how many."""
    value, itemsize, total = _as_stored(function, value, place.buffer), place.dtype.itemsize, constant(0)
    # One register at a time: LLVM joins the halves of a wider compress with an aligned store, which faults.
    lanes = min(target.vector_bytes // max(itemsize, 1 if target.has_compress else 4), value.lanes)
    for first in range(0, value.lanes, lanes):
        part, kept = (function.shuffle(vector, [*range(first, first + lanes)]) for vector in (value, mask))
        packed, left = _compress(function, part, kept, target), function.binary("sub", room, total)
        count = function.intrinsic("ctpop", function.convert("zext", function.bits(kept), "i64"))
        count, start = function.intrinsic("smin", count, left), function.address(place.base, total, part.element)
        is_tight = function.binary("icmp slt", left, constant(lanes))
        with function.when(function.binary("xor", is_tight, constant(1, "i1"))):
            function.line(f"store {packed}, {start}, align 1")  # the lanes past the count are overwritten next
        with function.when(is_tight, rare=True), function.range(constant(0), count) as lane:
            function.line(
                f"store {function.lane(packed, lane)}, {function.address(start, lane, part.element)}, align 1"
            )
        total = function.binary("add", total, count)
    return total


def _compress(function: Function, value: Value, mask: Value, target: Target) -> Value:
    words = {"float": 1, "i32": 1, "double": 2, "i64": 2}.get(value.element, 0)
    if not target.has_avx2 or target.has_compress or words * value.lanes != 8:
        # As integers, because LLVM's fallback aborts on floats.
        bits = function.convert("bitcast", value, {"float": "i32", "double": "i64"}.get(value.element, value.element))
        # It also aborts on less than a register. Lanes that repeat the real ones come after them, so do no harm.
        lanes = [k % value.lanes for k in range(max(value.lanes, 128 // int(bits.element[1:])))]
        bits, mask = function.shuffle(bits, lanes), function.shuffle(mask, lanes)
        packed = function.intrinsic("experimental.vector.compress", bits, mask, bits._replace(name="poison"))
        return function.convert("bitcast", function.shuffle(packed, lanes[: value.lanes]), value.element)
    # AVX2 has no compress, but can permute eight words by a row of a table.
    table = f"compress{value.lanes}"
    function.module.definitions.setdefault(table, f"@{table} = private constant {_permutations(value.lanes)}")
    row = function.address(Value(f"@{table}", "ptr"), function.convert("zext", function.bits(mask), "i64"), "i64")
    order = function.convert("zext", function.pure(f"load <8 x i8>, {row}, align 1", "i8", 8, row), "i32")
    source = function.convert("bitcast", value, "i32", 8)
    moved = function.pure(function.declare("llvm.x86.avx2.permd", source.type, source, order), "i32", 8, source, order)
    return function.convert("bitcast", moved, value.element, value.lanes)


@cache
def _permutations(lanes: int) -> str:
    rows = [[word for word in range(8) if mask >> word * lanes // 8 & 1] for mask in range(1 << lanes)]
    text = "".join(f"\\{word:02}" for row in rows for word in (row + [0] * 8)[:8])
    return f'[{8 << lanes} x i8] c"{text}"'
