"""The traced function's return value, as Graph results and the Outputs that rebuild it."""

from collections import Counter, OrderedDict
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from indexfuse.ir import build
from indexfuse.ir.dtypes import INDEX
from indexfuse.ir.expr import Expr
from indexfuse.ir.graph import Map, Node, Result
from indexfuse.ir.signature import Make, Output, Resident
from indexfuse.trace.array import TracedArray
from indexfuse.trace.capture import Capture
from indexfuse.trace.mirrors import Mirror, is_namedtuple
from indexfuse.trace.numbers import Number
from indexfuse.trace.recording import current, refuse
from indexfuse.trace.standins import StandIn, real_of, real_type
from indexfuse.trace.storage import Storage

_CONSTANTS = (bool, int, float, complex, bytes, range, type, np.generic, np.dtype, Enum, type(None), type(...))
_NUMBERS = {int: Make.INT, float: Make.FLOAT, bool: Make.BOOL}


def _slice(parts: tuple[Any, ...]) -> slice:
    return slice(*parts)


def _instance(cls: type, attributes: tuple[Any, ...]) -> Any:
    instance: Any = object.__new__(cls)
    for name, value in attributes:
        object.__setattr__(instance, name, value)
    return instance


class Results:
    def __init__(self, capture: Capture, returned: Any) -> None:
        self.outputs: list[Output] = []
        self.results: list[Result] = []
        self.numbers: list[Expr] = []
        self._capture = capture
        self._made: dict[int, tuple[int, Any]] = {}
        self._bases: dict[Storage, int] = {}
        self._arrays: dict[int, TracedArray] = {}
        self._find_arrays(returned)
        self._sharers = Counter(array.window.storage.owner(settle=False) for array in self._arrays.values())
        last = self._output(returned)
        assert last == len(self.outputs) - 1

    def _parts(self, value: Any) -> tuple[Any, list[Any]] | None:
        """For a container made by the trace: what makes it from a tuple of its parts, and the parts."""
        kind = real_type(value)
        if id(value) in self._capture.origins:
            return None
        if kind in (tuple, list):
            return kind, list(value)
        if kind in (dict, OrderedDict):
            return kind, list(value.items())
        if kind is slice:
            return _slice, [value.start, value.stop, value.step]
        if is_namedtuple(kind):
            return partial(tuple.__new__, kind), list(tuple.__iter__(value))
        if isinstance(type(value), Mirror):
            return partial(_instance, kind), list(vars(value).items())
        return None

    def _find_arrays(self, value: Any) -> None:
        if isinstance(value, TracedArray):
            self._arrays[id(value)] = value
        elif container := self._parts(value):
            for part in container[1]:
                self._find_arrays(part)

    def _add(self, output: Output, *numbers: Expr) -> int:
        self.outputs.append(output._replace(first_number=len(self.numbers)))
        self.numbers.extend(numbers)
        return len(self.outputs) - 1

    def _output(self, value: Any) -> int:
        if id(value) not in self._made:
            self._made[id(value)] = self._new_output(value), value
        return self._made[id(value)][0]

    def _new_output(self, value: Any) -> int:
        if id(value) in self._capture.origins:
            return self._add(Output(Make.FOUND, source=self._capture.origins[id(value)][0]))
        if isinstance(value, TracedArray):
            return self._array(value)
        if isinstance(value, Number):
            make, node = _NUMBERS[value.python_type()], current().share(Map, value.expr.dtype, (), value.expr)
            return self._add(Output(make, source=self._result(node, False, False)))
        if container := self._parts(value):
            return self._add(Output(Make.CALL, container[0], parts=tuple(map(self._output, container[1]))))
        constant = real_of(value) if isinstance(value, StandIn | Mirror) else value
        if isinstance(value, str) and "<traced " in value:
            refuse("The function returns text made from an array's contents", "Return the array, and format it outside")
        if not isinstance(constant, (str, *_CONSTANTS)):
            refuse(
                f"The function returns a {real_type(value).__name__}",
                "Return arrays and numbers, or tuples, lists and dicts of them",
            )
        return self._add(Output(Make.CONSTANT, constant))

    def _result(self, node: Node, swapped: bool, c_order: bool) -> int:
        if swapped or any(result.node is node for result in self.results):
            node = current().add(Map, node.dtype, node.shape, node.read(build.axes(node.shape)))
        self.results.append(Result(node, swapped, c_order))
        return len(self.results) - 1

    def _fresh(self, node: Node, array: TracedArray, c_order: bool) -> int:
        make = Make.SCALAR if array.is_scalar else Make.FRESH
        wrapper = cls if issubclass(cls := current().array_type, Resident) else None
        source = self._result(node, not array.dtype.isnative, c_order)
        return self._add(Output(make, array.dtype, source, len(node.shape), wrapper=wrapper))

    def _array(self, array: TracedArray) -> int:
        window = array.window
        owner = window.storage.owner(settle=False)
        if array.is_scalar or (not owner.argument and self._sharers[owner] == 1 and window.allows_writes is build.TRUE):
            # Nothing else can see this memory, so only the elements in view are computed.
            return self._fresh(
                owner.node if window.is_whole and window.storage is owner else window.snapshot(), array, False
            )
        owner.order_is_known = True  # from here on, the order is the one that we give it
        owner = window.storage.owner(settle=True)
        if owner not in self._bases:
            found = [number for number, given in self._capture.arrays.items() if given.window.storage is owner]
            self._bases[owner] = (
                self._add(Output(Make.FOUND, source=found[0])) if found else self._fresh(owner.node, array, True)
            )
        offset, strides = window.offset_and_strides()
        numbers = map(current().as_size, (build.cast(window.writeable(), INDEX), offset, *window.shape, *strides))
        return self._add(Output(Make.VIEW, array.dtype, self._bases[owner], array.ndim), *numbers)
