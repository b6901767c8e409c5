"""Everything that the traced code can reach, replaced by a stand-in.

Arguments, globals, closure cells and attributes are all found by a Lookup, which the dispatcher repeats on every
call. That is why nothing goes stale: an array or number becomes a param, and all else is checked to be as it was.
"""

import operator
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from indexfuse.ir.dtypes import FLOAT64, INDEX
from indexfuse.ir.graph import Node
from indexfuse.ir.signature import Expect, Fetch, Lookup
from indexfuse.runtime.arrays import Resident, device_of, host_array
from indexfuse.runtime.foreign import describe, is_foreign
from indexfuse.trace import arguments, standins
from indexfuse.trace.array import TracedArray, packing
from indexfuse.trace.complexes import Complex
from indexfuse.trace.containers import FrozenDict, FrozenList, FrozenOrderedDict, FrozenSet, refuse_side_effect
from indexfuse.trace.functions import MISSING, Inlined, rebind
from indexfuse.trace.mirrors import Mirrors, is_namedtuple, is_tuple_class
from indexfuse.trace.numbers import Number, concrete, is_huge
from indexfuse.trace.opaque import Opaque, problem_with
from indexfuse.trace.packed import as_words, packed_type, word_dtype
from indexfuse.trace.protocols import NO_VALUE, RULES, Traced
from indexfuse.trace.recording import current
from indexfuse.trace.refusals import refuse
from indexfuse.trace.specs import AnyNumber, Spec

_MAX_COPIED_ITEMS = 256  # of a dict; a larger one is looked into only by key
_VALUES = (str, bytes, int, complex, frozenset, np.dtype)


T = TypeVar("T")


class Found(NamedTuple):
    """An object of the call, with the number of the lookup that finds it."""

    number: int
    value: Any
    name: str


def _is_plain(value: Any) -> bool:
    """Whether equality tells all there is to know about it."""
    if type(value) in (tuple, frozenset, set):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, float, *_VALUES) or isinstance(value, np.dtype)


def _may_be_copy(value: object) -> bool:
    """Whether one object may have several such stand-ins, or several objects one."""
    if isinstance(value, TracedArray):
        return value.is_scalar
    return isinstance(value, (Number, Complex, np.generic, float, tuple, slice, range, MethodType, *_VALUES))


def _is_bare_tuple(value: object) -> bool:
    return is_namedtuple(type(value)) or (is_tuple_class(type(value)) and not getattr(value, "__dict__", None))


