"""Local rewrites that change no result beyond rounding, NaN and infinity included."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.precision import round_operands
from staticgraph.compiler.passes.rewriting import Rules
from staticgraph.ir import ops
from staticgraph.ir.boxes import Box, Span, box_shape, length, spaced, whole_box
from staticgraph.ir.composite import Composite, expansion
from staticgraph.ir.elementwise import Cast, Divide, Multiply, Power
from staticgraph.ir.graph import Node
from staticgraph.ir.indexed import ScatterAdd
from staticgraph.ir.movement import (
    Assemble,
    Broadcast,
    Reshape,
    Slice,
    StopGradient,
    Transpose,
    inverse_axes,
)
from staticgraph.ir.op import Kind
from staticgraph.ir.puts import Put
from staticgraph.ir.reductions import Cumprod, Prod, Sum
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.sources import Constant
from staticgraph.support.arrays import Shape


def filled(like: Node, value: Any) -> Node:
    return Node(Constant.of(value, like.dtype, like.shape))


def squeezed(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def inline_composite(node: Node) -> Node | None:
    assert isinstance(node.op, Composite)
    body = expansion(node.op, *(source.spec for source in node.inputs))
    copies = dict(zip(body.inputs, node.inputs, strict=True))
    for inner in body.nodes:
        if inner not in copies:
            copies[inner] = Node(inner.op, [copies[s] for s in inner.inputs], None, inner.spec)
    return ops.reshape(copies[body.outputs[0]], node.shape)  # Symbols may spell it otherwise.


def drop_empty(node: Node) -> Node | None:
    """Keep axes of size zero away from kernels."""
    if 0 in node.shape:
        return None if isinstance(node.op, Constant) else filled(node, 0)
    if not any([0 in source.shape for source in node.inputs]):
        return None
    if isinstance(node.op, Assemble):
        parts = [(box, x) for box, x in zip(node.op.boxes, node.inputs, strict=True) if x.size != 0]
        if not parts:
            return filled(node, np.array(node.op.fill).astype(node.dtype))
        boxes, inputs = zip(*parts, strict=True)
        return Node(Assemble(node.shape, boxes, node.op.fill), inputs)
    return filled(node, isinstance(node.op, Prod))


def broadcast_constant(node: Node) -> Node | None:
    match node.op:
        case Constant(bits, dtype, shape) if shape and 0 not in shape:
            return Node(Broadcast(shape), [Node(Constant(bits, dtype))])
    return None


def fold_constants(node: Node) -> Node | None:
    values = [np.asarray(x.op.value) for x in node.inputs if isinstance(x.op, Constant)]
    if len(values) < len(node.inputs) or isinstance(node.op, Contiguous):
        return None
    try:
        with np.errstate(all="ignore"):
            result = node.op.reference(*values)
    except ValueError:  # It is raised when the graph runs, as in eager mode.
        return None
    return None if _varies_by_device(node, values, np.asarray(result)) else filled(node, result)


def _varies_by_device(node: Node, values: list[Any], result: Any) -> bool:
    """A GPU takes float32 subnormals for 0, and casts a negative float to an unsigned 0."""
    if isinstance(node.op, Cast) and values[0].dtype.kind + result.dtype.kind == "fu":
        return -(2**31) < values[0].item() < 0
    singles = [x.item() for x in (*values, result) if x.dtype == np.float32]
    return any(0 < abs(x) < 2.0**-126 for x in singles)


def drop_identities(node: Node) -> Node | None:
    match node:
        case Node(Cast(dtype), [x]) if x.dtype == dtype:
            return x
        case Node(Multiply() | Divide(), [x, Node(Constant(value=1))]):
            return x
        case Node(Multiply(), [Node(Constant(value=1)), x]):
            return x
    return None


def expand_small_powers(node: Node) -> Node | None:
    match node:
        case Node(Power(), [x, Node(Constant(value=exponent))]):
            is_float = x.dtype.kind == "f"
            if exponent == 0:
                return filled(node, 1)
            if exponent in (1, 2, 3, 4):
                return [x, x * x, x * x * x, (x * x) * (x * x)][int(exponent) - 1]
            if is_float and exponent in (-1, -2):
                return 1 / x if exponent == -1 else (1 / x) * (1 / x)
            if is_float and exponent == 0.5:  # As in NumPy, whose -inf ** 0.5 is NaN.
                return ops.sqrt(x)
    return None


def broadcast_last(node: Node) -> Node | None:
    """Compute on the small arrays, and broadcast the result if that is still needed."""
    sources = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in node.inputs]
    if sources == list(node.inputs) or isinstance(node.op, Contiguous):
        return None
    return ops.broadcast_to(Node(node.op, sources), node.shape)


def reshape_last(node: Node) -> Node | None:
    """Move a reshape that all operands share behind the arithmetic, which can then fuse."""
    arrays = [x for x in node.inputs if x.shape]
    if not arrays or isinstance(node.op, Contiguous):
        return None
    if not all([isinstance(x.op, Reshape) and x.shape == node.shape for x in arrays]):
        return None
    if len({x.inputs[0].shape for x in arrays}) > 1:
        return None
    return ops.reshape(
        Node(node.op, [x.inputs[0] if x.shape else x for x in node.inputs]), node.shape
    )


def merge_views(node: Node) -> Node | None:
    (source,) = node.inputs
    match node.op, source.op:
        case StopGradient(), _:
            return source
        case Reshape() | Broadcast(), _ if node.shape == source.shape:
            return source
        case Slice(box), _ if box == whole_box(source.shape):
            return source
        case _, Broadcast() if not source.inputs[0].shape:
            return ops.broadcast_to(source.inputs[0], node.shape)
        case Reshape(shape), Constant():
            return Node(Broadcast(shape), [source])
        case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
            return Node(node.op, source.inputs)
        case Transpose(outer), Transpose(inner):
            return Node(Transpose(tuple(inner[axis] for axis in outer)), source.inputs)
        case Transpose(axes), _:
            moved = [axis for axis in axes if source.shape[axis] != 1]
            return ops.reshape(source, node.shape) if moved == sorted(moved) else None
        case Slice(outer), Slice(inner):
            return Node(Slice(tuple(map(_compose, outer, inner))), source.inputs)
        case Slice(box), Transpose(axes):
            unturned = Slice(tuple(box[axis] for axis in inverse_axes(axes)))
            return Node(source.op, [Node(unturned, source.inputs)])
        case Slice(box), Assemble(boxes=boxes) if len(boxes) <= 16 and box in boxes:
            return source.inputs[boxes.index(box)]
    return None


def _compose(outer: Any, inner: Any) -> Any:
    return spaced(inner.start + outer.start * inner.step, length(outer), outer.step * inner.step)


def drop_trivial_reduction(node: Node) -> Node | None:
    (x,) = node.inputs
    if node.shape != x.shape:
        return None
    return x + 0 if isinstance(node.op, Sum) and x.dtype.kind == "f" else x  # A sum is never -0.


def reduce_in_float32(node: Node) -> Node | None:
    """float16 is storage: sums and products are carried in float32."""
    if node.dtype != np.float16:
        return None
    return ops.cast(Node(node.op, [ops.cast(x, np.float32) for x in node.inputs]), node.dtype)


def scatter_in_float32(node: Node) -> Node | None:
    match node:
        case Node(ScatterAdd() as op, [updates, indices]) if node.dtype == np.float16:
            return ops.cast(op(ops.cast(updates, np.float32), indices), node.dtype)
    return None


def drop_trivial_put(node: Node) -> Node | None:
    op, (x, values, *_) = node.op, node.inputs
    assert isinstance(op, Put)
    if 0 in values.shape:
        return x
    return values if not op.axes and op.box == whole_box(x.shape) else None


def multiply_in_order(node: Node) -> Node | None:
    """Lanes or chunks of a product could overflow and underflow where the whole does neither."""
    op, (x,) = node.op, node.inputs
    if not isinstance(op, Prod) or node.dtype.kind != "f":
        return None
    kept = [axis for axis in range(x.ndim) if axis not in op.axes]
    count = math.prod(x.shape[axis] for axis in op.axes)
    rows = ops.reshape(ops.transpose(x, [*op.axes, *kept]), (count, node.size))
    rows = ops.pad(rows, [(int(is_symbolic(count)), 0), (0, 0)], 1)  # There may be no other.
    return ops.reshape(ops.slice_axis(Cumprod(0)(rows), 0, -1, None), node.shape)


def rejoin_slices(node: Node) -> Node | None:
    """Recognise an assembly that only puts a value, or evenly spaced slices of one, back."""
    op = node.op
    assert isinstance(op, Assemble)
    first = node.inputs[0]
    if op.boxes == (whole_box(node.shape),):
        return first
    if op.has_gaps or not all([isinstance(x.op, Slice) for x in node.inputs]):
        return None
    if any([x.inputs != first.inputs for x in node.inputs]):
        return None
    taken: list[Box] = [x.op.box for x in node.inputs]  # type: ignore[attr-defined]
    box = []
    for axis, size in enumerate(node.shape):
        pairs = {(p[axis], s[axis]) for p, s in zip(op.boxes, taken, strict=True)}
        if is_symbolic(size) or any(type(indices) is Span for pair in pairs for indices in pair):
            if len(pairs) > 1 or op.boxes[0][axis] != spaced(0, size):
                return None
            box.append(taken[0][axis])
            continue
        origin: dict[int, int] = {}
        for place, source in pairs:
            if any(origin.setdefault(i, j) != j for i, j in zip(place, source, strict=True)):
                return None
        step = (origin[1] - origin[0] if size > 1 else 1) or 1
        box.append(range(origin[0], origin[0] + size * step, step))
        if any(origin[i] != j for i, j in enumerate(box[-1])):
            return None
    assert box_shape(tuple(box)) == node.shape
    return Node(Slice(tuple(box)), first.inputs)


SIMPLIFY: Rules = {
    Kind.SOURCE: (drop_empty, broadcast_constant),
    Kind.COMPOSITE: (inline_composite,),
    Kind.ELEMENTWISE: (
        drop_empty,
        fold_constants,
        drop_identities,
        expand_small_powers,
        broadcast_last,
        reshape_last,
    ),
    Kind.REDUCTION: (drop_empty, drop_trivial_reduction, multiply_in_order, reduce_in_float32),
    Kind.CONTRACTION: (drop_empty, reduce_in_float32, round_operands),
    Kind.VIEW: (drop_empty, merge_views),
    Kind.ASSEMBLY: (drop_empty, rejoin_slices),
    Kind.CUMULATIVE: (drop_empty,),
    Kind.INDEXED: (drop_empty, scatter_in_float32),
    Kind.PUT: (drop_trivial_put,),
    Kind.CHECK: (drop_empty,),
    Kind.RESULT: (drop_empty,),
}
