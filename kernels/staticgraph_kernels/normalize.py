"""Builds descriptions in their plainest form: few axes, in the order that memory prefers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from staticgraph_kernels.description import (
    Access,
    Body,
    Contract,
    Map,
    Reduce,
    ScatterMap,
    Shape,
    typical,
)

_TYPICAL_LANES = 16


def _merge(order: Sequence[int], shape: Shape, strides: list[Shape]) -> list[list[int]]:
    """Group neighbours in `order` that every access walks as if they were one axis."""
    runs: list[list[int]] = []
    for axis in order:
        if runs and all(s[runs[-1][-1]] == s[axis] * shape[axis] for s in strides):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _sizes(runs: list[list[int]], shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _regrouped(access: Access, runs: list[list[int]]) -> Access:
    return access._replace(strides=tuple(access.strides[run[-1]] if run else 0 for run in runs))


def loops(shape: Shape, reduced: Sequence[int], body: Body) -> Map | Reduce:
    """Describe elementwise work with reductions over `reduced`, if there are any."""
    strides = [access.strides for access in body.accesses()]
    axes = axes_of(shape)
    dense = [s for s in strides if all(s[axis] != 0 for axis in axes)]
    # Threads share out the first axes, and should not write to the same cache lines.
    written = [at.strides for at, _ in body.stores]
    dense = [s for s in written if s in dense] or dense
    axes.sort(key=lambda axis: -sum(abs(typical(s[axis])) for s in dense))
    kept = _merge([axis for axis in axes if axis not in reduced], shape, strides)
    summed = _merge([axis for axis in axes if axis in reduced], shape, strides)
    row = typical(math.prod(shape[axis] for axis in reduced))

    def cost_per_element(run: list[int]) -> float:
        lanes = min(abs(typical(math.prod(shape[axis] for axis in run))), _TYPICAL_LANES)
        steps = [typical(s[run[-1]]) for s in strides + written]  # A scatter costs two gathers.
        gathers = sum(0 if step in (0, 1) else 0.2 if 0 < step <= 4 else 0.7 for step in steps)
        return gathers + len(body.terms) / lanes + (6 / row if run in summed else 0)

    runs = kept + summed
    if runs:
        runs.append(runs.pop(runs.index(min(reversed(runs), key=cost_per_element))))
    body = body.with_accesses(lambda access: _regrouped(access, runs))
    if not any(term.op == "reduce" for term in body.terms):
        return Map(_sizes(runs, shape), body)
    return Reduce(_sizes(runs, shape), tuple(i for i, r in enumerate(runs) if r in summed), body)


def scatter(shape: Shape, leading: int, rows: Any, row: int, body: Body) -> ScatterMap:
    """Describe a scatter whose first `leading` axes count its updates."""
    strides = [access.strides for access in body.accesses()]
    updates = _merge(range(leading), shape, strides)
    runs = updates + _merge(range(leading, len(shape)), shape, strides)
    body = body.with_accesses(lambda access: _regrouped(access, runs))
    return ScatterMap(_sizes(runs, shape), len(updates), rows, row, body)


def axes_of(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def contraction(shape: Shape, depth: Shape, a: Access, b: Access, body: Body) -> Contract:
    """Describe a contraction. `a` must be constant along the result's last axis."""
    grid = shape + depth
    operands = [a.strides, b.strides]
    outer = _merge(axes_of(shape), grid, operands + [at.strides for at in body.accesses()])
    if len(outer) == 1 or all(b.strides[run[-1]] != 0 for run in outer[:-1]):
        outer = [[axis] for axis in axes_of(shape)]  # Broadcast operands hid the row axes.
    larger = max(a, b, key=lambda access: access.spread(grid))
    summed = [axis for axis in axes_of(grid) if axis >= len(shape)]
    inner = _merge(
        sorted(summed, key=lambda axis: -abs(typical(larger.strides[axis]))), grid, operands
    )
    if len(outer) == 1:
        outer.insert(0, [])  # A single row has an axis all the same.
    return Contract(
        _sizes(outer, grid),
        _sizes(inner, grid),
        _regrouped(a, outer + inner),
        _regrouped(b, outer + inner),
        body.with_accesses(lambda access: _regrouped(access, outer)),
    )
