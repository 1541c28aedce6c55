"""`Graph -> Schedule`."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.pipeline import optimize
from staticgraph.compiler.schedule.fusion import fuse
from staticgraph.compiler.schedule.lowering import lower
from staticgraph.compiler.schedule.memory import lifetimes, plan_arena
from staticgraph.compiler.schedule.statements import Statements
from staticgraph.compiler.schedule.steps import Buffer, Reference, Schedule, Step
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.verifier import MalformedGraph
from staticgraph.support.aligned import CACHE_LINE
from staticgraph.support.settings import debugging
from staticgraph_kernels.description import reaches


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause Python's cycle collector.

    It would walk a large graph again and again, and find nothing. In a watched call, the callbacks
    and finalizers that it runs would pass for the call's own code.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collections()
def make_schedule(graph: Graph, threads: int = 0) -> Schedule:
    """Optimise, fuse and plan a graph: for any backend, or for a CPU with this many `threads`."""
    statements = Statements(_with_staged_writes(optimize(graph, threads)))
    steps = lower(statements, fuse(statements), on_cpu=threads > 0)
    spans = lifetimes(steps)
    reuse = not debugging("no-reuse")
    arena_bytes, live_bytes = plan_arena(spans, guard_margin(), reuse, shared=threads > 1)
    for number, buffer in enumerate(spans):
        buffer.name = f"h{number}"
    labels = [getattr(node.op, "label", "") or f"in{i}" for i, node in enumerate(graph.inputs)]
    names = itertools.chain(labels, (f"out{i}" for i in itertools.count()))
    for buffer, name in zip(statements.placement.arguments, names, strict=False):
        buffer.name = name
    _check_bounds(steps)
    if debugging("guard"):
        _check_plan(spans)
    schedule = Schedule(graph, steps, list(spans), arena_bytes, live_bytes)
    if debugging("schedule"):
        print(schedule, file=sys.stderr)
    return schedule


def guard_margin() -> int:
    """Return how many watched bytes surround each buffer."""
    return CACHE_LINE if debugging("guard") else 0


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
        if isinstance(step.work, Reference):
            continue
        if step.work not in reach_of:
            reach_of[step.work] = list(reaches(step.work))
        for operand, first, end in reach_of[step.work]:
            buffer, offset = step.operands[operand]
            if offset + first < 0 or offset + end > buffer.spec.nbytes:
                raise MalformedGraph(f"a kernel would reach outside {buffer.name}: {step}")


def _check_plan(spans: dict[Buffer, tuple[int, int]]) -> None:
    ordered = sorted(spans, key=lambda buffer: buffer.offset)
    for index, low in enumerate(ordered):
        end = low.offset + low.spec.nbytes
        for high in itertools.takewhile(lambda b, end=end: b.offset < end, ordered[index + 1 :]):  # type: ignore[misc]
            if spans[low][0] <= spans[high][1] and spans[high][0] <= spans[low][1]:
                raise MalformedGraph(f"{low.name} and {high.name} are live in the same memory")
