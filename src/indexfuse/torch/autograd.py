"""A jitted call as a node of autograd's graph. It saves only the inputs; the backward pass recomputes the rest."""

from typing import Any

import torch

from indexfuse._jit import Operation
from indexfuse.ir.signature import host_array
from indexfuse.torch.tensor import TracedTensor
from indexfuse.trace.differentiation import cotangents
from indexfuse.trace.protocols import contents_of
from indexfuse.trace.replay import Replay


class Backward:
    def __init__(self, replay: Replay, device: str | None) -> None:
        def pull_back(
            needed: tuple[bool, ...], inputs: list[Any], numbers: tuple[Any, ...], grads: tuple[Any, ...]
        ) -> Any:
            nodes, ends = replay(list(map(contents_of, inputs)), numbers)
            sources = {k: node for k, node in enumerate(nodes) if needed[k]}
            seeds = [(end, grad.contents()) for end, grad in zip(ends, grads, strict=True) if grad is not None]
            found = dict(zip(sources, cotangents(list(sources.values()), seeds), strict=True))
            return tuple(TracedTensor(found[k]) if k in found else None for k in range(len(nodes)))

        self.pull_back = Operation(pull_back, device)

    def record(self, numbers: tuple[int, ...], results: tuple[Any, ...], *inputs: Any) -> Any:
        return _Node.apply(self, numbers, results, *inputs)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, backward: Backward, numbers: tuple[int, ...], results: tuple[Any, ...], *inputs: Any
    ) -> Any:
        context.set_materialize_grads(False)
        context.save_for_backward(*[value if isinstance(value, torch.Tensor) else None for value in inputs])
        # An index of another library has no version to check, so it is copied.
        context.others = [None if isinstance(value, torch.Tensor) else host_array(value).copy() for value in inputs]
        context.pull_back, context.numbers = backward.pull_back, numbers
        return results

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        inputs = [
            other if saved is None else saved
            for saved, other in zip(context.saved_tensors, context.others, strict=True)
        ]
        return None, None, None, *context.pull_back(context.needs_input_grad[3:], inputs, context.numbers, grads)
