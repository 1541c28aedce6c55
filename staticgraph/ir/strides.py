"""What each view does to strides, which count elements. Sizes may be plain, symbolic or traced."""

from __future__ import annotations

from staticgraph.ir.movement import Broadcast, Slice, Transpose, Window
from staticgraph.ir.op import Op
from staticgraph.ir.sizes import exact_quotient
from staticgraph.support.arrays import Shape


def contiguous_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


def reshaped_strides(sizes: Shape, strides: Shape, shape: Shape) -> Shape | None:
    """Return the strides of the same elements under another shape, or None if there are none."""
    old = [(size, step) for size, step in zip(sizes, strides, strict=True) if size != 1]
    found = []
    left, stride = 1, 1  # Of the evenly spaced run that new axes are being cut from.
    for size in reversed(shape):
        # Once only one run is left, the new axes divide it, whether or not their symbols show that.
        while old and size != 0 and exact_quotient(left, size) is None:
            old_size, old_stride = old.pop()
            if left == 1:
                stride = old_stride
            elif old_stride != stride * left:
                return None
            left *= old_size
        found.append(stride)
        rest = exact_quotient(left, size)
        left, stride = left if rest is None else rest, stride * size
    return tuple(found[::-1])


def strides_of_view(view: Op, sizes: Shape, strides: Shape, shape: Shape) -> Shape | None:
    """Return the strides of a view that has `shape`, or None if it takes a copy."""
    match view:
        case Transpose(axes):
            return tuple([strides[axis] for axis in axes])
        case Slice(box):
            return tuple([indices.step * step for indices, step in zip(box, strides, strict=True)])
        case Window():
            return view.strides_over(strides)
        case Broadcast():
            kept = [step * (size != 1) for size, step in zip(sizes, strides, strict=True)]
            return (0,) * (len(shape) - len(kept)) + tuple(kept)
    return reshaped_strides(sizes, strides, shape)
