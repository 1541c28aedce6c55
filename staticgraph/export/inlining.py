"""A graph in primitives alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from staticgraph.errors import Site
from staticgraph.ir import Composite, Graph, Kind, Node, ops
from staticgraph.ir.body import Body
from staticgraph.ir.composite import expansion
from staticgraph.ir.loops import without_dead_results
from staticgraph.ir.scan import Scan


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
            elif isinstance(node.op, Scan):
                body = Body.of(primitives_of(node.op.graph(operands)))
                made[node] = Node(replace(node.op, body=body), operands, node.site or site)
                checks.extend([made[node]] * bool(body.effects))
            else:
                made[node] = Node(node.op, operands, node.site or site, node.spec)
                if node.op.kind is Kind.CHECK:
                    checks.append(made[node])
        return made

    flat = graph.with_roots(copy(graph, graph.inputs, None).__getitem__)
    return without_dead_results(Graph(flat.inputs, flat.outputs, flat.writes, tuple(checks)))
