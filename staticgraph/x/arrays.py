"""The array type: a Variable with NumPy's manners."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from staticgraph import functions as F
from staticgraph.core import backprop
from staticgraph.core.recording import slot
from staticgraph.core.variable import Variable, apply, as_array, wrap
from staticgraph.devices.device import CPU
from staticgraph.errors import explained
from staticgraph.functions.arguments import require_choice, without_negative_zero
from staticgraph.ir import elementwise, indexing, ops
from staticgraph.ir.movement import Assemble, Reshape
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Op, assign, concrete, keep_python, strides_of
from staticgraph.ir.spec import BOOL, INDEX, SCALAR_TYPES, Value
from staticgraph.ir.traced_sizes import as_index
from staticgraph.support.arrays import (
    Array,
    duplicate,
    is_array,
    is_gpu_array,
    one_sequence,
    working_on,
)
from staticgraph.support.configuration import (
    config,
    force_backprop_mode,
    matmul_precision_for,
    no_backprop_mode,
)
from staticgraph.x import dtypes
from staticgraph.x.devices import Device, get_device, home_of
from staticgraph.x.gradients import backward, checks, crossing_devices, with_seeds

Axes = int | Sequence[int] | None


_UNSUPPORTED = NotImplemented  # Under its own name it would keep a call from replaying.


def _is_operand(value: Any) -> bool:
    return not isinstance(value, str | bytes | None) and (
        dtypes.is_number(value) or isinstance(value, Sequence) or hasattr(value, "__array__")
    )


def matrix_product(a: Any, b: Any) -> Any:
    a, b = promoted_arrays(a, b)
    return ops.matmul(a, b, precision=matmul_precision_for(a.dtype))


def _binary(function: Callable[..., Any]) -> Any:
    def method(a: Any, b: Any) -> Any:
        return function(a, b) if isinstance(b, Variable) or _is_operand(b) else _UNSUPPORTED

    return method


def _operators(op: Op, floating: bool = False) -> tuple[Any, Any, Any]:
    def forward(a: Any, b: Any) -> Any:
        return op(*promoted(a, b, floating=floating))

    in_place = _binary(lambda a, b: a._overwrite(forward(a, b)))
    return _binary(forward), _binary(lambda a, b: forward(b, a)), in_place


def _comparison(function: Callable[..., Any]) -> Any:
    def compare(a: Any, b: Any) -> Any:
        a, b = operands(a, b)
        return function(*promoted(_comparable(a, b), _comparable(b, a)))

    return _binary(compare)


def _comparable(x: Any, other: Any) -> Any:
    return ops.cast(x, dtypes.for_comparing(x.dtype, other)) if isinstance(x, ndarray) else x


def _shifted(move: Callable[[Any, Any], Any], a: Any, bits: Any) -> Any:
    a, bits = promoted_arrays(a, bits)
    if a.dtype.kind not in "iu":
        raise TypeError(f"only integers can be shifted, not {a.dtype}")
    return ops.cast(move(ops.cast(a, np.int64), 2 ** ops.cast(bits, np.int64)), a.dtype)


class ndarray(Variable):
    """An array on a device, which gets a gradient once `require_grad` has been called.

    The functions in `staticgraph.functions`, and links, take it as they take a Variable.
    """

    _place = "native:0"

    def __init__(self, shape: Any, dtype: Any, device: Any = None) -> None:
        target = get_device(device)
        like = target.send(np.empty(0, dtypes.checked(dtype)))
        super().__init__(ops.full(as_shape(shape), 0, like), requires_grad=False)
        self._place = target.name

    @property
    def device(self) -> Device:
        """The `native` or `cuda` device that the array is on."""
        return Device(self._place)

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of all the elements, in bytes."""
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """The steps in memory along each axis, in bytes."""
        return strides_of(self.array)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order, with no gaps."""
        dense = [self.itemsize * math.prod(self.shape[i + 1 :]) for i in range(self.ndim)]
        steps = zip(self.shape, self.strides, dense, strict=True)
        return not self.size or all([size == 1 or own == step for size, own, step in steps])

    @property
    def data_ptr(self) -> int:
        """The address of the first element."""
        array = concrete(self.array)
        return array.data.ptr if is_gpu_array(array) else array.ctypes.data

    def to_device(self, device: Any, index: int | None = None) -> ndarray:
        """Return a differentiable copy on another device, or the array if it is there already."""
        target = get_device(device) if index is None else get_device(device, index)
        if target.name == self._place:
            return self
        moved = self.copy() if target.is_array_supported(self._data) else F.copy(self, target)
        moved._requires_grad &= config.enable_backprop
        return adopted(moved, target.name)

    def _bind(self, op: Op, operands: Sequence[Value]) -> ndarray:
        variables = [x for x in operands if isinstance(x, Variable)]
        places = sorted({x._place for x in variables if isinstance(x, ndarray)})
        if len(places) > 1 and checks.devices:
            raise TypeError(
                explained(
                    f"{op.name} takes arrays on one device.",
                    cause=f"they are on {' and '.join(places)}.",
                    fix=f"move one with array.to_device({places[0]!r}).",
                )
            )
        tracked = config.enable_backprop and any([x._requires_grad for x in variables])
        if not tracked or (isinstance(op, elementwise.Cast) and op.dtype.kind != "f"):
            with no_backprop_mode():
                result = apply(op, operands)
            result._requires_grad = False
        else:
            result = apply(op, operands)
            if any([result is x for x in variables]):
                result = apply(Reshape(result.shape), [result])
        return adopted(result, self._place)

    # Gradients

    def require_grad(self) -> Self:
        """Ask `backward` for this array's gradient, and return the array."""
        if self.dtype.kind != "f":
            raise TypeError(f"only floating-point arrays have gradients, and this is {self.dtype}")
        if self._is_computed():
            raise ValueError(
                explained(
                    "backward keeps no gradient for a result that is on the graph.",
                    cause="this array was computed from one that requires a gradient.",
                    fix="get its gradient with grad([output], [array]).",
                )
            )
        if not self._requires_grad:
            if self._node is not None or not self._is_new():
                keep_python(Obstacle.CHANGES, "whether an existing array requires a gradient")
            self._requires_grad, self._node = True, None
        return self

    def _is_new(self) -> bool:
        return slot.recorder is None or self.made_in == slot.recorder.serial

    def _is_computed(self) -> bool:
        return self._requires_grad and self.node.creator_node is not None

    def is_grad_required(self) -> bool:
        """Tell whether `require_grad` has been called."""
        return self._requires_grad and not self._is_computed()

    def is_backprop_required(self) -> bool:
        """Tell whether this array requires a gradient, or was computed from one that does."""
        return self._requires_grad

    @property
    def grad(self) -> Any:
        """The gradient, or None before the first `backward`."""
        gradient = super().grad
        if gradient is None:
            return None
        found = wrap(gradient, False) if self._grad_var is None else self._grad_var
        return _as_gradient(found, self._place)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        self._check_grad(gradient)
        self._set_grad(as_array(gradient))

    grad_var = grad

    def _set_grad(self, gradient: Value) -> None:
        # A sum with the earlier `grad` arrives as an array, and holding one would end replay.
        is_plain = isinstance(gradient, ndarray) and not gradient._requires_grad
        super()._set_grad(gradient.array if is_plain else gradient)

    def get_grad(self) -> ndarray | None:
        """Return `grad`."""
        return self.grad

    def set_grad(self, grad: Any) -> None:
        """Replace `grad`. A result's gradient is what `backward` starts from."""
        self.grad = grad

    def backward(
        self,
        backprop_id: None = None,
        enable_double_backprop: bool = False,
        *,
        retain_grad: bool = False,
        loss_scale: float | None = None,
    ) -> None:
        """Add the gradient of this array's sum to each array that requires one.

        The keywords are those of `Variable.backward`, so that an optimizer can minimise an array.
        """
        if backprop_id is not None:
            raise ValueError("there is one graph, so backprop_id must be None")
        if retain_grad or loss_scale is not None:
            with crossing_devices():
                super().backward(retain_grad, enable_double_backprop, loss_scale)
        else:
            backward(self, enable_double_backprop=enable_double_backprop)

    def as_grad_stopped(self, copy: bool = False) -> ndarray:
        """Return the same memory, or a copy, as an array that needs no gradient."""
        return adopted(wrap(duplicate(self.array) if copy else self.array, False), self._place)

    # Operators

    __add__, __radd__, __iadd__ = _operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.divide, floating=True)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.power)
    __and__, __rand__, __iand__ = _operators(ops.bitwise_and)
    __or__, __ror__, __ior__ = _operators(ops.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(ops.bitwise_xor)
    __eq__, __ne__ = _comparison(ops.equal), _comparison(ops.not_equal)
    __lt__, __le__ = _comparison(ops.less), _comparison(ops.less_equal)
    __gt__, __ge__ = _comparison(ops.greater), _comparison(ops.greater_equal)
    __matmul__ = _binary(matrix_product)
    __rmatmul__ = _binary(lambda a, b: matrix_product(b, a))
    __divmod__ = _binary(lambda a, b: (a // b, a % b))
    __rdivmod__ = _binary(lambda a, b: (b // a, b % a))

    __lshift__ = _binary(lambda a, b: _shifted(operator.mul, a, b))
    __rlshift__ = _binary(lambda a, b: _shifted(operator.mul, b, a))
    __rshift__ = _binary(lambda a, b: _shifted(operator.floordiv, a, b))
    __rrshift__ = _binary(lambda a, b: _shifted(operator.floordiv, b, a))

    def __getitem__(self, key: Any) -> Any:
        return indexing.get_item(self, key)  # A list means what it does to NumPy.

    def __invert__(self) -> ndarray:
        return ops.invert(self)

    def __pos__(self) -> ndarray:
        return self.copy()

    __copy__ = __pos__

    def _require_untracked(self, value: Any) -> None:
        tracked = self._requires_grad or (isinstance(value, Variable) and value.requires_grad)
        if tracked and config.enable_backprop:
            raise ValueError(
                explained(
                    "an array cannot be changed in place while gradients are tracked.",
                    cause="it, or the new value, requires a gradient.",
                    fix="write a = a + b, or change it within no_backprop_mode().",
                )
            )

    def _overwrite(self, value: ndarray) -> Self:
        self._require_untracked(value)
        if dtypes.rank(value.dtype) > dtypes.rank(self.dtype):
            raise TypeError(f"an array of {self.dtype} cannot hold a result of {value.dtype}")
        assign(self.array, ops.broadcast_to(ops.cast(value, self.dtype), self.shape).array)
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self._require_untracked(value)
        key = tuple(map(as_array, key)) if isinstance(key, tuple) else as_array(key)
        array, value = self.array, as_array(value)
        if is_gpu_array(array) and isinstance(value, Sequence | np.ndarray):  # CuPy takes neither.
            value = self.device.send(np.asarray(value, self.dtype))
        with working_on(array):
            array[key] = value

    def fill(self, value: Any) -> None:
        """Set every element to `value`, in place."""
        self[...] = value

    # Reading

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(CPU.send(concrete(self.array)), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only an integer array with no axes can stand for an integer")
        return self.item()

    def __contains__(self, value: Any) -> bool:
        return bool(as_ndarray(self == value).any())

    def __format__(self, spec: str) -> str:
        return format(self.__array__(), spec) if spec else repr(self)

    def tolist(self) -> Any:
        """Return the elements as nested lists of Python numbers."""
        return self.__array__().tolist()

    def __repr__(self) -> str:
        numbers = np.array2string(self.__array__(), separator=", ", prefix="array(")
        return f"array({numbers}, shape={self.shape}, dtype={self.dtype}, device={self._place!r})"

    __str__ = __repr__

    # NumPy's methods

    def astype(self, dtype: Any, copy: bool = True) -> ndarray:
        """Return a copy with another dtype. Without `copy`, the array itself may be returned."""
        dtype = dtypes.checked(dtype)
        return self.copy() if copy and self.dtype == dtype else ops.cast(self, dtype)

    def copy(self) -> ndarray:
        """Return a copy in C order, through which gradients pass."""
        return Assemble(self.shape, (tuple(map(range, self.shape)),))(self)

    def view(self) -> ndarray:
        """Return a new array on the same memory, through which gradients pass."""
        return Reshape(self.shape)(self)

    def _or_view(self, result: Any) -> ndarray:
        """`require_grad` on a result must not reach its operand, even if nothing moved."""
        return self.view() if result is self else result

    def reshape(self, *shape: Any) -> ndarray:
        """Return another shape, on the same memory if possible. One size may be -1."""
        return self._or_view(ops.reshape(self, one_sequence(shape)))

    def transpose(self, *axes: Any) -> ndarray:
        """Return a view with the axes in the given order, by default reversed."""
        return self._or_view(ops.transpose(self, one_sequence(axes) if axes else None))

    @property
    def T(self) -> ndarray:
        """A view with the axes reversed."""
        return self.transpose()

    def swapaxes(self, axis1: int, axis2: int) -> ndarray:
        """Return a view with two axes exchanged."""
        return self._or_view(F.swapaxes(self, axis1, axis2))

    def squeeze(self, axis: Axes = None) -> ndarray:
        """Return a view without the given axes of size 1, by default without any."""
        return self._or_view(F.squeeze(self, axis))

    def ravel(self) -> ndarray:
        """Return the elements along one axis, on the same memory if possible."""
        return self.reshape(self.size)

    def flatten(self) -> ndarray:
        """Return a copy of the elements along one axis."""
        return self.ravel().copy()

    def take(self, indices: Any, axis: int | None = None, mode: str | None = None) -> ndarray:
        """Return a copy of the entries at `indices` along `axis`, or of the flattened array.

        An index outside the axis raises, unless `mode` is 'wrap' or 'clip'.
        """
        require_choice("mode", mode, None, "raise", "wrap", "clip")
        if axis is None:
            return self.ravel().take(indices, 0, mode)
        indices = as_ndarray(indices, self)
        if indices.dtype == BOOL or not indices.size:  # NumPy makes floats of an empty list.
            indices = ops.cast(indices, INDEX)
        if mode in ("wrap", "clip"):
            size, indices = self.shape[ops.normalize_axis(axis, self)], ops.cast(indices, INDEX)
            indices = indices % size if mode == "wrap" else indices.clip(0, size - 1)
        return self[(*[slice(None)] * ops.normalize_axis(axis, self), indices)]

    def clip(self, a_min: Any, a_max: Any) -> ndarray:
        """Return the elements limited to a range. A bound that is None does not limit."""
        result = self
        if not dtypes.lies_beyond(a_min, self.dtype, "min"):
            result = ops.maximum(*promoted(result, a_min))
        if not dtypes.lies_beyond(a_max, result.dtype, "max"):
            result = ops.minimum(*promoted(result, a_max))
        return self.copy() if result is self else result

    def dot(self, b: Any) -> ndarray:
        """Sum products over the last axis and `b`'s second to last, as `numpy.dot` does."""
        a, b = promoted_arrays(self, b)
        if not (a.ndim and b.ndim):
            return a * b
        return as_ndarray(F.tensordot(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)])))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Return the sum along the axes. Booleans and integers are summed as int64."""
        wide = self if self.dtype.kind == "f" else ops.cast(self, np.int64)
        return ops.sum(wide, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Return the mean along the axes. That of booleans or integers is float32."""
        return ops.mean(promoted(self, floating=True)[0], axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Return the mean squared distance from the mean, along the axes."""
        if self.dtype == np.float16:  # A square may exceed float16's range, though the mean fits.
            return ops.cast(self.astype(np.float32).var(axis, keepdims), self.dtype)
        centered = self - self.mean(axis, keepdims=True)
        return (centered * centered).mean(axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Return the largest element along the axes. Each tied one gets the whole gradient."""
        return without_negative_zero(ops.max(self, axis, keepdims))

    def min(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Return the smallest element along the axes. Each tied one gets the whole gradient."""
        return without_negative_zero(ops.min(self, axis, keepdims))

    def argmax(self, axis: int | None = None) -> ndarray:
        """Return the index of the first largest element, along `axis` or when flattened."""
        return ops.argmax(self, axis)

    def argmin(self, axis: int | None = None) -> ndarray:
        """Return the index of the first smallest element, along `axis` or when flattened."""
        return ops.argmin(self, axis)

    def any(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Tell whether some element along the axes is not zero."""
        return (self != 0).sum(axis, keepdims) != 0

    def all(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        """Tell whether no element along the axes is zero."""
        return (self == 0).sum(axis, keepdims) == 0


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(map(as_index, one_sequence((shape,))))
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


def adopted(variable: Any, place: str) -> ndarray:
    """Turn a Variable that nobody else holds into an array, where it stands on the tape."""
    variable.__class__, variable._place = ndarray, place
    return variable


def _as_gradient(gradient: Variable, place: str) -> ndarray:
    """Arrays on two devices may be handed one gradient, which then needs two names."""
    if isinstance(gradient, ndarray) and gradient._place != place:
        with force_backprop_mode():
            gradient = gradient.view()
    return adopted(gradient, place)


def holds_variables(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, Variable)
    kinds = set(map(type, value))
    return not kinds.issubset(SCALAR_TYPES) and any(map(holds_variables, value))


def as_ndarray(value: Any, near: ndarray | None = None) -> ndarray:
    """Return an array on the memory of a Variable, a NumPy or CuPy array, or a converted list.

    What names no device goes to that of `near` if it can, and otherwise to the default one.
    """
    if isinstance(value, ndarray):
        return value
    device = get_device() if near is None else near.device
    if isinstance(value, Variable):
        result = Reshape(value.shape)(value)
        result._requires_grad &= config.enable_backprop and value.dtype.kind == "f"
        return adopted(result, home_of(value.stored_array, device).name)
    if holds_variables(value):  # NumPy would read them, and so lose their gradients.
        near = first_array([*value, near])
        parts = [as_ndarray(part, near) for part in value]
        dtype = np.result_type(*[part.dtype for part in parts])
        return F.stack([ops.cast(part, dtype) for part in parts])  # type: ignore[return-value]
    array = value if is_array(value) else device.send(np.asarray(value))
    dtypes.checked(array.dtype)
    return adopted(wrap(array, False), home_of(array, device).name)


def first_array(values: Sequence[Any]) -> ndarray | None:
    for value in values:
        if isinstance(value, ndarray):
            return value
    return None


def operands(*values: Any, near: ndarray | None = None) -> list[Any]:
    """Leave numbers as they are, and make the rest arrays on the device of those that have one."""
    near = first_array([*values, near])
    return [x if dtypes.is_number(x) else as_ndarray(x, near) for x in values]


def promoted(*values: Any, floating: bool = False, near: ndarray | None = None) -> list[Any]:
    """Give arrays and numbers one dtype. At least one of the results is an array."""
    items = operands(*values, near=near)
    dtype, first = dtypes.common(items, floating), first_array(items)
    near = near if first is None else first
    items = [
        ops.cast(x, dtype) if isinstance(x, ndarray) else _number(x, dtype, near) for x in items
    ]
    if first is None and type(items[0]) in SCALAR_TYPES:
        items[0] = as_ndarray(dtype.type(items[0]), near)
    return items


def _number(x: Any, dtype: np.dtype[Any], near: ndarray | None) -> Any:
    # Reading a pending number would end replay.
    recorder = slot.recorder if x.__class__ is not type(x) else None
    if recorder and near is not None and (dtype.kind == "f" or np.can_cast(x.dtype, dtype)):
        return adopted(wrap(recorder.copy(ops.cast(x, dtype)), False), near._place)
    return dtype.type(x if isinstance(x, SCALAR_TYPES) else x.item()).item()


def promoted_arrays(*values: Any, floating: bool = False) -> list[Any]:
    """Do as `promoted` does, and make arrays of the numbers too."""
    items = promoted(*values, floating=floating)
    first: Any = first_array(items)
    return [as_ndarray(first.dtype.type(x) if type(x) in SCALAR_TYPES else x, first) for x in items]


def grad(outputs: Any, inputs: Any, *, enable_double_backprop: bool = False) -> list[Any]:
    """Return the gradient of the outputs' sum for each input, and change no `grad`.

    An input on which no output depends gets None.
    """
    outputs, seeds = with_seeds(outputs)
    inputs = [inputs] if isinstance(inputs, Variable) else list(inputs)
    with crossing_devices():
        found = backprop.grad(outputs, inputs, seeds, enable_double_backprop=enable_double_backprop)
    results = []
    for x, gradient in zip(inputs, found, strict=True):
        if gradient is not None:
            gradient = gradient if enable_double_backprop else wrap(gradient.array, False)
            place = x._place if isinstance(x, ndarray) else home_of(x.stored_array).name
            gradient = _as_gradient(gradient, place)
        results.append(gradient)
    return results
