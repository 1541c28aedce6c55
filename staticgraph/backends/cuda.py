"""GPUs by number, and CuPy.

`available` tells whether a GPU can be used. `cupy`, `ndarray` and `Device` are CuPy's; without
CuPy they still exist, so that `xp is cuda.cupy` and `isinstance(x, cuda.ndarray)` are false.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, NoReturn

import numpy as np

from staticgraph.core.variable import Variable
from staticgraph.devices import device as devices
from staticgraph.support.arrays import Array, is_array
from staticgraph.support.tree import map_leaves

__all__ = [
    "Device", "available", "check_cuda_available", "copy", "cudnn_enabled", "cupy",  # noqa: F822
    "get_array_module", "get_device", "get_device_from_array", "get_device_from_id", "ndarray",  # noqa: F822
    "to_cpu", "to_gpu",
]  # fmt: skip

cudnn_enabled = False
"""Convolutions use staticgraph's own kernels."""


def check_cuda_available() -> None:
    """Raise RuntimeError, with the reason, unless a GPU can be used."""
    devices.require_gpu()


class _NeedsCupy(RuntimeError, AttributeError):
    """As an AttributeError, it lets `hasattr` answer."""


class _MissingCupy:
    class ndarray:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            check_cuda_available()

    class Device:
        def __init__(self, device: int | None = None) -> None:
            check_cuda_available()

    def __getattr__(self, name: str) -> NoReturn:
        try:
            if not name.startswith("_"):
                check_cuda_available()
        except RuntimeError as error:
            raise _NeedsCupy(*error.args) from None
        raise AttributeError(name)


_MISSING = _MissingCupy()


def __getattr__(name: str) -> Any:
    """Look for CuPy only when asked, since importing it takes a second."""
    if name == "available":
        return devices.find_gpus()[0] > 0
    if name not in ("cupy", "ndarray", "Device"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (cupy := devices.find_cupy()) is None:
        return _MISSING if name == "cupy" else getattr(_MISSING, name)
    return {"cupy": cupy, "ndarray": cupy.ndarray, "Device": cupy.cuda.Device}[name]


class _NoGpu(contextlib.AbstractContextManager[Any]):
    """Stands in for a `cupy.cuda.Device` where the answer is the CPU."""

    id = -1

    def __int__(self) -> int:
        return self.id

    def __exit__(self, *exception: object) -> None:
        pass

    def use(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


_NO_GPU = _NoGpu()


def get_device_from_id(device_id: int | None) -> Any:
    """Return a `cupy.cuda.Device`, or for None or a negative number one that does nothing."""
    if device_id is None or operator.index(device_id) < 0:
        return _NO_GPU
    return devices.GpuDevice(device_id).device


def get_device_from_array(*arrays: Any) -> Any:
    """Return the `cupy.cuda.Device` of the first array on a GPU, or one that does nothing."""
    for array in arrays:
        device = devices.device_of(array.stored_array if isinstance(array, Variable) else array)
        if isinstance(device, devices.GpuDevice):
            return device.device
    return _NO_GPU


def get_device(*args: Any) -> Any:
    """Return the first GPU that a number, a device or an array among `args` stands for."""
    for item in args:
        number = item if isinstance(item, int | np.integer) else getattr(item, "id", None)
        device = get_device_from_array(item) if number is None else get_device_from_id(int(number))
        if device is not _NO_GPU:
            return device
    return _NO_GPU


def get_array_module(*args: Any) -> Any:
    """Return CuPy if any of the arrays or Variables is on a GPU, otherwise NumPy."""
    return np if get_device_from_array(*args) is _NO_GPU else __getattr__("cupy")


def _sent(array: Any, device: devices.Device, stream: Any) -> Any:
    if isinstance(array, Variable) and isinstance(array.device, devices.ChainerxDevice):
        array = array.array  # An array of `staticgraph.x`.
    if array is None or (device == devices.CPU and isinstance(array, int | float)):
        return array
    if not is_array(array):
        if not isinstance(array, np.generic | int | float):
            raise TypeError(
                f"only arrays can be sent to {device}, and this is a {type(array).__name__}. "
                "Move a Variable or a link with its own to_cpu, to_gpu or to_device"
            )
        array = np.asarray(array)
    with contextlib.nullcontext() if stream is None else stream:
        return device.send(array)


def to_cpu(array: Any, stream: Any = None) -> Any:
    """Return an array, or a list or tuple of arrays, in host memory."""
    return map_leaves(functools.partial(_sent, device=devices.CPU, stream=stream), array)


def to_gpu(array: Any, device: Any = None, stream: Any = None) -> Any:
    """Return an array, or a list or tuple of arrays, on a GPU: by default the current one."""
    return map_leaves(
        functools.partial(_sent, device=devices.get_gpu(device), stream=stream), array
    )


def copy(array: Array, out: Array = None, out_device: Any = None, stream: Any = None) -> Array:
    """Copy an array into `out`, or into a new array on the GPU `out_device` or its own."""
    home = devices.device_of(array if out is None else out)
    device = devices.get_gpu(home if out is not None or out_device is None else out_device)
    moved = _sent(array, device, stream)
    with device.create_context():
        if out is None:
            return moved.copy() if moved is array else moved
        out[...] = moved
    return out
