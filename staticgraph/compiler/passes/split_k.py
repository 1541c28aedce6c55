"""Cuts long sums into pieces that threads can share, and adds up the pieces afterwards."""

from __future__ import annotations

import math

from staticgraph.compiler.passes.internal_ops import PartialReduction
from staticgraph.compiler.passes.legalize import contraction_of, is_thin
from staticgraph.ir import ops
from staticgraph.ir.boxes import spaced, whole_box
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Slice, Window
from staticgraph.ir.reductions import Contract, Reduction
from staticgraph.ir.sizes import is_symbolic, typical

_CHUNK_ELEMENTS = 8192
_WORK_PER_PIECE = 100_000
_RESULT_PER_THREAD = 2048
_LARGE_WEIGHT = 1 << 18


def split_k(graph: Graph, threads: int) -> dict[Node, Node]:
    """Give each thread its own stretch of a contraction's sum, and add up their results.

    A thread then reads only the rows that it writes, and a small result keeps any team busy.
    """
    replacements = {}
    for node in graph.nodes:
        if not isinstance(node.op, Contract) or node.dtype.kind != "f":
            continue
        if isinstance(node.inputs[0].op, Window) and is_thin(node):
            continue  # It becomes a reduction, whose chunks fit a cache.
        op, sizes = contraction_of(node)
        depth = typical(math.prod(size for axis, size in sizes.items() if axis not in op.result))
        batch = set(op.left) & set(op.right) & set(op.result)
        operands = sorted(
            zip(node.inputs, (op.left, op.right), strict=True), key=lambda p: typical(p[0].size)
        )
        other, lead = (
            next((axis for axis in letters if sizes[axis] != 1 and axis not in batch), "")
            for _, letters in operands
        )
        smaller, larger, size = (typical(x.size) for x in (*(x for x, _ in operands), node))
        if not lead or lead in op.result or depth < 256:
            continue
        # Either examples lead in both operands, or the sum runs down the rows of a large weight.
        if lead == other:
            room = smaller // size + 1
        elif isinstance(operands[1][0].op, Window):
            continue  # One image's channels only seem to lead: in memory they come last.
        else:
            room = larger // (4 * size) if larger >= _LARGE_WEIGHT else 1
        pieces = min(threads, typical(sizes[lead]), room, size * depth // _WORK_PER_PIECE)
        # A symbolic axis needs a second kernel for its tail, which only a small result is worth.
        if is_symbolic(sizes[lead]) and size >= pieces * _RESULT_PER_THREAD:
            continue
        # Fewer pieces than threads would have to be cut another way too.
        if pieces > 1 and (lead == other or pieces == threads):
            replacements[node] = _in_pieces(node, lead, pieces)
    return replacements


def _in_pieces(node: Node, axis: str, pieces: int) -> Node:
    op, sizes = contraction_of(node)
    piece, (each, rest) = op.unused_letter, divmod(sizes[axis], pieces)
    heads, tails = [], []
    for x, letters in zip(node.inputs, (op.left, op.right), strict=True):
        at, whole = letters.index(axis), whole_box(x.shape)
        head, tail = (
            Slice((*whole[:at], indices, *whole[at + 1 :]))(x)
            for indices in (spaced(0, pieces * each), spaced(pieces * each, rest))
        )
        heads.append(ops.reshape(head, (*x.shape[:at], pieces, each, *x.shape[at + 1 :])))
        tails.append(tail)
    left, right = (letters.replace(axis, piece + axis) for letters in (op.left, op.right))
    total = ops.sum(Node(op.with_axes(left, right, piece + op.result), heads), 0)
    return total if rest == 0 else total + Node(op, tails)


def split_reductions(graph: Graph, threads: int) -> dict[Node, Node]:
    """Cut further the sums whose chunks, such as examples, are fewer than the threads."""
    replacements = {}
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, Reduction) or any(map(is_symbolic, node.inputs[0].shape)):
            continue
        (x,), axes = node.inputs, tuple(i for i in op.axes if node.inputs[0].shape[i] != 1)
        rows, length = math.prod(x.shape[: axes[0]]), x.shape[axes[0]]
        pieces = min(-(-threads // rows), length, x.size // (rows * _CHUNK_ELEMENTS))
        if rows > 1 and 2 * rows <= threads and pieces > 1 and len(axes) > 1:
            wanted = length // pieces
            chunk = next((n for n in range(wanted, wanted // 2, -1) if length % n == 0), wanted)
            first = PartialReduction(type(op)(axes), chunk) if chunk > 1 else type(op)(axes[1:])
            part = first(x)
            replacements[node] = type(op)(axes[:1])(part)
    return replacements


def reduce_in_chunks(node: Node) -> Node | None:
    """Reduce a long leading axis in pieces, which threads can share and caches can hold."""
    op, (x,) = node.op, node.inputs
    if not isinstance(op, Reduction) or typical(x.size) < 2 * _CHUNK_ELEMENTS:
        return None
    axes = tuple(axis for axis in op.axes if x.shape[axis] != 1)
    rows_before, size = typical(math.prod(x.shape[: axes[0]])), typical(node.size)
    length, count = typical(x.shape[axes[0]]), max(typical(x.size) // size, 1)
    if rows_before >= 8 or count < 128 or (rows_before > 1 and count < 8 * _CHUNK_ELEMENTS):
        return None
    wanted = math.ceil(max(32, _CHUNK_ELEMENTS * rows_before / size) * length / count)
    even = (n for n in range(wanted, 2 * wanted) if x.shape[axes[0]] % n == 0)
    chunk = next(even, 1 << (wanted - 1).bit_length() if is_symbolic(x.shape[axes[0]]) else wanted)
    if chunk >= length:
        return None
    if chunk == 1 or any(is_symbolic(x.shape[axis]) for axis in axes[1:]):
        return type(op)(axes[:1])(type(op)(axes[1:])(x))
    return type(op)(axes[:1])(PartialReduction(type(op)(axes), chunk)(x))
