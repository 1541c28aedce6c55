"""`cupy.ndarray`: NumPy computes, and what CuPy 14 refuses is refused."""

import contextlib
import operator
import sys
import types

import numpy as np

from cupy import _machine, cuda
from cupy._machine import current


class MemoryPointer:
    def __init__(self, memory, offset):
        self.mem, self.device_id = memory, memory.device_id
        self.ptr = memory.bytes.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.bytes.ctypes.data + offset)


class ndarray:
    __module__, __array_priority__, __hash__ = "cupy", 100, None
    __slots__ = ("__weakref__", "_memory", "_values", "base")

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._memory, self.base = memptr.mem if memptr else _machine.Memory(size), None
        offset = memptr.ptr - self._memory.bytes.ctypes.data if memptr else 0
        self._values = np.ndarray(shape, dtype, self._memory.bytes, offset, strides)

    @property
    def data(self):
        offset = self._values.ctypes.data - self._memory.bytes.ctypes.data
        return MemoryPointer(self._memory, offset)

    @property
    def device(self):
        return cuda.Device(self._memory.device_id)

    @property
    def flags(self):
        flags = self._values.flags
        return types.SimpleNamespace(
            c_contiguous=flags.c_contiguous,
            f_contiguous=flags.f_contiguous,
            owndata=self.base is None,
        )

    @property
    def shape(self):
        return self._values.shape

    @shape.setter
    def shape(self, shape):
        self._values.shape = shape

    def get(self, order="C"):
        _machine.queue_of(self._memory.device_id).finish()
        return self._values.copy(order)

    def set(self, array):
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise TypeError("set takes an array of the same shape and dtype")
        _machine.queue_of(self._memory.device_id).finish()
        self._values[...] = array

    def copy(self, order="C"):
        """The copy is on the current device. On the legacy stream it waits for both devices."""
        if current.streams[current.device] == _machine.LEGACY_STREAM:
            _machine.queue_of(self._memory.device_id, _machine.LEGACY_STREAM).finish()
        _machine.queue_of(current.device).finish()
        return _wrapped(self._values.copy(order), ())

    __copy__ = copy

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __reduce__(self):
        return sys.modules["cupy"].array, (self.get(),)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if not all(map(_suits_a_ufunc, (*inputs, *kwargs.get("out", ())))):
            return NotImplemented
        if ufunc.__name__.endswith(("equal", "less", "greater")):
            inputs = [x.item() if type(x) is np.ndarray and not x.ndim else x for x in inputs]
        return getattr(Ufunc(ufunc), method)(*inputs, **kwargs)

    def __array_function__(self, function, kinds, args, kwargs):
        if not all(issubclass(kind, ndarray | np.ndarray) for kind in kinds):
            return NotImplemented
        try:
            path = [*function.__module__.split(".")[1:], function.__name__]
            ours = operator.attrgetter(".".join(path))(sys.modules["cupy"])
        except AttributeError:
            return NotImplemented
        return ours(*args, **kwargs)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = asked_for(key)
        return compute(lambda a, key: a[_as_cupy_takes(key, a.shape)], (self, key), {}, True)

    def __setitem__(self, key, value):
        def store(array, key, value):
            array[_as_cupy_takes(key, array.shape)] = value

        parts = key if isinstance(key, tuple) else (key,)
        is_slice = not any(isinstance(part, ndarray | np.ndarray | list) for part in parts)
        if is_slice and isinstance(value, np.ndarray | list) and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        compute(store, (self, key, value), {}, True)

    def _scatter_op(self, key, values, ufunc):
        def update(array, key, values):
            ufunc.at(array, _as_cupy_takes(key, array.shape), values)

        if ufunc is np.add and self.dtype.name not in _ADDED_ATOMICALLY:
            raise TypeError(f"cupy.add.at only supports {_ADDED_ATOMICALLY} as data type")
        compute(update, (self, *asked_for((key, values))), {}, True)

    def take(self, indices, axis=None, out=None):
        return compute(np.take, (self, indices, axis, out, "wrap"), {}, True)


def asked_for(value):
    """Only ufuncs, conversions and indices are sure to ask an object for its array."""
    if type(value) is tuple:
        return tuple(map(asked_for, value))
    return value.__cupy_get_ndarray__() if hasattr(value, "__cupy_get_ndarray__") else value


def _suits_a_ufunc(value):
    kinds = ndarray | np.ndarray | np.generic | bool | int | float | complex
    return issubclass(type(value), kinds) or hasattr(value, "__cupy_get_ndarray__")


def _as_cupy_takes(key, shape):
    """Arrays of indices wrap around, and a single element is a view too."""
    parts = [
        np.asarray(x) if type(x) is list else x for x in (key if type(key) is tuple else [key])
    ]
    if not any(part is ... for part in parts):
        parts.append(...)
    arrays = [part if isinstance(part, np.ndarray) else None for part in parts]
    widths = [
        array.ndim if array is not None and array.dtype == bool else part is not None
        for part, array in zip(parts, arrays, strict=True)
    ]
    axis = 0
    for place, array in enumerate(arrays):
        if array is not None and array.dtype.kind in "iu" and axis < len(shape) and shape[axis]:
            parts[place] = array.astype(np.int64) % shape[axis]
        axis += widths[place] + (len(shape) - sum(widths)) * (parts[place] is ...)
    return tuple(parts)


