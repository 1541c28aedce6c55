"""What makes a Variable act like an array: reductions, comparisons and conversions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from staticgraph.devices.device import CPU
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.movement import Reshape
from staticgraph.ir.op import Operand, concrete
from staticgraph.ir.ops import Axes
from staticgraph.ir.spec import Value, describe
from staticgraph.support.arrays import Array, is_array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.spellings import advise_on, refuse_keywords

if TYPE_CHECKING:
    from staticgraph.core.variable import Variable


def _compared(function: Callable[[Value, Value], Value]) -> Callable[[Any, Any], Variable]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, list | tuple):
            other = self.device.send(np.asarray(other))
        if isinstance(other, np.generic | Operand) or is_array(other):
            dtype = other.dtype
        elif isinstance(other, int | float):
            dtype = np.dtype(other.__class__ if other.__class__ in (bool, int) else float)
        else:
            return NotImplemented
        is_weak = isinstance(other, int | float) and not isinstance(other, np.generic)
        # As in NumPy, a Python number takes the dtype of floats, and never loses its fraction.
        if not (is_weak and self.dtype.kind == "f"):
            self = ops.cast(self, np.promote_types(self.dtype, dtype))
        is_variable = isinstance(other, ArrayLike)
        return function(self, ops.cast(other, self.dtype) if is_variable else self._coerce(other))

    return method


def _logical(function: Callable[[Value, Value], Value]) -> Callable[[Any, Any], Variable]:
    return lambda self, other: function(self, self._coerce(other))


def _accept(name: str, keywords: dict[str, Any]) -> None:
    """`numpy.sum(variable)` and its kin call the method, with None for what was not given."""
    refuse_keywords(name, {key: value for key, value in keywords.items() if value is not None})


class ArrayLike:
    """The methods have NumPy's names and arguments, return Variables, and pass gradients.

    Conversions to anything else read the values, and so are graph breaks.
    """

    __slots__ = ()

    __lt__, __le__ = _compared(ops.less), _compared(ops.less_equal)
    __gt__, __ge__ = _compared(ops.greater), _compared(ops.greater_equal)
    __eq__, __ne__ = _compared(ops.equal), _compared(ops.not_equal)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    __and__ = __rand__ = _logical(ops.bitwise_and)
    __or__ = __ror__ = _logical(ops.bitwise_or)
    __xor__ = __rxor__ = _logical(ops.bitwise_xor)

    def __invert__(self) -> Variable:
        return ops.invert(self)

    def __contains__(self: Any, value: Any) -> bool:
        found = self == value
        return found is not False and bool(found.any())

    def _only_element(self: Any, wanted: str) -> Any:
        if self._data is None or self.size != 1:
            held = "has no array" if self._data is None else f"is {describe(self)}"
            raise (ValueError if wanted == "a truth value" else TypeError)(
                explained(
                    f"only a Variable with one element has {wanted}.",
                    cause=f"this one {held}.",
                    fix="reduce it first, as with .any(), .all() or .mean(); to see whether there "
                    "is a Variable at all, write `is not None`.",
                )
            )
        return self.item()

    def __bool__(self) -> bool:
        return bool(self._only_element("a truth value"))

    def __float__(self) -> float:
        return float(self._only_element("a value as a float"))

    def __int__(self) -> int:
        return int(self._only_element("a value as an int"))

    def __index__(self: Any) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"an index is one integer with no axes, and not {describe(self)}")
        return operator.index(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._only_element("a rounded value"), ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._only_element(f"the format {spec!r}"), spec) if spec else str(self)

    def _values(self: Any) -> Array:
        if self._data is None:
            cause, fix = "its size is not known yet.", "call its link once, or give the link sizes."
            raise ValueError(explained("this Variable has no array.", cause, fix))
        return concrete(self.array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self._values()
        if copy is False and not isinstance(values, np.ndarray):
            raise ValueError("a Variable on a GPU cannot become a NumPy array without a copy")
        return np.array(CPU.send(values), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._values().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values().__dlpack_device__()

    def numpy(self) -> Array:
        """Return the values as a NumPy array: the Variable's own, unless that is on a GPU."""
        return CPU.send(self._values())

    def tolist(self) -> Any:
        """Return the values as nested lists of Python's numbers."""
        return self._values().tolist()

    def astype(self: Any, dtype: Any) -> Variable:
        """Convert to another dtype. Gradients pass between floating-point types."""
        return ops.cast(self, np.dtype(dtype))

    def sum(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Return the sum over one axis, several, or all. Booleans and integers sum in 64 bits."""
        _accept("sum", unknown)
        return ops.sum(_countable(self), axis, keepdims)

    def prod(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Return the product over one axis, several, or all."""
        _accept("prod", unknown)
        return ops.prod(_countable(self), axis, keepdims)

    def mean(
        self: Any,
        axis: Any = None,
        *,
        weights: Any = None,
        keepdims: bool = False,
        **unknown: Never,
    ) -> Variable:
        """Return the mean. That of booleans or integers is a float, of at least 32 bits."""
        if unknown:
            _accept("mean", unknown)
        if weights is None:
            return ops.mean(_floating(self), axis, keepdims)
        from staticgraph.core.variable import as_variable

        return ops.weighted_mean(self, as_variable(weights), axis, keepdims)

    def var(
        self: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, **unknown: Never
    ) -> Variable:
        """Return the variance, dividing by the count less `ddof`. PyTorch's default is `ddof=1`."""
        _accept("var", unknown)
        x = _floating(self)
        return ops.cast(_variance(x, axis, ddof, keepdims), x.dtype)

    def std(
        self: Any, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False, **unknown: Never
    ) -> Variable:
        """Return the root of `var`. Its slope is 0 where all values are equal."""
        _accept("std", unknown)
        x = _floating(self)
        variance = _variance(x, axis, ddof, keepdims)
        is_zero = ops.equal(variance, 0)
        return ops.cast(ops.where(is_zero, 0, ops.sqrt(ops.where(is_zero, 1, variance))), x.dtype)

    def max(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Return the largest values alone, as `F.max` does; `argmax` gives their positions."""
        _accept("max", unknown)
        return _unsigned_zero(ops.max(self, axis, keepdims))

    def min(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Return the smallest values alone, as `F.min` does."""
        _accept("min", unknown)
        return _unsigned_zero(ops.min(self, axis, keepdims))

    def argmax(self: Any, axis: int | None = None, **unknown: Never) -> Variable:
        """Return the first position of the largest element, as int32."""
        _accept("argmax", unknown)
        return ops.cast(ops.argmax(self, axis), np.int32)

    def argmin(self: Any, axis: int | None = None, **unknown: Never) -> Variable:
        """Return the first position of the smallest element, as int32."""
        _accept("argmin", unknown)
        return ops.cast(ops.argmin(self, axis), np.int32)

    def any(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Tell whether an element is not zero."""
        _accept("any", unknown)
        return (self != 0).sum(axis, keepdims=keepdims) > 0

    def all(self: Any, axis: Axes = None, *, keepdims: bool = False, **unknown: Never) -> Variable:
        """Tell whether no element is zero."""
        _accept("all", unknown)
        return (self == 0).sum(axis, keepdims=keepdims) == 0

    def clip(
        self: Any, min: float | None = None, max: float | None = None, **unknown: Never
    ) -> Variable:
        """Limit the values to an interval; a bound of None is open."""
        _accept("clip", unknown)
        y = self if min is None else ops.maximum(self, self._coerce(min))
        return y if max is None else ops.minimum(y, self._coerce(max))

    def abs(self) -> Variable:
        return ops.absolute(self)

    def sqrt(self) -> Variable:
        return ops.sqrt(self)

    def exp(self) -> Variable:
        return ops.exp(self)

    def log(self) -> Variable:
        return ops.log(self)

    def tanh(self) -> Variable:
        return ops.tanh(self)

    def squeeze(self: Any, axis: Axes = None, **unknown: Never) -> Variable:
        """Remove the given axes, which must have size 1, or all that do."""
        _accept("squeeze", unknown)
        ones = [i for i, size in enumerate(self.shape) if size == 1] if axis is None else axis
        axes = ops.normalize_axes(ones, self)
        if math.prod([self.shape[i] for i in axes]) != 1:
            raise ValueError(f"axis {axis} of {describe(self)} does not have size 1")
        return Reshape(tuple([n for i, n in enumerate(self.shape) if i not in axes]))(self)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Variable:
        """Exchange two axes."""
        order = list(range(self.ndim))
        first, second = ops.normalize_axis(axis1, self), ops.normalize_axis(axis2, self)
        order[first], order[second] = second, first
        return ops.transpose(self, order)

    def flatten(self: Any, start_axis: int = 0) -> Variable:
        """Merge the axes from `start_axis` on into one."""
        start = ops.normalize_axis(start_axis, self) if self.shape else 0
        return Reshape((*self.shape[:start], math.prod(self.shape[start:])))(self)

    def ravel(self) -> Variable:
        """Return the elements as a vector."""
        return self.flatten()


def _countable(x: Value) -> Value:
    return ops.cast(x, np.int64) if x.dtype.kind in "bi" or x.dtype.char in "BHI" else x


def _floating(x: Value) -> Value:
    if x.dtype.kind in "biu":
        return ops.cast(x, np.promote_types(get_dtype(), np.float32))
    return x


def _unsigned_zero(x: Value) -> Value:
    """Otherwise the order of the search would choose between 0 and -0."""
    return x + 0 if x.dtype.kind == "f" else x


def _variance(x: Value, axis: Axes, ddof: int, keepdims: bool) -> Value:
    wide = ops.cast(x, np.promote_types(x.dtype, np.float32))
    centered = wide - ops.mean(wide, axis, True)
    variance = ops.mean(centered * centered, axis, keepdims)
    if not ddof:
        return variance
    count = math.prod([x.shape[i] for i in ops.normalize_axes(axis, x)])
    return variance * (count / (count - ddof) if count > ddof else math.nan)


advise_on(ArrayLike, {
    "float half double long int bool type": "x.astype(dtype), as in x.astype(numpy.float32)",
    "view": "x.reshape(...)",
    "permute": "x.transpose(...), with every axis in its new order",
    "t": "x.T",
    "unsqueeze": "x[None], or F.expand_dims(x, axis)",
    "expand expand_as": "F.broadcast_to(x, shape)",
    "clamp": "x.clip(min, max)",
    "clone": "F.identity(x) to pass gradients, or x.array.copy() for the values",
    "contiguous": "x itself, since reshape takes any layout",
    "masked_fill": "F.where(mask, value, x)",
    "gather": "F.take_along_axis(x, indices, axis)",
    "chunk split": "F.split_axis(x, sections, axis)",
    "to cpu cuda": "x.to_device(name), which moves it in place, or x.astype(dtype); x.numpy() "
    "reads any device",
    "numel": "x.size",
    "dim": "x.ndim",
    "pow": "x ** n",
    "softmax log_softmax sigmoid relu topk sort argsort cumsum matmul": (
        "the function of that name in staticgraph.functions"
    ),
    "requires_grad_": "parameter.requires_grad = flag, or sg.Variable(array, requires_grad=flag)",
})  # fmt: skip
