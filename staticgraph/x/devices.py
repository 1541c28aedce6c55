"""The `native` and `cuda` backends, and the device on which new arrays are made."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from staticgraph.devices import device as core
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import config

__all__ = [
    "Backend", "Context", "Device", "get_backend", "get_default_device", "get_device",
    "is_available", "set_default_device", "using_device",
]  # fmt: skip

_NATIVE_DEVICES = 4


class Device(core.ChainerxDevice):
    """One device of a backend, such as `native:0`."""

    @property
    def backend(self) -> Backend:
        """The backend that this device belongs to."""
        return Backend(self.name.partition(":")[0])

    def synchronize(self) -> None:
        """Wait until the device has finished its work."""
        if isinstance(self.fallback_device, core.GpuDevice):
            self.fallback_device.device.synchronize()

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)


@dataclass(frozen=True)
class Backend:
    """A kind of device: `native` or `cuda`."""

    name: str = "native"

    def get_device(self, index: int) -> Device:
        """Return this backend's device with the given number."""
        return Device(f"{self.name}:{index}")

    def get_device_count(self) -> int:
        """Return the number of GPUs, or 4 for `native`, whose devices all share host memory."""
        return _NATIVE_DEVICES if self.name == "native" else core.find_gpus()[0]


def get_backend(backend_name: str) -> Backend:
    """Return the `native` or the `cuda` backend."""
    if backend_name not in ("native", "cuda"):
        raise ValueError(f"the backends are 'native' and 'cuda', not {backend_name!r}")
    return Backend(backend_name)


def get_device(*args: Any) -> Device:
    """Return a device by its name, or by a backend's name and an index. None is the default."""
    if len(args) == 2:
        return get_backend(args[0]).get_device(args[1])
    if len(args) > 2:
        raise TypeError("get_device takes a device's name, or a backend's name and an index")
    if not args or args[0] is None:
        return get_default_device()
    device = core.get_device(args[0])
    if isinstance(device, core.GpuDevice):
        return Device(f"cuda:{device.index}")
    return Device("native" if device == core.CPU else device)


def home_of(array: Array, preferred: Device | None = None) -> Device:
    """Return the device for a NumPy or CuPy array: the preferred or default one, if it will do."""
    device = get_default_device() if preferred is None else preferred
    return device if device.is_array_supported(array) else get_device(core.device_of(array))


def get_default_device() -> Device:
    """Return the device on which this thread's new arrays are made: at first, `native:0`."""
    return Device(config.default_device)


def set_default_device(device: Any) -> None:
    """Choose where this thread's new arrays are made."""
    keep_python(Obstacle.CHANGES, "the default device")
    get_device(device).use()


def using_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that sets the default device for one block."""
    return get_device(device).create_context()


def is_available() -> bool:
    """Return True: the `native` backend needs nothing but NumPy."""
    return True


class Context:
    """The backends and their devices. Every context holds the same ones."""

    get_backend = staticmethod(get_backend)
    get_device = staticmethod(get_device)
