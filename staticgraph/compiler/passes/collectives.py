"""Keeps collectives in the program's order, and starts each as early as that allows."""

from __future__ import annotations

from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.compiler.schedule.steps import Reference, Step
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph_kernels.description import Allreduce, Guard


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


def may_stop_after_communicating(steps: list[Step]) -> bool:
    """Tell whether a run could be refused when it can no longer be repeated."""
    communicated = False
    for step in steps:
        kind = step.work.op.kind if isinstance(step.work, Reference) else None
        if isinstance(step.work, Allreduce) or kind is Kind.COLLECTIVE:
            communicated = True
        elif communicated and (kind is not None or isinstance(step.work, Guard)):
            return True
    return False


def final_error(refusal: Exception) -> BaseException:
    """Return what eager mode would have raised, for a run that cannot be repeated to find out."""
    return refusal.__cause__ or IndexError(str(refusal))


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
