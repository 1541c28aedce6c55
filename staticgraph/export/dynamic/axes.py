"""From `input_shapes` and `size_ranges` to a frozen model with dynamic axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from staticgraph.capture.export import Call
from staticgraph.errors import refusal
from staticgraph.export.dynamic.landmarks import landmarks_of
from staticgraph.export.dynamic.probing import Probes
from staticgraph.export.dynamic.verifying import Pattern, Verifier
from staticgraph.export.freezing import Example, listed
from staticgraph.export.frozen import Axis, Frozen

_LARGEST_BITS = 24
_LARGEST_ARGUMENT_BITS = 52  # NumPy counts an array's bytes in 63, and fixed axes need some.


def with_dynamic_axes(
    example: Example,
    model: Frozen,
    input_shapes: Any,
    size_ranges: Mapping[str, tuple[int, int]] | None,
    identify: Callable[[Call], Hashable] = operator.attrgetter("name"),
) -> Frozen:
    """Return `model`, which is the example's, for other sizes of the axes that have names."""
    given = listed("input_shapes", input_shapes, example.structure)
    patterns = [
        x.shape
        if shape is None
        else [n if isinstance(n, str) else operator.index(n) for n in shape]
        for x, shape in zip(example.arrays, given, strict=True)
    ]
    sizes = _named_sizes(patterns, example)
    ranges = _checked_ranges(size_ranges or {}, sizes)
    if not sizes:
        return model
    if example.schedule is not None:
        return _renamed(example.schedule, patterns, sizes, ranges)
    rank = max(sum(isinstance(size, str) for size in pattern) for pattern in patterns)
    largest = 1 << min(_LARGEST_BITS, _LARGEST_ARGUMENT_BITS // rank)
    furthest = [ranges.get(name, (1, max(largest, 4 * size))) for name, size in sizes.items()]
    verifier = Verifier(example, model, patterns, sizes, identify)
    probes = Probes(verifier, furthest, [name in ranges for name in sizes])
    probes.run(landmarks_of(example.record))
    candidate = verifier.candidate
    axes = map(Axis, sizes, candidate.symbols, sizes.values(), probes.low, probes.high)
    conditions = (*candidate.conditions, *probes.conditions())
    return replace(candidate.model, axes=tuple(axes), conditions=conditions)


def _named_sizes(patterns: Sequence[Pattern], example: Example) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for number, (pattern, array) in enumerate(zip(patterns, example.arrays, strict=True)):
        wanted = [
            sizes.setdefault(size, actual) if isinstance(size, str) else size
            for size, actual in zip(pattern, array.shape, strict=False)
        ]
        if len(pattern) != array.ndim or tuple(wanted) != array.shape or 0 in sizes.values():
            raise ValueError(
                f"input_shapes gives array {number} the shape {tuple(pattern)}, but the example "
                f"has {array.shape}. A name stands for one size, which is not 0, in all inputs"
            )
    return sizes


def _checked_ranges(given: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, tuple[int, int]]:
    ranges = {}
    for name, ends in given.items():
        if name not in sizes:
            raise ValueError(f"size_ranges has {name!r}, but input_shapes names {list(sizes)}")
        low, high = map(operator.index, ends)
        ranges[name] = low, high
        if not 1 <= low <= sizes[name] <= high < 2**31 or low == high:
            raise ValueError(
                f"size_ranges gives {name!r} the sizes {low} to {high}. Give two different ones "
                f"from 1 to 2**31 - 1, with the example's {sizes[name]} between them"
            )
    return ranges


def _renamed(
    schedule: Frozen,
    patterns: Sequence[Pattern],
    sizes: dict[str, int],
    ranges: dict[str, tuple[int, int]],
) -> Frozen:
    """A loaded schedule has no Python to verify, so it keeps the dynamic axes that it has."""
    known, shapes = {axis.symbol: axis for axis in schedule.axes}, schedule.arguments
    pairs = {
        (name, size)
        for pattern, x in zip(patterns, shapes, strict=True)
        for name, size in zip(pattern, x.shape, strict=True)
        if name != size
    }
    symbols: dict[Any, Any] = dict(pairs)
    is_match = symbols.keys() == sizes.keys() and set(symbols.values()) == known.keys()
    if not is_match or len({len(pairs), len(sizes), len(known)}) > 1:
        raise refusal(
            "a schedule cannot be exported with other dynamic axes than it has.",
            cause="its other sizes were fixed when it was recorded.",
            fix="export the model that it was made from.",
        )
    axes = []
    for name, size in sizes.items():
        axis = known[symbols[name]]
        low, high = ranges.get(name, (axis.low, axis.high))
        axes.append(Axis(name, axis.symbol, size, max(low, axis.low), min(high, axis.high)))
    return replace(schedule, axes=tuple(axes))
