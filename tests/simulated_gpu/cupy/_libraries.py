"""The CUDA driver and cuBLAS as C functions, so that a badly passed argument arrives badly.

The prototypes and constants are those of `cuda.h` and `cublas_api.h`. A module is not PTX but a
ticket for the same launch, compiled for the host.
"""

import ctypes
import functools
import itertools
import sys
import traceback
import types
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from cupy import _machine
from cupy._machine import current

_INVALID_VALUE, _INVALID_CONTEXT, _NOT_READY, _CAPTURE_UNSUPPORTED, _UNKNOWN = 1, 201, 600, 900, 999
_ERROR_NAME = ctypes.create_string_buffer(b"a simulated error")
_TF32_MATH = 3
_FIRST_CONTEXT = 1 << 41
_Out = POINTER(c_void_p)

libraries = {"libcuda.so.1": types.SimpleNamespace(), "libcublas.so": types.SimpleNamespace()}
objects = {}
"""By handle: all that has been made and not destroyed."""
_handles = itertools.count(1 << 42)
prototypes, _tickets = {}, {}


class _Refusal(Exception):
    pass


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("count", c_uint),
    )


def _exported(*parameters, name=None):
    def export(function):
        def entry(*arguments):
            try:
                with _machine.lock:
                    return function(*arguments) or 0
            except _Refusal as refusal:
                return refusal.args[0]
            except Exception:
                _machine.faults.append(traceback.format_exc())
                return _UNKNOWN

        symbol = name or function.__name__
        prototypes[symbol] = ctypes.CFUNCTYPE(c_int, *parameters)(entry)
        # As from a real library, the caller gets a function whose parameters nobody declared.
        undeclared = ctypes.cast(prototypes[symbol], ctypes.CFUNCTYPE(c_int))
        library = "libcublas.so" if symbol.startswith("cublas") else "libcuda.so.1"
        setattr(libraries[library], symbol, undeclared)
        return function

    return export


def _device():
    if not current.contexts:
        raise _Refusal(_INVALID_CONTEXT)
    return current.contexts[-1]


def _queue(stream):
    queue = _machine.queue_of(_device(), stream or _machine.LEGACY_STREAM)
    assert queue.device == _device(), "the stream is another device's"
    return queue


def _make(out, kind, **contents):
    out[0] = handle = next(_handles)
    objects[handle] = types.SimpleNamespace(kind=kind, device=_device(), **contents)


def _find(handle, kind):
    found = objects[handle]
    assert (found.kind, found.device) == (kind, _device())
    return found


def _destroy(handle, kind):
    _find(handle, kind)
    del objects[handle]


@_exported(c_int, _Out)
def cuGetErrorName(status, out):
    out[0] = ctypes.addressof(_ERROR_NAME)


@_exported(POINTER(c_int), c_int)
def cuDeviceGet(out, number):
    out[0] = number


@_exported(_Out, c_int)
def cuDevicePrimaryCtxRetain(out, device):
    out[0] = _FIRST_CONTEXT + device


@_exported(c_void_p)
def cuCtxPushCurrent_v2(context):
    current.contexts.append(range(_FIRST_CONTEXT, _FIRST_CONTEXT + _machine.DEVICES).index(context))


@_exported(_Out)
def cuCtxPopCurrent_v2(out):
    current.contexts.pop()


@_exported()
def cuCtxSynchronize():
    if any(q.captured is not None and q.device == _device() for q in _machine.queues.values()):
        raise _Refusal(_CAPTURE_UNSUPPORTED)
    _machine.finish_device(_device())


@_exported(_Out, c_size_t, c_uint)
def cuMemHostAlloc(out, size, flags):
    assert flags & 2, "kernels reach host memory only if it is mapped"
    block = np.full(size, 0xFF, np.uint8)
    out[0] = block.ctypes.data
    objects[out[0]] = types.SimpleNamespace(kind="host memory", device=_device(), block=block)


@_exported(c_void_p)
def cuMemFreeHost(address):
    _machine.finish_device(_device())
    _destroy(address, "host memory")


@_exported(c_uint64, c_void_p, c_size_t, c_void_p)
def cuMemcpyHtoDAsync_v2(target, source, size, stream):
    staged = ctypes.string_at(source, size)
    _queue(stream).add(functools.partial(ctypes.memmove, target, staged, size))


def _ticket(parts, gpu, cache):
    from staticgraph_kernels.cuda import emulator, launch

    compiled = emulator._compile(parts, gpu, cache)
    ticket = compiled.symbol.encode()
    _tickets[ticket] = compiled, launch.word_count(parts), launch.grid_size(parts, gpu)
    return ticket


@_exported(_Out, c_char_p)
def cuModuleLoadData(out, ticket):
    from staticgraph_kernels.cuda import emulator

    compiled, words, blocks = _tickets[ticket]
    library = emulator.Library([compiled])
    entry = emulator._Entry(library.address(compiled.symbol))
    run = functools.partial(emulator._run, entry, blocks=blocks)
    _make(out, "module", library=library, run=run, words=words, blocks=blocks)


@_exported(c_void_p)
def cuModuleUnload(module):
    _destroy(module, "module")


