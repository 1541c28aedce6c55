"""What each view does to a layout, forwards and backwards."""

from __future__ import annotations

import math

from staticgraph.compiler.schedule.steps import Layout
from staticgraph.ir.boxes import Box, box_shape
from staticgraph.ir.graph import Node
from staticgraph.ir.movement import Reshape, Slice, Transpose, inverse_axes
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.strides import contiguous_strides, reshaped_strides, strides_of_view
from staticgraph.support.arrays import Shape


def boxed(layout: Layout, box: Box) -> Layout:
    pairs = list(zip(box, layout.strides, strict=True))
    offset = layout.offset + sum([indices.start * stride for indices, stride in pairs])
    strides = tuple([indices.step * stride for indices, stride in pairs])
    return Layout(layout.buffer, box_shape(box), strides, offset)


def densely(layout: Layout, shape: Shape) -> Layout:
    """Return a dense layout under another shape."""
    return layout._replace(shape=shape, strides=contiguous_strides(shape))


def _transposed(layout: Layout, axes: tuple[int, ...]) -> Layout:
    shape, strides = (tuple([row[a] for a in axes]) for row in (layout.shape, layout.strides))
    return layout._replace(shape=shape, strides=strides)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """Return the same elements under another shape, or None if strides cannot express that."""
    strides = reshaped_strides(layout.shape, layout.strides, shape)
    return None if strides is None else layout._replace(shape=shape, strides=strides)


def viewed(view: Node, source: Layout) -> Layout | None:
    """Return the layout of a view of `source`, or None if it takes a copy."""
    if isinstance(view.op, Slice):
        return boxed(source, view.op.box)
    strides = strides_of_view(view.op, source.shape, source.strides, view.shape)
    return None if strides is None else source._replace(shape=view.shape, strides=strides)


def unviewed(view: Node, layout: Layout) -> Layout | None:
    """Return where a view's source must lie for the view to have `layout`, if anywhere."""
    match view.op:
        case Transpose(axes):
            return _transposed(layout, inverse_axes(axes))
        case Reshape():
            return reshaped(layout, view.inputs[0].shape)
    return None


def last_stride(layout: Layout) -> int:
    """Return the stride of the innermost axis that is longer than 1."""
    moving = [step for size, step in zip(layout.shape, layout.strides, strict=True) if size != 1]
    return moving[-1] if moving else 1


def is_dense(layout: Layout) -> bool:
    """Tell whether a plain pointer describes it: it is in C order, from a fixed offset."""
    flat = reshaped(layout, (math.prod(layout.shape),))
    return flat is not None and last_stride(flat) == 1 and not is_symbolic(layout.offset)
