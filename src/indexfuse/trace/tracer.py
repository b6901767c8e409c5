"""Runs a copy of the user's function once, on stand-ins."""

import inspect
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from indexfuse._errors import TraceError
from indexfuse.ir.expr import Expr, Site, known_before_running
from indexfuse.ir.graph import Graph, Input, Node
from indexfuse.ir.signature import ARGS, FUNCTION, KWARGS, Argument, Expect, Fetch, Lookup, Make, Output, Signature
from indexfuse.runtime import _native
from indexfuse.runtime.arrays import device_of
from indexfuse.trace.capture import Capture, Found, limit_objects
from indexfuse.trace.location import (
    UserGlobals,
    add_user_line,
    describe_line,
    entries_of,
    names_a_stand_in,
    was_raised,
    was_raised_by_user,
    with_line,
)
from indexfuse.trace.numbers import Number
from indexfuse.trace.opaque import problem_with, refuse_array
from indexfuse.trace.progress import Progress
from indexfuse.trace.protocols import Traced
from indexfuse.trace.recording import ACTIVE, Recording, Request, current
from indexfuse.trace.refusals import REFUSALS
from indexfuse.trace.results import Results
from indexfuse.trace.specs import holds_spec
from indexfuse.trace.text import excuse_placeholders, text_refusal
from indexfuse.transform.derivatives import without_detached

Args = tuple[object, ...]
Keywords = dict[str, object]
_ERROR_STATE = (Fetch.APPLY, ARGS, _native.raises_float_errors)
# The kinds of error that our code raises on NumPy's, PyTorch's or Python's behalf.
_DELIBERATE = (
    TraceError,
    ValueError,
    TypeError,
    IndexError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    ImportError,
    StopIteration,
)


@dataclass(frozen=True)
class Trace:
    graph: Graph
    signature: Signature
    sites: tuple[Site, ...]
    guard_lines: dict[Expr, str]
    dims: dict[str, Expr]  # the param that holds each Dim of the specs
    examples: dict[Expr, Any]  # the params of the traced call
    arrays: dict[int, Any]  # its arrays, by lookup
    short_axes: tuple[int, ...]  # the sizes that could be specialised
    error: Exception | None  # a refusal, or what the function raised; the graph then has only the checks before that
    progress: Progress
    branches: tuple[bool, ...]  # the sides that were guessed
    may_be_caught: bool  # the code may handle the error of a check


def trace(function: object, args: Args, kwargs: Keywords, request: Request) -> Trace:
    """Runs the function on stand-ins. If the last guessed branch leads to an error, it tries the other side too."""
    traced, settled = _with_loops(function, args, kwargs, request), len(request.branches)
    while traced.error and len(traced.branches) > settled:
        flipped = (*traced.branches[:-1], not traced.branches[-1])
        other, settled = _with_loops(function, args, kwargs, replace(request, branches=flipped)), len(flipped)
        if other.error and _reach(other) <= _reach(traced):
            break
        traced = other
    return traced


def _reach(traced: Trace) -> tuple[int, bool, int]:
    return traced.progress.statement, isinstance(traced.error, TraceError), traced.progress.operations


