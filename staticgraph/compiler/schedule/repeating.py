"""Lowers a loop: its body is planned as a graph that overwrites its carries."""

from __future__ import annotations

from collections.abc import Callable

from staticgraph.compiler.schedule.statements import Statement, Statements
from staticgraph.compiler.schedule.steps import Buffer, ReferenceCall, Repeat, Step
from staticgraph.ir.families import Unsupported
from staticgraph.ir.graph import Graph
from staticgraph.ir.scan import Scan


def loop_step(
    statements: Statements,
    statement: Statement,
    plan: Callable[[Graph], tuple[list[Step], list[Buffer]]],
) -> Step:
    node = statement.value
    assert node is not None and isinstance(scan := node.op, Scan)
    body, carries, results = scan.graph(node.inputs), scan.carries, statements.results[node]
    writes = tuple(zip(body.inputs[:carries], body.outputs, strict=False))
    steps, arguments = plan(Graph(body.inputs, body.outputs[carries:], writes))
    if any(isinstance(step.work, ReferenceCall) for step in steps):
        raise Unsupported("a loop holds an operation that has no kernel")
    steps = [step._replace(site=step.site or node.site) for step in steps]
    operands = [statements.operand_layout(node, i) for i in range(carries, len(node.inputs))]
    layouts, moves = [*results[:carries], *operands, *results[carries:]], []
    for position, layout in enumerate(layouts):
        is_sliced = carries <= position < carries + scan.sliced or position >= len(node.inputs)
        start, stride = layout.offset, layout.strides[0] if is_sliced else 0
        if scan.reverse:
            start, stride = start + (scan.length - 1) * stride, -stride
        moves.append((start * layout.dtype.itemsize, stride * layout.dtype.itemsize))
    return Step(
        Repeat(scan.length, steps, arguments, moves),
        tuple([(layout.buffer, 0) for layout in layouts]),
        tuple(dict.fromkeys(layout.buffer for layout in results)),
        f"loop of {scan.length}",
        node.site,
    )
