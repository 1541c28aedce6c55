"""Plans the arena: buffers that are never in use together share memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from staticgraph.compiler.schedule.steps import Buffer, Step
from staticgraph.ir.verifier import MalformedGraph
from staticgraph.support.aligned import CACHE_LINE
from staticgraph.support.arrays import Array
from staticgraph.support.settings import debugging

_LARGE = 16 << 10
_MOST_WASTE = 1.15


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


def plan_arena(
    spans: dict[Buffer, tuple[int, int]], margin: int = 0, shared: bool = False
) -> tuple[int, int]:
    """Set each buffer's offset, with `margin` free bytes on both sides.

    Returns the arena's size, and the most bytes that are live at once. `shared` says that threads
    will share the work.
    """
    buffers = sorted(spans, key=lambda buffer: -buffer.spec.nbytes)
    if not buffers:
        return 0, 0
    sizes = np.array([-(-b.spec.nbytes // CACHE_LINE) * CACHE_LINE + margin for b in buffers])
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
    for buffer, offset in zip(buffers, offsets.tolist(), strict=True):
        buffer.offset = offset + margin
    if debugging("canary"):
        _check_plan(spans)
    return int((offsets + sizes).max()) + margin, live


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


def _check_plan(spans: dict[Buffer, tuple[int, int]]) -> None:
    ordered = sorted(spans, key=lambda buffer: buffer.offset)
    for index, low in enumerate(ordered):
        end = low.offset + low.spec.nbytes
        for high in itertools.takewhile(lambda b, end=end: b.offset < end, ordered[index + 1 :]):  # type: ignore[misc]
            if spans[low][0] <= spans[high][1] and spans[high][0] <= spans[low][1]:
                raise MalformedGraph(f"{low.name} and {high.name} are live in the same memory")
