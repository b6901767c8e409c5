"""Which variables a statement reads and binds, and how it leaves its block."""

import ast
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# A generator that is given to one of these has been used up when it returns.
_CONSUMERS = {"sum", "all", "any", "min", "max", "tuple", "list", "set", "dict", "sorted"}
RETURN, BREAK, CONTINUE = ".return", ".break", ".continue"
_EXITS: dict[type, str] = {ast.Return: RETURN, ast.Break: BREAK, ast.Continue: CONTINUE}


def is_range(call: ast.Call) -> bool:
    """Whether it is written as `range(n)` or as Numba's `prange(n)`."""
    return getattr(call.func, "id", "") in ("range", "prange") or getattr(call.func, "attr", "") == "prange"


def counts_passes(node: ast.AST) -> bool:
    """Whether it is a call such as `range(n)`, which a compiled loop looks into."""
    return isinstance(node, ast.Call) and (
        is_range(node) or getattr(node.func, "id", "") in ("zip", "enumerate", "reversed")
    )


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all within it, but not the insides of functions and classes."""
    yield node
    if not isinstance(node, FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def reads(*nodes: ast.AST | None) -> set[str]:
    """Every name that may be read, in nested scopes too."""
    found = set()
    for node in (inner for outer in nodes if outer for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
            found.update(["__class__"] * (node.id == "super"))
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def binds(node: ast.AST) -> set[str]:
    """Every name that may be bound in the node's own scope."""
    match node:
        case ast.Name(name, ast.Store()):
            return {name}
        case ast.alias(name, other):
            return {other or name.partition(".")[0]}
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Lambda():
            return set()
    if isinstance(node, _COMPREHENSIONS):
        return {inner.target.id for inner in in_scope(node) if isinstance(inner, ast.NamedExpr)}
    own = getattr(node, "rest" if isinstance(node, ast.MatchMapping) else "name", None)  # of a pattern or a handler
    return ({own} if isinstance(own, str) else set()).union(*map(binds, ast.iter_child_nodes(node)))


def surely_binds(node: ast.AST) -> set[str]:
    """The names that a simple statement binds whenever it ends normally."""
    if isinstance(node, ast.Assign):
        return {n.id for target in node.targets for n in _unpacked(target) if isinstance(n, ast.Name)}
    if isinstance(node, ast.AnnAssign):
        return binds(node.target) if node.value and isinstance(node.target, ast.Name) else set()
    return binds(node) if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef) else set()


def _unpacked(target: ast.expr) -> list[ast.expr]:
    return (
        [n for part in target.elts for n in _unpacked(part)] if isinstance(target, ast.Tuple | ast.List) else [target]
    )


def exits(node: ast.AST) -> set[str]:
    """The ways in which a statement may leave the block that it is in, other than by an exception."""
    if isinstance(node, (*FUNCTIONS, ast.expr)):
        return set()
    if isinstance(node, LOOPS):
        inside = set[str]().union(*map(exits, node.body)) & {RETURN}
        return inside.union(*map(exits, node.orelse))
    own = _EXITS.get(type(node))
    return {own} if own else set[str]().union(*map(exits, ast.iter_child_nodes(node)))


def captured(body: list[ast.stmt]) -> set[str]:
    """The names that a function, class or generator made here may read at any later time."""
    nodes = [node for statement in body for node in in_scope(statement)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _CONSUMERS]
    consumed = {argument for call in calls for argument in call.args}
    return reads(*[node for node in nodes if isinstance(node, (*FUNCTIONS, ast.GeneratorExp)) and node not in consumed])
