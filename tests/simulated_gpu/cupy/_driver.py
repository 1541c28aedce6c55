"""The CUDA driver and cuBLAS, as staticgraph calls them.

They are C functions, so that a badly passed argument arrives badly. The prototypes and constants
are those of `cuda.h` and `cublas_api.h`. A module is not PTX but a ticket for the same launch,
compiled for the host.
"""

import ctypes
import functools
import itertools
import sys
import traceback
import types
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from cupy import _kernels, _machine
from cupy._machine import current, matrices_at

_INVALID_VALUE, _INVALID_CONTEXT, _NOT_READY, _CAPTURE_UNSUPPORTED, _UNKNOWN = 1, 201, 600, 900, 999
_ERROR_NAME = ctypes.create_string_buffer(b"a simulated error")
_DATA_TYPES = {0: "f4", 1: "f8", 14: "u2"}
_COMPUTE_TYPES = {68: ("f4", None), 70: ("f8", None), 77: ("f4", 10)}
_TYPES_FOR = {"f4": [(0, 0, 0), (14, 14, 0)], "f8": [(1, 1, 1)]}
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
    """The source is read late. NVIDIA promises no more, even for pageable memory."""
    _queue(stream).add(functools.partial(ctypes.memmove, target, source, size))


@_exported(_Out, c_uint)
def cuEventCreate(out, flags):
    _make(out, "event", wait=lambda: None)


@_exported(c_void_p, c_void_p)
def cuEventRecord(event, stream):
    _find(event, "event").wait = _queue(stream).mark()


@_exported(c_void_p)
def cuEventSynchronize(event):
    _find(event, "event").wait()


@_exported(c_void_p)
def cuEventDestroy_v2(event):
    _destroy(event, "event")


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
    address = c_void_p(library.address(compiled.symbol))

    def entry(words, blocks):
        return _kernels.grid().run_our_launch(address, c_void_p(words), c_int64(blocks))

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
    _make(out, "cuBLAS", stream=None, workspace=None)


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


def _rounded(x, bits):
    """Return float32 with so many bits after the point, as a tensor core reads it."""
    scale = np.ldexp(1.0, bits + 1 - np.frexp(x)[1])
    return (np.rint(x * scale) / scale).astype(np.float32)


_Operand = c_void_p, c_int, c_int, c_int64


@_exported(c_void_p, *[c_int] * 5, c_void_p, *_Operand * 2, c_void_p, *_Operand, *[c_int] * 3)
def cublasGemmStridedBatchedEx(handle, transposes_a, transposes_b, m, n, k, alpha, *rest):
    state, beta, (batch, compute, algorithm) = _find(handle, "cuBLAS"), rest[8], rest[13:]
    dtype, bits = _COMPUTE_TYPES[compute]
    scales = [_machine.array_at(address, dtype, ()) for address in (alpha, beta)]
    assert state.workspace and scales == [1, 0] and algorithm == -1
    assert (rest[1], rest[5], rest[10]) in _TYPES_FOR[dtype]

    def operand(address, kind, pitch, stride, *sizes):
        return matrices_at(_DATA_TYPES[kind], address, pitch, stride, batch, *sizes)

    def factor(x):
        if x.dtype == np.uint16:  # bfloat16
            return (x.astype(np.uint32) << 16).view(np.float32)
        return x if bits is None else _rounded(x, bits)

    a, b = operand(*rest[0:4], m, k, transposes_a), operand(*rest[4:8], k, n, transposes_b)
    c = operand(*rest[9:13], m, n)
    _queue(state.stream).add(lambda: np.copyto(c, factor(a) @ factor(b)))


def install():
    from cuda import pathfinder

    real, find = ctypes.CDLL, pathfinder.load_nvidia_dynamic_lib
    cublas = types.SimpleNamespace(abs_path="libcublas.so")

    def load(name, *args, **kwargs):
        if name == "libcuda.so.1":
            sys.modules["staticgraph_kernels.cuda.driver"].ptx_of = _ticket
        return libraries.get(name) or real(name, *args, **kwargs)

    ctypes.CDLL = load
    pathfinder.load_nvidia_dynamic_lib = lambda name: cublas if name == "cublas" else find(name)
