"""Whether arrays share memory, which only a write to one of them can show."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir.spec import BOOL
from staticgraph.ir.strides import contiguous_strides, reshaped_strides, strides_of_view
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
    sizes, strides = start, contiguous_strides(start)
    for view in reversed(views):
        kept = strides_of_view(view.op, sizes, strides, view.shape)
        sizes, strides = view.shape, kept or contiguous_strides(view.shape)
    if needs_contiguous:
        triples = zip(sizes, strides, contiguous_strides(sizes), strict=True)
        return any([size != 1 and stride != dense for size, stride, dense in triples])
    return reshaped_strides(sizes, strides, shape) is None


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