def _unwrapped(value, found, takes_host_arrays):
    if type(value) in (list, tuple):
        return type(value)([_unwrapped(item, found, takes_host_arrays) for item in value])
    if type(value) is dict:
        return {key: _unwrapped(item, found, takes_host_arrays) for key, item in value.items()}
    if hasattr(value, "__cupy_get_ndarray__"):
        raise TypeError(f"Argument has incorrect type (expected cupy.ndarray, got {type(value)})")
    if type(value) is ndarray:
        found.append(value)
        return value._values
    if isinstance(value, np.ndarray) and not takes_host_arrays:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def _wrapped(value, operands):
    if isinstance(value, list | tuple):
        items = [_wrapped(item, operands) for item in value]
        return items if type(value) is list else tuple(items)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    for operand in operands:
        if value is operand._values:
            return operand
        if isinstance(value, np.ndarray) and value.base is operand._values.base:
            view = object.__new__(ndarray)
            view._memory, view._values = operand._memory, value
            view.base = operand if operand.base is None else operand.base
            with contextlib.suppress(ValueError):
                value.flags.writeable = True  # CuPy has no read-only arrays.
            return view
    if value.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {value.dtype}")
    is_fortran = value.flags.f_contiguous and not value.flags.c_contiguous
    array = ndarray(value.shape[::-1] if is_fortran else value.shape, value.dtype)
    array._values = array._values.T if is_fortran else array._values
    array._values[...] = value
    return array


def compute(function, args, kwargs, takes_host_arrays=False):
    """Run a kernel on the current stream. Devices cannot reach each other's memory."""
    operands = []
    args, kwargs = _unwrapped((args, kwargs), operands, takes_host_arrays)
    with np.errstate(all="ignore"):
        _machine.queue_of(current.device).finish()
        result = _wrapped(function(*args, **kwargs), operands)
    elsewhere = {operand._memory.device_id for operand in operands} - {current.device}
    first = result[0] if type(result) in (list, tuple) and result else result
    is_new = type(first) is ndarray and first.size and first._memory.device_id == current.device
    if elsewhere and (is_new or result is None or kwargs.get("out") is not None):
        raise ValueError(
            f"The device where the array resides ({min(elsewhere)}) is different from the current "
            f"device ({current.device}). Peer access is unavailable between these devices."
        )
    return result


_ADDED_ATOMICALLY = ("int32", "uint32", "uint64", "float16", "float32", "float64")


class Ufunc:
    __module__ = "cupy._core._kernel"

    def __init__(self, ufunc):
        self._ufunc = ufunc
        self.name = self.__name__ = f"cupy_{ufunc.__name__}"

    def __call__(self, *args, **kwargs):
        if "where" in kwargs:
            raise TypeError("Wrong arguments {'where': ...}")
        if self._ufunc is np.matmul:  # It is no ufunc in CuPy.
            return compute(np.matmul, args, kwargs)
        for arg in args:
            if hasattr(arg, "__cupy_override_elementwise_kernel__"):
                return arg.__cupy_override_elementwise_kernel__(self, *args, **kwargs)
        if not all(map(_suits_a_ufunc, args)):
            raise TypeError(f"Unsupported type among {list(map(type, args))}")
        return compute(self._ufunc, asked_for(args), {k: asked_for(x) for k, x in kwargs.items()})

    def at(self, array, key, values):
        array._scatter_op(key, values, self._ufunc)

    def reduce(self, *args, **kwargs):
        return compute(self._ufunc.reduce, args, kwargs)

    def accumulate(self, *args, **kwargs):
        return compute(self._ufunc.accumulate, args, kwargs)


def _method(name):
    def method(self, *args, **kwargs):
        if kwargs.keys() & {"initial", "where"}:
            raise TypeError(f"{name}() got an unexpected keyword argument")
        return compute(getattr(np.ndarray, name), (self, *args), kwargs, name == "fill")

    return method


def _on_the_host(function):
    return lambda self, *args: function(self.get(), *args)


def _operators(name, ufunc):
    def forward(self, other):
        if isinstance(other, ndarray):  # NumPy is not asked.
            return getattr(sys.modules["cupy"], ufunc.__name__)(self, other)
        return (
            NotImplemented if getattr(other, "__array_ufunc__", 0) is None else ufunc(self, other)
        )

    if name in ("lt", "le", "gt", "ge", "eq", "ne"):
        return {f"__{name}__": forward}
    return {
        f"__{name}__": forward,
        f"__r{name}__": lambda self, other: ufunc(other, self),
        f"__i{name}__": lambda self, other: Ufunc(ufunc)(self, other, out=self),
    }


_METHODS = """
    __abs__ __invert__ __neg__ __pos__ all any argmax argmin argsort astype clip conj cumprod cumsum
    diagonal dot fill flatten max mean min nonzero prod ravel repeat reshape round sort squeeze std
    sum swapaxes trace transpose var view
"""
_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power,
    "floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal,
}  # fmt: skip


def _add_members():
    members = {name: _method(name) for name in _METHODS.split()}
    members["T"] = property(members["transpose"])
    members["real"], members["imag"] = property(np.real), property(np.imag)
    for name in ("dtype", "itemsize", "nbytes", "ndim", "size", "strides"):
        members[name] = property(operator.attrgetter(f"_values.{name}"))
    for function in (bool, int, float, complex, repr, str, format):
        members[f"__{function.__name__}__"] = _on_the_host(function)
    for name in ("item", "tobytes", "tolist"):
        members[name] = _on_the_host(getattr(np.ndarray, name))
    for name, ufunc in _BINARY.items():
        members |= _operators(name, ufunc)
    for name, member in members.items():
        setattr(ndarray, name, member)


_add_members()
