"""Puts a hook before each loop of a function that is to be traced. It may compile the loop in place of running it."""

import ast
import copy
from dataclasses import dataclass
from itertools import count
from weakref import WeakValueDictionary

from indexfuse.regions import names
from indexfuse.regions.steps import Step, Tree, blocks_of
from indexfuse.regions.templates import Filling, constant, filled
from indexfuse.trace.functions import LOCALS, LOOP, PASSES

DONE = ".done"  # in what the hook gives: the loop has an `else`, and ended with no `break`
_OUT, _PASSES = ".loop", ".sequence"
_HOOKED = f"""
$passes = $sequence
$out = {LOOP}($number, {LOCALS}(), $passes)
if $out is None:
    $loop
else:
    $taking
"""


@dataclass(eq=False)
class Hooked:
    tree: Tree
    step: Step
    number: int
    lists: set[str]  # the variables whose lists it may fill


HOOKED: WeakValueDictionary[int, Hooked] = WeakValueDictionary()  # by the number that the code holds
_numbers = count()


def with_hooks(tree: Tree, steps: list[Step]) -> list[ast.stmt]:
    return [node for step in steps for node in _hooked(tree, step)]


def _hooked(tree: Tree, step: Step) -> list[ast.stmt]:
    if not any(isinstance(inner.node, names.LOOPS) for inner in step.within()):
        return [step.node]
    made = copy.copy(step.node)
    for field in {"handlers", "cases"}.intersection(made._fields):
        setattr(made, field, list(map(copy.copy, getattr(made, field))))
    for (holder, field), block in zip(blocks_of(made), step.blocks, strict=True):
        filler = [ast.copy_location(ast.Pass(), made)] if getattr(holder, field) else []
        setattr(holder, field, with_hooks(tree, block) or filler)
    if not isinstance(made, ast.For | ast.While) or step.problem:
        return [made]
    if step not in tree.loops:
        tree.loops[step] = hooked = Hooked(tree, step, next(_numbers), _filled_lists(tree, step))
        HOOKED[hooked.number] = hooked
    sequence = constant(None, made)
    if isinstance(made, ast.For):
        sequence, made.iter = _described(made.iter), ast.copy_location(ast.Name(_PASSES, ast.Load()), made.iter)
    number = constant(tree.loops[step].number, made)
    holes: dict[str, Filling] = {"out": _OUT, "passes": _PASSES, "sequence": sequence, "number": number}
    orelse = copy.deepcopy(made.orelse)  # it is in the tree twice, and outlining changes nodes in place
    return filled(_HOOKED, made, loop=[made], taking=_taking(step, tree.loops[step].lists, orelse), **holes)


def _filled_lists(tree: Tree, loop: Step) -> set[str]:
    """The variables that surely hold the only reference to a new list, and whose `append` the loop uses."""
    new: set[str] = set()
    for step in loop.siblings[: loop.siblings.index(loop)]:
        new -= step.reads | step.binds
        match step.node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = list(zip(targets, values, strict=True))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.List() as value):
                pairs = [(target, value)]
            case _:
                pairs = []
        new |= {getattr(target, "id", "") for target, value in pairs if isinstance(value, ast.List) and not value.elts}
    methods = [node for node in ast.walk(loop.node) if isinstance(node, ast.Attribute) and node.attr == "append"]
    appended = {getattr(method.value, "id", "") for method in methods}
    return (new & appended & {*tree.source.code.co_varnames}) - loop.binds - {*tree.source.code.co_cellvars}


def _described(node: ast.expr) -> ast.expr:
    """`range(n)` becomes `PASSES(range, n)`, which need not know the value of n."""
    if not (isinstance(node, ast.Call) and names.counts_passes(node)):
        return node
    hook = ast.copy_location(ast.Name(PASSES, ast.Load()), node)
    arguments = node.args if names.is_range(node) else list(map(_described, node.args))
    return ast.copy_location(ast.Call(hook, [node.func, *arguments], node.keywords), node)


def _taking(step: Step, lists: set[str], orelse: list[ast.stmt]) -> list[ast.stmt]:
    actions = [("$name = $out[$key]", name) for name in sorted(step.binds & step.live_at_head | lists)]
    actions += [("return $out[$key]", names.RETURN)] if names.RETURN in step.exits else []
    actions += [("$orelse", DONE)] if orelse else []
    like = step.node
    return [
        node
        for text, key in actions
        for node in filled(f"if $key in $out: {text}", like, out=_OUT, name=key, key=constant(key, like), orelse=orelse)
    ]
