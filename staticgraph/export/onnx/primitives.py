"""Every primitive in ONNX's operators, so that any composite exports through its expansion.

Sizes go into operands and never into attributes, where they could not become symbolic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.export.onnx.builder import Builder, element_type, translates
from staticgraph.export.patterns import concatenation_axis
from staticgraph.functions.math import linalg
from staticgraph.ir import Node, Shape, Value, indexed, movement, ops, puts, reductions, sources
from staticgraph.ir import elementwise as e
from staticgraph.ir.boxes import Box, Span, box_shape, length, spaced, whole_box
from staticgraph.ir.sizes import is_symbolic, smaller
from staticgraph.ir.spec import BOOL, INDEX

_DIRECT = {
    e.Add: "Add", e.Subtract: "Sub", e.Multiply: "Mul", e.Divide: "Div", e.Power: "Pow",
    e.Maximum: "Max", e.Minimum: "Min", e.Absolute: "Abs", e.Sign: "Sign", e.Floor: "Floor",
    e.Rint: "Round", e.Sqrt: "Sqrt", e.Exp: "Exp", e.Log: "Log", e.Tanh: "Tanh", e.Sin: "Sin",
    e.Cos: "Cos", e.Erf: "Erf", e.Less: "Less", e.LessEqual: "LessOrEqual", e.Equal: "Equal",
    e.Arcsin: "Asin", e.Arccos: "Acos", e.Arctan: "Atan", linalg.Det: "Det",
}  # fmt: skip
_LOGICAL = {e.BitwiseAnd: "And", e.BitwiseOr: "Or", e.BitwiseXor: "Xor", e.Invert: "Not"}
_REDUCTIONS = {
    reductions.Sum: "ReduceSum", reductions.Prod: "ReduceProd",
    reductions.Max: "ReduceMax", reductions.Min: "ReduceMin",
}  # fmt: skip
_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


def _working(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Runtimes do arithmetic on few integer types; int64 holds the rest, and casts back."""
    narrow = dtype.kind != "f" and dtype not in (np.int32, np.int64, np.uint64)
    return INDEX if narrow else dtype


def _widened(b: Builder, node: Node, names: tuple[str, ...]) -> list[str]:
    pairs = zip(names, node.inputs[-len(names) :], strict=True)
    return [b.cast(name, x.dtype, _working(x.dtype)) for name, x in pairs]


def _narrowed(b: Builder, node: Node, name: str) -> str:
    return b.cast(name, _working(node.dtype), node.dtype)


@translates(*_DIRECT)
def _direct(b: Builder, node: Any, *xs: str) -> str:
    y = b.emit(_DIRECT[type(node.op)], *_widened(b, node, xs))
    return y if isinstance(node.op, e.Comparison) else _narrowed(b, node, y)


@translates(e.Negative)
def _negative(b: Builder, node: Node, x: str) -> str:
    return b.formula(lambda x: 0 - x, node) if node.dtype.kind != "f" else b.emit("Neg", x)


@translates(e.NotEqual)
def _not_equal(b: Builder, node: Node, *xs: str) -> str:
    return b.emit("Not", b.emit("Equal", *_widened(b, node, xs)))


@translates(*_LOGICAL)
def _bitwise(b: Builder, node: Any, *xs: str) -> str | None:
    kind = _LOGICAL[type(node.op)]
    if node.dtype == BOOL:
        return b.emit(kind, *xs)
    return b.emit(f"Bitwise{kind}", *xs) if b.opset >= 18 else None


@translates(e.Where)
def _where(b: Builder, node: Node, condition: str, *xs: str) -> str:
    return _narrowed(b, node, b.emit("Where", condition, *_widened(b, node, xs)))


@translates(e.Cast)
def _cast(b: Builder, node: Node, x: str) -> str:
    return b.cast(x, node.inputs[0].dtype, node.dtype)


