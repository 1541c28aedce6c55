"""The vocabulary of composites, gradients and update rules.

Every function here takes arrays, Variables or graph nodes, and returns the same kind. Each runs
on its operands' GPU, whereas an operator between bare CuPy arrays runs on the current one.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.composite import Composite
from staticgraph.ir.elementwise import (
    Cast,
    absolute,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    cos,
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
from staticgraph.ir.op import operation
from staticgraph.ir.reductions import Contract, Max, Min, Prod, Reduction, Sum
from staticgraph.ir.sources import Constant, Iota
from staticgraph.ir.spec import INDEX, Value, describe
from staticgraph.support.arrays import Array, Shape

__all__ = [
    "absolute", "argmax", "argmin", "bitwise_and", "bitwise_or", "bitwise_xor", "broadcast_to",
    "cast", "check_range", "concat", "contract", "cos", "equal", "erf", "exp", "expm1", "floor",
    "full", "greater", "greater_equal", "invert", "iota", "less", "less_equal", "log", "log1p",
    "matmul", "max", "maximum", "mean", "min", "minimum", "normalize_axes", "normalize_axis",
    "not_equal", "pad", "power", "prod", "reshape", "rint", "scatter_add", "sign", "sin",
    "slice_axis", "sqrt", "stop_gradient", "sum", "sum_to", "take", "tanh", "transpose", "where",
    "windows", "wrap_indices", "zeros_like",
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


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """Reshape `x`; one size may be -1."""
    sizes = tuple(map(operator.index, shape))
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        missing, rest = divmod(math.prod(x.shape), known)
        sizes = sizes if rest else tuple([missing if size == -1 else size for size in sizes])
    return x if sizes == x.shape else Reshape(sizes)(x)


def transpose(x: Value, axes: Iterable[int] | None = None) -> Value:
    unmoved = tuple(range(len(x.shape)))
    order = unmoved[::-1] if axes is None else tuple([normalize_axis(axis, x) for axis in axes])
    return x if order == unmoved else Transpose(order)(x)


def broadcast_to(x: Value, shape: Iterable[int]) -> Value:
    sizes = tuple(map(operator.index, shape))
    return x if sizes == x.shape else Broadcast(sizes)(x)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    box = list(map(range, x.shape))
    box[axis] = box[axis][start:stop:step]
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
        boxes.append((*map(range, before), range(end, end + shape[axis]), *map(range, after)))
        end += shape[axis]
    return Assemble((*before, end, *after), tuple(boxes))(*parts)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Value:
    """Pad the last `len(widths)` axes before and after. A negative width crops."""
    widths = [(0, 0)] * (len(x.shape) - len(widths)) + list(widths)
    shape, kept, box = [], [], []
    for size, (before, after) in zip(x.shape, widths, strict=True):
        shape.append(before + size + after)
        kept.append(range(builtins.max(-before, 0), size + builtins.min(after, 0)))
        box.append(range(kept[-1].start + before, kept[-1].stop + before))
    if tuple(map(len, kept)) != x.shape:
        x = Slice(tuple(kept))(x)
    return x if tuple(shape) == x.shape else Assemble(tuple(shape), (tuple(box),), fill)(x)


def _reduce(reduction: type[Reduction], x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = normalize_axes(axis, x)
    y = reduction(axes)(x)
    return y if keepdims else reshape(y, [n for i, n in enumerate(x.shape) if i not in axes])


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Sum, x, axis, keepdims)


def prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Prod, x, axis, keepdims)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Max, x, axis, keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(Min, x, axis, keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    if x.dtype == np.float16:  # The sum, and the count too, may exceed float16's range.
        return cast(mean(cast(x, np.float32), axis, keepdims), np.float16)
    count = math.prod([x.shape[i] for i in normalize_axes(axis, x)])
    return sum(x, axis, keepdims) * (1 / count if count else math.nan)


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
        return (x.argmax(self.axis) if self.largest else x.argmin(self.axis)).astype(INDEX)


def _arg_extremum(x: Value, axis: int | None, largest: bool) -> Value:
    if axis is None:
        x, axis = reshape(x, (math.prod(x.shape),)), 0
    return ArgExtremum(normalize_axis(axis, x), largest)(x)


def argmax(x: Value, axis: int | None = None) -> Value:
    return _arg_extremum(x, axis, largest=True)


def argmin(x: Value, axis: int | None = None) -> Value:
    return _arg_extremum(x, axis, largest=False)


def contract(subscripts: str, a: Value, b: Value) -> Value:
    """Contract two operands, as in `contract("mk,nk->mn", x, W)`."""
    operands, result = subscripts.split("->")
    left, right = operands.split(",")
    return Contract(left, right, result)(a, b)


def matmul(a: Value, b: Value, transa: bool = False, transb: bool = False) -> Value:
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
    return Contract(left, right, result)(reshape(a, a_sizes), reshape(b, b_sizes))


def check_range(indices: Value, low: int, high: int, what: str = "index") -> Value:
    return CheckRange(low, high, what)(indices)


def wrap_indices(indices: Value, size: int, what: str = "index") -> Value:
    """Check indices as NumPy would, and count the negative ones from the end."""
    indices = cast(check_range(indices, -size, size, what), INDEX)
    return where(less(indices, 0), add(indices, size), indices)


def scatter_add(updates: Value, indices: Value, rows: int) -> Value:
    return ScatterAdd(rows)(updates, indices)
