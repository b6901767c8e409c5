"""Writes LLVM IR as text, with structured control flow.

An instruction goes into the outermost open scope that has all its operands, and is written there only once.
So invariants leave their loops, and common subexpressions merge, without any LLVM pass.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import NamedTuple


class Value(NamedTuple):
    name: str
    element: str  # an LLVM scalar type
    lanes: int = 1
    level: int = 0  # the depth of the scope that defines it

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    def __str__(self) -> str:
        name, element, lanes, _ = self
        return f"{element} {name}" if lanes == 1 else f"<{lanes} x {element}> {name}"


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(value: Value) -> str:
    """The type, as it is spelled in an intrinsic's name."""
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def _literal(number: int | float, element: str) -> str:
    if element in ("float", "double"):
        return "0x" + struct.pack(">d", number).hex().upper()
    bits = int(element[1:])
    return str((int(number) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1))


def constant(number: int | float, element: str = "i64", lanes: int = 1) -> Value:
    literal = _literal(number, element)
    return Value(literal if lanes == 1 else f"splat ({element} {literal})", element, lanes)


def constants(numbers: Iterable[int], element: str = "i64") -> Value:
    return _constants(tuple(numbers), element)


@lru_cache(256)
def _constants(numbers: tuple[int, ...], element: str) -> Value:
    items = [f"{element} {_literal(number, element)}" for number in numbers]
    return Value(f"<{', '.join(items)}>" if len(items) > 1 else items[0].split()[1], element, len(items))


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[object, object] = field(default_factory=dict)  # what is available here, by instruction text or by Expr
    guarded: bool = False  # loads and checks stay inside


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}  # by name

    def text(self) -> str:
        return "\n".join(
            [*self.definitions.values(), '!0 = !{!"branch_weights", i32 1, i32 4000}', "!1 = !{i32 1}", "!2 = !{}", ""]
        )


