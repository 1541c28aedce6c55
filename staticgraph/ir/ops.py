"""The vocabulary of composites, gradients and update rules.

Every function here takes arrays, Variables or graph nodes, and returns the same kind. Each runs
on its operands' GPU, whereas an operator between bare CuPy arrays runs on the current one.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.boxes import box_shape, cut, length, spaced, whole_box
from staticgraph.ir.composite import Composite
from staticgraph.ir.elementwise import (
    Cast,
    absolute,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    common_dtype,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    invert,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    not_equal,
    power,
    rint,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from staticgraph.ir.indexed import CheckRange, ScatterAdd, take
from staticgraph.ir.movement import (
    Assemble,
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    Window,
    stop_gradient,
)
from staticgraph.ir.op import Op, Saves, operation
from staticgraph.ir.reductions import Contract, Max, Min, Prod, Sum
from staticgraph.ir.sizes import Size, is_symbolic, larger, smaller
from staticgraph.ir.sources import Constant, Iota
from staticgraph.ir.spec import INDEX, Spec, Value, describe
from staticgraph.ir.traced_sizes import as_index
from staticgraph.support.arrays import Array, Shape, array_module

__all__ = [
    "absolute", "argmax", "argmin", "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_to",
    "cast", "check_range", "concat", "contract", "cos", "equal", "erf", "exp", "expm1", "floor",
    "full", "greater", "greater_equal", "invert", "iota", "less", "less_equal", "log", "log1p",
    "masked_mean", "matmul", "max", "maximum", "mean", "min", "minimum", "normalize_axes",
    "normalize_axis", "not_equal", "ordered_prod", "pad", "power", "prod", "reshape", "rint",
    "scatter_add", "sign", "sin", "slice_axis", "sqrt", "stop_gradient", "sum", "sum_to", "take",
    "tanh", "transpose", "weighted_mean", "where", "windows", "wrap_indices", "zeros_like",
]  # fmt: skip

Axes = int | Sequence[int] | None


def greater(a: Value, b: Value) -> Value:
    return less(b, a)


def greater_equal(a: Value, b: Value) -> Value:
    return less_equal(b, a)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else Cast(np.dtype(dtype))(x)


def full(shape: Shape, value: Any, like: Value, dtype: Any = None) -> Value:
    return Constant.of(value, like.dtype if dtype is None else dtype, tuple(shape))(like)


def zeros_like(x: Value) -> Value:
    return full(x.shape, 0, x)


def iota(like: Value, axis: int, dtype: Any = INDEX) -> Value:
    """Return each position's index along `axis`, shaped to broadcast against `like`."""
    axis = normalize_axis(axis, like)
    shape = [size if i == axis else 1 for i, size in enumerate(like.shape)]
    return reshape(Iota(like.shape[axis], np.dtype(dtype))(like), shape)


def normalize_axis(axis: int, x: Value, extra: int = 0) -> int:
    """Return `axis` counted from the front. `extra` is the number of axes about to be added."""
    rank = len(x.shape) + extra
    if not -rank <= axis < rank:
        raise ShapeError(
            f"axis {axis} does not exist.",
            cause=f"the array is {describe(x)}.",
            fix=f"give an axis from {-rank} to {rank - 1}.",
        )
    return operator.index(axis) % rank


def normalize_axes(axes: Axes, x: Value, extra: int = 0) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(len(x.shape)))
    listed = axes if isinstance(axes, Iterable) and np.iterable(axes) else (axes,)
    result = tuple(sorted([normalize_axis(axis, x, extra) for axis in listed]))
    if len(set(result)) < len(result):
        raise ValueError(f"axis {axes} names an axis twice")
    return result


def _as_shape(shape: Iterable[int]) -> Shape:
    return tuple([n if type(n) is int or type(n) is Size else as_index(n) for n in shape])


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """Reshape `x`; one size may be -1."""
    sizes = _as_shape(shape)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        missing, rest = divmod(math.prod(x.shape), known)
        sizes = sizes if rest else tuple([missing if size == -1 else size for size in sizes])
    return x if sizes == x.shape else Reshape(sizes)(x)


def transpose(x: Value, axes: Iterable[int] | None = None) -> Value:
    unmoved = tuple(range(len(x.shape)))
    order = unmoved[::-1] if axes is None else tuple([normalize_axis(axis, x) for axis in axes])
    return x if order == unmoved else Transpose(order)(x)


def broadcast_to(x: Value, shape: Iterable[int]) -> Value:
    sizes = _as_shape(shape)
    return x if sizes == x.shape else Broadcast(sizes)(x)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    box = list(whole_box(x.shape))
    box[axis] = cut(box[axis], slice(start, stop, step))
    return Slice(tuple(box))(x)


