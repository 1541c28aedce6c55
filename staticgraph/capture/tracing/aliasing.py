"""Whether arrays share memory, which only a write to one of them can show."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.movement import Broadcast, Slice, Transpose, Window
from staticgraph.ir.spec import BOOL
from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support.arrays import Array, Shape, working_on


def reshaping_copies(tracer: Any, shape: Shape, needs_contiguous: bool = False) -> bool:
    """Tell whether NumPy would copy. An array that is still pending is taken to be in C order."""
    if tracer._recorder.is_hollow:
        return False
    views = []
    while tracer._base is not None:
        views.append(tracer._signature)
        tracer = tracer._base
    if (real := tracer._real) is not None:
        tracer._recorder.reshaped.add(id(real))
        if not real.flags.c_contiguous:
            with working_on(real):
                return _copies(real, views, shape, needs_contiguous)
    sizes = [*tracer.shape, *shape, *[size for view in views for size in view.shape]]
    sizes += [number for view in views for number in view.numbers]
    if views and any([type(size) is TracedSize for size in sizes]):
        return _copies_at_traced_sizes(tracer.shape, views, shape, needs_contiguous)
    return bool(views) and _copies_in_c_order(tracer.shape, tuple(views), shape, needs_contiguous)


def _copies_at_traced_sizes(start: Shape, views: Any, shape: Shape, needs_contiguous: bool) -> bool:
    """NumPy's rule in Python, so that each comparison on which it rests becomes a guard."""
    sizes, strides = start, _dense_strides(start)
    for view in reversed(views):
        match view.op:
            case Transpose(axes):
                strides = tuple([strides[axis] for axis in axes])
            case Slice(box):
                strides = tuple(map(operator.mul, strides, [indices.step for indices in box]))
            case Window() as window:
                strides = window.strides_over(strides)
            case Broadcast():
                kept = [step * (size != 1) for size, step in zip(sizes, strides, strict=True)]
                strides = (0,) * (len(view.shape) - len(sizes)) + tuple(kept)
            case _:
                strides = _reshaped_strides(sizes, strides, view.shape) or _dense_strides(
                    view.shape
                )
        sizes = view.shape
    if needs_contiguous:
        triples = zip(sizes, strides, _dense_strides(sizes), strict=True)
        return any([size != 1 and stride != dense for size, stride, dense in triples])
    return _reshaped_strides(sizes, strides, shape) is None


def _dense_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _reshaped_strides(sizes: Shape, strides: Shape, shape: Shape) -> Shape | None:
    """Return the strides of the same elements under another shape, or None if there are none."""
    old = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    found, left, stride = [], 1, 1  # `left` is what remains of a run of evenly spaced elements.
    for size in reversed(shape):
        while left % size:
            old_size, old_stride = old.pop()
            if left == 1:
                stride = old_stride
            elif old_stride != stride * left:
                return None
            left *= old_size
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(found[::-1])


@functools.lru_cache(maxsize=1024)
def _copies_in_c_order(start: Shape, views: Any, shape: Shape, needs_contiguous: bool) -> bool:
    return _copies(np.empty(start, BOOL), views, shape, needs_contiguous)


def _copies(array: Array, views: Any, shape: Shape, needs_contiguous: bool) -> bool:
    for view in reversed(views):
        array = view.op.reference(array)
    if needs_contiguous:
        return not array.flags.c_contiguous
    return not np.may_share_memory(array, array.reshape(shape))


def have_distinct_owners(*arrays: Array) -> bool:
    """Tell whether no two of these are views of one array."""
    owners = _owners(arrays)
    if owners is None:
        return not any(any_overlap([x], arrays[:index]) for index, x in enumerate(arrays))
    return len(owners) == len(arrays)


def hides_its_owner(array: Array) -> bool:
    """A view's base is the owner, unless something that is not an array stands between."""
    return _owners([array]) is None


def _owners(arrays: Sequence[Array]) -> set[int] | None:
    """Return the ids of what owns their memory, or None if a buffer or the like hides one."""
    owners = [x if x.base is None else x.base for x in arrays]
    return set(map(id, owners)) if all([getattr(x, "base", x) is None for x in owners]) else None


def share_an_owner(some: Sequence[Array], others: Sequence[Array]) -> bool:
    """Tell whether one of some arrays and one of the others are views of the same array."""
    ours, theirs = _owners(some), _owners(others)
    if ours is None or theirs is None:
        return any_overlap(some, others)
    return not ours.isdisjoint(theirs)


def any_overlap(written: Sequence[Array], read: Sequence[Array]) -> bool:
    """Tell whether a write to one of the first arrays might show in one of the others."""
    if (keys := _owners(read)) is not None:
        # Arrays that own their memory are apart, which spares most of the slow comparisons.
        written = [x for x in written if x.base is not None or id(x) in keys]
    return any(type(a) is type(b) and np.may_share_memory(a, b) for a in written for b in read)
