"""Puts checks, contractions and reductions into the forms that kernels take."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous, Guard, PartialReduction
from staticgraph.compiler.passes.rewriting import Rules, rewrite
from staticgraph.ir import ops
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import CheckRange
from staticgraph.ir.movement import Transpose
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Contract, Reduction

_CHUNK_ELEMENTS = 8192
_SHARED_USES = 4
_WORK_PER_PIECE = 100_000
_LARGE_WEIGHT = 1 << 18


def guard_checks(graph: Graph) -> Graph:
    """Take range checks out of the data flow, as guards that run before anything is written."""
    checks = [node for node in graph.nodes if isinstance(node.op, CheckRange)]
    guards = []
    for check in checks:
        (indices,), limits = check.inputs, np.iinfo(check.dtype)
        low, last = check.op.low, check.op.high - 1  # type: ignore[attr-defined]
        if low > min(last, limits.max) or last < limits.min:
            outside = ops.equal(indices, indices)
        else:
            below = ops.less(indices, max(low, limits.min))
            outside = ops.bitwise_or(below, ops.less(min(last, limits.max), indices))
        guards.append(Node(Guard(), [ops.max(outside, keepdims=True)], check.site))
    guarded = Graph(graph.inputs, graph.outputs, graph.writes, (*graph.effects, *guards))
    return rewrite(guarded, {}, {check: check.inputs[0] for check in checks}) if checks else graph


def unused_letter(op: Contract) -> str:
    """Return a name for one more axis of a contraction."""
    return chr(max(map(ord, op.left + op.right + "#")) + 1)


def _letters(node: Node) -> tuple[Contract, dict[str, int]]:
    op, (a, b) = node.op, node.inputs
    assert isinstance(op, Contract)
    return op, dict(zip(op.left + op.right, a.shape + b.shape, strict=True))


def multiply_thin_products(node: Node) -> Node | None:
    """A product with one row, one column or nothing to sum reuses no operand: it needs no tile."""
    op, sizes = _letters(node)
    wide = [axis for axis in sizes if sizes[axis] > 1]
    rows, columns, depth = (
        [axis for axis in wide if axis not in lacking] for lacking in (op.right, op.left, op.result)
    )
    if rows and columns and depth and node.dtype.kind == "f":
        return None
    a, b = node.inputs
    larger = op.left if a.size >= b.size else op.right
    order = [axis for axis in op.result if axis not in larger] + list(larger)
    if not depth or node.size > max(a.size, b.size) / math.prod(sizes[axis] for axis in depth):
        order = list(op.result) + [axis for axis in larger if axis not in op.result]

    def spread(x: Node, letters: str) -> Node:
        turned = ops.transpose(x, [letters.index(axis) for axis in order if axis in letters])
        return ops.reshape(turned, [sizes[axis] if axis in letters else 1 for axis in order])

    summed = [i for i, axis in enumerate(order) if axis not in op.result]
    total = ops.sum(spread(a, op.left) * spread(b, op.right), summed, keepdims=True)
    turned = ops.transpose(total, [*map(order.index, op.result), *summed])
    return ops.reshape(turned, node.shape)


def end_on_a_column(node: Node) -> Node | None:
    """Kernels vectorise along the last axis: one operand is constant there, and it is not tiny."""
    op, sizes = _letters(node)
    wide = [axis for axis in op.result if sizes[axis] > 1]
    free = [axis for axis in wide if axis not in op.left or axis not in op.right]
    last, longest = free[-1], max(free, key=sizes.__getitem__)
    if sizes[last] <= 4 and sizes[longest] >= 16 and len(free) == 2:
        last = longest
    if last == wide[-1]:
        return None
    result = op.result.replace(last, "") + last
    inner = Node(Contract(op.left, op.right, result), node.inputs)
    return Node(Transpose(tuple(map(result.index, op.result))), [inner])


def share_transposed_operands(graph: Graph) -> dict[Node, Node]:
    """Transpose once an operand that many products, such as an RNN's steps, would each pack."""
    uses: dict[tuple[Node, int], list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Contract):
            op, sizes = _letters(node)
            column = [axis for axis in op.result if sizes[axis] > 1][-1]
            side = int(column in op.right)
            axis = (op.left, op.right)[side].index(column)
            if math.prod(node.inputs[side].shape[axis + 1 :]) > 1:
                uses[node.inputs[side], axis].append((node, side))
    replacements = {}
    for (operand, axis), products in uses.items():
        if len(products) < _SHARED_USES:
            continue
        order = [*(i for i in range(operand.ndim) if i != axis), axis]
        turned = Contiguous()(ops.transpose(operand, order))
        for node, side in products:
            op, inputs = _letters(node)[0], list(node.inputs)
            letters = [op.left, op.right]
            letters[side], inputs[side] = "".join(letters[side][i] for i in order), turned
            replacements[node] = Node(Contract(letters[0], letters[1], op.result), inputs)
    return replacements


