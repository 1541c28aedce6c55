"""Puts index checks, contractions and sums into the forms that kernels take."""

from __future__ import annotations

import math

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous, PackedContract, StopIf
from staticgraph.compiler.passes.rewriting import Rules, rewrite
from staticgraph.ir import ops
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.indexed import CheckRange, ScatterAdd
from staticgraph.ir.movement import Reshape, Slice, Transpose, Window, inverse_axes
from staticgraph.ir.op import Kind
from staticgraph.ir.reductions import LONGEST_RUN, Contract, Sum
from staticgraph.ir.routines import Call
from staticgraph.ir.scan import Result
from staticgraph.ir.sizes import is_symbolic, typical
from staticgraph.ir.spec import INDEX
from staticgraph_kernels import elementwise

_LEAST_REUSE = 8  # Of a weight, for a copy in another order to pay.
_NARROW_GROUP, _MANY_GROUPS = 4, 16


def has_kernel(node: Node) -> bool:
    if node.op.kind is Kind.ELEMENTWISE and not isinstance(node.op, Contiguous):
        codes = [x.dtype.str[x.dtype.isnative :] for x in (*node.inputs, node)]
        return elementwise.supports(node.op.name, codes)
    adds_booleans = isinstance(node.op, ScatterAdd) and node.dtype.kind == "b"
    return node.op.kind is not Kind.OPAQUE and not adds_booleans


def hoist_checks(graph: Graph) -> Graph:
    """Take index checks out of the data flow, so that they can run before anything is written."""
    checks = [node for node in graph.nodes if isinstance(node.op, CheckRange)]
    stops = []
    for check in checks:
        (indices,), limits = check.inputs, np.iinfo(check.dtype)
        low, last = check.op.low, check.op.high - 1  # type: ignore[attr-defined]
        if is_symbolic(low) or is_symbolic(last):
            if limits.max > np.iinfo(INDEX).max:
                indices = ops.minimum(indices, int(np.iinfo(INDEX).max))
            indices = ops.cast(indices, INDEX)
            outside = ops.bitwise_or(ops.less(indices, low), ops.less(last, indices))
        elif low > min(last, limits.max) or last < limits.min:
            outside = ops.equal(indices, indices)
        else:
            below = ops.less(indices, max(low, limits.min))
            outside = ops.bitwise_or(below, ops.less(min(last, limits.max), indices))
        stops.append(Node(StopIf(), [ops.max(outside, keepdims=True)], check.site))
    replacements = {check: check.inputs[0] for check in checks}
    for node in graph.nodes:
        if isinstance(node.op, Call) and node.op.may_fail:
            call = replacements[node] = Node(node.op.flagging(), node.inputs, node.site)
            failed = Result.of(call, len(node.op.shapes))(call)
            stops.append(Node(StopIf(), [failed], node.site))
    effects = [node for node in graph.effects if node.op.kind is not Kind.ROUTINE]
    checked = Graph(graph.inputs, graph.outputs, graph.writes, (*effects, *stops))
    return rewrite(checked, {}, replacements) if replacements else graph


def contraction_of(node: Node) -> tuple[Contract, dict[str, int]]:
    """Return a contraction's operation, and the size of each of its axes."""
    op, (a, b) = node.op, node.inputs
    assert isinstance(op, Contract)
    right = (*b.shape[1:-1], op.columns) if isinstance(op, PackedContract) else b.shape
    return op, dict(zip(op.left + op.right, a.shape + right, strict=True))


def _channel_of_windows(x: Node, letters: str) -> str | None:
    """Return the axis that is innermost in memory, if `x` is the windows of an NHWC image."""
    if not isinstance(x.op, Window):
        return None
    leading = range(1, x.ndim - 2 * len(x.op.window))
    channels = [letters[axis] for axis in leading if x.shape[axis] != 1]
    while isinstance(x.op, Window | Slice | Reshape):
        (x,) = x.inputs
    return channels[-1] if channels and isinstance(x.op, Transpose) else None


def _with_innermost(x: Node, axis: int) -> Node:
    """Return `x` as a view of a copy in which `axis` is innermost. Its slices share that copy."""
    if isinstance(x.op, Slice | Window):
        return x.op(_with_innermost(x.inputs[0], axis))
    if math.prod(x.shape[axis + 1 :]) == 1:
        return x
    order = (*range(axis), *range(axis + 1, x.ndim), axis)
    return ops.transpose(Contiguous()(ops.transpose(x, order)), inverse_axes(order))