def windows(x: Value, window: Shape, strides: Shape, dilations: Shape | None = None) -> Value:
    return Window(window, strides, dilations or (1,) * len(window))(x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = normalize_axis(axis, first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    boxes, end = [], 0
    for part in parts:
        shape = part.shape
        if len(shape) != len(first.shape) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ShapeError(
                f"cannot concatenate along axis {axis}.",
                cause=f"{describe(first)} and {describe(part)} differ on another axis.",
                fix="give arrays whose other axes have equal sizes.",
            )
        boxes.append((*whole_box(before), spaced(end, shape[axis]), *whole_box(after)))
        end += shape[axis]
    return Assemble((*before, end, *after), tuple(boxes))(*parts)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Value:
    """Pad the last `len(widths)` axes before and after. A negative width crops."""
    widths = [(0, 0)] * (len(x.shape) - len(widths)) + list(widths)
    shape, kept, box = [], [], []
    for size, (before, after) in zip(x.shape, widths, strict=True):
        shape.append(before + size + after)
        first = larger(-before, 0)
        kept.append(spaced(first, size - first + smaller(after, 0)))
        box.append(spaced(first + before, length(kept[-1])))
    if box_shape(tuple(kept)) != x.shape:
        x = Slice(tuple(kept))(x)
    return x if tuple(shape) == x.shape else Assemble(tuple(shape), (tuple(box),), fill)(x)


def _reduce(
    reduction: Callable[[tuple[int, ...]], Op], x: Value, axis: Axes, keepdims: bool
) -> Value:
    axes = normalize_axes(axis, x)
    y = reduction(axes)(x)
    return y if keepdims else reshape(y, [n for i, n in enumerate(x.shape) if i not in axes])


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Sum, x, axis, keepdims)


def ordered_prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Prod, x, axis, keepdims)


def keeping_zeros(product: Op, x: Value) -> Value:
    """Return `product(x)`, in which a zero outweighs an overflow, and an infinity an underflow."""
    y, size = product(x), absolute(x)
    is_ordinary = bitwise_and(less(0, size), less(size, math.inf))
    return where(equal(y, y), y, product(where(is_ordinary, sign(x), x)))


@operation
class Product(Composite):
    axes: tuple[int, ...]

    def expand(self, x: Any) -> Value:
        return keeping_zeros(Prod(self.axes), x)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Prod(self.axes).vjp(wrt, gy, y, x)


def prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Product if x.dtype.kind == "f" else Prod, x, axis, keepdims)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Max, x, axis, keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Min, x, axis, keepdims)


@operation
class ValueIfShared(Composite):
    """(mean, lowest, highest) -> the value that all terms have, or else their mean.

    Narrower floats need no such care: their sum in float64 is exact enough.
    """

    saves = Saves.NOTHING

    def expand(self, mean: Any, lowest: Any, highest: Any) -> Value:
        is_shared = bitwise_and(equal(lowest, highest), equal(mean, mean))
        return where(is_shared, add(highest, 0), mean)  # A sum is never -0.

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        return None if wrt else gy


def _rounded_mean(quotient: Value, x: Value, axis: Axes, keepdims: bool) -> Value:
    if x.dtype.itemsize < 8 or 0 in x.shape:
        return cast(quotient, x.dtype)
    return ValueIfShared()(quotient, min(x, axis, keepdims), max(x, axis, keepdims))


def _in_float64(x: Value) -> Value:
    return cast(x, np.promote_types(x.dtype, np.float64))


