"""Reverse mode within one Expr."""

import math
from collections.abc import Callable, Container
from typing import Any

from indexfuse.ir import build
from indexfuse.ir.dtypes import FLOAT32, DType
from indexfuse.ir.expr import Expr, find, walk
from indexfuse.ir.graph import Node
from indexfuse.ir.real import Real


class NotDifferentiableError(Exception):
    pass


def _share(g: Any, wins: Any, a: Any, b: Any) -> Any:
    return a.equal(b).pick(g * 0.5, wins.pick(g, 0))


# From the cotangent, the result and the operands: the cotangent of each operand.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, g.negative()),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, (g * y / b).negative()),
    "negative": lambda g, y, a: (g.negative(),),
    "absolute": lambda g, y, a: ((a > 0).pick(g, (a < 0).pick(g.negative(), 0)),),
    "minimum": lambda g, y, a, b: (_share(g, (a > b).invert(), a, b), _share(g, (a < b).invert(), a, b)),
    "maximum": lambda g, y, a, b: (_share(g, (a < b).invert(), a, b), _share(g, (a > b).invert(), a, b)),
    "sqrt": lambda g, y, a: (g / (y * 2),),
    "fmod": lambda g, y, a, b: (g, g * ((y - a) / b).rint()),
    "power": lambda g, y, a, b: (
        b.equal(0).pick(0, g * b * a.power(b - 1)),
        (a.equal(0) & (b < 0).invert()).pick(0, g * y * a.log()),
    ),
    "exp": lambda g, y, a: (g * y,),
    "exp2": lambda g, y, a: (g * y * math.log(2),),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * math.log(2)),),
    "log10": lambda g, y, a: (g / (a * math.log(10)),),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "erf": lambda g, y, a: (g * (a * a).negative().exp() * (2 / math.sqrt(math.pi)),),
    "cbrt": lambda g, y, a: (g / (y * y * 3),),
    "hypot": lambda g, y, a, b: (g * a / y, g * b / y),
    "sin": lambda g, y, a: (g * a.cos(),),
    "cos": lambda g, y, a: ((g * a.sin()).negative(),),
    "tan": lambda g, y, a: (g * (y * y + 1),),
    "sinh": lambda g, y, a: (g * a.cosh(),),
    "cosh": lambda g, y, a: (g * a.sinh(),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "arcsin": lambda g, y, a: (g / ((1 - a) * (1 + a)).sqrt(),),
    "arccos": lambda g, y, a: ((g / ((1 - a) * (1 + a)).sqrt()).negative(),),
    "arctan": lambda g, y, a: (g / (a * a + 1),),
    "arctan2": lambda g, y, a, b: (g * b / (a * a + b * b), (g * a / (a * a + b * b)).negative()),
    "arcsinh": lambda g, y, a: (g / a.hypot(1),),
    "arccosh": lambda g, y, a: (g / ((a - 1) * (a + 1)).sqrt(),),
    "arctanh": lambda g, y, a: (g / ((1 - a) * (1 + a)),),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda g, y, a: ()),
}


def cotangent_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_half else dtype


def active_parts(body: Expr, active: Container[Node]) -> list[Expr]:
    """The subexpressions by which a change in an active node reaches the value, operands first."""
    parts: dict[Expr, bool] = {}

    def enter(expr: Expr) -> bool:
        if expr.op == "detached" and len(expr.args) > 1:
            parts.update(dict.fromkeys(passed := active_parts(expr.args[1], active), True))
            parts[expr] = bool(passed)
        return expr.dtype.kind == "f" and expr.op != "detached"

    for expr in walk([body], enter):
        reads = find([expr], "read") if expr.op == "bitcast" else [expr] * (expr.op == "read")
        parts[expr] = any(read.value in active for read in reads) or any(parts.get(arg) for arg in expr.args)
    return [expr for expr, is_active in parts.items() if is_active]


def read_cotangents(body: Expr, value: Expr, seed: Expr, active: Container[Node]) -> dict[Expr, Expr]:
    """For each read of an active node. `value` equals the body, and may be cheaper.

    What a `select` did not choose gives 0, even where its slope is not finite.
    """
    parts = active_parts(body, active)
    totals, chosen = {body: seed}, {body: build.TRUE}
    for expr in reversed(parts):
        if expr not in totals or expr.op == "read":
            continue
        g, live = totals[expr], [chosen[expr]] * len(expr.args)
        if expr.op == "select":
            condition, other = expr.args[0], build.invert(expr.args[0])
            shares = [g, build.select(condition, g, 0), build.select(condition, 0, g)]
            live[1:] = build.all_of(live[0], condition), build.all_of(live[0], other)
        elif expr.op == "detached":
            shares = [build.const(0, g.dtype), g]
        elif expr.op == "cast":
            shares = [build.convert(g, cotangent_type(expr.args[0].dtype))]
        elif expr.op in _RULES:
            operands = map(Real, (g, value if expr is body else expr, *expr.args))
            shares = [build.select(live[0], share.expr, 0) for share in _RULES[expr.op](*operands)]
        else:
            raise NotDifferentiableError("A function of a float's bits, such as frexp or nextafter,")
        for arg, share, condition in zip(expr.args, shares, live, strict=False):
            if arg in parts:
                totals[arg] = build.add(totals[arg], share) if arg in totals else share
                chosen[arg] = build.any_of(chosen.get(arg, build.FALSE), condition)
    return {expr: totals[expr] for expr in parts if expr.op == "read" and expr in totals}
