"""The bytes that each kernel may touch, which are checked against its buffers."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from staticgraph_kernels.description import (
    Access,
    Allreduce,
    Attention,
    Check,
    Contract,
    Cumulative,
    Hash,
    Kernel,
    Put,
    Routine,
    ScatterAdd,
    ScatterMap,
    Shape,
    ceil_div,
    itemsize,
    kept_axes,
    results_of,
)


class Reach(NamedTuple):
    """Bytes of an operand that a kernel may touch."""

    operand: int
    first: Any
    end: Any
    extents: Shape = ()
    """If one of these is 0, it touches none."""
    premises: Shape = ()
    """Otherwise `first` and `end` hold as long as none of these is negative."""


def reaches(kernel: Kernel | ScatterMap | Attention | Routine | Allreduce) -> Iterator[Reach]:
    if isinstance(kernel, Check):
        yield Reach(0, 0, 1)
    elif isinstance(kernel, Routine):
        for number, (dtype, shape, _, _) in enumerate(kernel.operands):
            if 0 not in shape:
                yield Reach(number, 0, math.prod(shape) * itemsize(dtype), shape)
        yield Reach(len(kernel.operands), 0, 1)
    elif isinstance(kernel, Allreduce):
        sizes = [kernel.elements * itemsize(kernel.dtype)] * 2 + [8 * kernel.handles, 8]
        yield from (Reach(operand, 0, size) for operand, size in enumerate(sizes))
    elif isinstance(kernel, Cumulative):
        size = math.prod(extents := results_of(kernel)) * itemsize(kernel.dtype)
        yield from (Reach(operand, 0, size, extents) for operand in (0, 1))
    elif isinstance(kernel, ScatterAdd):
        rows, width, count, dtype, index_dtype = kernel
        yield Reach(0, 0, rows * width * itemsize(dtype), (rows, width))
        yield Reach(1, 0, count * width * itemsize(dtype), (count, width), (rows - 1,))
        yield Reach(2, 0, count * itemsize(index_dtype), (count,))
    elif isinstance(kernel, Attention):
        for name, grid in kernel.grids().items():
            yield _reach(getattr(kernel, name), grid, range(len(grid)))
    elif isinstance(kernel, Put):
        yield from _reaches_of_put(kernel)
    elif isinstance(kernel, Hash):
        keys, slots = kernel
        yield Reach(0, 0, 8 * (slots + keys), (keys,), (slots - keys - 1,))
        yield Reach(1, 0, 8 * keys, (keys,))
    else:
        shape, body, kept = kernel.shape, kernel.body, frozenset(kept_axes(kernel))
        for access, _ in body.stores:
            if isinstance(kernel, ScatterMap):
                size = math.prod(table := results_of(kernel)) * itemsize(access.dtype)
                yield Reach(access.operand, 0, size, table)
                yield Reach(access.operand, 0, size, shape, (kernel.rows - 1,))
            else:
                yield _reach(access, shape, kept)
        for term, axes in zip(body.terms, body.axes(kept), strict=True):
            if term.op == "lookup" and term.access is not None:
                rows, pitch = term.detail
                whole = term.access._replace(strides=(*term.access.strides, pitch))
                reach = _reach(whole, (*shape, rows), kept | axes)
                extents = tuple([shape[axis] for axis in kept | axes])
                yield reach._replace(extents=extents, premises=(rows - 1,))
            elif term.op == "load" and term.access is not None:
                yield _reach(term.access, shape, kept)
        if isinstance(kernel, Contract):
            yield from _reaches_of_factors(kernel)


def _reaches_of_factors(kernel: Contract) -> Iterator[Reach]:
    b, grid = kernel.b, kernel.shape + kernel.depth
    yield _reach(kernel.a, grid, range(len(grid)))
    if kernel.panels:
        (width, pitch), (*outer, columns) = kernel.panels, kernel.shape
        b = b._replace(strides=(*b.strides, pitch))
        grid = (*outer, width, *kernel.depth, ceil_div(columns, width))
    yield _reach(b, grid, range(len(grid)))


def _reaches_of_put(kernel: Put) -> Iterator[Reach]:
    count, rows, pitches, source_pitch, (shape, body) = kernel
    load, store = body.accesses()
    for access, grid, steps in (store, rows, pitches), (load, (count,), (source_pitch,)):
        whole = access._replace(strides=steps + access.strides)
        premises = tuple([extent - 1 for extent in grid])
        yield _reach(whole, grid + shape, ())._replace(extents=(count, *shape), premises=premises)
    yield Reach(2, 0, 8 * count, (count,))


def _reach(access: Access, grid: Shape, within: Container[int]) -> Reach:
    """The access is made in loops over the axes `within`, and over those along which it moves."""
    (low, high), size = access.span(grid), itemsize(access.dtype)
    axes = enumerate(zip(grid, access.strides, strict=True))
    extents = tuple([extent for axis, (extent, stride) in axes if stride != 0 or axis in within])
    return Reach(access.operand, low * size, high * size, extents)


def operands_of(kernel: Kernel) -> int:
    """Return how many operands a launch of any kernel has."""
    return 1 + max(reach.operand for reach in reaches(kernel))
