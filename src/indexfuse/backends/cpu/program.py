"""A Plan, compiled and loaded as a variant that the native dispatcher can call."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from indexfuse.backends.cpu import target
from indexfuse.backends.cpu.calls import NumpyCall
from indexfuse.backends.cpu.entry import SYMBOLS, emit
from indexfuse.backends.cpu.frame import Frame
from indexfuse.ir.fingerprint import fingerprint
from indexfuse.ir.plan import Plan
from indexfuse.ir.signature import Make, Output, Signature
from indexfuse.runtime import _native


def _digest_of_generator() -> str:
    """Of the files that turn a plan into code. A frozen program has no sources, but it has the native module."""
    package = Path(__file__).parents[2]
    sources = [path for folder in ("backends", "schedule", "ir") for path in (package / folder).rglob("*.py")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, [Path(_native.__file__), *sorted(sources)]))).hexdigest()


_GENERATOR = _digest_of_generator()  # now, since an upgrade may replace the files while this process runs


def load_plan(plan: Plan, params: int) -> tuple[Mapping[str, int], Frame]:
    """The addresses of its functions, which are valid for as long as the mapping lives, and its frame."""
    host = target.host()
    key = f"{_GENERATOR}\n{params}\n{fingerprint(plan)}"
    code = target.cached_object_code(key, host, lambda: emit(plan, params, host).source)
    return target.load(code, SYMBOLS), Frame(plan, params)


def build_variant(plan: Plan, signature: Signature, owner: object) -> _native.Variant:
    """The dispatcher hands `owner` back when a call fails."""
    loaded, frame = load_plan(plan, len(signature.params))

    def in_words(output: Output) -> Output:
        if output.make not in (Make.FRESH, Make.SCALAR, Make.INT, Make.FLOAT, Make.BOOL):
            return output._replace(first_number=frame.first_number + output.first_number)
        return output._replace(
            source=frame.word(plan.results[output.source]), first_number=frame.descriptions[output.source]
        )

    words = (frame.buffers.start, frame.buffers.stop, frame.length)
    outputs = tuple(map(in_words, signature.outputs))
    calls = [NumpyCall(step, frame) for step in frame.calls]
    return _native.Variant(
        signature.lookups, outputs, words, loaded["applies"], loaded["run"], owner, tuple(calls), loaded
    )
