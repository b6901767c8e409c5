"""A jitted call as a node of autograd's graph. It saves its inputs and its costly intermediates."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd.function import FunctionCtx

from indexfuse.libraries.torch.tensor import TracedTensor
from indexfuse.runtime.arrays import device_of, host_array
from indexfuse.trace.differentiation import cotangents
from indexfuse.trace.protocols import contents_of
from indexfuse.trace.replay import Replay

Tensors = Sequence[torch.Tensor | None]
is_batched = torch._C._functorch.is_legacy_batchedtensor  # by `is_grads_batched`, or `jacobian(vectorize=True)`
_snapshots: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()  # those that a graph still holds


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy for a backward pass. The passes of a loop share one for as long as the tensor is unchanged."""
    if tensor.is_inference() or not tensor.is_cpu:  # it has no version, or comparing would wait for the device
        return tensor.clone()
    key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor._version, tensor.grad_fn, tensor.output_nr
    copy = _snapshots.get(key)
    bits = getattr(torch, f"int{8 * tensor.itemsize}")  # so that a NaN equals itself
    if copy is None or not copy.view(bits).equal(tensor.view(bits)):  # `.data` and NumPy leave the version as it was
        _snapshots[key] = copy = tensor.clone()
    return copy


class Backward:
    def __init__(self, replay: Replay, is_read: list[bool], is_saved_active: list[bool], jit: Any) -> None:
        """`is_read` says of each input whether its elements are needed, or only its shape.

        The saved intermediates are the last ends of `replay`, and outputs of the node, so that a second derivative
        passes through those that are active.
        """

        def pull_back(
            needed: Sequence[bool], inputs: Tensors, saved: Tensors, numbers: Sequence[int], grads: Tensors
        ) -> Tensors:
            nodes, ends = replay(list(map(contents_of, inputs)), numbers)
            sources = {k: node for k, node in enumerate(nodes) if needed[k]}
            seeds = [(end, grad.contents()) for end, grad in zip(ends, grads, strict=True) if grad is not None]
            known = dict(zip(ends[len(ends) - len(saved) :], map(contents_of, saved), strict=True))
            found = dict(zip(sources, cotangents(list(sources.values()), seeds, known), strict=True))
            return tuple(None if g is None else TracedTensor(g) for g in map(found.get, range(len(nodes))))

        self.pull_back, self.is_read, self.is_saved_active = jit(pull_back), is_read, is_saved_active

    def record(self, numbers: tuple[int, ...], results: Tensors, *inputs: object) -> object:
        return _Node.apply(self, numbers, results, *inputs)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: FunctionCtx, backward: Backward, numbers: tuple[int, ...], results: Tensors, *inputs: object
    ) -> Tensors:
        context.set_materialize_grads(False)
        context.others = list(map(_substitute, inputs, backward.is_read))
        saved = results[len(results) - len(backward.is_saved_active) :]
        pairs = zip(saved, backward.is_saved_active, strict=True)
        context.mark_non_differentiable(*[tensor for tensor, is_active in pairs if not is_active])
        context.save_for_backward(
            *[value if other is None else None for value, other in zip(inputs, context.others, strict=True)], *saved
        )
        context.pull_back, context.numbers = backward.pull_back, numbers
        return results

    @staticmethod
    def backward(context: FunctionCtx, *grads: torch.Tensor | None) -> Tensors:
        kept = context.saved_tensors
        inputs = [other if tensor is None else tensor for tensor, other in zip(kept, context.others, strict=False)]
        saved = kept[len(inputs) :]
        pull_back = partial(context.pull_back, context.needs_input_grad[3:], inputs, saved, context.numbers)
        return None, None, None, *_for_each_in_batch(pull_back, grads)


def _substitute(value: Any, is_read: bool) -> object:
    """What is kept in place of an input: just its shape, or a copy if autograd cannot watch it. None to save it."""
    if not isinstance(value, torch.Tensor):
        return (host_array(value) if device_of(value) == "cpu" else value).copy()
    if not is_read:
        return value.new_empty(()).expand(value.shape)
    return value.clone() if value.is_inference() else None


def _for_each_in_batch(pull_back: Callable[[Tensors], Tensors], grads: Tensors, level: int = 1) -> Tensors:
    """A batched cotangent hides its leading axis and has no memory of its own, so its rows are taken one by one."""
    if not any(grad is not None and is_batched(grad) for grad in grads):
        return pull_back(tuple(map(_readable, grads)))
    batches = [None if grad is None else torch._remove_batch_dim(grad, level, 1, 0) for grad in grads]
    rows = [
        _for_each_in_batch(pull_back, [None if b is None else b[row % len(b)] for b in batches], level + 1)
        for row in range(max(len(batch) for batch in batches if batch is not None))
    ]
    columns = zip(*rows, strict=True)
    return [None if column[0] is None else torch._add_batch_dim(torch.stack(column), 0, level) for column in columns]


def _readable(grad: torch.Tensor | None) -> torch.Tensor | None:
    return None if grad is None or grad._is_zerotensor() else grad.to_dense().resolve_neg()
