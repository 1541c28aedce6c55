"""Where arrays live. CuPy is imported only when a GPU is asked for or asked about."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import explained
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import concrete, keep_python
from staticgraph.ir.spec import describe
from staticgraph.support.arrays import Array, is_array, is_gpu_array, loaded_cupy, working_on
from staticgraph.support.configuration import config, using_config
from staticgraph.support.tree import map_leaves


def find_cupy() -> Any:
    """Return CuPy, or None. Importing it here leaves a decorated call free to replay."""
    try:
        import cupy
    except ImportError:
        return None
    return cupy


def find_gpus() -> tuple[int, str]:
    """Return how many GPUs can be used and, if none, the reason."""
    try:
        import cupy
    except ImportError as error:
        return 0, "CuPy is not installed" if error.name == "cupy" else f"CuPy fails: {error}"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return 0, f"CUDA does not start ({error})"
    return count, "" if count else "CUDA sees no GPU"


def require_gpu(index: int = 0) -> Any:
    """Return CuPy, or raise if GPU `index` cannot be used."""
    count, obstacle = find_gpus()
    if 0 <= index < count:
        return loaded_cupy()
    if count:
        obstacle, fix = f"CUDA sees {count}", f"give a number from 0 to {count - 1}."
    elif "CuPy" in obstacle:
        fix = 'use device -1, the CPU, or run pip install ".[cuda13]" (or cuda12) in the checkout.'
    else:
        fix = "use device -1, the CPU, or check nvidia-smi and CUDA_VISIBLE_DEVICES."
    raise RuntimeError(explained(f"GPU {index} is not available.", f"{obstacle}.", fix))


class Device:
    """A place for arrays."""

    name = ""

    @property
    def xp(self) -> Any:
        """The module that makes this device's arrays: NumPy or CuPy."""
        raise NotImplementedError

    @property
    def supported_array_types(self) -> tuple[type, ...]:
        return (self.xp.ndarray,)

    def is_array_supported(self, array: Array) -> bool:
        return is_array(array) and device_of(array) == self

    def send(self, arrays: Any) -> Any:
        """Return an array, or a list or tuple of arrays, on this device."""
        return map_leaves(lambda x: None if x is None else self.send_array(x), arrays)

    def send_array(self, array: Array) -> Array:
        raise NotImplementedError

    def use(self) -> None:
        """Make this the device on which `xp` creates arrays."""

    def create_context(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager that does what `use` does, for one block."""
        return contextlib.nullcontext()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)


class CpuDevice(Device):
    """Host memory, as NumPy arrays."""

    name = "@numpy"
    xp = np

    @staticmethod
    def from_array(array: Any) -> Device | None:
        return CPU if isinstance(array, np.ndarray) else None

    def send_array(self, array: Array) -> Array:
        return concrete(array).get() if is_gpu_array(array) else array


class GpuDevice(Device):
    """The memory of one GPU, as CuPy arrays. `device` is its number or a `cupy.cuda.Device`."""

    def __init__(self, device: Any) -> None:
        self.index = operator.index(getattr(device, "id", device))
        self.name = f"@cupy:{self.index}"
        require_gpu(self.index)

    @staticmethod
    def from_array(array: Any) -> Device | None:
        return device_of(array) if is_gpu_array(array) else None

    @classmethod
    def from_device_id(cls, device_id: int) -> GpuDevice:
        return cls(device_id)

    @property
    def xp(self) -> Any:
        return loaded_cupy()

    @property
    def device(self) -> Any:
        """The `cupy.cuda.Device`."""
        return self.xp.cuda.Device(self.index)

    def send_array(self, array: Array) -> Array:
        if self.is_array_supported(array):
            return array
        if is_gpu_array(array):
            return self._fetch(concrete(array))
        with self.device:
            return self.xp.array(array)

    def _fetch(self, array: Array) -> Array:
        """CuPy queues the copy on this GPU's stream, in no order with the work of the other."""
        current_stream = self.xp.cuda.get_current_stream
        with array.device:
            array = array if array.flags.c_contiguous else array.copy()
            written = current_stream().record()
        with self.device:
            current_stream().wait_event(written)
            copy = array.copy()  # It is made on the current GPU.
            copied = current_stream().record()
        with array.device:
            current_stream().wait_event(copied)
        return copy

    def use(self) -> None:
        self.device.use()

    def create_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.device


class ChainerxDevice(Device):
    """A device named `native:n` or `cuda:n`. Its arrays are those of `fallback_device`.

    Every `native:n` is host memory, so any machine has several devices.
    """

    def __init__(self, device: Any) -> None:
        backend, colon, index = str(getattr(device, "name", device)).partition(":")
        if backend not in ("native", "cuda") or (colon and not index.isdecimal()):
            raise _unknown(device)
        self.index = int(index or 0)
        self.name = f"{backend}:{self.index}"
        self.fallback_device = CPU if backend == "native" else _gpu(self.index)

    @staticmethod
    def from_array(array: Any) -> Device | None:
        device = getattr(array, "device", None)
        return device if isinstance(device, ChainerxDevice) else None

    @property
    def xp(self) -> Any:
        return self.fallback_device.xp

    def is_array_supported(self, array: Array) -> bool:
        return self.fallback_device.is_array_supported(array)

    def send_array(self, array: Array) -> Array:
        return self.fallback_device.send_array(array)

    def use(self) -> None:
        keep_python(Obstacle.CHANGES, "the default device")
        self.fallback_device.use()
        config.default_device = self.name

    @contextlib.contextmanager
    def create_context(self) -> Iterator[None]:
        with self.fallback_device.create_context(), using_config("default_device", self.name):
            yield


BUILT_IN_DEVICES = (CpuDevice, GpuDevice, ChainerxDevice)
CPU = CpuDevice()
_GPUS: dict[int, GpuDevice] = {}


def _gpu(index: int) -> Device:
    if index not in _GPUS:
        _GPUS[index] = GpuDevice(index)
    return _GPUS[index]


def device_of(array: Array) -> Device:
    return _gpu(array.device.id) if is_gpu_array(array) else CPU


def sent_beside(neighbour: Array, array: Array) -> Array:
    """Return `array` on the device of `neighbour`."""
    return device_of(neighbour).send_array(array)


def move_beside(variable: Any, arrays: dict[str, Any]) -> None:
    """Replace those of the arrays that are not on the Variable's device with copies that are."""
    if loaded_cupy():
        device = device_of(variable.stored_array)
        for name, value in arrays.items():
            if is_array(value) and device_of(value) is not device:
                keep_python(Obstacle.SEVERAL_DEVICES)
                arrays[name] = device.send_array(value)


def overwrite(array: Array, values: Array) -> None:
    """Do `array[...] = values`, wherever the two are."""
    with working_on(array):
        array[...] = sent_beside(array, values)


def require_one_device(what: str, arrays: Sequence[Array]) -> None:
    """Raise if the arrays are on several devices. A 0-d host array goes with any."""
    placed = {device_of(x): x for x in arrays if is_array(x) and (x.shape or is_gpu_array(x))}
    if len(placed) > 1:
        places = [f"{describe(array)} is on {device}" for device, array in placed.items()]
        raise TypeError(
            explained(
                f"{what} takes arrays on one device.",
                cause=f"{' and '.join(places)}.",
                fix="move the model with model.to_device(device), data with device.send(x).",
            )
        )


def get_device(device_spec: Any) -> Device:
    """Return the device that a number, a name or a device stands for.

    A negative number and `'@numpy'` are the CPU; `n` and `'@cupy:n'` are GPU n. `'native:n'` and
    `'cuda:n'` are the same two under ChainerX's names.
    """
    if isinstance(device_spec, Device):
        return device_spec
    if device_spec is np:
        return CPU
    if isinstance(device_spec, str):
        number = device_spec.removeprefix("@cupy:")
        if device_spec == CPU.name:
            return CPU
        if not (number.isdecimal() or device_spec.removeprefix("-").isdecimal()):
            return ChainerxDevice(device_spec)
        device_spec = int(number)
    index = getattr(device_spec, "id", device_spec)  # A `cupy.cuda.Device` has one.
    if isinstance(index, bool) or not isinstance(index, int | np.integer):
        raise _unknown(device_spec)
    return CPU if index < 0 else _gpu(int(index))


def get_gpu(device: Any = None) -> Device:
    """Return the GPU that `device` names, or the current one."""
    target = get_device(require_gpu().cuda.Device() if device is None else device)
    if target.xp is np:
        raise ValueError(f"{device!r} is not a GPU; to_device takes any device")
    return target


def using_device(device_spec: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager within which new arrays are made on this device."""
    return get_device(device_spec).create_context()


class DeviceResident:
    """An object whose arrays are on one device. A subclass extends `to_device` to move its own."""

    _device: Device = CPU

    @property
    def device(self) -> Device:
        return self._device

    @property
    def xp(self) -> Any:
        return self.device.xp

    @property
    def _device_id(self) -> int | None:
        """The GPU's number, which libraries read although Chainer never documented it."""
        return None if self.xp is np else self.device.index  # type: ignore[attr-defined]

    def to_device(self, device: Any) -> Any:
        self._device = get_device(device)
        return self

    def to_cpu(self) -> Any:
        return self.to_device(CPU)

    def to_gpu(self, device: Any = None) -> Any:
        return self.to_device(get_gpu(device))

    def to_chx(self) -> Any:
        """Move to the `native` or `cuda` device that names the same memory."""
        device = self.device
        if isinstance(device, GpuDevice):
            return self.to_device(f"cuda:{device.index}")
        return self.to_device("native:0" if device == CPU else device)

    def from_chx(self) -> Any:
        """Undo `to_chx`."""
        return self.to_device(getattr(self.device, "fallback_device", self.device))


def _unknown(device_spec: Any) -> ValueError:
    return ValueError(
        f"{device_spec!r} names no device. The CPU is -1, '@numpy' or 'native:0'; "
        "the first GPU is 0, '@cupy:0' or 'cuda:0'"
    )
