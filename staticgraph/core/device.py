"""Where arrays live."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from staticgraph.ir.spec import Array


def is_array(value: Any) -> bool:
    """Tell whether a Variable can hold `value`."""
    return isinstance(value, np.ndarray)


class Device:
    """A place for arrays."""

    name: str
    xp: ModuleType

    def send(self, arrays: Any) -> Any:
        """Return an array, or a list or tuple of arrays, on this device."""
        if isinstance(arrays, list | tuple):
            return type(arrays)(map(self.send, arrays))
        return None if arrays is None else self.send_array(arrays)

    def send_array(self, array: Array) -> Array:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name


class CpuDevice(Device):
    """Host memory, as NumPy arrays."""

    name = "@numpy"
    xp = np

    def send_array(self, array: Array) -> Array:
        return array


CPU = CpuDevice()


def device_of(array: Array) -> Device:
    return CPU


def get_device(device_spec: Any) -> Device:
    """Return the device that a number, a name or a device stands for."""
    if isinstance(device_spec, Device):
        return device_spec
    if device_spec is np or device_spec == CPU.name or str(device_spec).startswith("-"):
        return CPU
    raise ValueError(f"{device_spec!r} names no device; use -1 or '@numpy' for the CPU")
