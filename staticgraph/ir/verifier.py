"""Checks that a graph is well formed."""

from __future__ import annotations

from staticgraph.ir.graph import Graph
from staticgraph.ir.sources import Input


class MalformedGraph(ValueError):
    """A graph breaks a rule of the IR."""


def verify(graph: Graph) -> None:
    """Raise `MalformedGraph` unless every node has the type that its operation gives it."""
    declared = set(graph.inputs)
    if len(declared) != len(graph.inputs):
        raise MalformedGraph("an input is listed twice")
    for node in graph.nodes:
        if isinstance(node.op, Input) != (node in declared):
            raise MalformedGraph(f"{node!r} does not agree with the list of inputs")
        try:
            spec = node.op.infer(*node.inputs)
        except Exception as error:
            raise MalformedGraph(f"{node!r} cannot take {list(node.inputs)}: {error}") from error
        if spec != node.spec:
            raise MalformedGraph(f"{node!r} should be {spec}")
    if len({target for target, _ in graph.writes}) != len(graph.writes):
        raise MalformedGraph("an input is overwritten twice")
    for target, value in graph.writes:
        if target not in declared or target.spec != value.spec:
            raise MalformedGraph(f"{value!r} cannot overwrite {target!r}")
