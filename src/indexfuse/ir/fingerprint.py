"""A Plan as text that is the same in every process, and that differs if the plan's code could."""

import struct
from dataclasses import fields, is_dataclass

from indexfuse.ir.dtypes import DType
from indexfuse.ir.expr import Expr, Param, Site, walk
from indexfuse.ir.graph import Sized
from indexfuse.ir.kernel import Buffer
from indexfuse.ir.plan import Call, Launch, Plan

# Every other field counts, so one that is added later cannot be forgotten.
_NOT_IN_CODE = {Param: ("name",), Site: ("error", "message", "line"), Call: ("name", "function"), Launch: ("origins",)}
_DISTINCT = (Sized, Buffer, Call)  # two may be written alike, and yet not be the same


def fingerprint(plan: Plan) -> str:
    lines: list[str] = []
    names: dict[object, str] = {}

    def define(item: object, text: str) -> None:
        names[item] = f"%{len(lines)}"
        lines.append(text)

    def name(item: object) -> str:
        if isinstance(item, Expr):
            for expr in () if item in names else walk([item], lambda expr: expr not in names):
                define(expr, f"{expr.op!s} {expr.dtype.name} {name(expr.value)} {[names[arg] for arg in expr.args]}")
            return names[item]
        if item is None or isinstance(item, int | str):
            return repr(item)
        if isinstance(item, float):
            return struct.pack("d", item).hex()  # NaNs differ too
        if isinstance(item, tuple | list):
            return f"({' '.join(map(name, item))})"
        if isinstance(item, frozenset):  # of loops or buffers, which the fields before it have named
            return f"{{{' '.join(sorted(map(name, item)))}}}"
        if isinstance(item, DType):
            return item.name
        assert is_dataclass(item), f"a plan holds a {type(item).__name__}"
        if isinstance(item, _DISTINCT) and item in names:
            return names[item]
        left_out = _NOT_IN_CODE.get(type(item), ())
        parts = [] if isinstance(item, Sized) else [f.name for f in fields(item) if f.name not in left_out]
        text = f"{type(item).__name__}({' '.join([name(getattr(item, part)) for part in parts])})"
        if not isinstance(item, _DISTINCT):
            return text
        define(item, text)
        return names[item]

    whole = name(plan)
    return "\n".join([*lines, whole])
