"""Unrolls and jams the rows of a matrix-vector product, or the taps of a window.

A core's prefetchers keep only so many lines of one stream in flight. Rows that lie far apart are
separate streams, and four of them come from memory about half as fast again as one.
"""

from __future__ import annotations

import math

from staticgraph_kernels.description import (
    Access,
    Body,
    Reduce,
    Store,
    Term,
    ceil_div,
    is_open,
    itemsize,
    kept_axes,
)
from staticgraph_kernels.tabulating import open_numbers

STREAMS = 4
_FEWEST_BYTES = 128 << 10
_FEWEST_ROWS = 64
_MOST_SWEPT_TERMS = 4
_MOST_TERMS = 32
_MOST_TAPS, _LONG_SUM = 7, 16


def in_streams(kernel: Reduce) -> Reduce:
    """Return an equal kernel, which takes several rows at each point if that pays."""
    shape, reduced, body = kernel
    kept, last = kept_axes(kernel), len(shape) - 1
    if open_numbers(kernel) or reduced != (last,) or not kept or len(body.terms) > _MOST_TERMS:
        return kernel
    axis = max(kept, key=shape.__getitem__)
    swept = [term for term, axes in zip(body.terms, body.axes(kept), strict=True) if last in axes]
    matrices = [x.access for x in swept if x.access is not None and x.access.strides[axis]]
    read = {term.access.operand for term in body.terms if term.access is not None}
    if (
        len(matrices) != 1
        or matrices[0].strides[last] != 1
        or math.prod(shape) * itemsize(matrices[0].dtype) < _FEWEST_BYTES
        or shape[axis] < _FEWEST_ROWS
        or len(swept) > _MOST_SWEPT_TERMS
        or max(body.sweeps()) > 1
        or any([at.operand in read or at.strides[last] for at, _ in body.stores])
    ):
        return kernel
    # The last stream may take a few rows again, which stores what is there already.
    rows = ceil_div(shape[axis], STREAMS)
    firsts = [min(stream * rows, shape[axis] - rows) for stream in range(STREAMS)]
    return Reduce((*shape[:axis], rows, *shape[axis + 1 :]), reduced, _jammed(body, axis, firsts))


def with_taps_jammed(kernel: Reduce) -> Reduce:
    """Take a few long sums of columns at once if they share a factor, as a window's taps do."""
    shape, reduced, body = kernel
    *kept, last = kept_axes(kernel) or [-1]
    if last != len(shape) - 1 or not kept or len(body.terms) > _MOST_SWEPT_TERMS:
        return kernel
    axis, accesses = kept[-1], list(body.accesses())
    if any([is_open(n) for at in accesses for n in (shape[axis], at.strides[axis], at.offset)]):
        return kernel
    shared = [at for at in accesses if not at.strides[axis] and at.strides[last]]
    length = math.prod([_LONG_SUM if is_open(shape[i]) else shape[i] for i in reduced])
    if not shared or shape[axis] > _MOST_TAPS or length < _LONG_SUM:
        return kernel
    jammed = _jammed(body, axis, list(range(shape[axis])))
    return Reduce((*shape[:axis], 1, *shape[axis + 1 :]), reduced, jammed)


def _jammed(body: Body, axis: int, firsts: list[int]) -> Body:
    """Return the body once for each first row. What they have in common is there once."""
    terms: dict[Term, int] = {}
    stores: list[Store] = []
    for first in firsts:

        def moved(access: Access, first: int = first) -> Access:
            return access._replace(offset=access.offset + first * access.strides[axis])

        own, numbers = body.with_accesses(moved), list[int]()
        for term in own.terms:
            renumbered = term._replace(args=tuple([numbers[arg] for arg in term.args]))
            numbers.append(terms.setdefault(renumbered, len(terms)))
        stores += [Store(access, numbers[term]) for access, term in own.stores]
    return Body(tuple(terms), tuple(stores))
