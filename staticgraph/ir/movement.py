"""Primitives that move elements without changing them."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

from staticgraph.errors import ShapeError
from staticgraph.ir.boxes import Box, box_fits, box_shape, box_slices, spaced, whole_box
from staticgraph.ir.elementwise import common_dtype
from staticgraph.ir.op import Kind, Op, Saves, operation
from staticgraph.ir.sizes import example, fixed
from staticgraph.ir.spec import Spec, Value, describe
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, Shape, array_module, is_gpu_array


def inverse_axes(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _has_negative(shape: Shape) -> bool:
    return any([example(size) < 0 for size in shape])


class View(Op):
    kind = Kind.VIEW
    saves = Saves.NOTHING


@operation
class Reshape(View):
    shape: Shape
    sized = ("shape",)

    def infer(self, x: Any) -> Spec:
        if example(math.prod(self.shape) - math.prod(x.shape)) or _has_negative(self.shape):
            raise ShapeError(
                f"cannot reshape {describe(x)} to {self.shape}.",
                cause=f"that shape does not hold its {math.prod(x.shape)} elements.",
                fix="correct the sizes; one of them may be -1, to be inferred.",
            )
        return Spec(self.shape, x.dtype)

    def reference(self, x: Any) -> Array:
        return x.reshape(self.shape)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Reshape(x.shape)(gy)


@operation
class Transpose(View):
    axes: tuple[int, ...]

    def infer(self, x: Any) -> Spec:
        if sorted(self.axes) != list(range(len(x.shape))):
            raise ShapeError(
                f"cannot transpose {describe(x)} by {self.axes}.",
                cause="the axes are not a permutation of the array's.",
                fix=f"name each of its {len(x.shape)} axes once; x.swapaxes(a, b) exchanges two.",
            )
        return Spec(tuple([x.shape[axis] for axis in self.axes]), x.dtype)

    def reference(self, x: Any) -> Array:
        return x.transpose(self.axes)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Transpose(inverse_axes(self.axes))(gy)


@operation
class Broadcast(View):
    shape: Shape
    sized = ("shape",)

    def infer(self, x: Any) -> Spec:
        pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
        fits = len(x.shape) <= len(self.shape) and all(have in (1, want) for have, want in pairs)
        if not fits or _has_negative(self.shape):
            raise ShapeError(
                f"cannot broadcast {describe(x)} to {self.shape}.",
                cause="counting from the last axis, each size must be the target's or 1.",
                fix="insert axes of size 1 with F.reshape or F.expand_dims first.",
            )
        return Spec(self.shape, x.dtype)

    def reference(self, x: Any) -> Array:
        return array_module(x).broadcast_to(x, self.shape)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy


@operation
class Slice(View):
    box: Box
    sized = ("box",)

    def infer(self, x: Any) -> Spec:
        if not box_fits(self.box, x.shape):
            raise ShapeError(
                f"cannot slice {describe(x)}.",
                cause=f"{self.box} reaches outside it.",
                fix="give one range within bounds for each axis.",
            )
        return Spec(box_shape(self.box), x.dtype)

    def reference(self, x: Any) -> Array:
        return x[box_slices(self.box)]

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Assemble(x.shape, (self.box,))(gy)


@operation
class Window(View):
    """Sliding windows over the last axes: (..., *sizes) -> (..., *positions, *window)."""

    window: Shape
    strides: Shape
    dilations: Shape
    sized = ("window", "strides")

    def infer(self, x: Any) -> Spec:
        lead = len(x.shape) - len(self.window)
        spans = [(k - 1) * d + 1 for k, d in zip(self.window, self.dilations, strict=True)]
        positive = min(map(example, self.window + self.strides + self.dilations)) > 0
        room = map(operator.sub, x.shape[lead:], spans)
        if lead < 0 or not positive or _has_negative(tuple(room)):
            raise ShapeError(
                f"a window of {self.window} does not fit {describe(x)}.",
                cause=f"it spans {tuple(spans)} and moves by {self.strides}.",
                fix="use positive sizes and strides, and a smaller window or more padding.",
            )
        axes = zip(x.shape[lead:], spans, self.strides, strict=True)
        positions = [(size - span) // stride + 1 for size, span, stride in axes]
        return Spec((*x.shape[:lead], *positions, *self.window), x.dtype)

    def strides_over(self, strides: Shape) -> Shape:
        lead = len(strides) - len(self.window)
        moves = map(operator.mul, strides[lead:], self.strides)
        return (*strides[:lead], *moves, *map(operator.mul, strides[lead:], self.dilations))

    def reference(self, x: Any) -> Array:
        as_strided = array_module(x).lib.stride_tricks.as_strided
        return as_strided(x, self.infer(x).shape, self.strides_over(x.strides))

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        rank = len(self.window)
        lead = len(x.shape) - rank
        positions = y.shape[lead : lead + rank]
        whole = whole_box(x.shape[:lead])
        axes = zip(positions, self.window, self.strides, self.dilations, strict=True)
        if all(d == 1 and (count == 1 or k == s) for count, k, s, d in axes):
            # The windows tile the array, so the gradient only has to be rearranged.
            pairs = (axis for i in range(lead, lead + rank) for axis in (i, i + rank))
            covered = tuple(map(operator.mul, positions, self.window))
            tiled = Reshape((*x.shape[:lead], *covered))(Transpose((*range(lead), *pairs))(gy))
            return Assemble(x.shape, ((*whole, *whole_box(covered)),))(tiled)
        total = None
        for tap in itertools.product(*map(range, map(fixed, self.window))):
            one_tap = (*whole, *whole_box(positions), *(range(k, k + 1) for k in tap))
            part = Reshape(y.shape[: lead + rank])(Slice(one_tap)(gy))
            axes = zip(positions, tap, self.strides, self.dilations, strict=True)
            box = (*whole, *(spaced(k * d, count, s) for count, k, s, d in axes))
            placed = Assemble(x.shape, (box,))(part)
            total = placed if total is None else total + placed
        return total


@operation
class StopGradient(View):
    differentiable = False

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def reference(self, x: Any) -> Array:
        return x


@operation
class Assemble(Op):
    """Each operand in its own box of a new array, and `fill` elsewhere. Boxes are disjoint.

    Concatenation, padding and the gradient of a slice are all this.
    """

    shape: Shape
    boxes: tuple[Box, ...]
    fill: float = 0.0
    kind = Kind.ASSEMBLY
    sized = ("shape", "boxes")
    saves = Saves.NOTHING

    @property
    def has_gaps(self) -> bool:
        """Tell whether there may be any."""
        return sum(math.prod(box_shape(box)) for box in self.boxes) != math.prod(self.shape)

    def infer(self, *parts: Any) -> Spec:
        for part, box in zip(parts, self.boxes, strict=True):
            if part.shape != box_shape(box) or not box_fits(box, self.shape):
                raise ShapeError(
                    f"{describe(part)} does not fit its place in an array of shape {self.shape}.",
                    cause=f"the place is {box}.",
                    fix="give parts whose other axes have equal sizes.",
                )
        return Spec(self.shape, common_dtype("concatenation", parts))

    def reference(self, *parts: Any) -> Array:
        result = array_module(*parts).empty(self.shape, parts[0].dtype)
        if self.has_gaps:
            fill = unpatched.array(self.fill).astype(result.dtype).item()
            result.fill(fill)
            if fill == 0 and is_gpu_array(result) and math.copysign(1, fill) < 0:
                result *= -1  # CuPy fills with either zero by clearing the memory.
        for part, box in zip(parts, self.boxes, strict=True):
            result[box_slices(box)] = part
        return result

    def vjp(self, wrt: int, gy: Any, y: Any, *parts: Any) -> Value:
        return Slice(self.boxes[wrt])(gy)


stop_gradient = StopGradient()
