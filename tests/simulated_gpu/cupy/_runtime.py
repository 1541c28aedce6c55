"""The CUDA runtime, as CuPy's extension modules call it."""

import ctypes
import itertools
import re
import traceback
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object

from cupy import _kernels, _machine
from cupy._machine import current

_C_TYPES = {
    "int": c_int, "unsigned int": c_uint, "size_t": c_size_t, "intptr_t": c_ssize_t,
    "PyObject *": py_object,
}  # fmt: skip
_ATTRIBUTES = {1: 1024, 10: 32, 16: 132, 75: 9}  # Threads, warp, processors and capability.
_PROPERTIES = dict(name=b"a simulated GPU", totalGlobalMem=1 << 30, major=9, minor=0, warpSize=32)  # noqa: C408
_POISON, _ALIGNMENT = 0xFF, 512

_signature_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_allocate = ctypes.CFUNCTYPE(c_ssize_t, c_size_t, c_size_t)(("aligned_alloc", ctypes.CDLL(None)))
_events, _event_handles = {}, itertools.count(1)


def _replace(module, name, function):
    """Cython modules call each other through capsules of C function pointers."""
    setattr(module, name, function)
    if name not in module.__pyx_capi__:
        return
    signature = _signature_of(module.__pyx_capi__[name])
    result, listed = re.fullmatch(r"(.*?) ?\((.*)\)", signature.decode()).groups()
    declared = [x for x in listed.split(", ") if x != "void"]
    own = itertools.takewhile(lambda x: "skip_dispatch" not in x, declared)

    def entry(*arguments):
        try:
            return function(*arguments)
        except Exception:
            _machine.faults.append(traceback.format_exc())
            return 0

    callback = ctypes.PYFUNCTYPE(_C_TYPES[result], *[_C_TYPES.get(x, c_void_p) for x in own])(entry)
    ctypes.pythonapi.Py_IncRef(py_object((callback, signature)))  # Destructors call it at exit.
    module.__pyx_capi__[name] = _new_capsule(ctypes.cast(callback, c_void_p), signature, None)


def _nothing(*_):
    pass


def _malloc(size, *_):
    address = _allocate(_ALIGNMENT, size + _ALIGNMENT & -_ALIGNMENT)
    ctypes.memset(address, _POISON, size)
    return address


def _finish(stream=_machine.LEGACY_STREAM):
    _machine.queue_of(current.device, stream).finish()


def _copy(target, source, size, kind=None, stream=_machine.LEGACY_STREAM):
    _finish(stream)
    ctypes.memmove(target, source, size)


def _copy_between(target, to_device, source, from_device, size, stream=None):
    if stream is None:
        _machine.finish_device(to_device)
        _machine.finish_device(from_device)
    _copy(target, source, size, stream=stream or _machine.LEGACY_STREAM)


def _fill(target, value, size, stream=_machine.LEGACY_STREAM):
    _finish(stream)
    ctypes.memset(target, value, size)


def _launch(kernel, *arguments):
    *sizes, _, stream, parameters, _ = arguments
    _finish(stream)
    _kernels.run(kernel, sizes, parameters)


def _new_stream(flags, priority=0):
    return _machine.new_queue(current.device, not flags & 1)


def _record_event(event, stream):
    _events[event] = _machine.queue_of(current.device, stream).mark()


def _await_event(event):
    _events.get(event, _nothing)()
    return 0


_RUNTIME = {
    "getDevice": lambda: current.device,
    "setDevice": lambda number: setattr(current, "device", range(_machine.DEVICES)[number]),
    "getDeviceCount": lambda: _machine.DEVICES,
    "getDeviceProperties": lambda device: _PROPERTIES,
    "deviceGetAttribute": lambda attribute, device: _ATTRIBUTES.get(attribute, 0),
    "deviceCanAccessPeer": lambda device, peer: 0,
    "deviceSynchronize": lambda: _machine.finish_device(current.device),
    "driverGetVersion": lambda: 13000,
    "runtimeGetVersion": lambda: 13000,
    "malloc": _malloc,
    "hostAlloc": _malloc,
    "memGetInfo": lambda: (1 << 32, 1 << 32),
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memcpyPeer": _copy_between,
    "memcpyPeerAsync": _copy_between,
    "memset": _fill,
    "memsetAsync": _fill,
    "pointerGetMemoryType": lambda address: 0,
    "streamCreateWithFlags": _new_stream,
    "streamCreateWithPriority": _new_stream,
    "streamIsCapturing": lambda stream: 0,
    "streamQuery": lambda stream: _finish(stream) or 0,
    "streamSynchronize": _finish,
    "streamWaitEvent": lambda stream, event: _await_event(event) or None,
    "eventCreateWithFlags": lambda flags: next(_event_handles),
    "eventDestroy": lambda event, forget=_events.pop: forget(event, None) and None,
    "eventQuery": _await_event,
    "eventRecord": _record_event,
    "eventSynchronize": _await_event,
    **dict.fromkeys(("free", "freeHost", "streamDestroy"), _nothing),
    **dict.fromkeys(("_deviceEnsurePeerAccess", "_ensure_context"), _nothing),
}
_DRIVER = {"launchKernel": _launch, "moduleGetFunction": _kernels.find, "moduleUnload": _nothing}


def install():
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in (runtime, _RUNTIME), (driver, _DRIVER):
        for name, function in functions.items():
            _replace(module, name, function)
