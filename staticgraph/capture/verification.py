"""`STATICGRAPH_DEBUG=verify`: every schedule runs beside the interpreter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from staticgraph import compiler
from staticgraph.devices.device import CPU
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.op import Kind
from staticgraph.ir.printing import format_op, node_names
from staticgraph.ir.spec import describe
from staticgraph.support.arrays import Array, duplicate

_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-8}  # By item size, as a share of the largest element.


class VerificationError(AssertionError):
    """A schedule and the interpreter disagree."""


class Verified(compiler.Executable):
    """An executable that checks each of its runs."""

    def __init__(self, inner: compiler.Executable) -> None:
        super().__init__(inner.graph)
        self.inner = inner
        self.arena_bytes, self.code_bytes = inner.arena_bytes, inner.code_bytes

    def allocate(self, index: int) -> Array:
        return self.inner.allocate(index)

    def __str__(self) -> str:
        return str(self.inner)

    def run(self, *arrays: Array) -> None:
        graph = self.graph
        inputs, outputs = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
        before = list(map(duplicate, inputs))
        self.inner.run(*arrays)
        values = tuple([value for _, value in graph.writes])
        written = [inputs[graph.inputs.index(target)] for target, _ in graph.writes]
        roots = Graph(graph.inputs, graph.outputs + values)
        if (root := _first_difference(roots, before, [*outputs, *written])) is None:
            return
        # With every node an output, the first to differ shows, unless the fault needs fusion.
        computed = tuple([node for node in graph.nodes if node.op.kind is not Kind.SOURCE])
        probe = Graph(graph.inputs, computed)
        node = _first_difference(probe, before, compiler.compile_graph(probe, before)(before))
        node = root if node is None else node
        raise VerificationError(
            f"the schedule and the interpreter first differ at {node_names(graph)[node]}: "
            f"{describe(node)} = {format_op(node.op)}, from {node.site or 'an unknown line'}"
            f"\n{graph}"
        )


def _first_difference(graph: Graph, inputs: Sequence[Array], got: Sequence[Array]) -> Node | None:
    with np.errstate(all="ignore"):
        results = zip(graph.outputs, interpret(graph, inputs), got, strict=True)
        return next((node for node, a, b in results if not _agree(CPU.send(a), CPU.send(b))), None)


def _agree(expected: Array, got: Array) -> bool:
    if expected.dtype.kind != "f":
        return bool((expected == got).all())
    tolerance = _TOLERANCES[expected.dtype.itemsize]
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(got, expected, 0, tolerance * max(scale, tolerance), equal_nan=True)
