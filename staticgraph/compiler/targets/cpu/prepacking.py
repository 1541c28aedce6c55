"""Packs once, before a loop, the weights that each of its steps would pack."""

from __future__ import annotations

import math

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.legalize import (
    contraction_of,
    end_on_a_column,
    multiply_thin_products,
)
from staticgraph.compiler.passes.rewriting import rewrite
from staticgraph.ir import ops
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.loops import Loop, bound, with_invariants_outside, with_loops_changed
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract
from staticgraph.ir.sizes import is_symbolic, typical

_FEW_ROWS = 32
_SMALL_BYTES = 32 << 10  # A weight that stays in the L1 cache can be read in any order.


def pack_before_loops(graph: Graph, vector_bytes: int) -> Graph:
    def change(node: Node, loop: Loop) -> tuple[list[Node], list[Node]]:
        step = pack_before_loops(loop.graph(), vector_bytes)
        loop = loop.with_graph(step := rewrite(step, {Kind.CONTRACTION: (_oriented,)}))
        fixed = loop.depending_on(loop.whole) - loop.depending_on([*loop.carried, *loop.sliced])
        products = [x for x in step.nodes if isinstance(x.op, Contract) and _is_tiled(x)]
        packed = {x: new for x in products if (new := _packed(x, fixed, vector_bytes))}
        return bound(with_invariants_outside(loop.with_graph(rewrite(step, {}, packed))))

    return with_loops_changed(graph, change)


def _is_tiled(product: Node) -> bool:
    return multiply_thin_products(product) is None


def _oriented(product: Node) -> Node | None:
    return end_on_a_column(product) if _is_tiled(product) else None


def _packed(product: Node, fixed: set[Node], vector_bytes: int) -> Node | None:
    """Return the product on a weight whose columns come last. Few rows get them in panels."""
    op, sizes = contraction_of(product)
    column = [axis for axis in op.result if sizes[axis] != 1][-1]
    side = int(column in op.right)
    weight, letters = product.inputs[side], (op.left, op.right)[side]
    if weight not in fixed:
        return None
    data, data_letters = product.inputs[1 - side], (op.right, op.left)[side]
    others, width = letters.replace(column, ""), sizes[column]
    turned = ops.transpose(weight, map(letters.index, others + column))
    is_large = not is_symbolic(weight.size) and weight.spec.nbytes > _SMALL_BYTES
    rows = typical(product.size) // typical(width)
    if not is_large or rows > _FEW_ROWS or column != op.result[-1]:
        if math.prod(weight.shape[letters.index(column) + 1 :]) == 1:
            return None
        return op.with_axes(data_letters, others + column, op.result)(data, Contiguous()(turned))
    # A tile of very few rows needs more vectors, to keep enough multiplications in flight.
    panel = vector_bytes // weight.dtype.itemsize * (3 if rows < 4 else 2)
    count, axis, rank = -(-width // panel), op.unused_letter, len(others)
    padded = ops.pad(turned, [(0, count * panel - width)])
    panels = ops.reshape(padded, (*turned.shape[:-1], count, panel))
    panels = Contiguous()(ops.transpose(panels, [rank, *range(rank), rank + 1]))
    wide = op.with_axes(data_letters, axis + others + column, op.result[:-1] + axis + column)
    result = ops.reshape(wide(data, panels), (*product.shape[:-1], count * panel))
    return ops.slice_axis(result, -1, 0, width)