@_exported(_Out, c_void_p, c_char_p)
def cuModuleGetFunction(out, module, name):
    _find(module, "module")
    assert name == b"staticgraph_launch"
    out[0] = module


@_exported(POINTER(_Configuration), c_void_p, POINTER(POINTER(c_uint64)), _Out)
def cuLaunchKernelEx(pointer, function, parameters, extra):
    configuration, module = pointer[0], _find(function, "module")
    assert list(configuration.sizes) == [module.blocks, 1, 1, 256, 1, 1, 0] and not extra
    for attribute in configuration.attributes[: configuration.count]:
        assert (attribute.id, attribute.value[0]) == (6, 1)
    words = np.array([parameter[0] for parameter in parameters[: module.words]], np.uint64)
    _queue(configuration.stream).add(lambda: objects[function].run(words))


@_exported(_Out, c_uint)
def cuStreamCreate(out, flags):
    out[0] = _machine.new_queue(_device(), not flags & 1)


@_exported(c_void_p)
def cuStreamDestroy_v2(stream):
    _queue(stream).run()
    del _machine.queues[stream]


@_exported(c_void_p)
def cuStreamQuery(stream):
    """Asking is what makes time pass."""
    was_busy = bool(_queue(stream).waiting)
    _queue(stream).run()
    return _NOT_READY * was_busy


@_exported(c_void_p, c_int)
def cuStreamBeginCapture_v2(stream, mode):
    if mode not in range(3):
        raise _Refusal(_INVALID_VALUE)
    if not stream:
        raise _Refusal(_CAPTURE_UNSUPPORTED)
    _queue(stream).captured = []


@_exported(c_void_p, _Out)
def cuStreamEndCapture(stream, out):
    queue = _queue(stream)
    _make(out, "graph", actions=list(queue.captured))
    queue.captured = None


@_exported(c_void_p)
def cuGraphDestroy(graph):
    _destroy(graph, "graph")


@_exported(_Out, c_void_p, c_uint64)
def cuGraphInstantiateWithFlags(out, graph, flags):
    assert not flags
    _make(out, "executable", actions=_find(graph, "graph").actions)


@_exported(c_void_p)
def cuGraphExecDestroy(executable):
    _destroy(executable, "executable")


@_exported(c_void_p, c_void_p)
def cuGraphLaunch(executable, stream):
    queue = _queue(stream)
    for action in _find(executable, "executable").actions:
        queue.add(action)


@_exported(_Out)
def cublasCreate_v2(out):
    _make(out, "cuBLAS", stream=None, workspace=None, math=0)


@_exported(c_void_p)
def cublasDestroy_v2(handle):
    _destroy(handle, "cuBLAS")


@_exported(c_void_p, c_void_p)
def cublasSetStream_v2(handle, stream):
    vars(_find(handle, "cuBLAS")).update(stream=stream, workspace=None)


@_exported(c_void_p, c_void_p, c_size_t)
def cublasSetWorkspace_v2(handle, address, size):
    assert address % 256 == 0
    _find(handle, "cuBLAS").workspace = address, size


@_exported(c_void_p, c_int)
def cublasSetMathMode(handle, math):
    assert math in (0, _TF32_MATH)
    _find(handle, "cuBLAS").math = math


def _matrices(dtype, address, pitch, stride, batch, rows, columns, transposed=False):
    """Return column-major matrices."""
    assert pitch >= (columns if transposed else rows)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    steps = (stride, pitch, 1) if transposed else (stride, 1, pitch)
    strides = [step * dtype.itemsize for step in steps]
    return np.lib.stride_tricks.as_strided(first, (batch, rows, columns), strides)


def _gemm(dtype, handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
    state, beta, batch = _find(handle, "cuBLAS"), rest[6], rest[10]
    assert state.workspace and (alpha[0], beta[0]) == (1, 0)
    a = _matrices(dtype, *rest[0:3], batch, m, k, transposes_a)
    b = _matrices(dtype, *rest[3:6], batch, k, n, transposes_b)
    c = _matrices(dtype, *rest[7:10], batch, m, n)
    rounds = state.math == _TF32_MATH and dtype == np.float32

    def factor(x):
        return (x.view(np.int32) + (1 << 12) & -1 << 13).view(dtype) if rounds else x

    _queue(state.stream).add(lambda: np.copyto(c, factor(a) @ factor(b)))


for _letter, _number in ("S", ctypes.c_float), ("D", ctypes.c_double):
    _matrix, _scale = (c_void_p, c_int, c_int64), POINTER(_number)
    _parameters = c_void_p, *[c_int] * 5, _scale, *_matrix, *_matrix, _scale, *_matrix, c_int
    _export = _exported(*_parameters, name=f"cublas{_letter}gemmStridedBatched")
    _export(functools.partial(_gemm, np.dtype(_number)))


def install():
    real = ctypes.CDLL

    def load(name, *args, **kwargs):
        if name == "libcuda.so.1":
            sys.modules["staticgraph_kernels.cuda.driver"].ptx_of = _ticket
        return libraries.get(name) or real(name, *args, **kwargs)

    ctypes.CDLL = load
