"""Tracers: what user code sees in place of an array while a call is recorded.

A tracer records the NumPy operations that have a counterpart in the IR. Anything else is a graph
break: what is pending runs, and NumPy gets the real array.
"""

from __future__ import annotations

import copy
import enum
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from types import MethodType
from typing import Any

import numpy as np

from staticgraph.capture.origins import called_by_user
from staticgraph.capture.tracing import conversion, gpus, numpy_rules
from staticgraph.capture.tracing.memory_order import as_numpy_lays_it
from staticgraph.capture.tracing.numpy_rules import current
from staticgraph.core.variable import Variable, apply
from staticgraph.ir import elementwise
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Op, Operand, evaluate, slot
from staticgraph.ir.spec import Value
from staticgraph.support.arrays import Array, Shape, is_gpu_array, loaded_cupy, working_on

_ITERATED_NUMBERS = 32  # More would each cost far more to record than to read.


class State(enum.Enum):
    """A tracer goes from PENDING to CONCRETE when the trace runs, and is an INPUT while used."""

    PENDING = enum.auto()  # Its value is an entry of the trace, and has not been computed.
    CONCRETE = enum.auto()  # It has a real array, on which nothing pending depends.
    INPUT = enum.auto()  # It has a real array, which the trace reads and may overwrite.
    VIEW = enum.auto()  # Its value follows that of another tracer.


def state_of(tracer: Tracer) -> State:
    if tracer._base is not None:
        return State.VIEW
    if tracer._real is None:
        return State.PENDING
    return State.CONCRETE if tracer._input is None else State.INPUT