@translates(e.Remainder)
def _remainder(b: Builder, node: Node, x: str, y: str) -> str:
    if node.dtype.kind != "f":
        return b.emit("Mod", x, y)
    # On floats ONNX has only C's remainder, which takes the dividend's sign.
    rest = b.emit("Mod", x, y, fmod=1)
    opposed = b.emit("Less", b.emit("Mul", rest, b.emit("Sign", y)), b.literal(0, node.dtype))
    return b.emit("Where", opposed, b.emit("Add", rest, y), rest)


def _exact_quotient(x: Value, y: Value) -> Value:
    """Divide as NumPy's `//` does. The floor of a rounded quotient can be one too large."""
    return ops.rint(ops.where(ops.equal(y, 0), x, x - x % y) / y)


@translates(e.FloorDivide)
def _floor_divide(b: Builder, node: Node, *xs: str) -> str:
    if node.dtype.kind == "f":
        return b.formula(_exact_quotient, node)
    x, y = _widened(b, node, xs)
    return _narrowed(b, node, b.emit("Div", b.emit("Sub", x, b.emit("Mod", x, y)), y))


@translates(e.Expm1)
def _expm1(b: Builder, node: Node, x: str) -> str:
    def without_cancelling(x: Value) -> Value:
        half = ops.tanh(x * 0.5)
        return ops.where(ops.less(abs(x), 0.5), half * 2 / (1 - half), ops.exp(x) - 1)

    return b.formula(without_cancelling, node)


@translates(e.Log1p)
def _log1p(b: Builder, node: Node, x: str) -> str:
    def without_cancelling(x: Value) -> Value:
        rounded = x + 1
        logarithm = ops.log(rounded)
        corrected = logarithm + (x - (rounded - 1)) / rounded
        return ops.where(ops.less(abs(x), 0.5), corrected, logarithm)

    return b.formula(without_cancelling, node)


@translates(e.Uniform)
def _uniform(b: Builder, node: Node, counter: str) -> str:
    like = b.full(node.shape, 0, node.dtype)
    return b.emit("RandomUniformLike", like, dtype=element_type(node.dtype))


@translates(sources.Constant)
def _constant(b: Builder, node: Any) -> str:
    return b.full(node.shape, node.op.value, node.dtype)


@translates(sources.Scalar)
def _scalar(b: Builder, node: Any) -> str:
    return b.literal(node.op.value, node.dtype)


@translates(sources.Iota)
def _iota(b: Builder, node: Node) -> str:
    return b.cast(b.ramp(node.size), INDEX, node.dtype)


@translates(movement.StopGradient, indexed.CheckRange)
def _unchanged(b: Builder, node: Node, x: str) -> str:
    return x


@translates(movement.Reshape)
def _reshape(b: Builder, node: Node, x: str) -> str:
    return b.reshape(x, node.shape)


@translates(movement.Transpose)
def _transpose(b: Builder, node: Any, x: str) -> str:
    return b.transpose(x, node.op.axes)


@translates(movement.Broadcast)
def _broadcast(b: Builder, node: Node, x: str) -> str:
    return b.emit("Expand", x, b.literal(node.shape))


def _sliced(b: Builder, x: str, box: Box, shape: Shape) -> str:
    cuts, reversed_axes = [], []
    for axis, (taken, size) in enumerate(zip(box, shape, strict=True)):
        start, count, step = taken.start, length(taken), taken.step
        if taken == spaced(0, size):
            continue
        if step < 0 and type(taken) is Span:  # A stop of -1 would count from the end.
            start, step = start + (count - 1) * step, -step
            reversed_axes.append((-1, _INT64.min, axis, -1))
        stop = start + count * step
        if count == 0:
            start, stop, step = 0, 0, 1
        cuts.append((start, _INT64.min if step < 0 and stop < 0 else stop, axis, step))
    for each in filter(None, (cuts, reversed_axes)):
        x = b.emit("Slice", x, *map(b.literal, zip(*each, strict=True)))
    return x