def _items_of(container: list[object] | dict[object, object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _is_size(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "Size")


def _is_key(value: object) -> bool:
    """Whether its stand-in, if it has one, finds it in a dict."""
    is_type = isinstance(value, type) and standins.stand_in_for(value) is not None
    return is_type or isinstance(value, np.generic) or standins.is_plain_enum(type(value)) or _is_plain(value)


def limit_objects(count: int) -> None:
    if count > (most := current().request.max_objects):
        refuse(f"The call holds more than {most} Python objects", "If a long list holds them, make it an ndarray")


class Capture:
    def __init__(self) -> None:
        self.lookups: list[Lookup] = []
        self.arrays: dict[int, TracedArray] = {}  # by lookup
        self.examples: dict[int, Any] = {}  # the real arrays
        self.addresses: dict[int, int] = {}  # the params that hold those
        self.origins: dict[int, tuple[int, Any]] = {}  # id of a stand-in -> its lookup, and it, kept alive
        self._kept: list[tuple[list[object] | dict[object, object], list[object], str]] = []
        self.mirrors = Mirrors(self)
        self.array_type: type = np.ndarray  # that of the results
        self.weights: set[Node | None] = set()  # arguments that may join arrays of any library
        self._lookups_of: dict[int, list[Found]] = defaultdict(list)  # by the id of a stand-in
        self._by_path: dict[tuple[Fetch, int, Any], tuple[Found, Any]] = {}
        self._by_identity: dict[int, tuple[Found, Any]] = {}
        self._followed: dict[FunctionType, FunctionType] = {}
        self._by_memory: dict[Any, int] = {}

    def find(self, fetch: Fetch, parent: Found | None, key: object, value: object, name: str) -> tuple[Found, Any]:
        """Records how to find `value`, and gives its stand-in."""
        path = (fetch, parent.number if parent else 0, id(key) if fetch is Fetch.CONSTANT else key)
        if path not in self._by_path:
            limit_objects(len(self.lookups) + 1)
            found = Found(len(self.lookups), value, name)
            self.lookups.append(Lookup(fetch, path[1], key, Expect.IDENTICAL, value, name=name))
            try:
                with current().writing_to(None) if current().loop else nullcontext():  # it is from outside any loop
                    self._by_path[path] = found, (stand_in := self._stand_in(found))
            except Exception:
                if self.lookups[found.number].expect is Expect.IDENTICAL:  # so that a fallback fits the next call
                    self.expect(found, Expect.TYPE, type(value))
                raise
            self._lookups_of[id(stand_in)].append(found)
        return self._by_path[path]

    def attribute(self, owner: Found, name: str) -> Any:
        value = getattr(owner.value, name, MISSING)
        stand_in = self.find(Fetch.ATTRIBUTE, owner, name, value, f"{owner.name}.{name}")[1]
        if value is MISSING:
            raise AttributeError(f"'{type(owner.value).__name__}' object has no attribute '{name}'")
        return stand_in

    def follow(self, function: FunctionType) -> FunctionType:
        """The traced copy of a function that would otherwise have a stand-in."""
        if function not in self._followed:
            self.lookups.append(Lookup(Fetch.CONSTANT, 0, function, Expect.IDENTICAL, function))
            self._followed[function] = rebind(self, Found(len(self.lookups) - 1, function, function.__name__))
            del self._by_identity[id(function)]
        return self._followed[function]

    def expect(self, found: Found, expect: Expect, expected: Any = None, **details: Any) -> None:
        self.lookups[found.number] = self.lookups[found.number]._replace(expect=expect, expected=expected, **details)

    def keep_unchanged(self, container: list[object] | dict[Any, object], what: str) -> None:
        """Watches our copy of a caller's container, which native code can change without calling its methods."""
        self._kept.append((container, _items_of(container), what))

    def refuse_changes(self) -> None:
        self.mirrors.refuse_borrowed()
        for container, before, what in self._kept:
            if len(now := _items_of(container)) != len(before) or not all(map(operator.is_, now, before)):
                refuse_side_effect(what)

    def guard_names(self, cls: type) -> None:
        """A name that is added to a class can hide an inherited one, or answer a test that failed before."""
        self.lookups.append(Lookup(Fetch.CONSTANT, 0, cls, Expect.NAMES, tuple(vars(cls))))

    def are_identical(self, a: object, b: object) -> bool:
        """`a is b`, for the objects that these stand for."""
        if not (_may_be_copy(a) and _may_be_copy(b)):
            return a is b or standins.real_of(a) is standins.real_of(b)
        kind = standins.real_type(a)
        if kind is not standins.real_type(b) or (a is b and isinstance(a, Traced)):
            return a is b
        if kind in (bool, np.bool_):  # each value is one object
            return bool(a) == bool(b)
        ours, theirs = sorted((self._lookups_of[id(a)], self._lookups_of[id(b)]), key=len, reverse=True)
        if any(isinstance(value, Number | Complex) and not self._lookups_of[id(value)] for value in (a, b)):
            refuse("`is` on a computed number depends on how Python stores it", "Compare with `==`")
        if not theirs:  # a constant, or made by the function
            other = b if self._lookups_of[id(a)] else a
            answers = {
                self.observe(partial(operator.is_, other), found) for found in ours if not isinstance(other, Traced)
            }
        else:
            answers = {self._guard_identity(x, y) for x in ours for y in theirs}
        return answers == {True} if answers else a is b

    def _guard_identity(self, a: Found, b: Found) -> bool:
        expect = Expect.REPEAT if a.value is b.value else Expect.OTHER
        self.lookups.append(Lookup(*self.lookups[a.number][:3], expect, number=b.number))
        return expect is Expect.REPEAT

    def remember(self, found: Found, stand_in: T) -> T:
        """Gives an object one stand-in however it is reached, since the code could test its identity."""
        self.lookups[found.number] = self.lookups[found.number]._replace(distinct=True)
        self._by_identity[id(found.value)] = found, stand_in
        self.origins[id(stand_in)] = found.number, stand_in
        return stand_in

    def _stand_in(self, found: Found) -> Any:
        value = found.value
        if id(value) in self._by_identity:
            first, stand_in = self._by_identity[id(value)]
            self.expect(found, Expect.REPEAT, number=first.number)
            return stand_in
        if value is MISSING:
            self.expect(found, Expect.MISSING)
            return value
        if (
            value is None
            or value is Ellipsis
            or value is NotImplemented
            or value is NO_VALUE
            or type(value) is bool
            or standins.is_plain_enum(type(value))
        ):
            return value
        if problem := problem_with(value, found.name):
            self.expect(found, Expect.TYPE, type(value))
            if type(value) is np.ndarray:
                self.observe(operator.attrgetter("dtype"), found)
            return self.remember(found, Opaque(type(value), problem))
        if type(value) in (np.iinfo, np.finfo):  # traced, their code would leave stand-ins in NumPy's own caches
            self.expect(found, Expect.TYPE, type(value))
            self.observe(operator.attrgetter("dtype"), found)
            return value
        rules = standins.rules_for(value)
        known = rules and rules.captured(self, found)
        known = standins.stand_in_for(value) if known is None else known
        if known is not None:
            return known
        return next(wrap for applies, wrap in self._kinds() if applies(value))(found)

    def _kinds(self) -> list[tuple[Callable[[Any], bool], Callable[[Found], Any]]]:
        return [
            (lambda v: type(v) in (float, AnyNumber) or (type(v) is int and not is_huge(v)), self._number),
            (lambda v: type(v) is complex, self._complex),
            (arguments.has_words, self._packed),
            (arguments.is_array, self._array),
            (arguments.is_scalar, self._scalar),
            (lambda v: isinstance(v, Spec), self._spec),
            (lambda v: type(v) is not tuple and _is_plain(v), self._value),
            (lambda v: type(v) in (tuple, list) or _is_size(v) or _is_bare_tuple(v), self._sequence),
            (lambda v: type(v) is dict and len(v) > _MAX_COPIED_ITEMS and current().request.is_tolerant, self._table),
            (lambda v: type(v) in (dict, OrderedDict) and all(map(_is_key, v)), self._dict),
            (standins.is_errstate_wrapper, self._under_errstate),
            (lambda v: type(v) is FunctionType, partial(rebind, self)),
            (lambda v: type(v) in (slice, range, MethodType) or isinstance(v, partial | Inlined), self._composite),
            (lambda v: isinstance(v, ModuleType), lambda found: self.remember(found, _Module(self, found))),
            (lambda v: isinstance(v, type), lambda found: self.mirrors.of(found.value)),
            (standins.is_foreign, self._foreign),
            (lambda v: True, self._instance),
        ]

    def _number(self, found: Found) -> Number:
        is_open = isinstance(found.value, AnyNumber)
        example = found.value.kind(1) if is_open else found.value
        self.expect(found, Expect.FLOAT if type(example) is float else Expect.INT)
        return Number(
            current().guards.param(found.name, example, FLOAT64 if type(example) is float else INDEX, is_open=is_open)
        )

    def _complex(self, found: Found) -> Complex:
        self.expect(found, Expect.TYPE, complex)
        return Complex(self.attribute(found, "real"), self.attribute(found, "imag"))

    def _packed(self, found: Found) -> TracedArray:
        """The dispatcher makes a view of its words on each call, and that view is the argument."""
        self.expect(found, Expect.TYPE, type(found.value))
        dtype = self.observe(operator.attrgetter("dtype"), found)
        view, axes = partial(as_words, word_dtype(dtype)), len(packed_type(dtype).last_axis)
        self.lookups.append(Lookup(Fetch.APPLY, found.number, view, Expect.ARRAY, name=found.name))
        words = self.trace_array(Found(len(self.lookups) - 1, view(found.value), found.name), fixed_axes=axes).window
        array = packing(words if axes else words.words(), dtype)
        return array[()] if isinstance(found.value, np.generic) else self.remember(found, array)

    def _spec(self, found: Found) -> Any:
        """Each use of a Spec is an array of its own."""
        example = found.value._example()
        self.expect(found, Expect.ARRAY, (np.ndarray, example.dtype, "cpu"), number=example.ndim)
        self.addresses[found.number] = len(current().guards.examples)
        array = self.arrays[found.number] = arguments.trace_spec(found.value, example, found.name)
        self.examples[found.number] = example
        stand_in = RULES["torch"]().wrap(array) if found.value.is_tensor else array
        return self.remember(found._replace(value=example), stand_in)

    def _scalar(self, found: Found) -> TracedArray:
        self.expect(found, Expect.SCALAR, type(found.value))
        return arguments.trace_scalar(found.value, found.name)

    def _array(self, found: Found) -> Any:
        if isinstance(found.value, Resident) or (is_foreign(found.value) and self.array_type is np.ndarray):
            self.array_type = type(found.value)
        return self.remember(found, self.trace_array(found))

    def trace_array(
        self, found: Found, is_apart: Callable[[int], bool] = lambda twin: False, fixed_axes: int = 0
    ) -> TracedArray:
        """Makes an array's stand-in. Arrays on the same memory share a storage, unless `is_apart` says no."""
        value = found.value
        array, device, match = (
            describe(value, found.name) if is_foreign(value) else (host_array(value), device_of(value), ())
        )
        first = self._by_memory.setdefault(arguments.memory_of(array), found.number)
        twin, expected = self.arrays.get(first), (type(value), array.dtype, device, *match)
        self.expect(found, Expect.ARRAY, expected, number=array.ndim, same_memory=-1 if twin is None else first)
        self.addresses[found.number] = len(current().guards.examples)
        twin = None if twin is None or is_apart(first) else twin
        self.arrays[found.number] = arguments.trace_array(array, found.name, twin, fixed_axes)
        self.examples[found.number] = value
        return self.arrays[found.number]

    def observe(self, function: Callable[[Any], object], found: Found | None = None, subject: object = None) -> Any:
        """`function` of what was found, or of `subject`. It is called again on every call, and must give the same."""
        if found is None:
            key = (Fetch.CONSTANT, 1, id(subject))
            if key not in self._by_path:
                self._by_path[key] = Found(len(self.lookups), subject, ""), None
                self.lookups.append(Lookup(Fetch.CONSTANT, 0, subject, Expect.IDENTICAL, subject))
            found = self._by_path[key][0]
        path = (Fetch.APPLY, found.number, function)
        if path not in self._by_path:
            self._by_path[path] = found, function(found.value)
            self.lookups.append(Lookup(*path, Expect.EQUAL, self._by_path[path][1]))
        return self._by_path[path][1]

    def _value(self, found: Found) -> Any:
        if type(found.value) is set:
            self.expect(found, Expect.DICT, (set, *found.value))
            return self.remember(found, FrozenSet(found.value))
        self.expect(found, Expect.EQUAL, found.value)
        return found.value

    def _under_errstate(self, found: Found) -> object:
        cells = dict(zip(found.value.__code__.co_freevars, found.value.__closure__, strict=True))
        return cells["self"].cell_contents(self.attribute(found, "__wrapped__"))

    def _sequence(self, found: Found) -> Any:
        kind = type(found.value)
        limit_objects(len(found.value))
        self.expect(found, Expect.SEQUENCE, kind, number=len(found.value))
        copy = self.remember(found, FrozenList()) if kind is list else []
        for position, item in enumerate(found.value):
            list.append(copy, self.find(Fetch.ITEM, found, position, item, f"{found.name}[{position}]")[1])
        self.keep_unchanged(copy, f"the list {found.name}")
        return (
            copy
            if kind is list
            else tuple.__new__(tuple if kind is tuple or _is_size(found.value) else self.mirrors.of(kind), copy)
        )

    def _dict(self, found: Found) -> Any:
        limit_objects(len(found.value))
        self.expect(found, Expect.DICT, (type(found.value), *found.value))
        copy = self.remember(found, FrozenDict() if type(found.value) is dict else FrozenOrderedDict())
        for key, item in found.value.items():
            dict.__setitem__(copy, key, self.find(Fetch.KEY, found, key, item, f"{found.name}[{key!r}]")[1])
        self.keep_unchanged(copy, f"the dict {found.name}")
        return copy

    def _table(self, found: Found) -> "_Table":
        self.expect(found, Expect.TYPE, dict)
        return self.remember(found, _Table(self, found))

    def _composite(self, found: Found) -> Any:
        """An object that is nothing but a few attributes."""
        self.expect(found, Expect.TYPE, type(found.value))
        part = partial(self.attribute, found)
        if isinstance(found.value, slice | range):
            return type(found.value)(part("start"), part("stop"), part("step"))
        if isinstance(found.value, MethodType):
            return MethodType(part("__func__"), part("__self__"))
        if isinstance(found.value, partial):
            return partial(part("func"), *part("args"), **part("keywords"))
        return part("__wrapped__")

    def _foreign(self, found: Found) -> Any:
        self.expect(found, Expect.TYPE, type(found.value))
        return standins.Foreign(found.value)

    def _instance(self, found: Found) -> Any:
        self.expect(found, Expect.TYPE, type(found.value))
        return self.remember(found, self.mirrors.instance(found))

    def import_module(self, name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
        package = {"__package__": scope["__package__"]} if level else None
        if current().request.is_tolerant and resolve_name("." * level + name, scope["__package__"]) not in sys.modules:
            refuse(f"{name} is imported here for the first time", "Import it at the top of the file")
        module = __import__(name, package, None, names, level)
        return self.find(Fetch.CONSTANT, None, module, module, module.__name__)[1]


class _Table(Opaque):
    """A large dict, such as `sys.modules`. Only the entries that the code asks for are found on each call."""

    def __init__(self, capture: Capture, found: Found) -> None:
        super().__init__(dict, f"{found.name} is a large dict, which can only be looked into by key. Pass less of it.")
        vars(self).update(_capture=capture, _found=found)

    def get(self, key: object, default: object = None) -> object:
        capture, found, key = vars(self)["_capture"], vars(self)["_found"], concrete(key)
        if not _is_plain(key):
            self.refuse()
        value = capture.find(Fetch.KEY, found, key, found.value.get(key, MISSING), f"{found.name}[{key!r}]")[1]
        return default if value is MISSING else value

    def __contains__(self, key: object) -> bool:
        return self.get(key, MISSING) is not MISSING

    def __getitem__(self, key: object) -> object:
        if (value := self.get(key, MISSING)) is MISSING:
            raise KeyError(concrete(key))
        return value


class _Module:
    def __init__(self, capture: Capture, found: Found) -> None:
        object.__setattr__(self, "_attribute", partial(capture.attribute, found))

    def __getattr__(self, name: str) -> Any:
        return self._attribute(name)

    def __setattr__(self, name: str, value: object) -> None:
        refuse(f"The function sets the module attribute {name}", "Return the value instead")
