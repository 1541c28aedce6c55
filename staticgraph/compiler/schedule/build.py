"""`Graph -> Schedule`."""

from __future__ import annotations

import itertools
import sys

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.pipeline import optimize
from staticgraph.compiler.schedule.fusion import fuse
from staticgraph.compiler.schedule.lowering import lower
from staticgraph.compiler.schedule.memory import canary_bytes, lifetimes, plan_arena
from staticgraph.compiler.schedule.statements import Statements
from staticgraph.compiler.schedule.steps import ReferenceCall, Schedule, Step
from staticgraph.compiler.target import Target
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.verifier import MalformedGraph
from staticgraph.support.collector import without_collections
from staticgraph.support.settings import debugging
from staticgraph_kernels.description import reaches


@without_collections()
def make_schedule(graph: Graph, target: Target) -> Schedule:
    """Optimise, fuse and plan a graph."""
    optimized = optimize(graph, target.early_passes, target.late_passes)
    statements = Statements(_with_staged_writes(optimized))
    steps = lower(statements, fuse(statements), target.overlaps_collectives)
    spans = lifetimes([step] for step in steps)
    arena_bytes, live_bytes = plan_arena(spans, canary_bytes(), target.has_private_caches)
    for number, buffer in enumerate(spans):
        buffer.name = f"h{number}"
    labels = [getattr(node.op, "label", "") or f"in{i}" for i, node in enumerate(graph.inputs)]
    names = itertools.chain(labels, (f"out{i}" for i in itertools.count()))
    for buffer, name in zip(statements.placement.arguments, names, strict=False):
        buffer.name = name
    _check_bounds(steps)
    schedule = Schedule(graph, steps, list(spans), arena_bytes, live_bytes)
    if debugging("schedule"):
        print(schedule, file=sys.stderr)
    return schedule


def _with_staged_writes(graph: Graph) -> Graph:
    """Finish each new value before any old one is lost. Fusion removes most of the staging."""
    writes = tuple(
        (target, Node(Contiguous(), [value], value.site))
        for target, value in graph.writes
        if target.size and value is not target
    )
    return Graph(graph.inputs, graph.outputs, writes, graph.effects)


def _check_bounds(steps: list[Step]) -> None:
    """Prove, for every schedule, that no kernel can reach outside its buffers."""
    reach_of: dict[object, list[tuple[int, int, int]]] = {}
    for step in steps:
        if isinstance(step.work, ReferenceCall):
            continue
        if step.work not in reach_of:
            reach_of[step.work] = list(reaches(step.work))
        for operand, first, end in reach_of[step.work]:
            buffer, offset = step.operands[operand]
            if offset + first < 0 or offset + end > buffer.spec.nbytes:
                raise MalformedGraph(f"a kernel would reach outside {buffer.name}: {step}")
