"""Records a recurrent cell over sequences of any lengths as a scan, with the lengths as data.

Rows are *packed*: step 0 of every sequence, longest first, then step 1 of those that have one...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.core.variable import Variable
from staticgraph.functions.arguments import on_device_of
from staticgraph.functions.dense import Linear
from staticgraph.functions.rnn.recurrent import leading_rows, with_leading_rows
from staticgraph.ir import ops, scan_gradient
from staticgraph.ir.graph import Node
from staticgraph.ir.loops import Loop
from staticgraph.support.configuration import config, matmul_precision_for

_NARROWING = 4
_LEAST_SAVING = 1 << 27  # Multiplications, for which another loop is worth compiling.


def can_scan() -> bool:
    """Hooks expect to see each step's functions."""
    return slot.recorder is not None and not slot.recorder.plain and not config.function_hooks


def _stages(batches: Sequence[int], work: int) -> list[tuple[int, int]]:
    """Return runs of steps. Each is as wide as its first, so a long thin tail gets its own."""
    starts = [0]
    for t, batch in enumerate(batches):
        width = batches[starts[-1]]
        saving = (width - batch) * (len(batches) - t) * work
        if _NARROWING * batch <= width and saving >= _LEAST_SAVING:
            starts.append(t)
    return list(zip(starts, [*starts[1:], len(batches)], strict=True))


def scan_packed(
    advance: Callable[..., Sequence[Any]],
    states: Sequence[Variable],
    W: Variable,
    b: Variable,
    projected: Variable,
    batches: Sequence[int],
    reverse: bool,
) -> tuple[Sequence[Variable], Variable]:
    """Return the last states and the packed outputs. `batches` counts each step's rows."""
    steps, width = len(batches), batches[0]
    if batches[-1] == width:
        from_x = ops.reshape(projected, (steps, width, projected.shape[1]))
        states, ys = _scan(advance, states, W, b, from_x, None, reverse)
        return states, ops.reshape(ys, (steps * width, ys.shape[2]))
    # A sequence is read from its own end if in reverse. When it has ended, it repeats a row.
    counts, times, places = np.array(batches), np.arange(steps)[:, None], np.arange(width)
    running = places < counts[:, None]
    last = running.sum(0) - 1
    read = np.maximum(last - times, 0) if reverse else np.minimum(times, last)
    rows = (counts.cumsum() - counts)[read] + places
    outputs, origins, done = [], np.zeros(len(projected), np.int64), 0
    for start, end in _stages(batches, W.size):
        stage = slice(start, end), slice(batches[start])
        from_x = ops.take(projected, on_device_of(W, rows[stage].copy()))
        active = [leading_rows(state, batches[start]) for state in states]
        mask = on_device_of(W, running[stage][..., None].copy())
        active, ys = _scan(advance, active, W, b, from_x, mask, False)
        states = list(map(with_leading_rows, states, active))
        outputs.append(ops.reshape(ys, (mask.size, ys.shape[2])))
        origins[rows[stage][running[stage]]] = done + np.flatnonzero(running[stage])
        done += mask.size
    joined = outputs[0] if len(outputs) == 1 else ops.concat(outputs, 0)
    return states, ops.take(joined, on_device_of(W, origins))


def _scan(
    advance: Callable[..., Sequence[Any]],
    states: Sequence[Variable],
    W: Variable,
    b: Variable,
    from_x: Variable,
    mask: Variable | None,
    reverse: bool,
) -> tuple[list[Variable], Variable]:
    loop = Loop(len(from_x), reverse)
    old = [loop.add_carry(state) for state in states]
    row, is_running = loop.add_sliced(from_x), None if mask is None else loop.add_sliced(mask)

    def running(x: Node, otherwise: Any = 0) -> Node:
        return x if is_running is None else ops.where(is_running, x, otherwise)

    # An ended sequence steps from zeros, or its zero gradient could meet an infinity.
    active = list(map(running, old))
    linear = Linear(matmul_precision_for(W.dtype))
    from_h = running(linear(active[0], loop.add_whole(W), loop.add_whole(b)))
    loop.nexts = list(map(running, advance(running(row), from_h, *active), old))
    loop.ys = loop.nexts[:1]
    *last, ys = scan_gradient.run(loop, config.enable_backprop)
    return last, ys
