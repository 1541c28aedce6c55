"""Plans the arena: buffers that are never in use together share memory."""

from __future__ import annotations

import numpy as np

from staticgraph.ir.memory import CACHE_LINE
from staticgraph.ir.schedule import Buffer, Step


def lifetimes(steps: list[Step]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and last step that touches each arena buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for buffer, _ in step.operands:
            if buffer.argument is None:
                spans[buffer] = spans.get(buffer, (number,))[0], number
    return spans


def plan_arena(
    spans: dict[Buffer, tuple[int, int]], margin: int = 0, reuse: bool = True
) -> tuple[int, int]:
    """Set each buffer's offset, with `margin` free bytes on both sides.

    The largest go first, each into the lowest gap that is free for its whole life. Returns the
    arena's size, and the most bytes that are live at once.
    """
    buffers = sorted(spans, key=lambda buffer: -buffer.spec.nbytes)
    if not buffers:
        return 0, 0
    sizes = np.array([-(-b.spec.nbytes // CACHE_LINE) * CACHE_LINE + margin for b in buffers])
    firsts, lasts = np.array([spans[buffer] for buffer in buffers]).T
    offsets = np.zeros_like(sizes)
    for i, buffer in enumerate(buffers):
        rivals = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]) | (not reuse))
        rivals = rivals[np.argsort(offsets[rivals])]
        free_from = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        roomy = np.append(offsets[rivals] - free_from[:-1] >= sizes[i], True)
        offsets[i] = free_from[roomy.argmax()]
        buffer.offset = int(offsets[i]) + margin
    changes = np.zeros(lasts.max() + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    return int((offsets + sizes).max()) + margin, int(changes.cumsum().max())
