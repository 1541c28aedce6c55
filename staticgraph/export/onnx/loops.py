"""A scan as ONNX's `Scan`. Its body reads whole operands and literals from the graph around it."""

from __future__ import annotations

from typing import Any

from staticgraph.export.onnx.builder import Builder, Step, Subgraph, translates
from staticgraph.ir import Node, Spec
from staticgraph.ir.loops import Loop
from staticgraph.ir.scan import Result, Scan
from staticgraph.ir.spec import INDEX


@translates(Scan)
def _scan(b: Builder, node: Any, *operands: str) -> str:
    loop, name = Loop.of(node.op, node.inputs), b.names.numbered("Scan")
    graph, first = loop.graph(), len(b.steps)
    given = dict(zip(graph.inputs, operands, strict=True))
    inner = {x: b.names.numbered("step_input") for x in (*loop.carried, *loop.sliced)}
    b.values.update(given | inner)
    b.run(graph)
    # What depends on no step stays outside, as sizes do that later steps will ask for again.
    made, varying, steps = b.steps[first:], set(inner.values()), []
    del b.steps[first:]
    for step in made:
        if step.is_random or not varying.isdisjoint(step.reads):
            varying.update(step.outputs)
            steps.append(step)
        else:
            b.steps.append(step)
    outputs = [(b.names.numbered("step_output"), y) for y in graph.outputs]
    steps += [Step("Identity", (b.values[y],), (own,), {}) for own, y in outputs]
    inputs = [(inner[x], x.spec) for x in inner]
    outer = [given[x] for x in inner]
    if not loop.sliced:  # Its slices are what counts the steps.
        inputs.append((b.names.numbered("step_input"), Spec((), INDEX)))
        outer.append(b.ramp(loop.length))
    body = Subgraph(
        inputs, [(own, y.spec) for own, y in outputs], steps, len(loop.carried), loop.reverse
    )
    b.results[name] = results = tuple([b.names.numbered(name + "_result") for _ in outputs])
    b.steps.append(Step("Scan", tuple(outer), results, {}, body=body))
    return name


@translates(Result)
def _result(b: Builder, node: Node, scan: str) -> str:
    return b.results[scan][node.op.index]  # type: ignore[attr-defined]
