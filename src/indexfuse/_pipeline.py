"""The stages from a traced call to machine code, in order."""

from dataclasses import replace
from typing import Any

from indexfuse.backends.cpu import _native
from indexfuse.backends.cpu.program import build_variant
from indexfuse.ir.graph import Graph
from indexfuse.ir.plan import Plan, verify
from indexfuse.ir.signature import Make, Output, Signature
from indexfuse.schedule.planner import plan


def schedule(graph: Graph, *, separate_checks: bool = False) -> Plan:
    planned = plan(graph, separate_checks=separate_checks)
    verify(planned)
    return planned


def compile_call(graph: Graph, signature: Signature, owner: Any) -> _native.Variant:
    return build_variant(schedule(graph), signature, owner)


def compile_checks(graph: Graph, signature: Signature) -> _native.Variant:
    """Only the checks, one after another in program order. It finds the error that NumPy would raise first."""
    checks = replace(graph, results=(), writes=(), numbers=()).substituted({})
    lookups = tuple(lookup._replace(written=False) for lookup in signature.lookups)
    nothing = replace(signature, lookups=lookups, outputs=(Output(Make.CONSTANT),))
    return build_variant(schedule(checks, separate_checks=True), nothing, None)
