"""Where the user's code is, while it is being traced."""

import builtins
import dis
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType, TracebackType
from typing import Any

_STAND_IN = re.compile(
    r"^(?!.* for @).*?\b(Number|TracedArray|TracedTensor|StandIn|_Type|_Module|Complex|GrowingList)\b"
)
_STANDARD = sysconfig.get_path("stdlib")


class UserGlobals(dict[str, Any]):
    """The globals of a traced copy of a function. They mark its frames as the user's."""


def user_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if isinstance(frame.f_globals, UserGlobals):
            yield frame
        frame = frame.f_back


def is_in_loop(frame: FrameType) -> bool:
    return frame.f_lineno in _lines_in_loops(frame.f_code)


@lru_cache(16)  # or each check and branch of a long function would take it all apart again
def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


@lru_cache(256)
def _lines_in_loops(code: CodeType) -> set[int]:
    instructions = instructions_of(code)
    jumps = [each for each in instructions if "BACKWARD" in each.opname and "INTERRUPT" not in each.opname]
    if sys.version_info[:2] == (3, 12):  # its exception handlers lie at the end, and return with a loop's kind of jump
        handlers = next((each.offset for each in instructions if each.opname == "PUSH_EXC_INFO"), 0)
        jumps = [jump for jump in jumps if not jump.argval < handlers <= jump.offset]
    spans = [(start, end, line) for start, end, line in code.co_lines() if line]
    return {line for start, end, line in spans if any(jump.argval < end and start <= jump.offset for jump in jumps)}


def describe_line(code: CodeType, number: int) -> str:
    source = linecache.getline(code.co_filename, number).strip()
    return f'File "{code.co_filename}", line {number}, in {code.co_name}' + (f"\n    {source}" if source else "")


def _is_users_own(frame: FrameType) -> bool:
    """Libraries' own Python is traced as the user's code is, but an error should name the line that calls it."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in ("torch", "numpy") and not is_standard(frame.f_code)


def library_entry() -> str:
    """The library's function that the user's own line has called, if the trace is inside one."""
    inside = list(takewhile(lambda frame: not _is_users_own(frame), user_frames()))
    return inside[-1].f_code.co_qualname if inside else ""


def is_standard(code: CodeType) -> bool:
    """Whether it is part of Python's standard library."""
    return code.co_filename.startswith((_STANDARD, "<frozen ")) and "-packages" not in code.co_filename


Place = tuple[CodeType, int]  # a line


def user_place() -> Place | None:
    """The user's line that is being traced. None if one of our own functions was called directly."""
    return next(((frame.f_code, frame.f_lineno) for frame in user_frames() if _is_users_own(frame)), None)


def user_line() -> str:
    return describe_line(*place) if (place := user_place()) else ""


def with_line(message: str, line: str) -> str:
    return f"{message}\n  {line}" if line else message


def entries_of(error: BaseException) -> Iterator[TracebackType]:
    """Its traceback, outermost first."""
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def was_met_by_user(error: BaseException) -> bool:
    """Whether it started in a frame of the user's, and not in one of ours."""
    *_, last = entries_of(error)
    return isinstance(last.tb_frame.f_globals, UserGlobals)


def was_raised(error: BaseException) -> bool:
    """Whether it started at a `raise` or an `assert`."""
    *_, last = entries_of(error)
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def was_raised_by_user(error: BaseException) -> bool:
    return was_met_by_user(error) and was_raised(error)


def names_a_stand_in(error: BaseException) -> str:
    """The class of ours that a TypeError from native code complains of, if any."""
    found = _STAND_IN.search(str(error)) if isinstance(error, TypeError) else None
    return found[1] if found else ""


def line_of(error: BaseException) -> str:
    """The innermost line of the user's own that it has passed through, if any."""
    traced = [entry for entry in entries_of(error) if isinstance(entry.tb_frame.f_globals, UserGlobals)]
    own = [entry for entry in traced if _is_users_own(entry.tb_frame)]
    return describe_line(own[-1].tb_frame.f_code, own[-1].tb_lineno) if own else ""


def add_user_line(error: BaseException) -> None:
    """Puts the line at fault into the message of an error that the tracer raised on the user's behalf."""
    if not (line := line_of(error)) or was_met_by_user(error):
        return
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (with_line(str(error), line),)
    if line not in str(error):
        error.add_note(line)


def would_be_caught(error: type[Exception]) -> bool:
    """Whether the user's current line is inside a `try` with an `except` for this error."""
    names = {cls.__name__ for cls in error.__mro__}
    return any(_catches(frame, names) for frame in user_frames() if frame.f_code.co_exceptiontable)


def _catches(frame: FrameType, names: set[str]) -> bool:
    bytecode: Any = dis.Bytecode(frame.f_code)
    position, visited = frame.f_lasti, set()
    while position not in visited:
        visited.add(position)
        position = next((e.target for e in bytecode.exception_entries if e.start <= position < e.end), position)
        handler = [instruction for instruction in instructions_of(frame.f_code) if instruction.offset >= position]
        if handler[0].opname == "PUSH_EXC_INFO" and _has_clause_for(handler[1:], names):
            return True
    return False


def _has_clause_for(handler: list[dis.Instruction], names: set[str]) -> bool:
    while handler[0].opname != "POP_TOP":  # which starts a bare `except`
        loads = list(takewhile(lambda i: i.opname.startswith(("LOAD_", "BUILD_TUPLE")), handler))
        if handler[len(loads)].opname != "CHECK_EXC_MATCH":
            return False
        # A name that is not a built-in exception's may hold any.
        listed = [load.argval for load in loads if isinstance(load.argval, str)]
        if any(name in names or not (hasattr(builtins, name) or name.endswith("Error")) for name in listed):
            return True
        next_clause = next(i.argval for i in handler[len(loads) :] if "JUMP" in i.opname)
        handler = [instruction for instruction in handler if instruction.offset >= next_clause]
    return True
