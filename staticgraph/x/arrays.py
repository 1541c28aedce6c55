"""The array type: a Variable with NumPy's manners."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from staticgraph import functions as F
from staticgraph.core import backprop
from staticgraph.core.configuration import config, no_backprop_mode
from staticgraph.core.device import CPU, is_array
from staticgraph.core.variable import Variable, apply, as_array, wrap
from staticgraph.ir import elementwise, ops
from staticgraph.ir.errors import explained
from staticgraph.ir.movement import Reshape
from staticgraph.ir.op import Op, assign, concrete, keep_python, slot
from staticgraph.ir.spec import SCALAR_TYPES, Array, Value
from staticgraph.x.devices import Device, get_device, home_of

Axes = int | Sequence[int] | None
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}
_DEFAULTS: dict[type, Any] = {bool: np.bool_, int: np.int32, float: np.float32}


def default_dtype(value: Any) -> np.dtype[Any]:
    """Return an array's dtype, and for a Python number bool, int32 or float32."""
    return np.dtype(_DEFAULTS.get(type(value)) or value.dtype)


def promoted(*values: Any, floating: bool = False) -> list[Any]:
    """Give arrays and numbers one dtype: the widest of the highest kind, where numbers yield."""
    items = [x.item() if issubclass(type(x), np.generic) else x for x in values]
    items = [x if type(x) in SCALAR_TYPES else as_ndarray(x) for x in items]
    dtypes = [*map(default_dtype, items), *[default_dtype(0.0)] * floating]
    rank = max(_RANKS[dtype.kind] for dtype in dtypes)
    arrays = [x.dtype for x in items if isinstance(x, ndarray) and _RANKS[x.dtype.kind] == rank]
    dtype = np.result_type(*(arrays or [d for d in dtypes if _RANKS[d.kind] == rank]))
    if not any([isinstance(x, ndarray) for x in items]):
        items[0] = as_ndarray(get_device().send(np.array(items[0], dtype)))
    return [ops.cast(x, dtype) if isinstance(x, ndarray) else dtype.type(x).item() for x in items]


def _binary(function: Callable[..., Any], floating: bool = False) -> Any:
    return lambda a, b: function(*promoted(a, b, floating=floating))


def _operators(op: Op, floating: bool = False) -> tuple[Any, Any, Any]:
    forward = _binary(op, floating)
    return forward, lambda a, b: forward(b, a), lambda a, b: a._overwrite(forward(a, b))


