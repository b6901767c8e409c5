"""Branches on array contents. Most are validation or shortcuts, which nearly every call passes on the same side.

The trace takes one side, and records a check that the call does so too. If that fails, nothing has been written, and
the dispatcher goes on to a variant for the other side, or to Python.
"""

from types import CodeType

from indexfuse.ir import build
from indexfuse.ir.expr import Expr
from indexfuse.trace.checks import Checks, WrongGuessError
from indexfuse.trace.location import instructions_of, is_in_loop, user_frames
from indexfuse.trace.progress import Progress
from indexfuse.trace.refusals import refuse

_MAX_GUESSES = 16


class Guesses:
    def __init__(self, checks: Checks, given: tuple[bool, ...]) -> None:
        self.taken: dict[Expr, bool] = {}  # in program order
        self._checks, self._given = checks, given

    def guess(self, condition: Expr, progress: Progress, is_likely: bool = False) -> bool:
        """Without `is_likely`, the user's code tells which side is."""
        if condition not in self.taken:
            frame, count = next(user_frames(), None), len(self.taken)
            if not is_likely and (frame is None or is_in_loop(frame)):
                progress.refuse_loop("The loop has a branch on array contents")
            if frame and sum(each.f_code is frame.f_code for each in user_frames()) > 1:
                refuse("This recursion branches on array contents", "Write it as a loop")
            if count >= _MAX_GUESSES:
                progress.offer_loop()
                refuse(f"This branch on array contents follows {_MAX_GUESSES} others", "Use np.where or a mask")
            is_likely = is_likely or (frame is not None and _likely_side(frame.f_code, frame.f_lasti))
            side = self.taken[condition] = self._given[count] if count < len(self._given) else is_likely
            progress.guesses.append(progress.statement)
            self._checks.ensure(condition if side else build.invert(condition), WrongGuessError, str(count))
        return self.taken[condition]


def _likely_side(code: CodeType, offset: int) -> bool:
    """A block that returns, raises or warns is a shortcut or a check, and is seldom entered. Any other usually is."""
    following = [each for each in instructions_of(code) if each.offset >= offset]
    jump = next((each for each in following[:3] if each.opname.endswith(("IF_TRUE", "IF_FALSE"))), None)
    if jump is None:
        return False
    block = [each.opname for each in following if jump.offset < each.offset < jump.argval]
    is_rare = not block or block[-1].startswith(("RETURN", "RAISE", "JUMP_BACK")) or block[-1] == "POP_TOP"
    return jump.opname.endswith("IF_TRUE") == is_rare
