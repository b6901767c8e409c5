"""Typed, immutable, interned scalar expressions. Build them with `ir.build`, which simplifies.

Besides the arithmetic of `ir.operations`, an Expr is one of:

    const    `value` is a Python number
    param    a number of the call, such as a size or a Python argument; `value` is a Param
    var      a loop variable in [0, args[0]); `value` tells it from others
    size     a number that depends on array contents; `value` is the Graph node that gives it
    read     an element of the Graph node `value`, at the coordinates `args`
    load     the same for a Buffer
    index    the coordinate that args[0] names in an axis of size args[1]; fails at the Site `value` if none
    clamp    as `index`, for a value that was already checked: gives some valid coordinate instead of failing
    require  fails at the Site `value` unless args[0]; args[1:] go into the message
    reduce   args[0] combined by the operation `value`, where args[1] holds, over the variables args[2:]
    detached args[0], whose gradient goes to args[1] instead, or nowhere; it is dropped once tracing ends
    carried  a value that a serial loop hands on; `args` are its first value, that loop, and what else it varies with
    fold     the carried value args[2], after args[0] replaced it at each point of the loop args[3] where args[1] holds
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from indexfuse.ir.dtypes import INDEX, DType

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
    __slots__ = ("__weakref__", "args", "dtype", "facts", "op", "order", "value", "variables")

    op: str
    dtype: DType
    args: tuple["Expr", ...]
    value: Any
    variables: frozenset["Expr"]  # the free ones
    order: int  # depends on structure alone, so sorting by it gives the same code in every process
    facts: dict[str, Any]  # what analyses have worked out


Exprs = tuple[Expr, ...]

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_NO_VARIABLES: frozenset[Expr] = frozenset()


def intern(op: str, dtype: DType, args: Exprs = (), value: Any = None) -> Expr:
    """The one Expr with these fields, so that `is` compares structure."""
    plain = struct.pack("d", value) if isinstance(value, float) else value  # tells -0.0 from 0.0, finds NaN
    key = (op, dtype, args, plain, value.name if op == "param" else None)
    expr = _interned.get(key)
    if expr is not None:
        return expr
    expr = Expr()
    expr.op, expr.dtype, expr.args, expr.value, expr.facts = op, dtype, args, value, {}
    label = zlib.crc32(f"{op}{dtype.name}{getattr(value, 'number', value)}".encode())
    expr.order = hash((label, *[arg.order for arg in args]))
    variables = _NO_VARIABLES
    for arg in args:
        if not arg.variables <= variables:
            variables = variables | arg.variables
    if op == "var":
        variables = variables | {expr}
    elif op in ("reduce", "fold"):
        variables = variables.difference(args[2:])
    expr.variables = variables
    _interned[key] = expr
    return expr


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every subexpression once, operands first. One for which `enter` is false is left out, with its operands."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            yield expr
        elif expr not in seen and (enter is None or enter(expr)):
            seen.add(expr)
            stack.append((expr, True))
            stack.extend([(arg, False) for arg in reversed(expr.args)])


def find(roots: Iterable[Expr], *ops: str) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op in ops]


def operations_in(root: Expr) -> frozenset[str]:
    """The `op` of every subexpression."""
    if "ops" not in root.facts:
        for expr in walk([root], lambda e: "ops" not in e.facts):
            expr.facts["ops"] = frozenset([expr.op]).union(*[arg.facts["ops"] for arg in expr.args])
    found: frozenset[str] = root.facts["ops"]
    return found


def known_before_running(expr: Expr) -> bool:
    """Whether the value follows from the call's params alone."""
    return operations_in(expr).isdisjoint(("var", "size", "read", "load"))


def needs_valid_position(expr: Expr) -> bool:
    """Whether evaluating it where the program would not could fail, or read outside an array."""
    return not operations_in(expr).isdisjoint(("index", "clamp", "require"))


def extent(variable: Expr) -> Expr:
    return variable.args[0]
