"""Reverse-mode autodiff of a graph, for the bodies of loops. All else goes by the tape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.ir import ops
from staticgraph.ir.composite import Composite, expansion
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Op


def with_gradients_defined(graph: Graph) -> Graph:
    """Expand the composites that have no `vjp`, as the tape does."""

    def copy(part: Graph, inputs: Iterable[Node]) -> dict[Node, Node]:
        made = dict(zip(part.inputs, inputs, strict=True))
        for node in part.nodes:
            if node in made:
                continue
            op, operands = node.op, [made[source] for source in node.inputs]
            made[node] = Node(op, operands, node.site, node.spec)
            is_defined = not op.differentiable or type(op).vjp is not Op.vjp
            if isinstance(op, Composite) and not is_defined:
                inner = expansion(op, *[x.spec for x in operands])
                effects.extend([made[node]] * (node in lasting))
                made[node] = copy(inner, operands)[inner.outputs[0]]
            elif node in lasting:
                effects.append(made[node])
        return made

    lasting, effects = set(graph.effects), list[Node]()
    copies = copy(graph, graph.inputs)
    return Graph(graph.inputs, tuple([copies[y] for y in graph.outputs]), effects=(*effects,))


def needing_gradients(graph: Graph, inputs: Iterable[Node]) -> set[Node]:
    """Return the nodes that a gradient could flow through, on its way to one of `inputs`."""
    found = {node for node in inputs if node.dtype.kind == "f"}
    for node in graph.nodes:
        if node.op.differentiable and node.dtype.kind == "f" and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def gradients(graph: Graph, needing: set[Node], seeds: Mapping[int, Node]) -> dict[Node, Any]:
    """Return the gradient of each node that those of some outputs, by position, lead to."""
    found: dict[Node, Any] = {}

    def add(node: Node, gradient: Any) -> None:
        found[node] = found[node] + gradient if node in found else gradient

    for position, seed in seeds.items():
        if graph.outputs[position] in needing:
            add(graph.outputs[position], seed)
    for node in reversed(graph.nodes):
        for position, x in enumerate(node.inputs) if node in found else ():
            gx = node.op.vjp(position, found[node], node, *node.inputs) if x in needing else None
            if gx is not None:
                add(x, ops.sum_to(gx, x.shape))
    return found
