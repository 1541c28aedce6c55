"""Devices, and moving arrays between them."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.backends import cuda, intel64
from staticgraph.backends.cuda import get_array_module
from staticgraph.core.variable import Variable, as_array
from staticgraph.devices.device import (
    CPU,
    ChainerxDevice,
    CpuDevice,
    Device,
    GpuDevice,
    device_of,
    get_device,
    using_device,
)
from staticgraph.support.arrays import Array, is_array
from staticgraph.support.tree import map_leaves

__all__ = [
    "ChainerxDevice", "CpuDevice", "Device", "GpuDevice", "copyto", "cuda", "from_chx",
    "get_array_module", "get_device", "get_device_from_array", "intel64", "to_chx", "using_device",
]  # fmt: skip


def get_device_from_array(*arrays: Any) -> Device:
    """Return the device of the first array that is not a NumPy array, or else the CPU."""
    devices = (x.device if isinstance(x, Variable) else device_of(x) for x in arrays)
    return next((device for device in devices if device != CPU), CPU)


def copyto(dst: Array, src: Array) -> None:
    """Overwrite `dst` with `src`, whichever devices they are on."""
    dst, src = as_array(dst), as_array(src)
    if isinstance(src, int | float | list | tuple):
        src = np.asarray(src)
    if not is_array(dst) or not (is_array(src) or isinstance(src, np.generic)):
        raise TypeError(f"cannot copy a {type(src).__name__} into a {type(dst).__name__}")
    device = device_of(dst)
    with device.create_context():
        device.xp.copyto(dst, device.send(src))


def to_chx(array: Any) -> Any:
    """Return an array, or a list or tuple of them, as `staticgraph.x` arrays on the same memory."""
    from staticgraph import x

    return map_leaves(lambda leaf: None if leaf is None else x.asarray(leaf), array)


def from_chx(array: Any) -> Any:
    """Return the NumPy or CuPy arrays behind `staticgraph.x` arrays."""
    return map_leaves(as_array, array)
