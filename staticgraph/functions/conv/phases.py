"""Turns windows that add to an image into pixels that read from the windows' positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from staticgraph.functions.arguments import without_negative_zero
from staticgraph.functions.conv.sliding import Sliding
from staticgraph.ir import Value, ops
from staticgraph.ir.boxes import length, spaced, whole_box
from staticgraph.ir.movement import Assemble, Slice
from staticgraph.ir.sizes import fixed, is_symbolic, larger


class _Phase(NamedTuple):
    """Along one axis, the pixels that lie a stride apart and so meet the same taps."""

    pixels: Any
    taps: range  # Descending, so that the positions that they read ascend.
    reads: Any  # It may reach outside the positions, where there are zeros.
    spacing: int  # Between the positions that successive taps read.


def _phases(size: int, window: int, stride: int, dilation: int, before: int) -> list[_Phase]:
    window, stride, before = fixed(window), fixed(stride), fixed(before)
    common = math.gcd(stride, dilation)
    counts = [(size - first - 1) // stride + 1 for first in range(stride - 1)]
    counts.append(size - sum(counts))  # So it is plain, for a symbolic size, that none is left out.
    phases = []
    for first, count in enumerate(counts):
        met = [tap for tap in range(window) if (first + before - tap * dilation) % stride == 0]
        if met and (is_symbolic(count) or count):
            low, high = ((first + before - tap * dilation) // stride for tap in (met[-1], met[0]))
            taps = range(met[-1], met[0] - 1, -(stride // common))
            pixels, reads = spaced(first, count, stride), spaced(low, high - low + count)
            phases.append(_Phase(pixels, taps, reads, dilation // common))
    return phases


def part(x: Value, ranges: Any) -> Value:
    """Slice the last axes."""
    whole = whole_box(x.shape)
    box = (*whole[: -len(ranges)], *ranges)
    return x if box == whole else Slice(box)(x)


class Phases:
    """Yields each phase's (pixels, taps, reads, spacing), all with one item for each axis.

    The reads are those of the positions once they are padded by `widths`.
    """

    def __init__(self, op: Sliding) -> None:
        befores = [before for before, _ in op.pads]
        self.axes = list(map(_phases, op.size, op.window, op.strides, op.dilations, befores))
        self.widths = [
            (
                larger(0, *(-p.reads.start for p in axis)),
                larger(0, *(p.reads.start + length(p.reads) - n for p in axis)),
            )
            for axis, n in zip(self.axes, op.positions, strict=True)
        ]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for phases in itertools.product(*self.axes):
            reads = [
                spaced(phase.reads.start + before, length(phase.reads))
                for phase, (before, _) in zip(phases, self.widths, strict=True)
            ]
            pixels, taps, _, spacing = zip(*phases, strict=True)
            yield pixels, taps, reads, spacing


def fold_by_phases(op: Sliding, term: Callable[..., Value], *arrays: Value) -> Value:
    """As `Fold` of windows whose taps are `term(tap's number, *arrays)`, which is 0 for zeros.

    Each pixel adds up the taps that meet it, so no window is ever stored.
    """
    phases, shape = Phases(op), (*arrays[0].shape[:2], *op.size)
    padded = [ops.pad(x, phases.widths) for x in arrays]
    numbers = {tap: i for i, tap in enumerate(itertools.product(*map(range, op.window)))}
    parts, boxes = [], []
    for pixels, taps, reads, spacing in phases:
        terms = []
        for tap in itertools.product(*map(reversed, taps)):
            box = [
                spaced(read.start + met.index(k) * step, length(own))
                for k, met, read, step, own in zip(tap, taps, reads, spacing, pixels, strict=True)
            ]
            terms.append(term(numbers[tap], *[part(x, box) for x in padded]))
        parts.append(without_negative_zero(sum(terms[1:], terms[0])))
        boxes.append((*whole_box(shape[:2]), *pixels))
    return Assemble(shape, tuple(boxes))(*parts) if parts else ops.full(shape, 0, arrays[0])
