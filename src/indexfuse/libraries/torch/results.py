"""Tensors in a return value, and what a write to one entails.

A new tensor is made from the ndarray that the kernels fill. The kernels write an argument in place, unless autograd
must see the write or the backward pass needs all the old elements. Then the new value is a result too, and `copy_`
puts it in place.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from indexfuse.ir import build
from indexfuse.ir.expr import Expr, find
from indexfuse.ir.graph import Input, LibraryCall, Map, Node, Order, Scatter
from indexfuse.ir.operations import Op
from indexfuse.ir.polynomial import multiply_all
from indexfuse.ir.signature import Make, Output
from indexfuse.libraries.torch.autograd import Backward, snapshot
from indexfuse.libraries.torch.session import session
from indexfuse.libraries.torch.tensor import Size, TracedTensor
from indexfuse.trace.array import NumpyDType, TracedArray
from indexfuse.trace.capture import Capture
from indexfuse.trace.protocols import contents_of
from indexfuse.trace.recording import as_size, assume, can_decide, current, decide
from indexfuse.trace.refusals import refuse
from indexfuse.trace.replay import Replay, residuals
from indexfuse.trace.results import Results
from indexfuse.trace.storage import Storage
from indexfuse.transform.derivatives import without_detached
from indexfuse.transform.residuals import Residuals

Keeper = Callable[[torch.Tensor], torch.Tensor]  # gives the copy of an input that the backward pass reads
_MAX_RESIZABLE_BYTES = 32 << 10
_MAX_CHEAP_COPY_BYTES = 32 << 10


def tensor_of(array: np.ndarray) -> torch.Tensor:
    is_bfloat16 = array.dtype.kind == "V"  # faster than asking for its name
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


def _result_tensor(array: np.ndarray) -> torch.Tensor:
    """PyTorch can resize only memory that it has allocated. A result moves there if the copy costs little."""
    tensor = tensor_of(array)
    return tensor.clone() if array.nbytes <= _MAX_RESIZABLE_BYTES else tensor


def _view(rank: int, base: torch.Tensor, numbers: tuple[int, ...]) -> torch.Tensor:
    """`numbers` holds the shape, then the offset and the strides in bytes."""
    shape, (offset, *strides) = numbers[:rank], [number // base.itemsize for number in numbers[rank:]]
    strides = [stride if size > 1 else max(stride, 1) for size, stride in zip(shape, strides, strict=True)]
    return base.as_strided(shape, strides, base.storage_offset() + offset * all(shape))


def _uncopied(node: Node) -> Node:
    """A copy of what a kernel or a routine stores anyway needs no kernel of its own."""
    source = node
    while type(source) is Map and (body := without_detached(source.body)).op is Op.READ:
        if (body.node.shape, body.args) != (source.shape, build.axes(source.shape)):
            break
        source = body.node
    return source if isinstance(source, Scatter | LibraryCall) else node


def _is_update(node: Node, argument: Node | None) -> bool:
    return isinstance(node, Scatter) and (node.base is argument or _is_update(node.base, argument))


def _is_work(node: Node) -> bool:
    """Whether eager PyTorch would visit each point of its domain. It does not for a view."""
    if type(node) is Map and node not in session().clones and (body := without_detached(node.body)).op is Op.READ:
        return bool(find(body.args, Op.READ))
    return not isinstance(node, Input)


def _ensure_cheap_to_copy(tensor: TracedArray, work: list[Node]) -> None:
    """A loop that reads or writes `x[t]` must not copy `x` in each pass."""
    sizes = filter(can_decide, dict.fromkeys(multiply_all(node.domain) for node in work))
    limits = build.const(_MAX_CHEAP_COPY_BYTES // tensor.dtype.itemsize), *sizes
    if not decide(build.any_of(*[build.less_equal(multiply_all(tensor.sizes), limit) for limit in limits])):
        refuse(
            "Autograd would need a copy of a tensor, and that would cost more than these lines do",
            "If they read or write a part of it, loop with `for row in x` and stack the results afterwards",
        )


class TensorResults(Results):
    def __init__(self, capture: Capture, returned: object) -> None:
        self._tensors: dict[int, TracedArray] = {}
        super().__init__(capture, returned)

    def _parts(self, value: Any) -> tuple[object, list[object]] | None:
        if isinstance(value, Size) or type(value).__module__ == "torch.return_types":
            return torch.Size if isinstance(value, Size) else type(value), list(value)
        return super()._parts(value)

    def _find_arrays(self, value: object) -> None:
        super()._find_arrays(value)
        if isinstance(value, TracedTensor) and id(value) not in self._capture.origins:
            self._tensors[id(value)] = value.contents()

    def _prepare(self) -> None:
        state, capture = session(), self._capture
        self._new: dict[object, tuple[Node, int]] = {}  # by array or by storage: its node, and the output that holds it
        self._views = {key: self._plan(array) for key, array in self._tensors.items()}
        storages = {k: capture.arrays[k].window.storage for k in state.tensors}
        written = {k: storage for k, storage in storages.items() if storage.node is not storage.argument}
        twins = [(k, capture.lookups[k].same_memory) for k in storages if capture.lookups[k].same_memory in storages]
        if any(storages[a] is not storages[b] and (a in written or b in written) for a, b in twins):
            refuse("A tensor is written that shares its memory with another, but not its gradient", "Pass a clone")
        active = state.active()
        tracked = [storage for storage in written.values() if storage in state.tracked_writes]
        ends = [*[node for node, _ in self._new.values()], *[node for s in tracked for node in (s.node, s.argument)]]
        if not active.isdisjoint(ends):
            self._record(active, written)
        else:
            self._increment_versions(list(written))

    def _increment_versions(self, lookups: list[int]) -> None:
        if lookups and session().increments_versions:
            tensors = self._add(Output(Make.CALL, tuple, parts=tuple(map(self._found, lookups))))
            self._apply(torch.autograd.graph.increment_version, tensors)

    def _found(self, lookup: int) -> int:
        return self._add(Output(Make.FOUND, source=lookup))

    def _numbers(self, numbers: list[Expr]) -> int:
        return self._add(Output(Make.NUMBERS, rank=len(numbers)), *map(as_size, numbers))

    def _make(self, key: object, node: Node, dtype: NumpyDType, order: Order | None) -> None:
        if key not in self._new:
            source = self._result(_uncopied(node), False, order)
            made = self._add(Output(Make.FRESH, dtype, source, len(node.shape)))
            if session().device().type == "cpu":
                made = self._apply(_result_tensor, made)
            self._new[key] = node, made

    def _is_private(self, array: TracedArray) -> bool:
        """An expanded or permuted tensor keeps its strides, so it is returned as a view."""
        window = array.window
        is_permuted = window.storage.order and not window.order()
        is_expanded = not {v for coord in window.coords for v in coord.variables} >= {
            *build.loops_of(build.axes(array.sizes))
        }
        return super()._is_private(array) and not is_permuted and not is_expanded

    def _plan(self, array: TracedArray) -> Storage | int | None:
        """Adds a returned tensor's memory. Gives its base, a new storage or an argument's lookup; None if no view."""
        window = array.window
        if not self._is_private(array):
            owner, lookup = self._owner(array)
            steps = zip(window.shape, window.offset_and_strides()[1], strict=True)
            rises = build.all_of(
                *[build.any_of(build.less_equal(0, step), build.less_equal(size, 1)) for size, step in steps]
            )
            if (lookup is None or lookup in session().tensors) and assume(rises):
                if lookup is None:
                    self._make(owner, owner.node, array.dtype, owner.result_order())
                return owner if lookup is None else lookup
            if can_decide(rises):
                decide(rises)
        self._make(id(array), window.node(), array.dtype, window.order())
        return None

    def _record(self, active: set[Node], written: dict[int, Storage]) -> None:
        """Makes the call a node of autograd's graph."""
        state, capture = session(), self._capture
        tracked = [s for s in written.values() if s in state.tracked_writes and {s.node, s.argument} & active]
        unseen = {k: storage for k, storage in written.items() if storage not in tracked}
        ends = {key: node for key, (node, _) in self._new.items() if key not in written.values()}
        ends = {key: node for key, node in (ends | {s: s.node for s in tracked}).items() if node in active}
        overwritten: set[Node] = {storage.argument for storage in unseen.values() if storage.argument}
        work = list(filter(_is_work, current().graph.nodes))
        needs = residuals(list(ends.values()), list(state.sources), active, overwritten, state.clones)
        copied = {k: storage for k, storage in written.items() if k not in unseen or storage.argument in needs.read}
        keepers: dict[int, Keeper] = dict.fromkeys(copied, torch.clone)
        for lookup in state.tensors if current().request.is_part else ():  # later lines of the function may write them
            is_read = capture.arrays[lookup].window.storage.argument in needs.read
            if is_read and lookup not in copied and not state.is_protected(lookup):
                keepers[lookup] = snapshot
        for lookup in keepers if current().request.is_tolerant else ():
            _ensure_cheap_to_copy(capture.arrays[lookup], work)
        self._increment_versions([k for k in written if k not in copied])
        for storage in written.values():
            if storage not in copied.values() and _is_update(new := _uncopied(storage.node), storage.argument):
                storage.outer_node = new  # without the marker that keeps the old gradient, which would copy it
        for lookup, storage in copied.items():
            self._make(storage, storage.node, capture.arrays[lookup].dtype, None)
        if ends:
            self._attach(ends, needs, active, keepers)
        for lookup, storage in copied.items():
            if storage.node is not storage.argument:
                copy = torch.Tensor.copy_ if storage in tracked else torch.no_grad()(torch.Tensor.copy_)
                self._apply(copy, self._found(lookup), self._new[storage][1])
                storage.outer_node = storage.argument  # type: ignore[assignment]
            capture.lookups[lookup] = capture.lookups[lookup]._replace(written=True)

    def _attach(
        self, ends: dict[object, Node], needs: Residuals, active: set[Node], keepers: dict[int, Keeper]
    ) -> None:
        capture, progress = self._capture, current().progress
        progress.gradient_ends = [progress.origin(node.number)[1] for node in ends.values()]
        for node in needs.saved:
            self._make(node, node, node.dtype.numpy, None)
        replay = Replay([*ends.values(), *needs.saved])
        lookups = [
            next(k for k, word in capture.addresses.items() if word == node.buffer.number) for node in replay.inputs
        ]
        is_read = [capture.arrays[k].window.storage.argument in needs.read for k in lookups]
        inputs = [self._apply(keepers[k], self._found(k)) if k in keepers else self._found(k) for k in lookups]
        results = self._add(Output(Make.CALL, tuple, parts=tuple(self._new[key][1] for key in (*ends, *needs.saved))))
        backward = Backward(replay, is_read, [node in active for node in needs.saved], current().request.jit)
        recorded = self._apply(backward.record, self._numbers(replay.numbers), results, *inputs)
        for position, (key, node) in enumerate(ends.items()):
            self._new[key] = node, self._apply(operator.itemgetter(position), recorded)

    def _new_output(self, value: object) -> int:
        if id(value) not in self._views:
            return super()._new_output(value)
        array, base = contents_of(value), self._views[id(value)]
        if base is None:
            return self._new[id(array)][1]
        made = self._found(base) if isinstance(base, int) else self._new[base][1]
        made = self._apply(torch.Tensor.detach, made) if array.window.is_detached else made
        if array.window.is_whole and array.window.storage is base:
            return made
        offset, strides = array.window.offset_and_strides()
        return self._apply(partial(_view, array.ndim), made, self._numbers([*array.sizes, offset, *strides]))
