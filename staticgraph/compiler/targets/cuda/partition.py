"""Divides a graph between the host, which keeps hyperparameters and counters, and a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from staticgraph.compiler.passes.collectives import chain_collectives
from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.op import Kind
from staticgraph.ir.sizes import typical
from staticgraph.ir.sources import Input


class Split(NamedTuple):
    """Arguments are numbered as `Executable.run` takes them: the inputs, then the outputs."""

    host: Graph
    """Runs first. Its outputs are its arguments, what it sends, then the old values of `undone`."""
    host_arguments: list[int]
    device: Graph
    """Its inputs end with the values that are sent, and its outputs with those for `fetched`."""
    device_inputs: list[int]
    device_outputs: list[int]
    undone: list[int]
    """What the host overwrites, and must put back if the device then refuses the run."""
    fetched: list[int]
    """Host arrays that are overwritten with values from the device."""


def split_graph(graph: Graph, on_device: Sequence[bool]) -> Split:
    """Leave on the host what it can compute alone, unless that would make more to send."""
    graph = rewrite(chain_collectives(graph), {})  # Each parameter's rule derives the same numbers.
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    resident: set[Node] = set()  # What eager mode would leave on the host.
    fed: set[Node] = set()  # What depends on an input.
    local: set[Node] = set()
    for node in graph.nodes:
        if node in numbers or not fed.isdisjoint(node.inputs):
            fed.add(node)
        if node.op.kind is Kind.SOURCE:
            if not (on_device[numbers[node]] if node in numbers else node.shape):
                resident.add(node)
                local.add(node)
        elif resident.issuperset(node.inputs):
            resident.add(node)
            grows = typical(node.size) > max(typical(x.size) for x in node.inputs)
            grows &= node.op.kind is not Kind.RESULT  # It lies where its call runs.
            if local.issuperset(node.inputs) and not grows and node.op.kind is not Kind.LOOP:
                local.add(node)
    returned = {node for node in graph.outputs if node in resident and node in fed}

    host_targets = [(t, v) for t, v in graph.writes if t in resident]
    host_writes = [(t, v) for t, v in host_targets if v in resident]
    fetches = [(t, v) for t, v in host_targets if v not in resident]
    on_gpu = Graph(
        tuple(node for node in graph.inputs if node not in resident),
        (*(node for node in graph.outputs if node not in returned), *(v for _, v in fetches)),
        tuple((t, v) for t, v in graph.writes if t not in resident),
        tuple(node for node in graph.effects if node not in resident),
    )
    far = [node for node in ancestry(on_gpu.roots) if node not in local]
    used = [*on_gpu.roots, *(source for node in far for source in node.inputs)]
    sent = {x: Node(Input(x.spec, "host")) for x in dict.fromkeys(used) if x in local and x in fed}

    copies = dict(sent)
    for node in far:
        if any(source in copies for source in node.inputs):
            sources = [copies.get(source, source) for source in node.inputs]
            copies[node] = Node(node.op, sources, node.site, node.spec)
    on_gpu = on_gpu.with_roots(lambda node: copies.get(node, node))

    host_inputs = [node for node in graph.inputs if node in resident]
    outputs = list(enumerate(graph.outputs, len(graph.inputs)))
    return Split(
        Graph(
            tuple(host_inputs),
            (*(x for x in graph.outputs if x in returned), *sent, *(t for t, _ in host_writes)),
            tuple(host_writes),
            tuple(node for node in graph.effects if node in resident),
        ),
        [*map(numbers.__getitem__, host_inputs), *(n for n, x in outputs if x in returned)],
        Graph((*on_gpu.inputs, *sent.values()), on_gpu.outputs, on_gpu.writes, on_gpu.effects),
        [numbers[node] for node in on_gpu.inputs],
        [number for number, node in outputs if node not in returned],
        [numbers[target] for target, _ in host_writes],
        [numbers[target] for target, _ in fetches],
    )
