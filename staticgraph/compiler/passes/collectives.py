"""Keeps collectives in the program's order, and starts each as early as that allows."""

from __future__ import annotations

from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind


def collectives_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op.kind is Kind.COLLECTIVE]


def chain_collectives(graph: Graph) -> Graph:
    """Give each the one before as an operand, so that no pass can swap or merge two."""
    found = collectives_of(graph)
    if not found:
        return graph
    pairs = zip(found, found[1:], strict=False)
    chained = {node: Node(node.op, (*node.inputs[:2], last), node.site) for last, node in pairs}
    kept = Graph(graph.inputs, graph.outputs, graph.writes, (*graph.effects, found[-1]))
    return rewrite(kept, {}, chained)


def with_early_collectives(graph: Graph) -> list[Node]:
    """Return the nodes, with each collective and its packing moved up to their last operand."""
    stack = collectives_of(graph)
    moved = set(stack)
    while stack:
        for source in stack.pop().inputs:
            packs = source.op.kind in (Kind.ASSEMBLY, Kind.VIEW, Kind.SOURCE) or (
                source.op.kind is Kind.ELEMENTWISE and len(source.inputs) == 1
            )
            if packs and source not in moved:
                moved.add(source)
                stack.append(source)
    if not moved:
        return graph.nodes
    ready: dict[Node, int] = {}
    for node in graph.nodes:
        earliest = max([ready[source] for source in node.inputs], default=-1)
        ready[node] = earliest if node in moved else node.serial
    return sorted(graph.nodes, key=ready.__getitem__)
