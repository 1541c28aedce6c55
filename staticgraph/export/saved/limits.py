"""Checks that a graph from a file is well formed and within its memory, at the sizes of a call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from staticgraph.export.dynamic.bounds import bounds_of
from staticgraph.export.frozen import Frozen
from staticgraph.export.patterns import concatenation_axis
from staticgraph.export.saved.fields import MAX_SIZE, Malformed, check
from staticgraph.export.saved.vocabulary import MAX_RANK, Overlaps
from staticgraph.ir import Graph, Kind, Node, Shape
from staticgraph.ir.loops import Loop
from staticgraph.ir.movement import Assemble, Window
from staticgraph.ir.numbering import map_numbers, split_op
from staticgraph.ir.printing import format_bytes
from staticgraph.ir.scan import Scan, nested_nodes
from staticgraph.ir.sizes import evaluator, is_symbolic
from staticgraph.ir.sources import Constant, Scalar

MAX_ELEMENTS = 2**40


class TooLarge(Malformed):
    """Running a graph would take more memory than its reader allows."""


def check_shape(shape: Shape) -> None:
    check(len(shape) <= MAX_RANK, f"a value has over {MAX_RANK} axes")
    # An empty axis must not hide others so long that a stride would overflow.
    count = math.prod(max(size, 1) for size in shape)
    check(count <= MAX_ELEMENTS, f"a value has over {MAX_ELEMENTS} elements")


class Limits:
    """All that depends on the sizes is gathered once, so that a new size is checked quickly."""

    def __init__(self, model: Frozen, max_bytes: float) -> None:
        graph = model.graph
        self._axes, self._max_bytes = model.axes, max_bytes
        self._lives, nodes = _lifetimes(graph), list(nested_nodes(graph))
        self._loops = [(step, x) for step, x in enumerate(graph.nodes) if isinstance(x.op, Scan)]
        self._shapes = list(dict.fromkeys([node.shape for node in nodes]))
        self._conditions = [*model.conditions, *bounds_of(graph)] if model.axes else []
        self._scalars = [node.op for node in nodes if isinstance(node.op, Scalar)]
        self._interleaved = [
            node.op.boxes
            for node in nodes
            if isinstance(node.op, Assemble)
            and len(node.inputs) > 1
            and concatenation_axis(node.op) is None
        ]
        settings = [n for node in nodes for n in split_op(node.op)[1] if is_symbolic(n)]
        self._extents = [*settings, *filter(is_symbolic, itertools.chain(*self._shapes))]
        values = [op.value for op in self._scalars]
        self._numbers = list(dict.fromkeys([*self._conditions, *self._extents, *values]))
        self._evaluate = evaluator(model.symbols, self._numbers)

    def check(self, sizes: Sequence[int]) -> None:
        """Raise `Malformed` unless the graph may run at these sizes."""
        for axis, size in zip(self._axes, sizes, strict=True):
            check(axis.low <= size <= axis.high, f"{axis.name} was not verified at {size}")
        try:
            values: dict[Any, Any] = dict(zip(self._numbers, self._evaluate(*sizes), strict=True))
            for op in self._scalars:
                Constant.of(values[op.value], op.dtype)
        except (ArithmeticError, ValueError, TypeError) as error:
            raise Malformed(f"a number is undefined: {error}") from None
        for margin in self._conditions:
            if values[margin] < 0:
                raise Malformed(f"the model needs {str(margin)[:200]} to be at least 0")
        fit = all(abs(values[size]) <= MAX_SIZE for size in self._extents)
        check(fit, f"a size is over {MAX_SIZE}")
        counts = {}
        for shape in self._shapes:
            check_shape(actual := tuple([values.get(size, size) for size in shape]))
            counts[shape] = math.prod(actual)
        overlaps = Overlaps()
        for boxes in self._interleaved:
            overlaps.check(map_numbers(boxes, lambda number: values.get(number, number)))
        changes = [0] * (max(end for _, _, end in self._lives) + 2)
        for node, start, end in self._lives:
            changes[start] += (nbytes := counts[node.shape] * node.dtype.itemsize)
            changes[end + 1] -= nbytes
        for step, node in self._loops:
            changes[step] += (nbytes := _loop_bytes(node, counts, values))
            changes[step + 1] -= nbytes
        if (needed := max(itertools.accumulate(changes))) > self._max_bytes:
            raise TooLarge(f"its values take {format_bytes(needed)} at once")


def _loop_bytes(node: Node, counts: dict[Shape, int], values: dict[Any, Any]) -> int:
    """Count one step's values, and the largest that varies for all steps, as it may be batched."""
    loop = Loop.of(node.op, node.inputs)  # type: ignore[arg-type]
    sizes = {
        x: _loop_bytes(x, counts, values)
        if isinstance(x.op, Scan)
        else counts[x.shape] * x.dtype.itemsize
        for x in loop.graph().nodes
    }
    largest = max([sizes[x] for x in loop.depending_on([*loop.carried, *loop.sliced])], default=0)
    return sum(sizes.values()) + values.get(loop.length, loop.length) * largest


def _lifetimes(graph: Graph) -> list[tuple[Node, int, int]]:
    """Return the first and last step during which each value is stored, and each result's copy.

    Windows that kernels read in place are not stored, and their operands last as long.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    lasting = {*graph.inputs, *graph.roots}
    ends: dict[Node, int] = {}
    lives = [(node, 0, len(order)) for node in graph.outputs]
    for node in reversed(graph.nodes):
        uses = (ends[x] if isinstance(x.op, Window) else order[x] for x in graph.users[node])
        ends[node] = len(order) if node in lasting else max(uses)
        in_place = all(x.op.kind in (Kind.CONTRACTION, Kind.REDUCTION) for x in graph.users[node])
        if not (isinstance(node.op, Window) and in_place):
            lives.append((node, order[node], ends[node]))
    return lives
