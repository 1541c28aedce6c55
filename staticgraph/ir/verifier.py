"""Checks that a graph is well formed."""

from __future__ import annotations

from staticgraph.ir.graph import Graph
from staticgraph.ir.scan import Result, Several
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
        if isinstance(node.op, Result) != any(isinstance(x.op, Several) for x in node.inputs):
            raise MalformedGraph(f"{node!r} takes a scan and is no result, or the reverse")
        if isinstance(node.op, Result) and node.op != Result.of(node.inputs[0], node.op.index):
            raise MalformedGraph(f"{node!r} is not of the type that its scan gives")
    if len({target for target, _ in graph.writes}) != len(graph.writes):
        raise MalformedGraph("an input is overwritten twice")
    for target, value in graph.writes:
        if target not in declared or target.spec != value.spec:
            raise MalformedGraph(f"{value!r} cannot overwrite {target!r}")
