"""A real GPU: all that cannot be tested without one.

CuPy holds the memory and names the caller's stream. The rest goes straight to the driver and to
cuBLAS, because CuPy can neither overlap launches nor call cuBLAS while a stream is captured.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import cupy
import numpy as np

from staticgraph_kernels import system
from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cuda.blas import GemmCall
from staticgraph_kernels.cuda.device import Command
from staticgraph_kernels.cuda.launch import Launch, grid_size
from staticgraph_kernels.cuda.ptx import ENTRY, ptx_of
from staticgraph_kernels.cuda.thread import THREADS, Gpu

_NOT_READY = 600
_NON_BLOCKING = 1
_PER_THREAD_STREAM = 2
_PORTABLE_AND_MAPPED = 3
_CAPTURE_RELAXED = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_NO_TIMING = 2
_R_32F, _R_64F, _R_16BF = 0, 1, 14
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_BLAS_TYPES = {  # Of the operands, of the result and of the arithmetic.
    "float64": (_R_64F, _R_64F, _COMPUTE_64F),
    "float32": (_R_32F, _R_32F, _COMPUTE_32F),
    "tf32": (_R_32F, _R_32F, _COMPUTE_32F_FAST_TF32),
    "bfloat16": (_R_16BF, _R_32F, _COMPUTE_32F),
}
_BLAS_DEFAULT_ALGORITHM = -1
_BLAS_WORKSPACE_BYTES = 32 << 20
_MOST_COPIES, _STAGED_BYTES = 32, 128 << 10  # In each half of the ring of uploads.
_FIRST_TO_CAPTURE_OVERLAP = 12030

_cuda = ctypes.CDLL(system.CUDA_DRIVER)
# Waiting for a whole device would spoil a capture that another thread has begun.
_capturing = threading.RLock()


class CudaError(RuntimeError):
    """The driver or cuBLAS refused a call."""


def _check(status: int, call: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _cuda.cuGetErrorName(status, byref(name))
        raise CudaError(f"{call} failed with {(name.value or b'an unknown error').decode()}")


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_cuda, name)(*arguments), name)


def _made_by(name: str, *arguments: Any) -> c_void_p:
    _call(name, byref(handle := c_void_p()), *arguments)
    return handle


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_OVERLAP = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))


class _Blas:
    """A handle and a workspace for one schedule, since schedules may run on different streams."""

    def __init__(self) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        self.workspace = cupy.empty(_BLAS_WORKSPACE_BYTES, np.uint8)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CudaError(f"{name} failed with cuBLAS status {status}")

    def destroyer(self) -> Callable[[], None]:
        return functools.partial(self._library.cublasDestroy_v2, self._handle)

    def multiply(self, call: GemmCall, stream: c_void_p) -> None:
        gemm, handle, (c, a, b) = call.gemm, self._handle, map(c_void_p, call.addresses)
        operands, result, arithmetic = _BLAS_TYPES[gemm.precision]
        number = ctypes.c_double if result == _R_64F else ctypes.c_float
        self._call("cublasSetStream_v2", handle, stream)  # This resets the workspace.
        workspace = c_void_p(self.workspace.data.ptr), c_size_t(_BLAS_WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", handle, *workspace)
        self._call(
            "cublasGemmStridedBatchedEx",
            *(handle, int(gemm.a.transposed), int(gemm.b.transposed), gemm.m, gemm.n, gemm.k),
            *(byref(number(1)), a, operands, gemm.a.pitch, c_int64(gemm.a.batch_stride)),
            *(b, operands, gemm.b.pitch, c_int64(gemm.b.batch_stride)),
            *(byref(number(0)), c, result, gemm.m, c_int64(gemm.m * gemm.n)),
            *(gemm.batch, arithmetic, _BLAS_DEFAULT_ALGORITHM),
        )


def _pinned(size: int, undo: list[Callable[[], Any]]) -> int:
    """Return the address of new host memory. Under unified addressing it is the device's too."""
    memory = _made_by("cuMemHostAlloc", c_size_t(size), _PORTABLE_AND_MAPPED)
    undo.append(functools.partial(_cuda.cuMemFreeHost, memory))
    return memory.value or 0


