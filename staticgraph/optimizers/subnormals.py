"""Keeps a decaying state from sticking at a subnormal value."""

from __future__ import annotations

from typing import Any

from staticgraph.support import unpatched
from staticgraph.support.arrays import Array

# Clearing takes eager mode three passes over each state, so it is not done at every update.
_PERIOD = 16
_SMALLEST_NORMAL = {4: 2.0**-126, 8: 2.0**-1022}


def clear_subnormals(t: Any, *states: Array) -> None:
    """At every 16th update `t`, zero the elements that are below the smallest normal number.

    A moving average of zeros, like a dead unit's momentum, never rounds to zero by itself, and many
    processors take several times longer over a subnormal. float16 needs its own, and is not slow.
    """
    due = 1 - (t & (_PERIOD - 1))  # 1, or else not positive. A tracer cannot be compared.
    if type(due) is int and due != 1:
        return
    for state in states:
        if smallest := _SMALLEST_NORMAL.get(state.dtype.itemsize):
            state[...] = unpatched.where(abs(state) < due * smallest, 0, state)
