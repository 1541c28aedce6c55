"""A stand-in for CuPy and the CUDA driver, so that the `gpu` tests run on any machine.

It is used when its folder is on PYTHONPATH. It checks our side of the bargain: which device an
array is on, the order of streams, lifetimes and the driver's arguments. It says nothing of speed,
or of what PTX does on a GPU.
"""

import functools
import sys
import types

import numpy as _np

from cupy import _libraries, _machine, cuda
from cupy._arrays import Ufunc, asked_for, compute, ndarray

__version__ = "14.0+simulated"
_libraries.install()

_ABSENT = """
    block einsum_path errstate frompyfunc geomspace insert matrix matvec ndenumerate nditer seterr
    spacing test unstack vecdot vecmat
"""
_TAKE_HOST_ARRAYS = """
    array asanyarray asarray ascontiguousarray empty_like full full_like ndim ones_like result_type
    shape size zeros_like
"""


def _on_the_device(function):
    name = function.__name__

    def on_the_device(*args, **kwargs):
        return compute(function, args, kwargs, name in _TAKE_HOST_ARRAYS.split())

    on_the_device.__name__ = on_the_device.__qualname__ = name
    on_the_device.__module__ = "cupy._private"
    return Ufunc(function) if isinstance(function, _np.ufunc) else on_the_device


def _mirror(module):
    public = getattr(module, "__all__", None) or [name for name in dir(module) if name[0] != "_"]
    names = {name: getattr(module, name) for name in public if name not in _ABSENT.split()}
    return {
        name: _on_the_device(x) if callable(x) and not isinstance(x, type) else x
        for name, x in names.items()
        if not isinstance(x, types.ModuleType) and name not in ("ndarray", "__version__")
    }


globals().update(_mirror(_np))
linalg = sys.modules["cupy.linalg"] = types.ModuleType("cupy.linalg")
fft = sys.modules["cupy.fft"] = types.ModuleType("cupy.fft")
vars(linalg).update(_mirror(_np.linalg))
vars(fft).update(_mirror(_np.fft))
linalg_errors = "ignore"


def _failing_quietly(function):
    @functools.wraps(function)
    def factorize(a):
        try:
            return function(a)
        except _np.linalg.LinAlgError:
            if linalg_errors == "raise":
                raise
            return a * _np.nan

    return factorize


linalg.inv, linalg.cholesky = map(_failing_quietly, (linalg.inv, linalg.cholesky))
lib = types.SimpleNamespace(
    stride_tricks=types.SimpleNamespace(**_mirror(_np.lib.stride_tricks)),
)


class _Random:
    def __getattr__(self, name):
        return _on_the_device(getattr(_np.random, name))


random = _Random()


def _conversion(function):
    """These also copy from another device."""

    def convert(value, *args, **kwargs):
        value = asked_for(value)
        if type(value) is ndarray and value.device != cuda.Device():
            value = value.copy()
        return compute(function, (value, *args), kwargs, True)

    convert.__name__ = convert.__qualname__ = function.__name__
    return convert


array, asarray = _conversion(_np.array), _conversion(_np.asarray)


def take(array, indices, axis=None, out=None):
    return array.take(indices, axis, out)


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asnumpy(value):
    value = asked_for(value)
    return value.get() if isinstance(value, ndarray) else _np.asarray(value)


def get_default_memory_pool():
    return types.SimpleNamespace(used_bytes=lambda: _np.sum([*_machine.Memory.sizes.values()]))
