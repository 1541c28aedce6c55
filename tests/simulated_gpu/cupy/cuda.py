"""`cupy.cuda`: devices, streams and NCCL."""

import ctypes
import functools
import types

from cupy import _machine
from cupy._machine import DEVICES, current


class Device:
    compute_capability = "90"
    attributes = {"MultiProcessorCount": 132}

    def __init__(self, device=None):
        self.id = current.device if device is None else int(device)
        self._earlier = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        self._earlier.append(current.device)
        return self.use()

    def __exit__(self, *_):
        current.device = self._earlier.pop()

    def use(self):
        if not 0 <= self.id < DEVICES:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        current.device = self.id
        return self

    def synchronize(self):
        _machine.finish_device(self.id)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        if null or ptds:
            self.ptr = _machine.PER_THREAD_STREAM if ptds else _machine.LEGACY_STREAM
        else:
            self.ptr = _machine.new_queue(current.device, not non_blocking)

    def __enter__(self):
        self._earlier = current.device, current.streams[current.device]
        current.streams[current.device] = self.ptr
        return self

    def __exit__(self, *_):
        device, stream = self._earlier
        current.streams[device] = stream

    def synchronize(self):
        _machine.queue_of(current.device, self.ptr).finish()


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


def get_current_stream(device_id=-1):
    stream = object.__new__(Stream)
    stream.ptr = current.streams[current.device if device_id == -1 else device_id]
    return stream


_PROPERTIES = {"name": b"a simulated GPU", "totalGlobalMem": 1 << 30, "major": 9, "minor": 0}
runtime = types.SimpleNamespace(
    getDevice=lambda: current.device,
    getDeviceCount=lambda: DEVICES,
    getDeviceProperties=lambda device: _PROPERTIES,
    driverGetVersion=lambda: 13000,
)


class _LoneCommunicator:
    """NCCL refuses two ranks on one GPU, so the tests only ever make a world of one."""

    def __init__(self, size, key, rank):
        assert (size, rank) == (1, 0)
        self._device = current.device

    def allReduce(self, source, target, count, dtype, op, stream):
        assert (op, current.device) == (nccl.NCCL_SUM, self._device)
        copy = functools.partial(ctypes.memmove, target, source, count * _NCCL_SIZES[dtype])
        _machine.queue_of(self._device, stream).add(copy)

    def destroy(self):
        self._device = None


_NCCL_SIZES = {2: 4, 4: 8, 7: 4, 8: 8}
nccl = types.SimpleNamespace(
    available=True, get_unique_id=bytes, NcclCommunicator=_LoneCommunicator,
    NCCL_SUM=0, NCCL_INT32=2, NCCL_INT64=4, NCCL_FLOAT32=7, NCCL_FLOAT64=8,
)  # fmt: skip