class Function:
    def __init__(self, module: Module, name: str, signature: str) -> None:
        self.module, self._name, self._signature = module, name, signature
        self.scopes = [Scope()]
        self._slots: list[str] = []
        self._numbers = count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    @property
    def guard_level(self) -> int:
        return max((level for level, scope in enumerate(self.scopes) if scope.guarded), default=0)

    def finish(self) -> str:
        body = [line if line[-1] == ":" else f"  {line}" for line in (*self._slots, *self.scopes[0].lines)]
        text = self.module.definitions[self._name] = "\n".join([f"define {self._signature} {{", *body, "}", ""])
        return text

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def here(self, text: str, element: str, lanes: int = 1) -> Value:
        """An instruction that must run at this very place."""
        value = Value(f"%v{next(self._numbers)}", element, lanes, self.depth)
        self.line(f"{value.name} = {text}")
        return value

    def pure(self, text: str, element: str, lanes: int, *operands: Value, level: int = 0) -> Value:
        """An instruction with no side effect. It goes as far out as its operands and `level` allow, and is shared."""
        for operand in operands:
            level = max(level, operand.level)
        scope = self.scopes[level]
        value = scope.known.get(text)
        if not isinstance(value, Value):
            value = scope.known[text] = Value(f"%v{next(self._numbers)}", element, lanes, level)
            scope.lines.append(f"{value.name} = {text}")
        return value

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        element = "i1" if instruction[1:4] == "cmp" else a.element
        return self.pure(f"{instruction} {a}, {b.name}", element, a.lanes, a, b)

    def convert(self, instruction: str, value: Value, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or value.lanes
        if (element, lanes) == (value.element, value.lanes):
            return value
        return self.pure(f"{instruction} {value} to {vector_type(element, lanes)}", element, lanes, value)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.pure(f"select {condition}, {a}, {b}", a.element, a.lanes, condition, a, b)

    def declare(self, name: str, result: str, *args: Value) -> str:
        """Declares an external function, and gives the text of a call to it."""
        self.module.definitions.setdefault(name, f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Calls an LLVM intrinsic whose result has the type of its first argument."""
        call = self.declare(f"llvm.{name}.{mangled(args[0])}", args[0].type, *args)
        return self.pure(call, args[0].element, args[0].lanes, *args)

    def lane(self, vector: Value, position: Value) -> Value:
        if vector.lanes == 1:
            return vector
        return self.pure(f"extractelement {vector}, {position}", vector.element, 1, vector, position)

    def pack(self, scalars: list[Value]) -> Value:
        vector = Value("poison", scalars[0].element, len(scalars))
        for position, scalar in enumerate(scalars):
            vector = self.pure(f"insertelement {vector}, {scalar}, i32 {position}", *vector[1:3], vector, scalar)
        return vector

    def shuffle(self, vector: Value, positions: list[int]) -> Value:
        if positions == list(range(vector.lanes)):
            return vector
        if len(positions) == 1:
            return self.lane(vector, constant(positions[0]))
        if vector.lanes == 1 and vector.name[0] != "%":
            return Value(f"splat ({vector})", vector.element, len(positions), vector.level)
        if vector.lanes == 1:  # from a narrower vector, LLVM 22 can abort on AVX-512
            empty = Value("poison", vector.element, len(positions))
            vector = self.pure(f"insertelement {empty}, {vector}, i32 0", vector.element, empty.lanes, vector)
        order = constants(positions, "i32") if any(positions) else Value("zeroinitializer", "i32", len(positions))
        return self.pure(
            f"shufflevector {vector}, {vector.type} poison, {order}", vector.element, len(positions), vector
        )

    def bits(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self.convert("bitcast", mask, f"i{mask.lanes}", 1)

    def any(self, mask: Value) -> Value:
        bits = self.bits(mask)
        return mask if mask.lanes == 1 else self.binary("icmp ne", bits, constant(0, bits.element))

    def address(self, base: Value, offset: Value, element: str = "i8") -> Value:
        return self.pure(f"getelementptr {element}, {base}, {offset}", "ptr", 1, base, offset)

    def stack(self, type_: str) -> Value:
        pointer = Value(f"%v{next(self._numbers)}", "ptr")
        self._slots.append(f"{pointer.name} = alloca {type_}")
        return pointer

    def store(self, value: Value, pointer: Value) -> None:
        self.line(f"store {value}, {pointer}")

    @contextmanager
    def scope(self, guarded: bool = False) -> Iterator[None]:
        self.scopes.append(Scope(guarded=guarded))
        yield
        inner = self.scopes.pop()
        self.scopes[-1].lines += inner.lines

    @contextmanager
    def at(self, level: int) -> Iterator[None]:
        """Writes into an outer scope for a while. The code runs before the scopes that are open inside it."""
        inner = self.scopes[level + 1 :]
        del self.scopes[level + 1 :]
        yield
        self.scopes += inner

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False, guarded: bool = True) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        with self.scope(guarded):
            self.line(f"br {condition}, label %{label}, label %{label}.end" + ", !prof !0" * rare)
            self.line(f"{label}:")
            yield
            self.line(f"br label %{label}.end")
            self.line(f"{label}.end:")

    def exit(self, value: Value) -> None:
        self.line(f"ret {value}")
        self.line(f"b{next(self._numbers)}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """A do-while loop. Its body ends by calling the yielded function with the condition for another pass."""
        label = f"b{next(self._numbers)}"
        with self.scope():
            self.line(f"br label %{label}")
            self.line(f"{label}:")
            yield lambda condition: self.line(f"br {condition}, label %{label}, label %{label}.end")
            self.line(f"{label}.end:")

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """A loop over `range(start, stop, step)`, which must not be empty."""
        position = Variable(self, start)
        with self.repeat() as again:
            current = position.get()
            yield current
            following = self.binary("add nsw", current, constant(step))
            position.set(following)
            again(self.binary("icmp slt", following, stop))

    @contextmanager
    def range(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        """As `loop`, but it may be empty."""
        with self.when(self.binary("icmp slt", start, stop), guarded=False), self.loop(start, stop, step) as current:
            yield current


class Variable:
    """A value that changes. LLVM turns its stack slot into a register."""

    def __init__(self, function: Function, initial: Value) -> None:
        self._function, self._like, self._slot = function, initial, function.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._function.here(f"load {self._like.type}, {self._slot}", self._like.element, self._like.lanes)

    def set(self, value: Value) -> None:
        self._function.store(value, self._slot)
