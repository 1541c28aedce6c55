"""Lays out a weight that never changes as its product's tiles will read it."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.compiler.passes.internal_ops import MixedContract, PackedContract, RoundedContract
from staticgraph.compiler.passes.legalize import contraction_of
from staticgraph.compiler.passes.simplify import squeezed
from staticgraph.compiler.passes.weights import Weights
from staticgraph.compiler.schedule.materialize import code
from staticgraph.compiler.schedule.steps import Buffer, Layout
from staticgraph.compiler.schedule.strides import viewed
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract
from staticgraph.ir.sizes import is_symbolic, typical
from staticgraph.ir.strides import contiguous_strides
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.tiling import panel_width

_CACHES_FULL = 2
_PACKABLE = (Contract, MixedContract, RoundedContract)


def pack_for_single_rows(graph: Graph, weights: Weights, cpu: Cpu) -> dict[Node, Node]:
    """Give matrix-vector products a tile of one row, which needs no sums across lanes.

    Weights that come from memory are left to reductions, which read several streams at once.
    In 8 bits, though, it is the arithmetic that takes the time.
    """
    is_far = sum(array.nbytes for array in weights.arrays.values()) > _CACHES_FULL * cpu.l2_bytes
    if is_far and weights.storage.itemsize > 1:
        return {}
    fewest = 2 * cpu.lanes(4)
    products = [
        x
        for x in graph.nodes
        if len(shape := squeezed(x.shape)) == 1 and not is_symbolic(shape[0]) and shape[0] >= fewest
    ]
    return _packed(products, graph, weights, cpu)


def pack_weights(graph: Graph, weights: Weights, cpu: Cpu) -> dict[Node, Node]:
    return _packed(graph.nodes, graph, weights, cpu)


def _packed(nodes: list[Node], graph: Graph, weights: Weights, cpu: Cpu) -> dict[Node, Node]:
    constants, replacements = weights.constants(graph), {}
    packed: dict[tuple[Node, tuple[int, ...]], Node] = {}
    for node in nodes:
        if type(node.op) not in _PACKABLE or node.dtype.kind != "f":
            continue
        op, sizes = contraction_of(node)
        column = [axis for axis in op.result if sizes[axis] != 1][-1]
        side = int(column in op.right)
        weight, data = node.inputs[side], node.inputs[1 - side]
        letters, data_letters = (op.left, op.right)[side], (op.right, op.left)[side]
        if isinstance(weight.op, Cast) and weight.inputs[0] in weights.made:
            weight = weight.inputs[0]  # Tiles widen it as they go.
        elif weight not in constants:
            continue
        others = letters.replace(column, "")
        wide = [axis for axis in others if sizes[axis] != 1]
        if not wide or column in data_letters or any(axis in op.result for axis in wide):
            continue
        # Both operands are then read front to back.
        steps = dict(zip(data_letters, _layout(data).strides, strict=True))
        order = "".join(sorted(others, key=lambda axis: -abs(typical(steps.get(axis, 0))))) + column
        key = weight, tuple(map(letters.index, order))
        if key not in packed:
            rows = typical(node.size) // sizes[column]
            width = panel_width(rows, sizes[column], code(node.dtype), cpu)
            panels = _in_panels(weights.value(weight).transpose(key[1]), width)
            packed[key] = weights.add(panels, weight)
        panel_op = PackedContract(data_letters, order, op.result, columns=sizes[column])
        replacements[node] = Node(panel_op, [data, packed[key]], node.site)
    return replacements


def _layout(x: Node) -> Layout:
    """Return the likely strides of a value."""
    seen = viewed(x, _layout(x.inputs[0])) if x.op.kind is Kind.VIEW else None
    return seen or Layout(Buffer(x.spec), x.shape, contiguous_strides(x.shape), 0)


def _in_panels(weight: np.ndarray, width: int) -> np.ndarray:
    *summed, columns = weight.shape
    count = math.ceil(columns / width)
    padded = np.pad(weight, [(0, 0)] * len(summed) + [(0, count * width - columns)])
    return np.moveaxis(padded.reshape(*summed, count, width), -2, 0)
