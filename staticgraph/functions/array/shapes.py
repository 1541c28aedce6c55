"""Functions that rearrange the axes of one array, or repeat it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.core.function_node import FunctionNode
from staticgraph.core.variable import Variable, VariableLike, as_variable, distinct
from staticgraph.devices.device import Device, get_device
from staticgraph.functions.arguments import as_variables, require
from staticgraph.ir import Array, ops
from staticgraph.ir.elementwise import broadcast_shape
from staticgraph.ir.movement import Reshape
from staticgraph.ir.ops import Axes
from staticgraph.ir.traced_sizes import as_index

__all__ = [
    "broadcast", "broadcast_to", "copy", "depth2space", "expand_dims", "flatten", "flip", "fliplr",
    "flipud", "identity", "moveaxis", "reshape", "rollaxis", "space2depth", "squeeze", "swapaxes",
    "tile", "transpose",
]  # fmt: skip


def as_tuple(sizes: Any) -> tuple[int, ...]:
    is_many = isinstance(sizes, Iterable) and np.iterable(sizes)
    return tuple(map(as_index, sizes if is_many else (sizes,)))


def identity(*inputs: VariableLike) -> Any:
    """Return new Variables with the same arrays: one for one argument, otherwise a tuple."""
    outputs = tuple(Reshape(x.shape)(x) for x in map(as_variable, inputs))
    return outputs[0] if len(outputs) == 1 else outputs


def reshape(x: VariableLike, shape: int | Iterable[int]) -> Variable:
    """Return the same elements in another shape. One size may be -1.

    Args:
        x: Any shape and dtype.
        shape: Sizes with the same product.

    Shape of the result:
        `shape`.

    >>> F.reshape(np.ones((2, 3, 8, 8), np.float32), (2, -1)).shape
    (2, 192)
    """
    return ops.reshape(as_variable(x), as_tuple(shape))


def flatten(x: VariableLike) -> Variable:
    """Return all the elements as one vector."""
    x = as_variable(x)
    return distinct(ops.reshape(x, (x.size,)), x)


def expand_dims(x: VariableLike, axis: int) -> Variable:
    """Insert an axis of size 1.

    Args:
        x: Any shape and dtype.
        axis: The place of the new axis in the result.

    Shape of the result:
        That of `x`, with 1 put in.

    >>> F.expand_dims(np.ones((2, 4), np.float32), -1).shape
    (2, 4, 1)
    """
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x, extra=1)
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: VariableLike, axis: Axes = None) -> Variable:
    """Remove the given axes of size 1, or all of them.

    Args:
        x: Any shape and dtype.
        axis: An axis, several, or None for all.

    Shape of the result:
        The shape of `x` without those axes.

    >>> F.squeeze(np.ones((1, 4, 1), np.float32), 0).shape
    (4, 1)
    """
    x = as_variable(x)
    axes = ops.normalize_axes(axis, x)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}: its size is not 1")
    return Reshape(tuple([n for i, n in enumerate(x.shape) if n != 1 or i not in axes]))(x)


def transpose(x: VariableLike, axes: Sequence[int] | None = None) -> Variable:
    """Permute the axes; by default, reverse them.

    Args:
        x: Any shape and dtype.
        axes: Every axis of `x`, in the new order.

    Shape of the result:
        The sizes of `x` in that order.

    >>> F.transpose(np.ones((2, 3, 8, 8), np.float32), (0, 2, 3, 1)).shape
    (2, 8, 8, 3)
    """
    x = as_variable(x)
    return distinct(ops.transpose(x, axes), x)


def swapaxes(x: VariableLike, axis1: int, axis2: int) -> Variable:
    """Exchange two axes."""
    x = as_variable(x)
    order = list(range(x.ndim))
    first, second = ops.normalize_axis(axis1, x), ops.normalize_axis(axis2, x)
    order[first], order[second] = second, first
    return distinct(ops.transpose(x, order), x)


def moveaxis(
    x: VariableLike, source: int | Sequence[int], destination: int | Sequence[int]
) -> Variable:
    """Move axes to new positions, and keep the others in order."""
    x = as_variable(x)
    old, new = ([ops.normalize_axis(i, x) for i in as_tuple(a)] for a in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ValueError(f"{source} and {destination} must name equally many axes, each once")
    order = [axis for axis in range(x.ndim) if axis not in old]
    for position, axis in sorted(zip(new, old, strict=True)):
        order.insert(position, axis)
    return distinct(ops.transpose(x, order), x)


def rollaxis(x: VariableLike, axis: int, start: int = 0) -> Variable:
    """Move `axis` so that it stands before the axis that is now at `start`."""
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x)
    start = start if start == x.ndim else ops.normalize_axis(start, x)
    return moveaxis(x, axis, start - (axis < start))


def flip(x: VariableLike, axis: int) -> Variable:
    """Reverse the order of the elements along `axis`."""
    x = as_variable(x)
    return ops.slice_axis(x, ops.normalize_axis(axis, x), None, None, -1)


def flipud(a: VariableLike) -> Variable:
    """Reverse axis 0."""
    return flip(a, 0)


def fliplr(a: VariableLike) -> Variable:
    """Reverse axis 1."""
    return flip(a, 1)


def broadcast_to(x: VariableLike, shape: int | Iterable[int]) -> Variable:
    """Repeat `x` along new leading axes and axes of size 1, without copying it.

    Args:
        x: Any shape and dtype.
        shape: A shape that NumPy would broadcast `x` to.

    Shape of the result:
        `shape`.

    >>> F.broadcast_to(np.float32([-1, 0, 2]), (2, 3)).shape
    (2, 3)
    """
    return ops.broadcast_to(as_variable(x), as_tuple(shape))


def broadcast(*args: VariableLike) -> Any:
    """Broadcast the arguments to one shape: one Variable for one argument, otherwise a tuple."""
    xs = as_variables("broadcast", args)
    shape = broadcast_shape("broadcast", xs)
    return xs[0] if len(xs) == 1 else tuple(distinct(ops.broadcast_to(x, shape), x) for x in xs)


def tile(x: VariableLike, reps: int | Sequence[int]) -> Variable:
    """Repeat the whole array `reps` times along each of the last axes."""
    x, counts = as_variable(x), as_tuple(reps)
    if min(counts, default=0) < 0:
        require(False, f"cannot tile {reps} times.", "give counts from 0.", x=x)
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, sizes, strict=True))
    spaced = ops.reshape(x, [n for size in sizes for n in (1, size)])
    tiles = ops.broadcast_to(spaced, [n for pair in pairs for n in pair])
    return materialized(ops.reshape(tiles, [count * size for count, size in pairs]))


def materialized(x: Variable) -> Variable:
    """Return a copy with memory of its own, where a view would surprise whoever writes to it."""
    return ops.concat([x], 0) if x.shape else ops.reshape(ops.concat([flatten(x)], 0), ())


class Transfer(FunctionNode):
    """A copy into other memory. A schedule runs on one device, so this ends one."""

    def __init__(self, source: Device, target: Device) -> None:
        self.source, self.target = source, target

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return self.target.send(inputs)

    def backward(self, indexes: Any, grad_outputs: Any) -> tuple[Variable]:
        return (copy(grad_outputs[0], self.source),)


def copy(x: VariableLike, dst: Any) -> Variable:
    """Return a copy of `x` on the device `dst`. Its gradient is sent back."""
    x, target = as_variable(x), get_device(dst)
    if getattr(target, "fallback_device", target) == x.device:
        return materialized(x)
    return Transfer(x.device, target).apply((x,))[0]


def _as_images(function: str, X: VariableLike, divisors: tuple[int, int, int]) -> Variable:
    X = as_variable(X)
    require(
        X.ndim == 4 and min(divisors) > 0 and not any(map(operator.mod, X.shape[1:], divisors)),
        f"{function} takes images whose channels, height and width are multiples of {divisors}.",
        "give the shape (batch, channels, height, width), and an r that divides it.",
        X=X,
    )
    return X


def depth2space(X: VariableLike, r: int) -> Variable:
    """Make images `r` times as high and wide, from `r * r` groups of their channels."""
    X = _as_images("depth2space", X, (r * abs(r), 1, 1))
    batch, channels, height, width = X.shape
    blocks = X.reshape(batch, r, r, channels // r**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, channels // r**2, height * r, width * r)


def space2depth(X: VariableLike, r: int) -> Variable:
    """Move each `r` by `r` block of pixels into the channels. It undoes `depth2space`."""
    X = _as_images("space2depth", X, (1, r, r))
    batch, channels, height, width = X.shape
    blocks = X.reshape(batch, channels, height // r, r, width // r, r).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(batch, channels * r**2, height // r, width // r)
