"""The params of a call, and every decision that was taken from their example values."""

from collections.abc import Callable
from typing import Any

from indexfuse.ir import build
from indexfuse.ir.build import TRUE
from indexfuse.ir.dtypes import INDEX, UNSIGNED, DType
from indexfuse.ir.expr import Expr, Param, contains, find, intern, known_before_running
from indexfuse.ir.operations import ELEMENTARY, Op
from indexfuse.ir.polynomial import bounds
from indexfuse.trace.location import user_line
from indexfuse.trace.refusals import refuse

_ANY = (INDEX.low, INDEX.high)


class Guards:
    def __init__(self, is_static: bool, unstable: frozenset[str], offer_loop: Callable[[], None]) -> None:
        """If `is_static`, every number that specs do not leave open is a constant."""
        self.lines: dict[Expr, str] = {}  # each guard, with the user's line that needed it
        self.examples: dict[Expr, Any] = {}  # each param, with its value in the traced call
        self.equalities: dict[Expr, Expr] = {}  # params that the guards make redundant
        self.dims: dict[str, Expr] = {}  # the param of each Dim, by name
        self.short_axes: list[int] = []  # the sizes that could be specialised; tells such combinations apart
        self.is_static, self._unstable, self._offer_loop = is_static, unstable, offer_loop
        self._open: set[Expr] = set()  # params that may be anything in their range
        self._evaluated: dict[Expr, Any] = {}
        self._resolve = build.substituter({})

    def param(
        self, name: str, example: object, dtype: DType = INDEX, *, within: tuple[int, int] = _ANY, is_open: bool = False
    ) -> Expr:
        """Adds a run-time number to the call's words. No guard may depend on one that `is_open`."""
        expr = intern(Op.PARAM, dtype, value=Param(len(self.examples), *within, name))
        self.examples[expr] = self._evaluated[expr] = example
        self._open.update([expr] * is_open)
        if self.is_static and not is_open and isinstance(example, int | float):
            return build.const(example, dtype)
        return expr

    def can_decide(self, expr: Expr) -> bool:
        """Whether its value may become a guard."""
        return known_before_running(expr) and not (self._open and self._open.intersection(find([expr], Op.PARAM)))

    def example(self, expr: Expr) -> Any:
        """The value in the call being traced. Nothing may depend on it but through a guard."""
        if not known_before_running(expr):
            self._offer_loop()
            refuse(
                "This line needs a Python value, but the value depends on array contents or on a loop's pass",
                "Use np.where or a mask for a branch, and an array operation for a loop, or compute it outside",
            )
        return build.evaluate(expr, self._evaluated)

    def describe(self, expr: Expr) -> object:
        """The expression's value, or else its name, for a message."""
        return self.example(expr) if self.can_decide(expr) else expr.param.name if expr.op is Op.PARAM else "?"

    def decide(self, condition: Expr) -> bool:
        """The condition's value in the example, which becomes a guard."""
        holds = bool(self.example(condition))
        if not self.can_decide(condition):
            names = ", ".join(param.param.name for param in find([condition], Op.PARAM) if param in self._open)
            refuse(
                f"This line depends on {names}, which the specs do not settle",
                "Narrow the Dim's range, give a fixed size or value, or use np.where instead of a branch",
            )
        guard = self._resolve(condition if holds else build.invert(condition))
        if guard is not TRUE:
            if self._unstable and guard not in self.lines and user_line() in self._unstable:
                self._offer_loop()
                refuse("This line needs the value of a number that keeps changing", "Use it as a size or an operand")
            self.lines[guard] = self.lines.get(guard) or user_line()
            if guard.op is Op.EQUAL and guard.args[0].dtype is INDEX:
                self._equate(*guard.args)
        return holds

    def assume(self, condition: Expr) -> bool:
        """Guards on the condition if it holds in the example. The caller must be right either way if it does not."""
        return self.can_decide(condition) and self.example(condition) and self.decide(condition)

    def are_equal(self, a: Expr, b: Expr) -> bool:
        """Whether the guards so far say so."""
        forms = [self._resolve(build.equal(*pair)) for pair in ((a, b), (b, a))]
        return forms[0] is TRUE or any(form in self.lines for form in forms)

    def concrete(self, expr: Expr) -> Any:
        """The value in the example, which becomes a guard."""
        value = self.example(expr)
        if contains(expr, *ELEMENTARY):  # compiled code may round these another way
            for param in find([expr], Op.PARAM):
                self.concrete(param)
            return value
        if expr.dtype.kind == "f":
            expr = build.bitcast(expr, UNSIGNED[expr.dtype.bits])
        self.decide(build.equal(expr, self.example(expr)))
        return value

    def _equate(self, a: Expr, b: Expr) -> None:
        choices = [
            (old, new)
            for old, new in ((a, b), (b, a))
            if old.op is Op.PARAM and old not in find([new], Op.PARAM) and bounds(new)[0] >= bounds(old)[0]
        ]
        if choices:
            old, new = max(choices, key=lambda choice: choice[0].value.number)
            update = build.substituter({old: new})
            self.equalities = {param: update(value) for param, value in self.equalities.items()} | {old: new}
            self._resolve = build.substituter(self.equalities)