class ndarray(Variable):
    """An array on a device, which gets a gradient once `require_grad` has been called.

    The functions in `staticgraph.functions`, and links, take it as they take a Variable.
    """

    _place = "native:0"

    def __init__(self, shape: Any, dtype: Any, device: Any = None) -> None:
        target = get_device(device)
        with target.create_context():
            super().__init__(target.xp.empty(shape, dtype), requires_grad=False)
        self._place = target.name

    @property
    def device(self) -> Device:
        return Device(self._place)

    def to_device(self, device: Any, index: int | None = None) -> ndarray:
        """Return this array on another device. Gradients come back from there."""
        target = get_device(device) if index is None else get_device(device, index)
        if target.name == self._place:
            return self
        return adopted(F.copy(self, target.fallback_device), target.name)

    def _bind(self, op: Op, operands: Sequence[Value]) -> ndarray:
        variables = [x for x in operands if isinstance(x, Variable)]
        places = sorted({x._place for x in variables if isinstance(x, ndarray)})
        if len(places) > 1:
            raise TypeError(
                explained(
                    f"{op.name} takes arrays on one device.",
                    cause=f"they are on {' and '.join(places)}.",
                    fix=f"move one with array.to_device({places[0]!r}).",
                )
            )
        if not (config.enable_backprop and any([x._requires_grad for x in variables])):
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
                keep_python("it makes an existing array require a gradient")
            self._requires_grad, self._node = True, None
        return self

    def _is_new(self) -> bool:
        return slot.recorder is None or getattr(self, "_call", 0) == slot.recorder.serial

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
        return adopted(
            wrap(gradient, False) if self._grad_var is None else self._grad_var, self._place
        )

    @grad.setter
    def grad(self, gradient: Any) -> None:
        self._check_grad(gradient)
        self._set_grad(as_array(gradient))

    grad_var = grad

    def backward(self, backprop_id: None = None, enable_double_backprop: bool = False) -> None:
        """Add the gradient of this array's sum to each array that requires one."""
        if backprop_id is not None:
            raise ValueError("there is one graph, so backprop_id must be None")
        backward(self, enable_double_backprop=enable_double_backprop)

    def as_grad_stopped(self, copy: bool = False) -> ndarray:
        """Return the same memory, or a copy, as an array that needs no gradient."""
        return adopted(wrap(self.array.copy() if copy else self.array, False), self._place)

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
    __eq__, __ne__ = _binary(ops.equal), _binary(ops.not_equal)
    __lt__, __le__ = _binary(ops.less), _binary(ops.less_equal)
    __gt__, __ge__ = _binary(ops.greater), _binary(ops.greater_equal)
    __matmul__ = _binary(ops.matmul)

    def __invert__(self) -> ndarray:
        return ops.invert(self)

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
        if _RANKS[value.dtype.kind] > _RANKS[self.dtype.kind]:
            raise TypeError(f"an array of {self.dtype} cannot hold a result of {value.dtype}")
        assign(self.array, ops.broadcast_to(ops.cast(value.array, self.dtype), self.shape))
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self._require_untracked(value)
        key = tuple(map(as_array, key)) if isinstance(key, tuple) else as_array(key)
        self.array[key] = as_array(value)

    # Reading

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(CPU.send(concrete(self.array)), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __repr__(self) -> str:
        numbers = np.array2string(self.__array__(), separator=", ", prefix="array(")
        return f"array({numbers}, shape={self.shape}, dtype={self.dtype}, device={self._place!r})"

    # NumPy's methods

    def astype(self, dtype: Any, copy: bool = True) -> ndarray:
        return self.copy() if copy and self.dtype == dtype else ops.cast(self, dtype)

    def copy(self) -> ndarray:
        return elementwise.Cast(self.dtype)(self)

    def ravel(self) -> ndarray:
        return ops.reshape(self, (self.size,))

    def dot(self, b: Any) -> ndarray:
        a, b = promoted(self, b)
        if type(b) in SCALAR_TYPES or not (a.ndim and b.ndim):
            return a * b
        return as_ndarray(F.tensordot(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)])))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        wide = self if self.dtype.kind == "f" else ops.cast(self, np.int64)
        return ops.sum(wide, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        return ops.mean(promoted(self, floating=True)[0], axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        centered = self - self.mean(axis, keepdims=True)
        return (centered * centered).mean(axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        return ops.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> ndarray:
        return ops.min(self, axis, keepdims)

    def argmax(self, axis: int | None = None) -> ndarray:
        return ops.argmax(self, axis)

    def argmin(self, axis: int | None = None) -> ndarray:
        return ops.argmin(self, axis)


def adopted(variable: Any, place: str) -> ndarray:
    """Turn a Variable that nobody else holds into an array, where it stands on the tape."""
    variable.__class__, variable._place = ndarray, place
    return variable


def as_ndarray(value: Any) -> ndarray:
    """Return an array on the memory of a Variable, a NumPy or CuPy array, or a converted list."""
    if isinstance(value, ndarray):
        return value
    if isinstance(value, Variable):
        return adopted(Reshape(value.shape)(value), home_of(value._data).name)
    array = value if is_array(value) else get_device().send(np.asarray(value))
    if array.dtype.kind not in _RANKS:
        raise TypeError(f"an array holds booleans, integers or floats, not {array.dtype}")
    return adopted(wrap(array, False), home_of(array).name)


def _with_seeds(outputs: Any) -> tuple[list[Any], list[Any]]:
    listed = [outputs] if isinstance(outputs, Variable) else list(outputs)
    if not all([y._requires_grad for y in listed]):
        raise ValueError(
            explained(
                "there is nothing to differentiate.",
                cause="an output depends on no array that requires a gradient.",
                fix="call require_grad() on the inputs first, outside no_backprop_mode().",
            )
        )
    return listed, [ops.full(y.shape, 1, y.array) if y.grad is None else y.grad for y in listed]


def backward(outputs: Any, *, enable_double_backprop: bool = False) -> None:
    """Backpropagate from an array or a list of them, starting from each one's grad or ones."""
    backprop.backward(*_with_seeds(outputs), enable_double_backprop=enable_double_backprop)


def grad(outputs: Any, inputs: Any, *, enable_double_backprop: bool = False) -> list[Any]:
    """Return the gradient of the outputs' sum for each input, and change no `grad`."""
    outputs, seeds = _with_seeds(outputs)
    inputs = [inputs] if isinstance(inputs, Variable) else list(inputs)
    found = backprop.grad(outputs, inputs, seeds, enable_double_backprop=enable_double_backprop)
    results = []
    for x, gradient in zip(inputs, found, strict=True):
        if gradient is not None:
            gradient = gradient if enable_double_backprop else wrap(gradient.array, False)
            gradient = adopted(gradient, x._place)
        results.append(gradient)
    return results
