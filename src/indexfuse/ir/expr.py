"""Typed, immutable, interned scalar expressions. `ir.operations.Op` lists their kinds, and `ir.build` makes them."""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from threading import RLock
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from indexfuse.ir.dtypes import INDEX, DType
from indexfuse.ir.operations import Op

if TYPE_CHECKING:
    from indexfuse.ir.graph import Node
    from indexfuse.ir.kernel import Buffer

MAX_SIZE = 1 << 61  # of one axis; leaves room to add a few sizes and slice bounds


@dataclass(frozen=True)
class Param:
    """A 64-bit word that the caller supplies."""

    number: int
    low: int = INDEX.low
    high: int = INDEX.high
    name: str = field(default="", compare=False)  # for people: it never reaches generated code


@dataclass(frozen=True)
class Site:
    """A place where a call can fail on array contents. Sites are numbered in program order."""

    number: int
    error: type[Exception]
    message: str  # with {0} and {1} for the two numbers that the failing kernel reports
    line: str
    wraps: bool = True  # a negative index counts from the end
    unsigned: bool = False  # the first number is a uint64


class Expr:
    __slots__ = ("__weakref__", "args", "dtype", "facts", "op", "ops", "order", "value", "variables")

    op: Op
    dtype: DType
    args: tuple["Expr", ...]
    value: Any
    # Typed names for `value`. The Op tells which applies.
    node: "Node"
    buffer: "Buffer"
    param: Param
    site: Site
    variables: frozenset["Expr"]  # the free ones
    ops: int  # the bits of the Ops in it, at any depth
    order: int  # depends on structure alone, so sorting by it gives the same code in every process
    facts: dict[str, Any]  # what analyses have worked out


for _name in ("node", "buffer", "param", "site"):
    setattr(Expr, _name, vars(Expr)["value"])

Exprs = tuple[Expr, ...]

_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()
INTERNING = RLock()  # a GPU's shaders are compiled during calls, so in any number of threads
_NO_VARIABLES: frozenset[Expr] = frozenset()
_VARYING = Op.VAR.bit | Op.SIZE.bit | Op.READ.bit | Op.LOAD.bit
_CHECKING = Op.INDEX.bit | Op.CLAMP.bit | Op.REQUIRE.bit
_PARAM, _VAR, _BINDING = Op.PARAM, Op.VAR, (Op.REDUCE, Op.FOLD)  # an enum's members are slow to look up


def intern(op: Op, dtype: DType, args: Exprs = (), value: Any = None) -> Expr:
    """The one Expr with these fields, so that `is` compares structure."""
    plain = struct.pack("d", value) if isinstance(value, float) else value  # tells -0.0 from 0.0, finds NaN
    key = (op, dtype, args, plain, value.name if op is _PARAM else None)
    if expr := _interned.get(key):
        return expr
    expr = Expr()
    expr.op, expr.dtype, expr.args, expr.value, expr.facts = op, dtype, args, value, {}
    label = zlib.crc32(f"{op!s}{dtype.name}{getattr(value, 'number', value)}".encode())
    expr.order = hash((label, *[arg.order for arg in args]))
    variables, ops = _NO_VARIABLES, op.bit
    for arg in args:
        ops |= arg.ops
        if not arg.variables <= variables:
            variables = variables | arg.variables
    if op is _VAR:
        variables = variables | {expr}
    elif op in _BINDING:
        variables = variables.difference(args[2:])
    expr.variables, expr.ops = variables, ops
    with INTERNING:
        return _interned.setdefault(key, expr)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], object] | None = None) -> Iterator[Expr]:
    """Every subexpression once, operands first. One for which `enter` is false is left out, with its operands."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            if expr not in seen and (enter is None or enter(expr)):
                seen.add(expr)
                if expr.args:
                    stack.append((expr, iter(expr.args)))
                    break
                yield expr
        else:
            if finished := stack.pop()[0]:
                yield finished


def find(roots: Iterable[Expr], *ops: Op) -> list[Expr]:
    """As `walk`, of the subexpressions with these Ops. It is asked so often that it has a loop of its own."""
    bits, found, seen = sum({op.bit for op in ops}), list[Expr](), set[Expr]()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for expr in stack[-1][1]:
            if expr.ops & bits and expr not in seen:
                seen.add(expr)
                stack.append((expr, iter(expr.args)))
                break
        else:
            if (finished := stack.pop()[0]) and finished.op in ops:
                found.append(finished)
    return found


def contains(root: Expr, *ops: Op) -> bool:
    """Whether it has a subexpression with one of these Ops."""
    return any(root.ops & op.bit for op in ops)


def known_before_running(expr: Expr) -> bool:
    """Whether the value follows from the call's params alone."""
    return not expr.ops & _VARYING


def needs_valid_position(expr: Expr) -> bool:
    """Whether evaluating it where the program would not could fail, or read outside an array."""
    return bool(expr.ops & _CHECKING)


def extent(variable: Expr) -> Expr:
    return variable.args[0]


def is_ragged(variable: Expr) -> bool:
    """Whether a loop's length comes from memory or an index. Such a loop may be empty, and stays where it is."""
    return contains(extent(variable), Op.READ, Op.LOAD, Op.INDEX, Op.CLAMP)
