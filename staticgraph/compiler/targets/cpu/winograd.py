"""Halves the multiplications of a convolution with three taps, by Winograd's F(4, 3).

Along one spatial axis, six products yield four outputs where twelve would. The transforms are
ordinary elementwise work, and the six products one batched contraction.

A result carries the rounding of its neighbours in the tile: what would be exactly zero may not be,
and a NaN reaches a few more rows. So the pass takes only convolutions whose positions are
mixed anyway. A row at an edge meets only some of the taps: if those were zero, its rounding would
be all that is seen of it. Such rows are multiplied directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from staticgraph.compiler.passes.internal_ops import Contiguous, MixedContract
from staticgraph.ir import ops
from staticgraph.ir.boxes import whole_box
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Assemble, Transpose, Window
from staticgraph.ir.reductions import Contract
from staticgraph.ir.sizes import is_symbolic, typical

_TILE, _TAPS, _POINTS = 4, 3, 6
# Fewer channels or positions than this, and the transforms cost more than they save.
_FEWEST_CHANNELS, _FEWEST_POSITIONS = 32, 512
# The data is scaled down by this, so that its transform cannot overflow.
_HEADROOM = 16


# The three transforms, for the points 0, 1, -1, 2, -2 and infinity, and two of them transposed.


def _data(d: Sequence[Node]) -> list[Node]:
    d = [row * (1 / _HEADROOM) for row in d]
    even, odd = d[4] - d[2] * 4, d[3] - d[1] * 4
    far_even, far_odd = d[4] - d[2], (d[3] - d[1]) * 2
    first, last = far_even - (d[2] - d[0]) * 4, (d[5] - d[3]) - far_odd * 2
    return [first, even + odd, even - odd, far_even + far_odd, far_even - far_odd, last]


def _taps(g: Sequence[Node]) -> list[Node]:
    near, far = (g[0] + g[2]) * (-1 / 6), g[0] * (1 / 24) + g[2] * (1 / 6)
    step, far_step = g[1] * (-1 / 6), g[1] * (1 / 12)
    return [g[0] * 0.25, near + step, near - step, far + far_step, far - far_step, g[2]]


def _outputs(m: Sequence[Node]) -> list[Node]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    y = [m[0] + even + far_even, odd + far_odd * 2, even + far_even * 4, odd + far_odd * 8 + m[5]]
    return [row * _HEADROOM for row in y]


def _outputs_transposed(y: Sequence[Node]) -> list[Node]:
    even, odd, far_even, far_odd = y[0] + y[2], y[1] + y[3], y[0] + y[2] * 4, y[1] * 2 + y[3] * 8
    return [y[0], even + odd, even - odd, far_even + far_odd, far_even - far_odd, y[3]]


def _taps_transposed(m: Sequence[Node]) -> list[Node]:
    even, far_even = (m[1] + m[2]) * (-1 / 6), m[3] + m[4]
    middle = (m[1] - m[2]) * (-1 / 6) + (m[3] - m[4]) * (1 / 12)
    g = [m[0] * 0.25 + even + far_even * (1 / 24), middle, even + far_even * (1 / 6) + m[5]]
    return [tap * _HEADROOM for tap in g]


def _rows(x: Node, axis: int, count: int, tiles: int, step: int = _TILE) -> list[Node]:
    """Return each tile's first row, each tile's second row, and so on; zeros past the end."""
    missing = (tiles - 1) * step + count - x.shape[axis]
    x = ops.pad(x, [(0, missing * (i == axis)) for i in range(x.ndim)])
    return [
        ops.slice_axis(x, axis, row, row + (tiles - 1) * step + 1, step) for row in range(count)
    ]


def _woven(rows: Sequence[Node], axis: int) -> Node:
    shape = list(rows[0].shape)
    shape[axis] *= len(rows)
    whole = whole_box(tuple(shape))
    boxes = [
        (*whole[:axis], whole[axis][i :: len(rows)], *whole[axis + 1 :]) for i in range(len(rows))
    ]
    return Assemble(tuple(shape), tuple(boxes))(*rows)


def _by_point(rows: Sequence[Node], axis: int) -> Node:
    """Stack the six points on a new axis after `axis`, whose tiles threads can then share."""
    before, after = rows[0].shape[: axis + 1], rows[0].shape[axis + 1 :]
    return ops.reshape(_woven(rows, axis), (*before, _POINTS, *after))


def _points(x: Node, axis: int) -> list[Node]:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return [ops.reshape(ops.slice_axis(x, axis, i, i + 1), shape) for i in range(_POINTS)]


def _in_memory_order(x: Node, letters: str) -> tuple[Node, str]:
    if isinstance(x.op, Transpose):
        return x.inputs[0], "".join(letters[x.op.axes.index(axis)] for axis in range(x.ndim))
    return x, letters


def _edges(positions: int) -> list[int]:
    """Return the rows that meet only some taps, and that the transform would pair with all."""
    # The first and the last row of a tile enter one product each, with one tap.
    return [1, positions] + [positions + 1] * bool(positions % _TILE)


def _in_tile(rows: Node, axis: int, tile: int) -> Node:
    return ops.equal(ops.iota(rows, axis), tile)


def _windows_of_points(x: Node, window: Window, tiles: int, without: Sequence[int] = ()) -> Node:
    rows = _rows(x, 1, _POINTS, tiles)
    for edge, tile in itertools.product(without, range(tiles)):
        if 0 <= (row := edge - tile * _TILE) < _POINTS:
            rows[row] = ops.where(_in_tile(rows[row], 1, tile), 0.0, rows[row])
    return _column_windows(ops.transpose(_by_point(_data(rows), 1), (0, 4, 1, 2, 3)), window)


def _column_windows(x: Node, window: Window) -> Node:
    return ops.windows(x, window.window[1:], window.strides[1:], window.dilations[1:])


def _convolved(x: Node, weights: Node, op: Contract, window: Window, order: str) -> Node:
    *lead, position, column, tap, column_tap = list(op.left)
    axis, positions = op.result.index(position), x.shape[1] - _TAPS + 1
    tiles, edges = math.ceil(positions / _TILE), _edges(positions)
    # The tap's letter now counts the points, and the position's letter the tiles.
    result = op.result.replace(position, position + tap)
    products = Contract("".join([*lead, position, tap, column, column_tap]), order, result)(
        _windows_of_points(x, window, tiles, edges),
        ops.concat(_taps(_rows(weights, 0, _TAPS, 1)), 0),
    )
    rows = _outputs(_points(products, axis + 1))
    direct = Contract("".join([*lead, column, column_tap]), order, op.result.replace(position, tap))
    for edge in edges:
        taps = range(max(0, edge - positions + 1), min(_TAPS, edge + 1))
        pixels = ops.reshape(ops.slice_axis(x, 1, edge, edge + 1), (x.shape[0], *x.shape[2:]))
        products = direct(
            _column_windows(ops.transpose(pixels, (0, 2, 1)), window),
            ops.slice_axis(weights, 0, taps.start, taps.stop),
        )
        for number, each in enumerate(taps):
            tile, row = divmod(edge - each, _TILE)
            share = ops.slice_axis(products, axis, number, number + 1)
            rows[row] = rows[row] + ops.where(_in_tile(rows[row], axis, tile), share, 0.0)
    return ops.slice_axis(_woven(rows, axis), axis, 0, positions)


def _transformed(node: Node, op: Contract, window: Window) -> Node | None:
    """Rewrite `contract(windows(x), other)` along the first of two window axes."""
    windows, other = node.inputs
    *lead, position, column, tap, column_tap = list(op.left)
    sizes = dict(zip(op.left + op.right, windows.shape + other.shape, strict=True))
    own = [axis for axis in op.right if axis not in op.left]
    x, letters = _in_memory_order(windows.inputs[0], "".join(lead) + position + column)
    if len(lead) != 2 or len(own) != 1 or letters != lead[0] + position + column + lead[1]:
        return None
    if any(is_symbolic(size) for axis, size in sizes.items() if axis not in (lead[0], column)):
        return None
    tiles, examples = math.ceil(sizes[position] / _TILE), typical(sizes[lead[0]] * sizes[column])
    if (
        min(sizes[lead[1]], sizes[own[0]]) < _FEWEST_CHANNELS
        or tiles * _TILE > 1.2 * sizes[position]
    ):
        return None
    if examples * sizes[position] < max(_FEWEST_POSITIONS, 4 * sizes[own[0]]):
        return None

    if position in op.result and tap in op.right and tap not in op.result:
        order = tap + column_tap + lead[1] + own[0]
        if sorted(order) != sorted(op.right) or position in op.right:
            return None
        weights = Contiguous()(ops.transpose(other, map(op.right.index, order)))
        return _convolved(x, weights, op, window, order)
    if position not in op.result and tap not in op.right:
        other, right = _in_memory_order(other, op.right)
        axis = right.index(position)
        spread = _by_point(_outputs_transposed(_rows(other, axis, _TILE, tiles)), axis)
        left = "".join([*lead, position, tap, column, column_tap])
        products = Contract(left, right.replace(position, position + tap), op.result)(
            _windows_of_points(x, window, tiles), spread
        )
        axis = op.result.index(tap)
        return ops.concat(_taps_transposed(_rows(products, axis, _POINTS, 1)), axis)
    return None


def transform_convolutions(graph: Graph) -> dict[Node, Node]:
    replacements = {}
    for node in graph.nodes:
        match node:
            case Node(MixedContract() as op, [Node(Window((3, _), (1, _), (1, _)) as window), _]):
                if node.dtype == np.float32 and (better := _transformed(node, op, window)):
                    replacements[node] = better
    return replacements
