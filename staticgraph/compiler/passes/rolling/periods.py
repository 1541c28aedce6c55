"""Finds where a sequence of numbers repeats itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

FEWEST_STEPS = 40
"""Shorter loops compile quickly enough, and fuse across their steps as they are."""
_CANDIDATES = 48
_STRIDE = 16


class Stretch(NamedTuple):
    start: int
    end: int
    period: int


def periodic_stretches(keys: list[int]) -> Iterator[Stretch]:
    """Yield them in order. None overlaps another, and each has at least `FEWEST_STEPS` periods."""
    array, count = np.array(keys), len(keys)
    following, latest = [count] * count, dict[int, int]()
    for i in reversed(range(count)):
        following[i], latest[keys[i]] = latest.get(keys[i], count), i

    def longest_through(at: int, floor: int) -> Stretch | None:
        best, other = None, at
        for _ in range(_CANDIDATES):
            period = (other := following[other]) - at
            if at + period * (FEWEST_STEPS // 2) >= count:
                break
            is_known = best is not None and period % best.period == 0 and at + 2 * period < best.end
            if is_known or any(keys[at + n * period] != keys[at] for n in (2, FEWEST_STEPS // 2)):
                continue
            breaks = floor + np.flatnonzero(array[floor:-period] != array[floor + period :])
            start = int(breaks[breaks < at].max(initial=floor - 1)) + 1
            end = int(breaks[breaks >= at].min(initial=count - period)) + period
            is_longer = best is None or end - start > best.end - best.start + period
            if end - start >= FEWEST_STEPS * period and is_longer:
                best = Stretch(start, end, period)
        return best

    at = floor = 0
    while at < count:
        if (found := longest_through(at, floor)) is None:
            at += _STRIDE
            continue
        outer = longest_through(found.end, floor) if found.end < count else None
        if (
            outer is not None
            and outer.start < found.start + outer.period < found.end + outer.period
        ):
            found = outer if outer.period > found.end - found.start else found
        yield found
        at = floor = found.end
