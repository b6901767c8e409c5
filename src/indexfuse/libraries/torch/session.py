"""What one trace knows of PyTorch's state: the device, and what autograd would record."""

import importlib
import operator
from collections.abc import Callable
from typing import TypeVar

import torch

from indexfuse.ir import build
from indexfuse.ir.expr import intern
from indexfuse.ir.graph import Map, Node
from indexfuse.ir.operations import Op
from indexfuse.trace.array import TracedArray
from indexfuse.trace.capture import Found
from indexfuse.trace.recording import current, new_node
from indexfuse.trace.refusals import refuse
from indexfuse.trace.storage import Storage
from indexfuse.transform.derivatives import active_parts
from indexfuse.transform.gradient import active_nodes

T = TypeVar("T")


def observed(setting: Callable[[], T]) -> T:
    """One of PyTorch's settings. A call with another value compiles again."""
    value: T = current().capture.observe(operator.call, subject=setting)
    return value


def active_session() -> "Session | None":
    """None in an ATen graph that runs on other arrays than tensors."""
    return state if isinstance(state := current().session, Session) else None


def refuse_for_gradients(options: str) -> None:
    """For options that change only the gradient, so they are harmless where none is taken."""
    if current().leaves or ((state := active_session()) and state.sources):
        refuse(f"The gradient with {options} is not supported", "Leave that out")


def session() -> "Session":
    recording = current()
    if not isinstance(recording.session, Session):
        recording.session = Session()
    return recording.session


def _is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf))


class Session:
    def __init__(self) -> None:
        self.results = importlib.import_module("indexfuse.libraries.torch.results").TensorResults
        self.is_detaching = False  # inside `torch.no_grad()`
        self.increments_versions = True  # of the tensors that are written
        self.tensors: dict[int, Found] = {}  # by lookup
        self.sources: dict[Node, int] = {}  # the inputs that gradients flow to, with their lookups
        self.clones: set[Node] = set()  # which may be made so that their source can be changed
        self.tracked_writes: set[Storage] = set()
        self._untracked: dict[Storage, Node] = {}  # what the present operator writes while detached, and its old value

    def device(self) -> torch.device:
        devices = [found.value.device for found in self.tensors.values()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def ensure_device(self, device: torch.device) -> None:
        own = self.device()
        if device.type != own.type or device.index not in (None, own.index):
            refuse(f"The call runs on {own}, so it cannot put a tensor on {device}", "Move the tensor outside")

    def active(self) -> set[Node]:
        """The nodes that require grad."""
        sources = [*self.sources, *current().leaves]
        return active_nodes(current().graph.nodes, sources) if sources else set()

    def requires_grad(self, array: TracedArray) -> bool:
        given = [k for k in self.tensors if current().capture.arrays[k] is array]
        if given and not observed(torch.is_grad_enabled):
            return bool(self.tensors[given[0]].value.requires_grad)
        return bool(active_parts(array.element(), self.active()))

    def is_protected(self, lookup: int) -> bool:
        """Whether autograd forbids a write to the tensor, outside `torch.no_grad()`."""
        is_source = lookup in self.sources.values()
        return is_source and bool(current().capture.observe(_is_leaf_or_its_view, self.tensors[lookup]))

    def note_write(self, target: TracedArray) -> None:
        if not (self.sources or current().leaves):
            return
        owner = target.window.storage.owner(settle=True)
        if target.window.is_detached:
            self._untracked.setdefault(owner, owner.node)
            return
        self.tracked_writes.add(owner)
        if owner.argument in self.sources and self.is_protected(self.sources[owner.argument]):
            raise RuntimeError(
                "a leaf Variable that requires grad, or a view of one, is used in an in-place operation."
            )

    def finish_writes(self, operands: list[TracedArray]) -> None:
        """After a write that autograd does not see, a tensor has the new values but the old gradient."""
        active = self.active() if self._untracked else set()
        if active and any(active_parts(operand.element(), active) for operand in operands):
            refuse(
                "A value that requires grad is written into a detached tensor", "Use .detach().clone() for that tensor"
            )
        for owner, before in self._untracked.items():
            if before in active:
                point = build.axes(before.shape)
                body = intern(Op.DETACHED, before.dtype, (owner.node.read(point), before.read(point)))
                owner.outer_node = new_node(Map, before.dtype, before.shape, body)
        self._untracked.clear()
