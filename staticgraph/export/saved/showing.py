"""`python -m staticgraph show`: a saved schedule as text, or in Graphviz's DOT language."""

from typing import Any

from staticgraph.export.frozen import Frozen
from staticgraph.ir import describe
from staticgraph.ir.printing import format_bytes, node_names
from staticgraph.ir.sources import Constant, Input
from staticgraph.support.dot import digraph


def as_text(model: Frozen) -> str:
    stored = format_bytes(sum(array.nbytes for array in model.weights.values()))
    takes, returns = (", ".join(map(describe, x)) for x in (model.arguments, model.graph.outputs))
    summary = f"({takes}) -> ({returns}){model.ranges()}"
    return f"{summary}, {len(model.weights)} stored arrays, {stored}\n{model.graph}"


def as_dot(model: Frozen) -> str:
    graph, names = model.graph, node_names(model.graph)
    nodes = {}
    for node in graph.nodes:
        is_named = isinstance(node.op, Input | Constant)
        label = f"{names[node] if is_named else node.op.name}\n{describe(node)}"
        shape = "note" if node in model.weights else "ellipse" if is_named else "box"
        nodes[node] = {"label": label, "shape": shape, "peripheries": 1 + (node in graph.outputs)}
    edges: list[Any] = [(source, node, {}) for node in graph.nodes for source in node.inputs]
    edges += [(new, old, {"style": "dashed"}) for old, new in graph.writes]
    return digraph("schedule", nodes, edges).rstrip()
