"""Runs a graph with each operation's reference: the fallback, and the oracle for kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind, assign_now, evaluate, suspended
from staticgraph.support.arrays import Array, array_module


def interpret(
    graph: Graph, inputs: Sequence[Array], observe: Callable[[Node, Array], None] | None = None
) -> list[Array]:
    """Return the outputs as new C-contiguous arrays, and apply the writes to `inputs`."""
    xp = array_module(*inputs)
    like = [array for array in inputs if array_module(array) is xp][:1]
    if xp is not np and like[0].device != xp.cuda.Device():
        with like[0].device:
            return interpret(graph, inputs, observe)
    values = dict(zip(graph.inputs, inputs, strict=True))
    uses = Counter([*graph.roots, *graph.inputs])
    uses.update(source for node in graph.nodes for source in node.inputs)
    with suspended():
        for node in graph.nodes:
            if node in values:
                continue
            # Scalars stay on the host, where CuPy takes them as kernel arguments.
            operands = [values[source] for source in node.inputs] or (like if node.shape else [])
            values[node] = evaluate(node.op, _on_one_device(node, operands))
            if observe:
                observe(node, values[node])
            for source in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
    outputs = [values[node].copy(order="C") for node in graph.outputs]
    # A new value may be a view of an input that an earlier write changes.
    updates = [(values[target], values[value].copy()) for target, value in graph.writes]
    try:
        for target, value in updates:
            assign_now(target, value)
    except KeyboardInterrupt:  # The writes are all or none.
        for target, value in updates:
            assign_now(target, value)
        raise
    return outputs


def _on_one_device(node: Node, operands: list[Array]) -> list[Array]:
    if not node.inputs or node.op.kind is Kind.RESULT:
        return operands
    xp = array_module(*operands)
    return [xp.asarray(operand) for operand in operands]