def _has_narrow_groups(node: Node) -> bool:
    """Tell whether a convolution's groups would fill a vector, and their channels would not."""
    (op, sizes), windows = contraction_of(node), node.inputs[0]
    if not isinstance(windows.op, Window) or windows.ndim != 3 + 2 * len(windows.op.window):
        return False
    group, own = op.left[1], [axis for axis in op.right if axis not in op.left]
    if group not in op.right or group not in op.result or len(own) != 1:
        return False
    widths = [typical(sizes[axis]) for axis in (op.left[2], *own)]
    return 1 < max(widths) <= _NARROW_GROUP and typical(sizes[group]) >= _MANY_GROUPS


def is_thin(node: Node) -> bool:
    """A product with one row, one column or nothing to sum reuses no operand: it needs no tile."""
    op, sizes = contraction_of(node)
    wide = {axis for axis in sizes if sizes[axis] != 1}
    return _has_narrow_groups(node) or any(
        wide <= set(letters) for letters in (op.left, op.right, op.result)
    )


def multiply_thin_products(node: Node) -> Node | None:
    """Make a sum of products of it. A depthwise convolution's channels stay innermost."""
    if isinstance(node.op, PackedContract) or (not is_thin(node) and node.dtype.kind == "f"):
        return None
    (op, sizes), (a, b) = contraction_of(node), node.inputs
    depth = [axis for axis in sizes if sizes[axis] != 1 and axis not in op.result]
    a_size, b_size = typical(a.size), typical(b.size)
    larger = op.left if a_size >= b_size else op.right
    order = [axis for axis in op.result if axis not in larger] + list(larger)
    if not depth or typical(math.prod(map(sizes.__getitem__, depth), start=node.size)) > max(
        a_size, b_size
    ):
        order = list(op.result) + [axis for axis in larger if axis not in op.result]
    lost = [axis for axis in op.left if axis not in op.result]
    if _has_narrow_groups(node):
        group = op.left[1]
        kept = [*op.result.replace(group, ""), group]
        order = [*lost, *kept] if op.left[0] in lost else [*kept, *lost]
        a = a if a.shape[2] == 1 and _channel_of_windows(a, op.left) else _with_innermost(a, 1)
        b = _with_innermost(b, op.right.index(group))
    elif lane := _channel_of_windows(a, op.left):
        if op.left[0] in lost:  # A weight's gradient, which is summed example by example.
            order = [*lost, *op.result]
        else:
            order = [*op.result, *lost]
            if lane in op.right and _LEAST_REUSE * b_size <= a_size:
                b = _with_innermost(b, op.right.index(lane))

    def spread(x: Node, letters: str) -> Node:
        turned = ops.transpose(x, [letters.index(axis) for axis in order if axis in letters])
        return ops.reshape(turned, [sizes[axis] if axis in letters else 1 for axis in order])

    summed = [i for i, axis in enumerate(order) if axis not in op.result]
    total = ops.sum(spread(a, op.left) * spread(b, op.right), summed, keepdims=True)
    turned = ops.transpose(total, [*map(order.index, op.result), *summed])
    return ops.reshape(turned, node.shape)


def end_on_a_column(node: Node) -> Node | None:
    """Kernels vectorise along the last axis: one operand is constant there, and it is not tiny."""
    op, sizes = contraction_of(node)
    wide = [axis for axis in op.result if sizes[axis] != 1]
    free = [axis for axis in wide if axis not in op.left or axis not in op.right]
    last, longest = free[-1], max(free, key=lambda axis: typical(sizes[axis]))
    if typical(sizes[last]) <= 4 and typical(sizes[longest]) >= 16 and len(free) == 2:
        last = longest
    if last == wide[-1]:
        return None
    result = op.result.replace(last, "") + last
    inner = Node(op.with_axes(op.left, op.right, result), node.inputs)
    return Node(Transpose(tuple(map(result.index, op.result))), [inner])


def widen_long_sums(node: Node) -> Node | None:
    """A kernel adds in one run, which in float32 would drift."""
    (x,) = node.inputs
    if not isinstance(node.op, Sum) or node.dtype != np.float32:
        return None
    count = math.prod(x.shape[axis] for axis in node.op.axes)
    if is_symbolic(count) or count > LONGEST_RUN:
        return ops.cast(node.op(ops.cast(x, np.float64)), node.dtype)
    return None


LEGALIZE: Rules = {Kind.CONTRACTION: (multiply_thin_products, end_on_a_column)}
