"""A graph in primitives alone."""

from __future__ import annotations

from collections.abc import Iterable

from staticgraph.errors import Site
from staticgraph.ir import Composite, Graph, Kind, Node, ops
from staticgraph.ir.composite import expansion


def primitives_of(graph: Graph) -> Graph:
    """Return `graph` with each composite replaced by what it stands for."""
    checks: list[Node] = []

    def copy(part: Graph, inputs: Iterable[Node], site: Site | None) -> dict[Node, Node]:
        made = dict(zip(part.inputs, inputs, strict=True))
        for node in part.nodes:
            if node in made:
                continue
            operands = [made[source] for source in node.inputs]
            if isinstance(node.op, Composite):
                inner = expansion(node.op, *[x.spec for x in operands])
                result = copy(inner, operands, node.site or site)[inner.outputs[0]]
                made[node] = ops.reshape(result, node.shape)  # Symbols may spell it otherwise.
            else:
                made[node] = Node(node.op, operands, node.site or site, node.spec)
                if node.op.kind is Kind.CHECK:
                    checks.append(made[node])
        return made

    flat = graph.with_roots(copy(graph, graph.inputs, None).__getitem__)
    return Graph(flat.inputs, flat.outputs, flat.writes, tuple(checks))
