"""The sizes for which a symbolic graph is well formed. `infer` checks only one example."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from staticgraph.functions.math.linalg import Fourier
from staticgraph.ir import Graph, Node, Shape
from staticgraph.ir.boxes import Box, length
from staticgraph.ir.indexed import CheckRange, ScatterAdd, Take
from staticgraph.ir.movement import Assemble, Reshape, Slice, Window
from staticgraph.ir.reductions import Reduction
from staticgraph.ir.scan import Scan, nested_nodes
from staticgraph.ir.sizes import Size


def bounds_of(primitives: Graph) -> list[Size]:
    """Return the sizes that must not be negative."""
    found = (size for node in nested_nodes(primitives) for size in _bounds(node))
    return list(dict.fromkeys([size for size in found if type(size) is Size]))


def _bounds(node: Node) -> Iterator[Any]:
    yield from node.shape
    x: Any = node.inputs[0] if node.inputs else None
    match node.op:
        case Reshape():
            yield from (node.size - x.size, x.size - node.size)
        case Slice(box):
            yield from _inside(box, x.shape)
        case Assemble(shape, boxes):
            for box in boxes:
                yield from _inside(box, shape)
        case Window(window, strides, dilations):
            for size, k, s, d in zip(x.shape[-len(window) :], window, strides, dilations):  # noqa: B905
                yield from (k - 1, s - 1, size - (k - 1) * d - 1)
        case Reduction(axes) if node.op.needs_elements:
            yield from (x.shape[axis] - 1 for axis in axes)
        case Take():
            yield x.shape[0] - 1
        case ScatterAdd(rows):
            yield rows - 1
        case CheckRange(low, high):
            yield high - low
        case Scan(count):
            yield count
        case Fourier():
            yield x.shape[-1] - 1


def _inside(box: Box, shape: Shape) -> Iterator[Any]:
    for indices, size in zip(box, shape, strict=True):
        count = length(indices)
        ends = indices.start, indices.start + (count - 1) * indices.step
        first, last = ends if indices.step > 0 else ends[::-1]
        yield from (count * first, count * (size - 1 - last))  # An empty box may lie anywhere.