def _with_loops(function: object, args: Args, kwargs: Keywords, request: Request) -> Trace:
    """Unrolls the loops, unless that goes badly. Then it compiles each that it can."""

    def attempt(may_ask: bool, unrolled: dict[Hashable, str] | None) -> Trace:
        progress = Progress(request.is_tolerant, may_ask, unrolled, spends_arrays)
        return _trace_once(function, args, kwargs, request, progress)

    unrolled, spends_arrays = dict[Hashable, str](), True
    if request.prefers_unrolling:
        traced = attempt(False, None)
        if not traced.error or not (isinstance(traced.error, TraceError) or traced.branches):  # the code's own error
            return traced
    if not (traced := attempt(request.loops is not None, None)).progress.asks_for_loops:
        return traced
    while True:
        is_on_host = all(argument.device == "cpu" for argument in traced.signature.arguments)
        request = replace(request, runs_programs=request.runs_programs and is_on_host)
        progress = (traced := attempt(False, unrolled)).progress
        if progress.spends_arrays != spends_arrays:
            spends_arrays = False
        elif progress.failed_loop:
            unrolled[progress.failed_loop] = _summary(str(traced.error))
        elif not request.runs_programs or all(argument.device == "cpu" for argument in traced.signature.arguments):
            break
    if isinstance(traced.error, TraceError) and progress.loop_problem.partition(", ")[2][1:] not in str(traced.error):
        problem, newline, place = str(traced.error).partition("\n")
        traced.error.args = (f"{problem} A loop was not compiled: {next(iter(unrolled.values()))}.{newline}{place}",)
    # What a compiled loop gives is known only when the call runs, and the code after it may need to know it sooner.
    plain = attempt(False, None) if progress.programs and isinstance(traced.error, TraceError) else None
    return plain if plain and not plain.error else traced


def _summary(refusal: str) -> str:
    problem, _, place = refusal.partition("\n  File ")
    line = place.partition(", ")[2].partition(",")[0]
    return f"{line and f'on {line}, '}{problem[:1].lower()}{problem[1:]}".rstrip(".")


def _trace_once(function: object, args: Args, kwargs: Keywords, request: Request, progress: Progress) -> Trace:
    recording = Recording(request, Capture(), bool(request.finish) or holds_spec((args, kwargs)), progress)
    token, refusals = ACTIVE.set(recording), REFUSALS.set([])
    try:
        with nullcontext() if request.follows_errstate else np.errstate(all="ignore"):
            return _trace(recording, recording.capture, function, args, kwargs)
    finally:
        ACTIVE.reset(token)
        REFUSALS.reset(refusals)
        # They are in cycles, and would hold the arguments until the next collection.
        vars(recording.capture).clear()
        vars(recording).clear()


def _trace(recording: Recording, capture: Capture, function: object, args: Args, kwargs: Keywords) -> Trace:
    error = None
    try:
        results = _run(capture, function, args, kwargs)
    except Exception as raised:
        error = _described(raised)
    except BaseException as raised:
        if not (recording.guesses.taken and was_raised_by_user(raised)):
            raise
        problem = f"A guessed branch raises {type(raised).__name__}. Test its condition outside the jitted function."
        error = TraceError(problem).with_traceback(raised.__traceback__)
    # The user's code may have caught a refusal.
    error = error if isinstance(error, TraceError) else next(iter(REFUSALS.get()), None) or text_refusal() or error
    if isinstance(error, TraceError):
        add_user_line(error)
    if isinstance(error, TraceError) or recording.progress.failed_loop:
        recording.checks.nodes.clear()
    lookups, guards = list(capture.lookups), recording.guards
    writes: dict[Input, Node] = {}
    for number, array in capture.arrays.items():
        storage = array.window.storage
        if not error and storage.argument and storage.node is not storage.argument:
            writes[storage.argument] = storage.node
            lookups[number] = lookups[number]._replace(written=True)
    produced = ((), (), ()) if error else (tuple(results.results), tuple(writes.items()), tuple(results.numbers))
    graph = Graph(tuple(recording.graph.nodes), tuple(guards.lines), tuple(recording.checks.nodes), *produced)
    outputs = (Output(Make.CONSTANT),) if error else tuple(results.outputs)
    return Trace(
        graph.rewritten(guards.equalities, without_detached),
        Signature(tuple(lookups), tuple(guards.examples), _arguments(capture, graph), outputs),
        tuple(recording.checks.sites),
        guards.lines,
        guards.dims,
        guards.examples,
        capture.examples,
        tuple(guards.short_axes),
        error,
        recording.progress,
        tuple(recording.guesses.taken.values()),
        recording.checks.may_be_caught,
    )


