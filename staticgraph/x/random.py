"""Random arrays, from the stream that `staticgraph.seed` restarts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.x.arrays import ndarray
from staticgraph.x.creation import as_shape, placed
from staticgraph.x.devices import get_device

__all__ = ["normal", "uniform"]


def _draw(draw: Callable[..., Any], size: Any, device: Any, dtype: Any, *settings: Any) -> ndarray:
    if size is None:
        size = np.broadcast_shapes(*[getattr(setting, "shape", ()) for setting in settings])
    return placed(draw(as_shape(size), dtype, get_device(device).send(np.empty(0))), device)


def normal(
    loc: Any = 0.0, scale: Any = 1.0, size: Any = None, device: Any = None, dtype: Any = np.float64
) -> ndarray:
    return _draw(random.normal, size, device, dtype, loc, scale) * scale + loc


def uniform(
    low: Any = 0.0, high: Any = 1.0, size: Any = None, device: Any = None, dtype: Any = np.float64
) -> ndarray:
    return _draw(random.uniform, size, device, dtype, low, high) * (high - low) + low
