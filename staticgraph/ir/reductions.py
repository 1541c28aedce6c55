"""Primitives that combine elements: reductions, running results and the contraction."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir.bfloat16 import at_precision
from staticgraph.ir.boxes import whole_box
from staticgraph.ir.elementwise import bitwise_and, common_dtype, equal, not_equal, where
from staticgraph.ir.movement import Broadcast, Slice
from staticgraph.ir.op import Kind, Op, Saves, operation
from staticgraph.ir.spec import Spec, Value, describe
from staticgraph.support.arrays import Array

LONGEST_RUN = 4096
"""The most float32 terms that are added one after another. More would drift from their sum."""


@operation
class Reduction(Op):
    """Reduces `axes`, which are sorted, to size 1. The dtype stays."""

    axes: tuple[int, ...]
    kind = Kind.REDUCTION
    combines_with: ClassVar[str]  # The elementwise primitive that joins two partial results.
    needs_elements: ClassVar[bool] = False

    def infer(self, x: Any) -> Spec:
        if list(self.axes) != [axis for axis in range(len(x.shape)) if axis in self.axes]:
            raise ShapeError(
                f"cannot take the {self.name} of {describe(x)} over axes {self.axes}.",
                cause=f"it has {len(x.shape)} axes.",
                fix="name axes that exist, each once.",
            )
        if self.needs_elements and any(x.shape[axis] == 0 for axis in self.axes):
            raise ValueError(f"the {self.name} of an empty axis of {describe(x)} is undefined")
        shape = tuple([1 if axis in self.axes else size for axis, size in enumerate(x.shape)])
        return Spec(shape, x.dtype)


@operation
class Sum(Reduction):
    combines_with = "add"
    saves = Saves.NOTHING

    def reference(self, x: Any) -> Array:
        if x.size > LONGEST_RUN and x.dtype.char in "ef" and self._would_drift(x):
            return x.sum(self.axes, "d", keepdims=True).astype(x.dtype)
        if x.dtype.char == "e":
            return x.sum(self.axes, "f", keepdims=True).astype(x.dtype)
        return x.sum(self.axes, x.dtype, keepdims=True)

    def _would_drift(self, x: Array) -> bool:
        """NumPy adds by pairs only along the axis that is innermost in memory."""
        step, inner = min([(abs(s), i) for i, s in enumerate(x.strides) if x.shape[i] > 1])
        run = math.prod([x.shape[axis] for axis in self.axes if axis != inner or not step])
        return run > LONGEST_RUN and isinstance(x, np.ndarray)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Broadcast(x.shape)(gy)


@operation
class Prod(Reduction):
    """Floats are multiplied in order, since the order decides what overflows on the way."""

    combines_with = "multiply"

    def reference(self, x: Any) -> Array:
        if x.dtype.char == "e":
            return x.prod(self.axes, "f", keepdims=True).astype(x.dtype)
        return x.prod(self.axes, x.dtype, keepdims=True)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        from staticgraph.ir import ops

        # Dividing the product by x would fail at zeros, and wherever the product leaves the range.
        for axis in self.axes:
            gy = multiply_parts(gy, _product_of_others(x, axis))
            x = ops.prod(x, axis, keepdims=True)
        return gy


def multiply_parts(a: Value, b: Value) -> Value:
    """Multiply two parts of a long product. A zero in one outweighs an overflow in the other."""
    product = a * b
    are_numbers = bitwise_and(equal(a, a), equal(b, b))
    return where(bitwise_and(not_equal(product, product), are_numbers), 0, product)


def _product_of_others(x: Value, axis: int) -> Value:
    """Each element's is its neighbour times the product of all other pairs of neighbours."""
    from staticgraph.ir import ops

    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if size < 2:
        return ops.full(x.shape, 1, x)
    even = ops.pad(x, [(0, size % 2), *[(0, 0)] * len(after)], 1)
    half = (size + 1) // 2
    products = multiply_parts(*[ops.slice_axis(even, axis, first, None, 2) for first in (0, 1)])
    others = ops.reshape(_product_of_others(products, axis), (*before, half, 1, *after))
    pairs = ops.reshape(even, (*before, half, 2, *after))
    neighbours = ops.slice_axis(pairs, axis + 1, None, None, -1)
    return ops.slice_axis(
        ops.reshape(multiply_parts(others, neighbours), even.shape), axis, 0, size
    )


class Extremum(Reduction):
    """Every tied element receives the whole gradient."""

    needs_elements = True
    saves = Saves.BOTH

    def reference(self, x: Any) -> Array:
        return getattr(x, self.name)(self.axes, keepdims=True)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return where(equal(x, y), gy, 0)


@operation
class Max(Extremum):
    combines_with = "maximum"


@operation
class Min(Extremum):
    combines_with = "minimum"


