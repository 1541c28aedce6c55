"""Plans the arena: buffers that are never in use together share memory."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.compiler.schedule.steps import Buffer, Step
from staticgraph.ir.sizes import example, is_symbolic
from staticgraph.ir.verifier import MalformedGraph
from staticgraph.support.aligned import CACHE_LINE
from staticgraph.support.arrays import Array
from staticgraph.support.settings import debugging

_LARGE = 16 << 10
_MOST_WASTE = 1.15
_HEADROOM = 1.25  # So that sizes which keep growing are planned for only now and then.


def canary_bytes() -> int:
    """Return how many canary bytes surround each buffer."""
    return CACHE_LINE if debugging("canary") else 0


def lifetimes(stages: Iterable[Sequence[Step]]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and last stage that touches each arena buffer. Its steps run at once."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, steps in enumerate(stages):
        for buffer, _ in (operand for step in steps for operand in step.operands):
            if buffer.argument is None:
                spans[buffer] = spans.get(buffer, (number,))[0], number
    return spans


class Plan(NamedTuple):
    places: dict[Buffer, int]
    offsets: list[int]
    """Of the buffers, in the order of `places`."""
    total: int
    live: int
    """The most bytes that are in use at once: no plan for this order could take less."""
    room: list[int]
    """The most that each of the arena's open sizes may be."""


class Arena:
    """Holds a plan for the largest sizes so far, with `margin` free bytes round each buffer.

    `shared` says that threads will share the work.
    """

    def __init__(
        self, spans: dict[Buffer, tuple[int, int]], margin: int = 0, shared: bool = False
    ) -> None:
        self.spans, self._margin, self._shared = spans, margin, shared
        self._sizes = [buffer.spec.nbytes for buffer in spans]
        self.open_sizes = list(dict.fromkeys(filter(is_symbolic, self._sizes)))
        self.plan = self._planned([max(example(size), 0) for size in self.open_sizes])

    def plan_for(self, needed: list[int]) -> Plan:
        """Take the values of `open_sizes`. Whoever holds an earlier plan may go on using it."""
        plan = self.plan
        if any(map(operator.gt, needed, plan.room)):
            room = [
                max(old, int(new * _HEADROOM)) for old, new in zip(plan.room, needed, strict=True)
            ]
            plan = self.plan = self._planned(room)
        return plan

    def _planned(self, room: list[int]) -> Plan:
        bytes_for = dict(zip(self.open_sizes, room, strict=True))
        sizes = {b: bytes_for.get(n, n) for b, n in zip(self.spans, self._sizes, strict=True)}
        placed, total, live = _place(self.spans, sizes, self._margin, self._shared)
        if debugging("canary"):
            _check_plan(self.spans, sizes, placed)
        for buffer, offset in placed.items():
            buffer.offset = offset
        places = {buffer: place for place, buffer in enumerate(self.spans)}
        return Plan(places, [placed[buffer] for buffer in places], total, live, room)


def _place(
    spans: dict[Buffer, tuple[int, int]], nbytes: dict[Buffer, int], margin: int, shared: bool
) -> tuple[dict[Buffer, int], int, int]:
    """Return each buffer's offset, the arena's size, and the most bytes that are live at once."""
    buffers = sorted(spans, key=lambda buffer: -nbytes[buffer])
    if not buffers:
        return {}, 0, 0
    sizes = np.array([-(-nbytes[b] // CACHE_LINE) * CACHE_LINE + margin for b in buffers])
    firsts, lasts = np.array([spans[buffer] for buffer in buffers]).T
    if debugging("no-reuse"):
        firsts[:] = 0
        lasts[:] = lasts.max()
    changes = np.zeros(lasts.max() + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    live = int(changes.cumsum().max())

    large = [int((sizes >= max(sizes[0] // ratio, _LARGE)).sum()) for ratio in (16, 5, 2)]
    for centred in dict.fromkeys([*large * shared, 0]):
        offsets = _fill_gaps(sizes, firsts, lasts, _centred(sizes[:centred], firsts, lasts))
        if (offsets + sizes).max() <= live * _MOST_WASTE:
            break
    placed = dict(zip(buffers, (offsets + margin).tolist(), strict=True))
    return placed, int((offsets + sizes).max()) + margin, live


def _centred(sizes: Array, firsts: Array, lasts: Array) -> list[int]:
    """Give large buffers slots that they use one at a time, all about the slot's middle.

    Threads share out a buffer in order, so the early threads keep the lower half of a slot. Memory
    that changes hands between chiplets or sockets is several times slower to write.
    """
    slots = np.zeros(len(sizes), np.int64)
    centres: list[int] = []
    top, offsets = 0, []
    for i, size in enumerate(sizes.tolist()):
        taken = np.zeros(len(centres), np.bool_)
        taken[slots[:i][(firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i])]] = True
        if taken.all():
            slots[i] = len(centres)
            centres.append(top + size // 2)
            top += size
        else:
            slots[i] = np.flatnonzero(~taken)[-1]  # The smallest that is free.
        offsets.append((centres[slots[i]] - size // 2) // CACHE_LINE * CACHE_LINE)
    return offsets


def _fill_gaps(sizes: Array, firsts: Array, lasts: Array, fixed: list[int]) -> Array:
    """Put each remaining buffer, largest first, in the lowest gap that is free all its life."""
    offsets = np.zeros_like(sizes)
    offsets[: len(fixed)] = fixed
    for i in range(len(fixed), len(sizes)):
        rivals = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        rivals = rivals[np.argsort(offsets[rivals])]
        free_from = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        roomy = np.append(offsets[rivals] - free_from[:-1] >= sizes[i], True)
        offsets[i] = free_from[roomy.argmax()]
    return offsets


def _check_plan(
    spans: dict[Buffer, tuple[int, int]], nbytes: dict[Buffer, int], offsets: dict[Buffer, int]
) -> None:
    ordered = sorted(spans, key=offsets.__getitem__)
    for index, low in enumerate(ordered):
        for high in itertools.islice(ordered, index + 1, None):
            if offsets[high] >= offsets[low] + nbytes[low]:
                break
            if spans[low][0] <= spans[high][1] and spans[high][0] <= spans[low][1]:
                raise MalformedGraph(f"{low.name} and {high.name} are live in the same memory")
