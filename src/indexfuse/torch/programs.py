"""`ix.from_torch`: a `torch.export` program as a jitted function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from indexfuse._array import Array, asarray
from indexfuse._devices import check_name
from indexfuse._errors import DeviceError, TraceError
from indexfuse._foreign import is_tensor
from indexfuse._jit import Jitted
from indexfuse.ir import build
from indexfuse.ir.expr import MAX_SIZE
from indexfuse.ir.signature import host_array
from indexfuse.torch.graphs import interpret, name_of, problem_of
from indexfuse.torch.table import map_arrays, numpy_dtype, run
from indexfuse.torch.tensor import TracedTensor
from indexfuse.trace.array import TracedArray
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import integer_value
from indexfuse.trace.differentiation import leaves_of, map_leaves
from indexfuse.trace.protocols import contents_of
from indexfuse.trace.recording import current


def from_torch(program: Any, device: str | None, layout: str | None) -> Any:
    check_name(device or "cpu")
    program = program.exported_program() if hasattr(program, "exported_program") else program
    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(
            f"from_torch takes the result of torch.export.export or to_edge, not a {type(program).__name__}"
        )
    if unsupported := sorted({name_of(node) for node in program.graph.nodes if problem_of(node)}):
        raise TraceError(
            f"These operators are not supported: {', '.join(unsupported)}. docs/pytorch.md lists those that are."
        )
    stored = program.state_dict | program.constants
    weights = [
        stored[spec.target] for spec in program.graph_signature.input_specs if spec.kind is not InputKind.USER_INPUT
    ]
    if layout is None and device in (None, "cpu", "cuda"):
        return Jitted(partial(_traced(program), weights), device)
    asarray(0, device or "cpu", layout)  # for the error of a layout that the device lacks
    return _Placed(
        partial(_traced(program), [_place(weight, device or "cpu", layout) for weight in weights]), device, layout
    )


def _place(array: Any, device: str, layout: str | None) -> Array:
    try:
        return asarray(host_array(array), device, layout)
    except DeviceError:  # no texture can hold it
        return asarray(host_array(array), device)


class _Placed(Jitted[..., Any]):
    """Puts arguments from the host in the layout of its weights, and brings results and writes back."""

    def __init__(self, function: Callable[..., Any], device: str | None, layout: str | None) -> None:
        super().__init__(function, device)
        self._layout = layout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        moved: list[tuple[Any, Array]] = []

        def placed(value: Any) -> Any:
            if not is_tensor(value) and not isinstance(value, np.ndarray):
                return value
            if is_tensor(value) and value.requires_grad and torch.is_grad_enabled():
                raise TypeError("A tensor that requires grad cannot be put on Vulkan. Detach it, or use ix.grad.")
            moved.append((value, _place(value, self._device or "cpu", self._layout)))
            return moved[-1][1]

        def returned(value: Any) -> Any:
            if not isinstance(value, Array) or not moved:
                return value
            return torch.from_numpy(value.numpy()) if is_tensor(moved[0][0]) else value.numpy()

        result = super().__call__(*map_leaves(placed, args), **map_leaves(placed, kwargs))
        for original, resident in moved if self._function.func.writes else ():
            original[...] = returned(resident)
        return map_leaves(returned, result)


def _traced(program: Any) -> Callable[..., Any]:
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    placeholders = dict(zip((node for node in nodes if node.op == "placeholder"), signature.input_specs, strict=True))
    given = [node for node, spec in placeholders.items() if spec.kind is InputKind.USER_INPUT]

    def forward(weights: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        order = program.call_spec.in_spec.child(1).context
        if len(args) != program.call_spec.in_spec.child(0).num_children or set(kwargs) != set(order):
            raise TypeError(
                f"The program takes {program.call_spec.in_spec.child(0).num_children} arguments, and {order}"
            )
        flat = leaves_of((args, [kwargs[name] for name in order]))
        values = dict(zip(given, map(contents_of, flat), strict=True))
        _check_arguments(program, values)
        values.update(zip((node for node in placeholders if node not in given), map(contents_of, weights), strict=True))
        current().weights.update(contents_of(weight).window.storage.argument for weight in weights)
        interpret([node for node in nodes if node.op == "call_function"], values)
        results = list(
            zip(signature.output_specs, torch.fx.node.map_arg(nodes[-1].args[0], values.__getitem__), strict=True)
        )
        targets = {spec.target or spec.arg.name: values[node] for node, spec in placeholders.items()}
        for spec, value in results:
            if spec.kind is not OutputKind.USER_OUTPUT:
                run("copy_", targets[spec.target], value)
        returned = [value for spec, value in results if spec.kind is OutputKind.USER_OUTPUT]
        if any(isinstance(value, TracedTensor) for value in flat or weights):
            returned = map_arrays(TracedTensor, returned)
        return pytree.tree_unflatten(returned, program.call_spec.out_spec)

    is_in_place = any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in nodes)
    forward.writes = is_in_place or bool(signature.user_inputs_to_mutate)  # type: ignore[attr-defined]
    return forward


def _check_arguments(program: Any, values: dict[Any, Any]) -> None:
    """The graph holds only for what it was exported for."""
    symbols: dict[Any, Any] = {}
    for node, value in values.items():
        example = node.meta["val"]
        if not isinstance(example, torch.Tensor):
            if not isinstance(example, torch.SymInt) and value != example:
                raise ValueError(f"{node.name} was {example!r} when the program was exported, and cannot change")
            continue
        if not isinstance(value, TracedArray) or (value.dtype, value.ndim) != (
            numpy_dtype(example.dtype),
            example.ndim,
        ):
            raise TypeError(f"{node.name} must be an array of {example.dtype} with {example.ndim} axes")
        for axis, (size, exported) in enumerate(zip(value.sizes, example.shape, strict=True)):
            message = f"Axis {axis} of {node.name} has size {{0}}, but the program was exported for"
            symbol = exported.node.expr if isinstance(exported, torch.SymInt) else None
            if symbol is None or symbol.is_number:
                ensure_equal(size, integer_value(int(exported)), ValueError, f"{message} {{1}}")
                continue
            ensure_equal(size, symbols.setdefault(symbol, size), ValueError, f"{message} that of another axis, {{1}}")
            if limits := program.range_constraints.get(symbol):
                low, high = int(limits.lower) * bool(limits.lower > 2), int(min(limits.upper, MAX_SIZE))
                current().ensure(
                    build.between(size, low, high), ValueError, f"{message} {limits.lower} to {limits.upper}", size
                )
