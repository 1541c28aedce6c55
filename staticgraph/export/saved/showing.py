"""`python -m staticgraph show`: a saved schedule as text, or in Graphviz's DOT language."""

from __future__ import annotations

from staticgraph.export.frozen import Frozen
from staticgraph.ir import describe
from staticgraph.ir.printing import format_bytes, node_names
from staticgraph.ir.sources import Constant, Input
from staticgraph.tools.computational_graph import quoted


def as_text(model: Frozen) -> str:
    stored = format_bytes(sum(array.nbytes for array in model.weights.values()))
    takes, returns = (", ".join(map(describe, x)) for x in (model.arguments, model.graph.outputs))
    return f"({takes}) -> ({returns}), {len(model.weights)} stored arrays, {stored}\n{model.graph}"


def as_dot(model: Frozen) -> str:
    graph, names = model.graph, node_names(model.graph)
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    lines = []
    for node, number in numbers.items():
        is_named = isinstance(node.op, Input | Constant)
        label = quoted(f"{names[node] if is_named else node.op.name}\n{describe(node)}")
        shape = "note" if node in model.weights else "ellipse" if is_named else "box"
        border = 2 if node in graph.outputs else 1
        lines.append(f"{number} [label={label},shape={shape},peripheries={border}];")
        lines += [f"{numbers[source]} -> {number};" for source in node.inputs]
    lines += [f"{numbers[new]} -> {numbers[old]} [style=dashed];" for old, new in graph.writes]
    return "digraph schedule {\n" + "".join(f"  {line}\n" for line in lines) + "}"