def split_long_sums(graph: Graph, threads: int) -> dict[Node, Node]:
    """Give each thread its own stretch of a contraction's sum, and add up their results.

    A thread then reads only the rows that it writes, and a small result keeps any team busy.
    """
    replacements = {}
    for node in graph.nodes:
        if not isinstance(node.op, Contract) or node.dtype.kind != "f":
            continue
        op, sizes = _letters(node)
        depth = math.prod(size for axis, size in sizes.items() if axis not in op.result)
        batch = set(op.left) & set(op.right) & set(op.result)
        operands = sorted(
            zip(node.inputs, (op.left, op.right), strict=True), key=lambda p: p[0].size
        )
        other, lead = (
            next((axis for axis in letters if sizes[axis] > 1 and axis not in batch), "")
            for _, letters in operands
        )
        smaller, larger = (x.size for x, _ in operands)
        if not lead or lead in op.result or depth < 256:
            continue
        # Either examples lead in both operands, or the sum runs down the rows of a large weight.
        if lead == other:
            room = smaller // node.size + 1
        else:
            room = larger // (4 * node.size) if larger >= _LARGE_WEIGHT else 1
        pieces = min(threads, sizes[lead], room, node.size * depth // _WORK_PER_PIECE)
        # Fewer pieces than threads would have to be cut another way too.
        if pieces > 1 and (lead == other or pieces == threads):
            replacements[node] = _in_pieces(node, lead, pieces)
    return replacements


def _in_pieces(node: Node, axis: str, pieces: int) -> Node:
    op, sizes = _letters(node)
    piece, even = unused_letter(op), sizes[axis] - sizes[axis] % pieces
    heads, tails = [], []
    for x, letters in zip(node.inputs, (op.left, op.right), strict=True):
        at = letters.index(axis)
        split = (*x.shape[:at], pieces, even // pieces, *x.shape[at + 1 :])
        heads.append(ops.reshape(ops.slice_axis(x, at, 0, even), split))
        tails.append(ops.slice_axis(x, at, even, None))
    left, right = (letters.replace(axis, piece + axis) for letters in (op.left, op.right))
    total = ops.sum(Node(Contract(left, right, piece + op.result), heads), 0)
    return total if even == sizes[axis] else total + Node(op, tails)


def reduce_in_chunks(node: Node) -> Node | None:
    """Reduce a long leading axis in pieces, which threads can share and caches can hold."""
    op, (x,) = node.op, node.inputs
    if not isinstance(op, Reduction) or x.size < 2 * _CHUNK_ELEMENTS:
        return None
    axes = tuple(axis for axis in op.axes if x.shape[axis] > 1)
    rows_before = math.prod(x.shape[: axes[0]])
    length, count = x.shape[axes[0]], x.size // node.size
    if rows_before >= 8 or count < 128 or (rows_before > 1 and count < 8 * _CHUNK_ELEMENTS):
        return None
    wanted = math.ceil(max(32, _CHUNK_ELEMENTS * rows_before / node.size) * length / count)
    chunk = next((size for size in range(wanted, 2 * wanted) if length % size == 0), wanted)
    if chunk >= length:
        return None
    if chunk == 1:
        return type(op)(axes[:1])(type(op)(axes[1:])(x))
    return type(op)(axes[:1])(PartialReduction(type(op)(axes), chunk)(x))


KERNEL_FORMS: Rules = {
    Kind.CONTRACTION: (multiply_thin_products, end_on_a_column),
    Kind.REDUCTION: (reduce_in_chunks,),
}
