"""`Graph -> Schedule`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.pipeline import optimize
from staticgraph.compiler.passes.routines import with_routines, without_routines
from staticgraph.compiler.schedule.bounds import Bounds
from staticgraph.compiler.schedule.fusion import fuse
from staticgraph.compiler.schedule.in_place import with_equal_repeats, with_puts_in_place
from staticgraph.compiler.schedule.lowering import lower
from staticgraph.compiler.schedule.memory import Arena, canary_bytes, lifetimes
from staticgraph.compiler.schedule.statements import Statements
from staticgraph.compiler.schedule.steps import Buffer, Repeat, Step, nested_steps
from staticgraph.compiler.target import Target
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.printing import format_bytes
from staticgraph.support.collector import without_collections
from staticgraph.support.settings import debugging


@dataclass(eq=False)
class Schedule:
    """A graph with its plan of kernels and buffers."""

    graph: Graph
    """As it was given, composites whole."""
    steps: list[Step]
    arena: Arena
    bounds: Bounds

    def __str__(self) -> str:
        plan = self.arena.plan
        room = dict(zip(self.arena.open_sizes, plan.room, strict=True))
        apart = format_bytes(sum(room.get(b.spec.nbytes, b.spec.nbytes) for b in plan.places))
        head = f"{len(self.steps)} kernels, arena {format_bytes(plan.total)}"
        return "\n".join([f"{head} ({apart} without reuse)", *_lines(self.steps)])


def _lines(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        yield f"  {step}    {step.site or ''}".rstrip()
        if isinstance(step.work, Repeat):
            yield from (f"  {line}" for line in _lines(step.work.steps))


@without_collections()
def make_schedule(graph: Graph, target: Target) -> Schedule:
    """Optimise, fuse and plan a graph."""

    def improved(graph: Graph) -> Graph:
        graph = graph if target.puts_in_order else with_equal_repeats(graph)
        return optimize(graph, target.early_passes, target.late_passes)

    def plan(optimized: Graph) -> tuple[list[Step], list[Buffer]]:
        staged = with_puts_in_place(_with_staged_writes(optimized))
        statements = Statements(staged, target.fuses_scatters)
        steps = lower(
            statements,
            fuse(statements),
            target.overlaps_collectives,
            lambda body: plan(improved(body)),
        )
        return steps, statements.placement.arguments

    optimized = improved((with_routines if target.runs_routines else without_routines)(graph))
    if optimized.inputs != graph.inputs:  # The target owns the weights, and has remade them.
        graph = optimized
    steps, arguments = plan(optimized)
    spans = lifetimes([step] for step in nested_steps(steps))
    for number, buffer in enumerate(spans):
        buffer.name = f"h{number}"
    labels = [getattr(node.op, "label", "") or f"in{i}" for i, node in enumerate(graph.inputs)]
    names = itertools.chain(labels, (f"out{i}" for i in itertools.count()))
    for buffer, name in zip(arguments, names, strict=False):
        buffer.name = name
    for step in nested_steps(steps):
        if isinstance(loop := step.work, Repeat):
            for inner, (outer, _), move in zip(loop.arguments, step.operands, loop.moves):  # noqa: B905
                inner.name = outer.name + "[t]" * (move[1] != 0)
    arena = Arena(spans, canary_bytes(), target.has_private_caches)
    schedule = Schedule(graph, steps, arena, Bounds(steps))
    if debugging("schedule"):
        print(schedule, file=sys.stderr)
    return schedule


def _with_staged_writes(graph: Graph) -> Graph:
    """Finish each new value before any old one is lost. Fusion removes most of the staging."""
    writes = tuple(
        (target, Node(Contiguous(), [value], value.site))
        for target, value in graph.writes
        if target.size != 0 and value is not target
    )
    return Graph(graph.inputs, graph.outputs, writes, graph.effects)