@operation
class Cumulative(Op):
    """Running results along `axis`: each is the one before it combined with one more element."""

    axis: int
    kind = Kind.CUMULATIVE
    combines_with: ClassVar[str]
    narrowest_float: ClassVar[str]

    def infer(self, x: Any) -> Spec:
        if not 0 <= self.axis < len(x.shape):
            raise ShapeError(
                f"axis {self.axis} does not exist.",
                cause=f"the array is {describe(x)}.",
                fix="name an axis that exists.",
            )
        return Spec(x.shape, x.dtype)

    def carried_in(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the running result, which is rounded only to be stored."""
        return np.promote_types(dtype, self.narrowest_float) if dtype.kind == "f" else dtype

    def reference(self, x: Any) -> Array:
        running = getattr(x, self.name)(self.axis, self.carried_in(x.dtype))
        return running.astype(x.dtype, copy=False)


@operation
class Cumsum(Cumulative):
    combines_with, narrowest_float = "add", "d"
    saves = Saves.NOTHING

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        box = [r[::-1] if i == self.axis else r for i, r in enumerate(whole_box(x.shape))]
        backwards = Slice(tuple(box))
        return backwards(self(backwards(gy)))


@operation
class Cumprod(Cumulative):
    """The gradient belongs to the composites that use it."""

    combines_with, narrowest_float = "multiply", "f"


@operation
class Contract(Op):
    """A two-operand einsum: `Contract("mk", "nk", "mn")` is `a @ b.T`.

    Each letter appears in two or three of the strings, and once in each. Kernels vectorise
    along the result's last axis. With a `precision` of "bfloat16" the operands, which must be
    float32, are rounded to that first, here and in the gradients. Sums stay float32.
    """

    left: str
    right: str
    result: str
    precision: str = "float32"
    kind = Kind.CONTRACTION

    def with_axes(self, left: str, right: str, result: str) -> Self:
        return replace(self, left=left, right=right, result=result)

    @property
    def unused_letter(self) -> str:
        """A name for one more axis."""
        return chr(max(map(ord, self.left + self.right + "#")) + 1)

    def infer(self, a: Any, b: Any) -> Spec:
        _matmul_axes(self.left, self.right, self.result)
        sizes = dict(zip(self.left, a.shape, strict=False))
        ranks_fit = len(a.shape) == len(self.left) and len(b.shape) == len(self.right)
        pairs = zip(self.right, b.shape, strict=False)
        if not ranks_fit or any([sizes.setdefault(axis, size) != size for axis, size in pairs]):
            raise ShapeError(
                f"cannot multiply {describe(a)} by {describe(b)}.",
                cause=f"their axes are {self.left!r} and {self.right!r}, and shared ones differ.",
                fix="transpose or reshape an operand so that the summed axes have equal sizes.",
            )
        dtype = common_dtype("a matrix product", (a, b), "fiu")
        return Spec(tuple([sizes[axis] for axis in self.result]), dtype)

    def reference(self, a: Any, b: Any) -> Array:
        a_axes, b_axes, back, batched, summed = _matmul_axes(self.left, self.right, self.result)
        a, b = at_precision(a, self.precision), at_precision(b, self.precision)
        a, b, dtype = a.transpose(a_axes), b.transpose(b_axes), a.dtype
        if dtype.char == "e":
            a, b = a.astype("f"), b.astype("f")
        batch, rows = a.shape[:batched], a.shape[batched : a.ndim - summed]
        depth, columns = math.prod(b.shape[batched : batched + summed]), b.shape[batched + summed :]
        a = a.reshape((*batch, math.prod(rows), depth))
        product = matrix_product(a, b.reshape((*batch, depth, math.prod(columns))))
        return product.reshape(batch + rows + columns).transpose(back).astype(dtype, copy=False)

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        if wrt == 0:
            return Contract(self.result, self.right, self.left, self.precision)(gy, b)
        return Contract(self.result, self.left, self.right, self.precision)(gy, a)


def matrix_product(a: Array, b: Array) -> Array:
    """Return `a @ b`. BLAS adds up a thin product in one run, so a long one goes in blocks."""
    depth = a.shape[-1]
    if depth <= 2 * LONGEST_RUN or a.dtype.char != "f" or not isinstance(a, np.ndarray):
        return a @ b
    blocks = [slice(start, start + LONGEST_RUN) for start in range(0, depth, LONGEST_RUN)]
    return sum((a[..., k] @ b[..., k, :]).astype("d") for k in blocks).astype(a.dtype)  # type: ignore[union-attr]


@functools.lru_cache(maxsize=1024)
def _matmul_axes(
    left: str, right: str, result: str
) -> tuple[list[int], list[int], list[int], int, int]:
    """Return the transposes that turn a contraction into a batched matmul and back."""
    letters = left + right + result
    repeats = any(len(set(axes)) < len(axes) for axes in (left, right, result))
    if repeats or any(letters.count(axis) < 2 for axis in letters):
        raise ValueError(f"{left},{right}->{result} is not a contraction")
    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    summed = [axis for axis in left if axis not in result]
    return (
        [left.index(axis) for axis in batch + rows + summed],
        [right.index(axis) for axis in batch + summed + columns],
        [(batch + rows + columns).index(axis) for axis in result],
        len(batch),
        len(summed),
    )