@translates(movement.Slice)
def _slice(b: Builder, node: Any, x: str) -> str:
    return _sliced(b, x, node.op.box, node.inputs[0].shape)


@translates(movement.Window)
def _window(b: Builder, node: Any, x: str) -> str:
    op, rank = node.op, len(node.op.window)
    lead = node.ndim - 2 * rank
    for i in range(rank):
        starts = b.emit("Unsqueeze", b.ramp(node.shape[lead + i], op.strides[i]), b.literal([1]))
        taps = b.emit("Add", starts, b.ramp(op.window[i], op.dilations[i]))
        x = b.emit("Gather", x, taps, axis=lead + 2 * i)
    return b.transpose(
        x, [*range(lead), *range(lead, node.ndim, 2), *range(lead + 1, node.ndim, 2)]
    )


@translates(movement.Assemble)
def _assemble(b: Builder, node: Any, *parts: str) -> str:
    op = node.op
    if (axis := concatenation_axis(op)) is not None:
        return b.emit("Concat", *parts, axis=axis)
    if len(parts) == 1 and not node.shape:
        return parts[0]
    fill = np.array(op.fill).astype(node.dtype)
    if len(parts) == 1 and all(length(taken) != 0 and taken.step == 1 for taken in op.boxes[0]):
        before = [taken.start for taken in op.boxes[0]]
        after = [
            n - start - m
            for n, start, m in zip(op.shape, before, node.inputs[0].shape, strict=True)
        ]
        widths, value = b.literal(before + after), b.literal(fill, _working(node.dtype))
        return _narrowed(b, node, b.emit("Pad", *_widened(b, node, parts), widths, value))
    places = b.reshape(b.ramp(node.size), op.shape)
    flat = b.full((node.size,), fill, node.dtype)
    for part, box in zip(parts, op.boxes, strict=True):
        indices = b.reshape(_sliced(b, places, box, op.shape), [-1])
        flat = b.emit("ScatterElements", flat, indices, b.reshape(part, [-1]))
    return b.reshape(flat, op.shape)


def _reduce(b: Builder, kind: str, x: str, axes: tuple[int, ...], keepdims: bool = True) -> str:
    if b.opset >= 18 or kind == "ReduceSum":
        return b.emit(kind, x, b.literal(axes), keepdims=int(keepdims))
    return b.emit(kind, x, axes=list(axes), keepdims=int(keepdims))


@translates(*_REDUCTIONS)
def _reduction(b: Builder, node: Any, x: str) -> str:
    if not node.op.axes:
        return x
    (wide,) = _widened(b, node, (x,))
    return _narrowed(b, node, _reduce(b, _REDUCTIONS[type(node.op)], wide, node.op.axes))


@translates(ops.Mean)
def _mean(b: Builder, node: Any, x: str) -> str | None:
    if not node.op.axes:
        return x
    op, is_empty = node.op, node.inputs[0].size == 0
    return None if is_empty else _reduce(b, "ReduceMean", x, op.axes, op.keepdims)


@translates(reductions.Cumsum)
def _cumsum(b: Builder, node: Any, x: str) -> str:
    dtype = np.dtype(np.float32) if node.dtype == np.float16 else _working(node.dtype)
    total = b.emit("CumSum", b.cast(x, node.dtype, dtype), b.literal(node.op.axis))
    return b.cast(total, dtype, node.dtype)


@translates(reductions.Cumprod)
def _cumprod(b: Builder, node: Any, x: str) -> str:
    def by_doubling(x: Value) -> Value:
        span, axis, whole = 1, node.op.axis, whole_box(node.shape)
        size = node.shape[axis]

        def ones(count: Any) -> Value:
            return ops.full((*node.shape[:axis], count, *node.shape[axis + 1 :]), 1, x)

        while span < (_INT32.max if is_symbolic(size) else size):
            shift = smaller(span, size)
            earlier = movement.Slice((*whole[:axis], spaced(0, size - shift), *whole[axis + 1 :]))(
                x
            )
            x, span = x * ops.concat([ones(shift), earlier], axis), 2 * span
        return x

    return b.formula(by_doubling, node)


