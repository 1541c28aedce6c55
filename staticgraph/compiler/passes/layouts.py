"""Chooses layouts by moving transposes later.

Every buffer is in C order for its own shape. A convolution yields NHWC and transposes
back; pushing that transpose through whatever follows keeps activations NHWC until the
next contraction absorbs it in its strides.
"""

from __future__ import annotations

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.passes.rewriting import Rules
from staticgraph.ir import ops
from staticgraph.ir.graph import Node
from staticgraph.ir.movement import Assemble, Reshape, Transpose, Window, inverse_axes
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import Reduction
from staticgraph.ir.sizes import typical


def _untransposed(node: Node, axes: tuple[int, ...]) -> Node:
    if not node.shape:
        return node
    padded = ops.reshape(node, (1,) * (len(axes) - node.ndim) + node.shape)
    return ops.transpose(padded, inverse_axes(axes))


def transpose_after_elementwise(node: Node) -> Node | None:
    """Move a transpose that the full-sized operands share, or that the others can follow."""
    full = [x for x in node.inputs if x.shape == node.shape]
    turned = [x for x in full if isinstance(x.op, Transpose)]
    if len({x.op for x in turned}) != 1 or isinstance(node.op, Contiguous):
        return None
    # Views may follow a computed value and never the reverse, or this could go on for ever.
    leads = turned[0].inputs[0].op.kind is not Kind.VIEW
    if not all(x in turned or (leads and x.op.kind is Kind.VIEW) for x in full):
        return None
    turn = turned[0].op
    assert isinstance(turn, Transpose)
    return turn(Node(node.op, [_untransposed(x, turn.axes) for x in node.inputs]))


def transpose_after_reduction(node: Node) -> Node | None:
    match node:
        case Node(Reduction(axes) as reduction, [Node(Transpose(order) as turn, [x])]):
            return turn(type(reduction)(tuple(sorted(order[axis] for axis in axes)))(x))
    return None


def transpose_after_squeeze(node: Node) -> Node | None:
    """Go on past the reshape that drops a reduction's axes."""
    match node:
        case Node(Reshape(shape), [Node(Transpose(order), [Node(Reduction(axes)) as x])]):
            kept = [axis for axis in order if axis not in axes]
            if shape == tuple([x.shape[axis] for axis in kept]):
                inner = ops.reshape(x, [x.shape[axis] for axis in sorted(kept)])
                return ops.transpose(inner, map(sorted(kept).index, kept))
    return None


def transpose_after_windows(node: Node) -> Node | None:
    """Let a pooling's windows slide over the NHWC image itself, so that its result is NHWC too."""
    inputs = [_channels_last_windows(x) or x for x in node.inputs]
    if inputs == list(node.inputs) or isinstance(node.op, Contiguous):
        return None
    return Node(node.op, inputs)


def _channels_last_windows(node: Node) -> Node | None:
    match node:
        case Node(Window(window, strides, dilations), [Node(Transpose(axes), [x])]):
            rank = len(window)
            if axes == (0, rank + 1, *range(1, rank + 1)):
                windows = Window((*window, 1), (*strides, 1), (*dilations, 1))(x)
                if windows.shape[1 : rank + 1] == node.shape[2 : rank + 2]:
                    windows = ops.reshape(windows, windows.shape[:-1])
                    return ops.transpose(windows, (*axes, *range(rank + 2, node.ndim)))
    return None


def transpose_after_assembly(node: Node) -> Node | None:
    turn, op = max(node.inputs, key=lambda x: typical(x.size)).op, node.op
    assert isinstance(op, Assemble)
    if not isinstance(turn, Transpose):
        return None
    back = inverse_axes(turn.axes)
    boxes = tuple(tuple(box[axis] for axis in back) for box in op.boxes)
    inner = Assemble(tuple(op.shape[axis] for axis in back), boxes, op.fill)
    return turn(Node(inner, [_untransposed(x, turn.axes) for x in node.inputs]))


LAYOUTS: Rules = {
    Kind.ELEMENTWISE: (transpose_after_windows, transpose_after_elementwise),
    Kind.REDUCTION: (transpose_after_windows, transpose_after_reduction),
    Kind.VIEW: (transpose_after_squeeze,),
    Kind.ASSEMBLY: (transpose_after_assembly,),
}