@operation
class Mean(Composite):
    """The mean of equal values is that value."""

    axes: tuple[int, ...]
    keepdims: bool = True
    saves = Saves.NOTHING

    def infer(self, x: Any) -> Spec:
        kept = enumerate(Sum(self.axes).infer(x).shape)
        shape = tuple([size for axis, size in kept if self.keepdims or axis not in self.axes])
        return Spec(shape, common_dtype("mean", (x,), "f"))

    def count(self, x: Value) -> float:
        count = math.prod([x.shape[axis] for axis in self.axes])
        return count if is_symbolic(count) else count or math.nan

    def expand(self, x: Any) -> Value:
        quotient = divide(sum(_in_float64(x), self.axes, self.keepdims), self.count(x))
        return _rounded_mean(quotient, x, self.axes, self.keepdims)

    def reference(self, x: Any) -> Array:
        if x.dtype.itemsize >= 8:
            return self.expand(x)
        return (x.sum(self.axes, "d", keepdims=self.keepdims) / self.count(x)).astype(x.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        wide = cast(gy, np.promote_types(x.dtype, np.float32))  # The count may exceed float16.
        share = cast(divide(wide, self.count(x)), x.dtype)
        return Broadcast(x.shape)(reshape(share, Sum(self.axes).infer(x).shape))


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return Mean(normalize_axes(axis, x), bool(keepdims))(x)


def weighted_mean(x: Value, weights: Value, axis: int | None, keepdims: bool = False) -> Value:
    """`weights` is a vector along `axis`, or shaped like `x` if that is None."""
    common_dtype("a weighted mean", (x, weights), "f")
    weights = _in_float64(weights)
    spread = weights if axis is None else reshape(weights, iota(x, axis).shape)
    total = sum(multiply(_in_float64(x), spread), axis, keepdims)
    return _rounded_mean(divide(total, sum(weights)), x, axis, keepdims)


def masked_mean(x: Value, mask: Value) -> Value:
    """Return the mean of the elements that `mask` marks, or 0 if there are none."""
    total, count = sum(_in_float64(where(mask, x, 0))), maximum(sum(cast(mask, np.float64)), 1)
    quotient = cast(divide(total, cast(count, total.dtype)), x.dtype)
    if x.dtype.itemsize < 8 or 0 in x.shape:
        return quotient
    lowest, highest = min(where(mask, x, math.inf)), max(where(mask, x, -math.inf))
    return ValueIfShared()(quotient, lowest, highest)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape` by summing."""
    if x.shape == shape:
        return x
    padded = (1,) * (len(x.shape) - len(shape)) + tuple(shape)
    axes = tuple([i for i, size in enumerate(padded) if size == 1 and x.shape[i] != 1])
    return reshape(Sum(axes)(x) if axes else x, shape)


@operation
class ArgExtremum(Composite):
    """The first position of the largest or smallest element; NaN beats all, as in NumPy."""

    axis: int
    largest: bool
    differentiable = False

    def expand(self, x: Any) -> Value:
        best = (max if self.largest else min)(x, self.axis, keepdims=True)
        hit = bitwise_or(equal(x, best), not_equal(x, x))
        return min(where(hit, iota(x, self.axis), x.shape[self.axis]), self.axis)

    def reference(self, x: Any) -> Array:
        found = x.argmax(self.axis) if self.largest else x.argmin(self.axis)
        if x.dtype.kind == "f" and (xp := array_module(x)) is not np:  # CuPy takes any NaN.
            is_nan = xp.isnan(x)
            found = xp.where(is_nan.any(self.axis), is_nan.argmax(self.axis), found)
        return found.astype(INDEX)


def _arg_extremum(x: Value, axis: int | None, largest: bool) -> Value:
    if axis is None:
        x, axis = reshape(x, (math.prod(x.shape),)), 0
    return ArgExtremum(normalize_axis(axis, x), largest)(x)


def argmax(x: Value, axis: int | None = None) -> Value:
    return _arg_extremum(x, axis, largest=True)


def argmin(x: Value, axis: int | None = None) -> Value:
    return _arg_extremum(x, axis, largest=False)


def contract(subscripts: str, a: Value, b: Value, precision: str = "float32") -> Value:
    """Contract two operands, as in `contract("mk,nk->mn", x, W)`."""
    operands, result = subscripts.split("->")
    left, right = operands.split(",")
    return Contract(left, right, result, precision)(a, b)


def matmul(
    a: Value, b: Value, transa: bool = False, transb: bool = False, precision: str = "float32"
) -> Value:
    """NumPy's matmul, with either operand's last two axes optionally swapped first."""
    if not a.shape or not b.shape:
        raise ShapeError(
            "matmul takes vectors and matrices.",
            cause=f"it received {describe(a)} and {describe(b)}.",
            fix="multiply by a scalar with *.",
        )
    left = "k" if len(a.shape) == 1 else "km" if transa else "mk"
    right = "k" if len(b.shape) == 1 else "nk" if transb else "kn"
    result = "m" * (len(left) - 1) + "n" * (len(right) - 1)
    a_sizes, b_sizes = list(a.shape[-2:]), list(b.shape[-2:])
    for depth in range(3, builtins.max(len(a.shape), len(b.shape)) + 1):
        axis = chr(ord("A") + depth - 3)
        in_a, in_b = (x.shape[-depth] if depth <= len(x.shape) else 1 for x in (a, b))
        result = axis + result
        # An operand that is broadcast along a batch axis simply lacks it.
        if in_a != 1 or in_b == 1:
            left, a_sizes = axis + left, [in_a, *a_sizes]
        if in_b != 1 or in_a == 1:
            right, b_sizes = axis + right, [in_b, *b_sizes]
    return Contract(left, right, result, precision)(reshape(a, a_sizes), reshape(b, b_sizes))


def check_range(indices: Value, low: int, high: int, what: str = "index") -> Value:
    return CheckRange(low, high, what)(indices)


@operation
class WrapIndices(Composite):
    size: int
    what: str
    sized = ("size",)
    differentiable = False

    def infer(self, indices: Any) -> Spec:
        return Spec(CheckRange(0, 0).infer(indices).shape, INDEX)

    def checked(self, indices: Any) -> Value:
        return check_range(indices, -self.size, self.size, self.what)

    def expand(self, indices: Any) -> Value:
        indices = cast(self.checked(indices), INDEX)
        return where(less(indices, 0), add(indices, self.size), indices)


def wrap_indices(indices: Value, size: int, what: str = "index") -> Value:
    """Check indices as NumPy would, and count the negative ones from the end."""
    return WrapIndices(size, what)(indices)


def scatter_add(updates: Value, indices: Value, rows: int) -> Value:
    if updates.dtype.kind == "b":  # Kernels add only numbers.
        return not_equal(ScatterAdd(rows)(cast(updates, np.int32), indices), 0)
    return ScatterAdd(rows)(updates, indices)
