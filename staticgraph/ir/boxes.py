"""Evenly spaced indices along each axis: a `range`, or a `Span` where sizes are symbolic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from staticgraph.ir.sizes import Size, example, larger, smaller
from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support.arrays import Shape

_OPEN = (Size, TracedSize)


@dataclass(frozen=True)
class Span:
    """A `range` whose start or length is symbolic. It may turn out to be empty."""

    start: Any
    length: Any
    step: int = 1
    __iter__ = __bool__ = None

    def __getitem__(self, key: slice) -> Any:
        step = 1 if key.step is None else key.step
        low, high = (0, self.length) if step > 0 else (-1, self.length - 1)

        def position(given: Any, default: Any) -> Any:
            if given is None:
                return default
            return larger(given + self.length, low) if given < 0 else smaller(given, high)

        first = position(key.start, low if step > 0 else high)
        end = position(key.stop, high if step > 0 else low)
        count = -((first - end) // step)
        if key.start is not None and key.stop is not None:
            count = larger(count, 0)
        return spaced(self.start + first * self.step, count, self.step * step)

    def __repr__(self) -> str:
        return f"span({self.start}, {self.length}{f', {self.step}' * (self.step != 1)})"


Box = tuple[Any, ...]
"""The indices taken along each axis."""


def spaced(start: Any, count: Any, step: int = 1) -> Any:
    """Return `count` indices from `start`."""
    if type(start) in _OPEN or type(count) in _OPEN:
        return Span(start, count, step)
    return range(start, start + count * step, step)


def length(indices: Any) -> Any:
    return indices.length if type(indices) is Span else len(indices)


def cut(indices: Any, key: slice) -> Any:
    """Return `indices[key]`, where the key's ends may be symbolic too."""
    if type(indices) is range and (type(key.start) in _OPEN or type(key.stop) in _OPEN):
        indices = Span(indices.start, len(indices), indices.step)
    return indices[key]


def whole_box(shape: Shape) -> Box:
    return tuple([Span(0, size) if type(size) in _OPEN else range(size) for size in shape])


def box_shape(box: Box) -> Shape:
    try:
        return tuple(map(len, box))
    except TypeError:
        return tuple(map(length, box))


def box_slices(box: Box) -> tuple[Any, ...]:
    slices = (slice(r[0], None if r.stop < 0 else r.stop, r.step) if r else slice(0) for r in box)
    return (*slices, ...)


def box_fits(box: Box, shape: Shape) -> bool:
    if len(box) != len(shape):
        return False
    for r, size in zip(box, map(example, shape), strict=True):
        first, count = example(r.start), example(length(r))
        if count > 0 and not (0 <= first < size and 0 <= first + (count - 1) * r.step < size):
            return False
    return True
