"""Whether reshaping gives a view or a copy, which only a later write can tell apart."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from staticgraph.ir.spec import BOOL, Shape


def reshaping_copies(duck: Any, shape: Shape, needs_contiguous: bool = False) -> bool:
    """Tell whether NumPy would copy, supposing that the array behind the views is in C order."""
    views = []
    while duck._base is not None:
        views.append(duck._signature)
        duck = duck._base
    return bool(views) and _ask_numpy(duck.shape, tuple(views), shape, needs_contiguous)


@functools.lru_cache(maxsize=1024)
def _ask_numpy(start: Shape, views: Any, shape: Shape, needs_contiguous: bool) -> bool:
    array = np.empty(start, BOOL)
    for view in reversed(views):
        array = view.op.reference(array)
    if needs_contiguous:
        return not array.flags.c_contiguous
    return not np.may_share_memory(array, array.reshape(shape))
