"""Random arrays, from the stream that `staticgraph.seed` restarts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import random
from staticgraph.ir import ops
from staticgraph.x import dtypes
from staticgraph.x.arrays import as_shape, first_array, ndarray
from staticgraph.x.creation import asarray, placed
from staticgraph.x.devices import get_device

__all__ = ["normal", "uniform"]


def _draw(
    draw: Callable[..., Any], size: Any, device: Any, dtype: Any, *settings: Any
) -> list[Any]:
    """Return standard numbers, and the settings as numbers or as arrays that are like them."""
    if np.dtype(dtype).kind != "f":
        raise TypeError(f"random numbers are floating-point, so they cannot be {np.dtype(dtype)}")
    if device is None and (first := first_array(settings)) is not None:
        device = first.device
    device = get_device(device)
    given = [x if dtypes.is_number(x) else asarray(x, dtype, device) for x in settings]
    shapes = [x.shape for x in given if isinstance(x, ndarray)]
    shape = np.broadcast_shapes(*shapes) if size is None else as_shape(size)
    given = [ops.broadcast_to(x, shape) if isinstance(x, ndarray) else x for x in given]
    return [placed(draw(shape, dtype, device.send(np.empty(0))), device), *given]


def normal(
    loc: Any = 0.0, scale: Any = 1.0, size: Any = None, device: Any = None, dtype: Any = np.float64
) -> ndarray:
    """Return normal numbers with the mean `loc` and the standard deviation `scale`."""
    numbers, loc, scale = _draw(random.normal, size, device, dtype, loc, scale)
    return numbers * scale + loc


def uniform(
    low: Any = 0.0, high: Any = 1.0, size: Any = None, device: Any = None, dtype: Any = np.float64
) -> ndarray:
    """Return numbers spread evenly between `low` and `high`."""
    numbers, low, high = _draw(random.uniform, size, device, dtype, low, high)
    return numbers * (high - low) + low