def _described(error: Exception) -> Exception:
    """Prepares an error for the user: no stand-ins in it, and their line named. A fault of ours is raised at once."""
    made = len(current().placeholders)
    error.args = _untraced(error.args)
    del current().placeholders[made:]
    *_, (frame, offset) = ((entry.tb_frame, entry.tb_lasti) for entry in entries_of(error))
    is_users = isinstance(frame.f_globals, UserGlobals)
    is_raised = isinstance(error, KeyError | NameError) and was_raised(error)
    if (
        not is_users
        and not (isinstance(error, _DELIBERATE) or is_raised)
        and frame.f_globals["__name__"].startswith("indexfuse")
    ):
        raise error  # a fault of ours, which Python must not hide
    excuse_placeholders(frame.f_code, offset)
    if isinstance(error, RecursionError) and current().request.is_tolerant:  # Python needs fewer frames
        error = TraceError("The recursion is too deep to trace. Write it as a loop.")
    if is_users and (name := names_a_stand_in(error)):
        problem = f"This line needs a real Python value where the trace has a stand-in ({name})"
        error = TraceError(f"{problem}. Compute it outside the jitted function.").with_traceback(error.__traceback__)
    if not isinstance(error, TraceError):
        add_user_line(error)
    return error


def _untraced(value: object) -> Any:
    """What an exception carries out of the trace."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_untraced, value))
    if isinstance(value, Number) and known_before_running(value.expr):
        return value.concrete()
    return repr(value) if isinstance(value, Traced) else value


def _arguments(capture: Capture, graph: Graph) -> tuple[Argument, ...]:
    data = graph.data_inputs()

    def is_captured(lookup: Lookup) -> bool:
        passed = lookup.fetch in (Fetch.ITEM, Fetch.KEY, Fetch.APPLY)
        return is_captured(capture.lookups[lookup.parent]) if passed else lookup.fetch is not Fetch.ROOT

    return tuple(
        Argument(
            number,
            capture.addresses[number],
            device_of(example),
            is_captured(capture.lookups[number]),
            capture.arrays[number].window.storage.argument in data,
        )
        for number, example in capture.examples.items()
    )


def _run(capture: Capture, function: object, args: Args, kwargs: Keywords) -> Results:
    positional = _root(capture, ARGS, args, Expect.SEQUENCE, tuple, len(args))
    keywords = _root(capture, KWARGS, kwargs, Expect.DICT, (dict, *kwargs))
    if current().request.follows_errstate:
        capture.lookups.append(Lookup(*_ERROR_STATE, Expect.IDENTICAL, _native.raises_float_errors(None)))
    names = _positional_names(function, len(args))
    for name, value in () if current().request.is_tolerant else (*zip(names, args, strict=True), *kwargs.items()):
        _refuse_other_arrays(name, value)
    traced_args = [capture.find(Fetch.ITEM, positional, k, value, names[k])[1] for k, value in enumerate(args)]
    traced_kwargs = {name: capture.find(Fetch.KEY, keywords, name, value, name)[1] for name, value in kwargs.items()}
    copy = capture.find(Fetch.ROOT, None, FUNCTION, function, getattr(function, "__name__", "function"))[1]
    returned = copy(*traced_args, **traced_kwargs)
    try:
        capture.refuse_changes()
        if finish := current().request.finish:
            return Results(capture, finish(returned))
        return (session.results if (session := current().session) else Results)(capture, returned)
    except TraceError as error:
        if code := getattr(function, "__code__", None):
            error.args = (with_line(str(error), describe_line(code, code.co_firstlineno)),)
        raise


def _root(capture: Capture, root: int, value: object, expect: Expect, expected: object, number: int = 0) -> Found:
    capture.lookups.append(Lookup(Fetch.ROOT, 0, root, expect, expected, number))
    return Found(len(capture.lookups) - 1, value, "")


def _positional_names(function: Any, count: int) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return [names[position] if position < len(names) else f"args[{position}]" for position in range(count)]


def _refuse_other_arrays(name: str, value: Any, depth: int = 8) -> None:
    if type(value) in (list, tuple, dict) and depth:
        limit_objects(len(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_other_arrays(f"{name}[{key!r}]", item, depth - 1)
    if problem := problem_with(value, name):
        refuse_array(problem)