class Tracer(Operand):
    """Stands for an array: one that exists, one that is pending, or a view of either."""

    # Like an array, it takes no other attributes.
    __slots__ = (
        "__weakref__", "_acts_as", "_base", "_index", "_input", "_last_index", "_real", "_recorder",
        "_root", "_shared", "_signature", "_site", "_type", "_version", "dtype", "shape",
    )  # fmt: skip
    shape: Shape
    dtype: np.dtype[Any]
    _recorder: Any
    _type: str  # Shape and dtype, in a form that is quick to hash.
    _root: Tracer
    _site: Any  # Where a view was made.

    def __init__(self) -> None:
        self._signature: Any = None  # Of the operation that made it.
        self._index = -1  # Its value's place in the trace, if that can be used with no more checks.
        self._last_index = -1  # The same, for a view or a shared array.
        self._version = -1  # For a view: the recorder's, when `_last_index` and `_root` held.
        self._real: Array = None
        self._base: Tracer | None = None  # What it is a view of.
        self._input: Any = None  # Set while the real array is an input of the trace.
        self._shared = False  # Whether code can reach the real array other than through this.
        self._acts_as: type = np.ndarray  # Or the type of a NumPy scalar, or `float` or `int`.

    __class__ = property(operator.attrgetter("_acts_as"))  # type: ignore[assignment]

    def _bind(self, op: Op, operands: Sequence[Value]) -> Value:
        for operand in operands:
            if type(operand) is not Tracer and isinstance(operand, Variable):
                return apply(op, operands)
        return evaluate(op, operands if slot.recorder else read(operands))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Array:
        return np.transpose(self)

    @property
    def device(self) -> Any:
        if not is_gpu_array(self):
            return "cpu"
        root = root_of(self)
        return (self._recorder.gpu if root._real is None else root._real).device

    @property
    def __numpy_dtype__(self) -> np.dtype[Any]:
        """NumPy would take any tracer for its `dtype`, as it does not take one of its arrays."""
        if self._acts_as in (np.ndarray, float, int):
            raise TypeError(f"Cannot construct a dtype from a {self._acts_as.__name__}")
        return self.dtype

    @property
    def __cupy_get_ndarray__(self) -> Callable[[], Array]:
        """How CuPy's functions get at the array."""
        if not is_gpu_array(self):
            raise AttributeError("__cupy_get_ndarray__")
        return lambda: read(self)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """How CuPy's ufuncs, and so its operators, hand over a call."""
        name = kernel.name.removeprefix("cupy_")
        is_plain = getattr(loaded_cupy(), name, None) is kernel and not kwargs
        twin = vars(np).get(name) if is_plain and gpus.are_on_gpus(args) else None
        return dispatch(numpy_rules.UFUNCS.get(twin), kernel, args, kwargs)

    def _scatter_op(self, *args: Any) -> None:
        """What CuPy's `ufunc.at` and `cupyx.scatter_add` call."""
        read(self)._scatter_op(*read(args))

    @property
    def flat(self) -> Any:
        return read(self).flat

    @flat.setter
    def flat(self, values: Any) -> None:
        read(self).flat = read(values)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        if len(self) > _ITERATED_NUMBERS and len(self.shape) == 1:
            return iter(read(self))
        if is_gpu_array(self):  # CuPy's iterator is a generator, and NumPy's is not.
            return (self[index] for index in range(len(self)))
        return iter(_Rows(self))  # type: ignore[call-overload]

    def __getitem__(self, key: Any) -> Array:
        return dispatch(numpy_rules.get_item, operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(numpy_rules.set_item, operator.setitem, (self, key, value), {})

    def __delitem__(self, key: Any) -> None:
        del read(self)[key]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Array:
        if any([isinstance(x, Variable) for x in args]):
            return NotImplemented
        rule = numpy_rules.UFUNCS.get(ufunc) if method == "__call__" else None
        return dispatch(rule, getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Array:
        if function in numpy_rules.NEED_NO_VALUES:
            return function._implementation(*args, **kwargs)
        if sys._getframe(1).f_code is dispatch.__code__:
            # NumPy found this where `read` does not look, as in a deque, and would do so for ever.
            real = np.asarray(read(self)) if _is_scalar(self) else read(self)
            kinds = tuple([type(real) if kind is Tracer else kind for kind in types])
            return real.__array_function__(function, kinds, args, kwargs)
        return dispatch(numpy_rules.FUNCTIONS.get(function), function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return conversion.as_array(self, read(self, keeps=not copy), dtype, copy, sys._getframe(1))

    def __index__(self) -> int:
        return conversion.as_index(self, read(self, keeps=False), sys._getframe(1))

    def __int__(self) -> int:
        return conversion.as_int(read(self, keeps=False), sys._getframe(1))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._acts_as, name):
            raise AttributeError(f"'{self._acts_as.__name__}' object has no attribute {name!r}")
        if not callable(getattr(self._acts_as, name)):
            return getattr(read(self), name)
        return MethodType(_method(name), self)

    def item(self, *index: Any) -> Any:
        return read(self, keeps=False).item(*index)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return copy.deepcopy(read(self, keeps=False), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return read(self, keeps=False).__reduce_ex__(min(protocol, 4))


class _Rows:
    """Python iterates over this as it does over an array, with an iterator of the same type."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Array:
        if index >= len(self.array):
            raise IndexError(index)
        return self.array[index]


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    rule = numpy_rules.METHODS.get(name)

    def on_real(array: Array, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(rule, on_real, args, kwargs)

    method.__name__ = name
    return method


def tells_tracer(kind: type, name: str) -> bool:
    """Tell whether `hasattr` may tell a tracer from the value of this type that it stands for."""
    return name.startswith("_") or (hasattr(Tracer, name) and not hasattr(kind, name))


def real_of(value: Any) -> Any:
    """Return the array or scalar behind a tracer whose value has been computed."""
    if type(value) is not Tracer:
        return value
    array = array_of(value)
    if value._acts_as in (float, int):
        return array.item()
    return array[()] if issubclass(value._acts_as, np.generic) else array


def final_value(tracer: Tracer) -> Any:
    """Return what a finished call leaves in place of a tracer: None if it failed to compute it."""
    if not tracer._recorder.closed:
        return tracer
    return None if is_lost(tracer) else real_of(tracer)


def is_lost(tracer: Tracer) -> bool:
    return tracer._real is None and root_of(tracer)._real is None


def array_of(tracer: Tracer) -> Array:
    views = []
    while tracer._real is None:
        if tracer._base is None:
            raise RuntimeError("this array was lost when its static_graph call failed")
        views.append(tracer)
        tracer = tracer._base
    for view in reversed(views):
        view._real, tracer = view_of(view._signature.op, tracer._real), view
    return tracer._real


def view_of(op: Op, base: Array) -> Array:
    if type(base) is np.ndarray:
        return op.reference(base)
    with working_on(base):  # Reshaping may copy.
        return op.reference(base)


def root_of(tracer: Tracer) -> Tracer:
    while tracer._base is not None:
        tracer = tracer._base
    return tracer


def read(value: Any, keeps: bool = True) -> Any:
    """Return `value` with real arrays in place of tracers. `keeps` says if one may be retained."""
    if type(value) is Tracer:
        if (aside := value._recorder.for_other_thread(value)) is not None:
            return real_of(aside)
        value._recorder.settle(value, Obstacle.READ, keeps)
        if slot.recorder is not None and slot.recorder is not value._recorder:
            slot.recorder.concrete(array_of(value))
        return real_of(value)
    if type(value) in (list, tuple):
        return type(value)([read(item, keeps) for item in value])
    if type(value) is dict:
        return {key: read(item, keeps) for key, item in value.items()}
    return value


def dispatch(rule: Any, on_real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Record by `rule` if it can. Otherwise NumPy does the work, or raises its own error."""
    recorder: Any = slot.recorder
    if recorder and recorder.fold and (folded := recorder.fold(on_real, args, kwargs)) is not None:
        return folded
    if rule and recorder and not recorder.plain and _suits_devices(rule, args, kwargs):
        written = len(recorder.written)
        try:
            result = rule(*args, **kwargs)
        except numpy_rules.NOT_RECORDABLE:
            pass
        except AttributeError:  # If tracing has stopped meanwhile, the rule met a real array.
            if not recorder.plain:
                raise
        else:
            if not recorder.watched or not called_by_user(sys._getframe()):
                return result
            recorder.touched = True
            if len(recorder.written) > written:
                recorder.on_write()
            is_host_array = type(result) is Tracer and result._acts_as is np.ndarray
            return as_numpy_lays_it(result, on_real, args, kwargs) if is_host_array else result
    return on_real(*read(args), **read(kwargs))


def _suits_devices(rule: Any, args: Any, kwargs: Any) -> bool:
    if not loaded_cupy():
        return True
    operands = gpus.arrays_among([*args, *kwargs.values()])
    if rule is numpy_rules.get_item and is_gpu_array(args[0]):  # CuPy takes indices from the host.
        operands = list(filter(is_gpu_array, operands))
    if rule is numpy_rules.set_item and is_gpu_array(args[0]):
        operands = [*filter(is_gpu_array, operands), *gpus.arrays_among(args[2:])]
    if gpus.is_for_cupy_to_judge(operands):
        return False
    current().turn_to_gpu_of(operands)
    return True


def _reader(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(read(self, keeps=False), *args)


def _is_scalar(tracer: Tracer) -> bool:
    return tracer._acts_as in (float, int) or issubclass(tracer._acts_as, np.generic)


def _operators(name: str, ufunc: np.ufunc) -> dict[str, Any]:
    rule = numpy_rules.OPERATORS.get(ufunc)
    plain = getattr(operator, f"__{name}__")

    # Gradients and update rules are mostly arithmetic in one dtype, which needs no promotion.
    is_arithmetic = ufunc in (np.add, np.subtract, np.multiply, np.divide)
    op = getattr(elementwise, ufunc.__name__) if is_arithmetic else None

    def is_simple(tracer: Tracer, other: Any) -> bool:
        if not is_arithmetic or tracer._recorder is not slot.recorder or not tracer.shape:
            return False
        if tracer.dtype.kind != "f" or loaded_cupy() or current().watched:
            return False
        return type(other) is float or (type(other) is Tracer and other._type == tracer._type)

    def forward(self: Tracer, other: Any) -> Any:
        if is_simple(self, other):
            return self._recorder.record(op, (self, other))
        if type(other) is not Tracer and getattr(other, "__array_ufunc__", ...) is None:
            return NotImplemented
        return dispatch(rule, plain, (self, other), _NO_OPTIONS)

    def reflected(self: Tracer, other: Any) -> Any:
        if is_simple(self, other):
            return self._recorder.record(op, (other, self))
        if name == "mul" and _is_scalar(self) and isinstance(other, MutableSequence):
            return NotImplemented  # As NumPy does, so that `*=` repeats a list in place.
        return dispatch(rule, plain, (other, self), _NO_OPTIONS)

    def in_place(self: Tracer, other: Any) -> Any:
        if _is_scalar(self):
            return forward(self, other)
        if is_simple(self, other):
            self._recorder.assign(self, self._recorder.record(op, (self, other)))
            return self

        def on_real(array: Array, operand: Any, out: Any) -> Any:
            result = getattr(operator, f"__i{name}__")(array, operand)  # The operand may take over.
            return self if result is array else result

        return dispatch(rule, on_real, (self, other), {"out": (self,)})

    if ufunc in numpy_rules.COMPARISONS:
        return {f"__{name}__": forward}
    return {f"__{name}__": forward, f"__r{name}__": reflected, f"__i{name}__": in_place}


def _unary(function: Callable[[Any], Any], ufunc: np.ufunc) -> Callable[[Tracer], Any]:
    return lambda self: dispatch(numpy_rules.OPERATORS.get(ufunc), function, (self,), _NO_OPTIONS)


_NO_OPTIONS: dict[str, Any] = {}
_BINARY: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
    "rshift": np.right_shift, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip
_UNARY: dict[str, Any] = {
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
_READERS: dict[str, Any] = {
    "bool": bool, "float": float, "complex": complex,
    "repr": repr, "str": str, "format": format, "contains": operator.contains, "round": round,
    "divmod": divmod, "hash": hash, "trunc": math.trunc, "floor": math.floor, "ceil": math.ceil,
    "bytes": bytes, "rdivmod": lambda value, other: divmod(other, value),
}  # fmt: skip


def _add_special_methods() -> None:
    methods = {f"__{name}__": _reader(function) for name, function in _READERS.items()}
    for name, ufunc in _UNARY.items():
        methods[f"__{name}__"] = _unary(getattr(operator, name), ufunc)
    for name, ufunc in _BINARY.items():
        methods |= _operators(name, ufunc)
    for name, method in methods.items():
        setattr(Tracer, name, method)


_add_special_methods()