@translates(reductions.Contract)
def _contract(b: Builder, node: Any, *xs: str) -> str:
    left, right, result = node.op.left, node.op.right, node.op.result
    sizes = dict(zip(left + right, node.inputs[0].shape + node.inputs[1].shape, strict=True))
    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    summed = [axis for axis in left if axis not in result]

    def matrices(x: str, letters: str, first: list[str], second: list[str]) -> str:
        x = b.transpose(x, [letters.index(axis) for axis in batch + first + second])
        if len(first) == len(second) == 1:
            return x
        merged = [math.prod(sizes[axis] for axis in group) for group in (first, second)]
        return b.reshape(x, [*(sizes[axis] for axis in batch), *merged])

    x, y = _widened(b, node, xs)
    product = b.emit("MatMul", matrices(x, left, rows, summed), matrices(y, right, summed, columns))
    order = batch + rows + columns
    if not len(rows) == len(columns) == 1:
        product = b.reshape(product, [sizes[axis] for axis in order])
    return _narrowed(b, node, b.transpose(product, [order.index(axis) for axis in result]))


def _row_numbers(b: Builder, indices: Node, rows: int) -> str:
    match indices:
        case Node(
            e.Where(),
            [Node(e.Less(), [tested, Node(sources.Constant() as zero)]),
             Node(e.Add(), [moved, Node(sources.Constant() | sources.Scalar() as size)]), plain],
        ) if tested is moved is plain and (zero.value, size.value) == (0, rows):  # fmt: skip
            # ONNX counts negative indices from the end too, and rejects those out of range.
            return b.cast(b.values[plain], plain.dtype, INDEX)
        case Node(ops.WrapIndices() as wrap, [plain]) if wrap.size == rows:
            return b.cast(b.values[plain], plain.dtype, INDEX)
    wide = b.cast(b.values[indices], indices.dtype, INDEX)
    return b.emit("Clip", wide, b.literal(0), b.literal(rows - 1))


@translates(indexed.Take)
def _take(b: Builder, node: Node, table: str, indices: str) -> str:
    return b.emit("Gather", table, _row_numbers(b, node.inputs[1], node.inputs[0].shape[0]))


@translates(puts.Put)
def _put(b: Builder, node: Any, x: str, values: str, rows: str = "") -> str:
    op = node.op
    if node.inputs[1].size == 0:
        return x
    places = _sliced(b, b.reshape(b.ramp(node.size), node.shape), op.box, node.shape)
    if op.axes:
        extents, row = op.split(box_shape(op.box))
        count = math.prod(extents)
        places = b.reshape(b.transpose(places, [*op.axes, *op.other_axes]), [count, *row])
        places = b.emit("Gather", places, _row_numbers(b, node.inputs[2], count))
    flat = [b.reshape(each, [-1]) for each in (x, places, values)]
    return b.reshape(b.emit("ScatterElements", *flat), node.shape)


@translates(indexed.ScatterAdd)
def _scatter_add(b: Builder, node: Node, updates: str, indices: str) -> str:
    if node.inputs[0].size == 0:
        return b.full(node.shape, 0, node.dtype)
    count, rest = node.inputs[1].size, node.shape[1:]
    rows = b.reshape(_row_numbers(b, node.inputs[1], node.shape[0]), [count] + [1] * len(rest))
    places = b.emit("Expand", rows, b.literal([count, *rest]))
    dtype = np.promote_types(_working(node.dtype), "f" if node.dtype.kind == "f" else "?")
    values = b.reshape(b.cast(updates, node.dtype, dtype), [count, *rest])
    total = b.emit("ScatterElements", b.full(node.shape, 0, dtype), places, values, reduction="add")
    return b.cast(total, dtype, node.dtype)