class _Uploads:
    """Sends a block that the host goes on changing.

    The driver may read a copy's source at any time until the copy is done, even pageable memory.
    So each is sent from a ring, either half of which is reused once an event has passed.
    """

    def __init__(self, block: np.ndarray, target: int, undo: list[Callable[[], Any]]) -> None:
        self._block, self._source, self._size = block, block.ctypes.data, c_size_t(block.size)
        self._target, self._turn = c_uint64(target), 0
        self._copies = min(_MOST_COPIES, max(1, _STAGED_BYTES // block.size))
        start = _pinned(2 * self._copies * block.size, undo)
        self._ring = [c_void_p(start + i * block.size) for i in range(2 * self._copies)]
        self._events = [_made_by("cuEventCreate", _NO_TIMING) for _ in range(2)]
        undo += [functools.partial(_cuda.cuEventDestroy_v2, event) for event in self._events]

    def send(self, stream: c_void_p) -> None:
        half, place = divmod(self._turn, self._copies)
        if place == 0:
            _call("cuEventSynchronize", self._events[half])
        ctypes.memmove(copy := self._ring[self._turn], self._source, self._block.size)
        _call("cuMemcpyHtoDAsync_v2", self._target, copy, self._size, stream)
        if place == self._copies - 1:
            _call("cuEventRecord", self._events[half], stream)
        self._turn = (self._turn + 1) % len(self._ring)


class _Queue:
    def __init__(
        self, device: Driver, arena_bytes: int, call_block: np.ndarray, checks: int
    ) -> None:
        self._device = device
        self._undo: list[Callable[[], Any]] = []
        # Launches may outlive this object, so the device lets go of things when it is next idle.
        weakref.finalize(self, device.abandoned.extend, self._undo).atexit = False
        with device.current():
            device.release_abandoned()
            self.arena = cupy.empty(arena_bytes + call_block.size, np.uint8)
            self._stream = device.stream()
            self.call_address = self.arena.data.ptr + arena_bytes
            self._uploads = _Uploads(call_block, self.call_address, self._undo)
            self.verdict_address = _pinned(8 * checks + 8, self._undo)
        mapped = (c_int64 * (checks + 1)).from_address(self.verdict_address)
        self.verdicts = np.frombuffer(memoryview(mapped), np.int64)[:checks]
        self.verdicts[:] = self.code_bytes = 0
        self._handle = c_void_p(self._stream[0])
        self._blas: _Blas | None = None
        self._holds_memory = False
        self._spare: list[Any] = []

    def _load(self, ptx: bytes) -> c_void_p:
        with self._device.current():
            module = _made_by("cuModuleLoadData", ptx)
            self._undo.append(functools.partial(_cuda.cuModuleUnload, module))
            self.code_bytes += len(ptx)
            return _made_by("cuModuleGetFunction", module, ENTRY.encode())

    def _own_blas(self) -> _Blas:
        if self._blas is None:
            with self._device.current():
                self._blas = _Blas()
            self._undo.append(self._blas.destroyer())
        return self._blas

    def multiplier(self) -> Callable[[GemmCall], None]:
        self._own_blas()  # Its workspace is taken on the same stream as the arena.
        return self._multiply

    def _multiply(self, call: GemmCall) -> None:
        with self._device.current():
            self._own_blas().multiply(call, self._handle)

    def record(self, commands: Sequence[Command]) -> Callable[[c_void_p], int]:
        gpu, cache = self._device.gpu, DiskCache()
        distinct = dict.fromkeys(c.parts for c in commands if isinstance(c, Launch))
        with ThreadPoolExecutor(8) as pool:  # The driver assembles one while LLVM writes the next.
            loaded = pool.map(self._load, (ptx_of(parts, gpu, cache) for parts in distinct))
            functions = dict(zip(distinct, loaded, strict=True))
        with self._device.current():
            blas = self._own_blas() if any(isinstance(c, GemmCall) for c in commands) else None
            issue = functools.partial(_issue, commands, functions, blas, self._device)
            try:
                graph = _captured(issue)
            except CudaError as error:
                warnings.warn(f"kernels are launched one by one, since {error}", stacklevel=2)
                return issue
        self._undo.append(functools.partial(_cuda.cuGraphExecDestroy, graph))
        return functools.partial(_cuda.cuGraphLaunch, graph)

    def submit(self, recording: Callable[[c_void_p], int], upload: bool) -> None:
        device = self._device
        _check(_cuda.cuCtxPushCurrent_v2(device.context), "cuCtxPushCurrent")
        try:
            if (stream := device.stream()) != self._stream:
                self._move_to(stream)
            if upload:
                self._uploads.send(self._handle)
            _check(recording(self._handle), "cuGraphLaunch")
        finally:
            _cuda.cuCtxPopCurrent_v2(None)

    def _move_to(self, stream: tuple[int, int]) -> None:
        """Runs share the arena, and CuPy's pool orders its reuse only on the first stream."""
        with _capturing:
            _call("cuCtxSynchronize")
        self._stream, self._handle = stream, c_void_p(stream[0])
        if not self._holds_memory:
            self._holds_memory = True
            self._undo.append([self.arena, self._blas, self._spare].clear)

    def replace_spare(self, size: int) -> Any:
        with self._device.current():
            self._spare[:] = [cupy.empty(size, np.uint8)]
        return self._spare[0]

    def is_idle(self) -> bool:
        with self._device.current():
            status = _cuda.cuStreamQuery(self._handle)
        if status != _NOT_READY:
            _check(status, "a kernel")
        return not status


def _issue(
    commands: Sequence[Command], functions: Any, blas: Any, device: Driver, stream: c_void_p
) -> int:
    overlaps = False
    for command in commands:
        if isinstance(command, GemmCall):
            blas.multiply(command, stream)
        else:
            words = (c_uint64 * len(command.words))(*command.words)
            start = ctypes.addressof(words)
            parameters = (c_void_p * len(words))(*range(start, start + 8 * len(words), 8))
            grid = (grid_size(command.parts, device.gpu), 1, 1)
            configuration = _Configuration(grid, (THREADS, 1, 1), 0, stream, _OVERLAP, overlaps)
            function = functions[command.parts]
            _call("cuLaunchKernelEx", byref(configuration), function, parameters, None)
        overlaps = device.overlaps_launches and isinstance(command, Launch)
    return 0


def _captured(issue: Callable[[c_void_p], int]) -> c_void_p:
    with _capturing, contextlib.ExitStack() as stack:
        stream, graph = _made_by("cuStreamCreate", _NON_BLOCKING), c_void_p()
        stack.callback(_cuda.cuStreamDestroy_v2, stream)
        _call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
        try:
            issue(stream)
        finally:
            _call("cuStreamEndCapture", stream, byref(graph))
            stack.callback(_cuda.cuGraphDestroy, graph)
        return _made_by("cuGraphInstantiateWithFlags", graph, c_uint64(0))


class Driver:
    """One GPU, through the context that CuPy uses."""

    xp = cupy
    to_host = staticmethod(cupy.asnumpy)

    def __init__(self, number: int) -> None:
        self.number, device = number, cupy.cuda.Device(number)
        self.gpu = Gpu(int(device.compute_capability), device.attributes["MultiProcessorCount"])
        is_recent = cupy.cuda.runtime.driverGetVersion() >= _FIRST_TO_CAPTURE_OVERLAP
        self.overlaps_launches = self.gpu.overlaps_launches and is_recent
        _call("cuDeviceGet", byref(handle := c_int()), number)
        self.context = _made_by("cuDevicePrimaryCtxRetain", handle)
        self.abandoned: list[Callable[[], Any]] = []

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with cupy.cuda.Device(self.number):
            _call("cuCtxPushCurrent_v2", self.context)
            try:
                yield
            finally:
                _cuda.cuCtxPopCurrent_v2(None)

    def stream(self) -> tuple[int, int]:
        """Return the caller's stream, and the thread if the handle alone does not identify it."""
        handle = cupy.cuda.get_current_stream(self.number).ptr
        return handle, threading.get_ident() if handle == _PER_THREAD_STREAM else 0

    def release_abandoned(self) -> None:
        with _capturing:
            count = len(self.abandoned)
            if count:
                _call("cuCtxSynchronize")
            for release in reversed(self.abandoned[:count]):
                release()
            del self.abandoned[:count]

    def holds(self, array: Any) -> bool:
        if not isinstance(array, cupy.ndarray):
            return False
        return array.data.device_id == self.number or not array.size

    def address(self, array: Any) -> int:
        return array.data.ptr

    def view(self, array: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
        return cupy.ndarray(shape, dtype, array.data + offset, strides)

    def queue(self, arena_bytes: int, call_block: np.ndarray, checks: int) -> _Queue:
        return _Queue(self, arena_bytes, call_block, checks)


driver_for = functools.cache(Driver)
