"""Graphs as deterministic text."""

from __future__ import annotations

from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Op
from staticgraph.ir.scan import Scan
from staticgraph.ir.sources import Constant, Input
from staticgraph.ir.spec import describe


def node_names(graph: Graph) -> dict[Node, str]:
    """Name inputs by their labels, constants by their values and other nodes by number."""
    names = {}
    for index, node in enumerate(graph.inputs):
        names[node] = isinstance(node.op, Input) and node.op.label or f"in{index}"
    computed = 0
    for node in graph.nodes:
        if isinstance(node.op, Constant) and not node.shape:
            names[node] = str(node.op.value)
        elif node not in names:
            names[node] = f"v{computed}"
            computed += 1
    return names


def format_op(op: Op) -> str:
    if isinstance(op, Constant):
        return f"constant[{op.value}]"
    shown = [(k, v) for k, v in vars(op).items() if k != "precision" or v != "float32"]
    settings = ", ".join(f"{key}={value}" for key, value in shown)
    return f"{op.name}[{settings}]" if settings else op.name


def format_graph(graph: Graph) -> str:
    names = node_names(graph)
    lines = [f"graph({', '.join(f'{names[node]}: {describe(node)}' for node in graph.inputs)})"]
    for node in graph.nodes:
        if isinstance(node.op, Input) or (isinstance(node.op, Constant) and not node.shape):
            continue
        call = f"{format_op(node.op)}({', '.join(names[source] for source in node.inputs)})"
        lines.append(f"  {names[node]}: {describe(node)} = {call}    {node.site or ''}".rstrip())
        if isinstance(node.op, Scan):
            lines += [f"    {line}" for line in str(node.op.graph(node.inputs)).splitlines()]
    lines += [f"  {names[target]} <- {names[value]}" for target, value in graph.writes]
    lines.append(f"  return {', '.join(names[node] for node in graph.outputs)}".rstrip())
    return "\n".join(lines)


def format_bytes(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"
