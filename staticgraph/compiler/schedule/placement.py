"""Decides where each stored value lies.

A value that is headed for an output, a concatenation or a padded array is computed straight into
its place there, through any transposes and reshapes on the way, so that no copy is made.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from staticgraph.compiler.passes.internal_ops import Contiguous
from staticgraph.compiler.schedule import strides
from staticgraph.compiler.schedule.materialize import Role, Roles
from staticgraph.compiler.schedule.steps import Buffer, Layout
from staticgraph.ir.boxes import Box, length, spaced, whole_box
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Assemble, Reshape
from staticgraph.ir.op import Kind
from staticgraph.ir.sizes import is_symbolic

_WIDEST_INTERLEAVE = 4
_WRITTEN_DENSE = (Kind.CUMULATIVE, Kind.INDEXED, Kind.COLLECTIVE)


class Copy(NamedTuple):
    value: Node
    target: Layout


class Placement:
    """`early` are the nodes that run before the checks pass, and so may not touch an output."""

    def __init__(self, graph: Graph, roles: Roles, early: set[Node]) -> None:
        self.roles, self._early = roles, early
        arguments = (*graph.inputs, *graph.outputs)
        self.arguments = [Buffer(node.spec, index) for index, node in enumerate(arguments)]
        self.layouts = dict(zip(graph.inputs, map(Layout.whole, self.arguments), strict=False))
        self.copies: dict[Node, list[Copy]] = defaultdict(list)
        """For an assembly or a reshape: the copies that complete it."""
        self.output_copies: list[Copy] = []
        self.gaps: dict[Buffer, list[tuple[Layout, float]]] = defaultdict(list)
        """What to fill, and with what, before anything else is written to a buffer."""

        for node, buffer in zip(graph.outputs, self.arguments[len(graph.inputs) :], strict=True):
            if node.size != 0 and not self._claim(node, Layout.whole(buffer), True):
                self.output_copies.append(Copy(node, Layout.whole(buffer)))
        for node in reversed(graph.nodes):
            if isinstance(node.op, Assemble):
                self._place_parts(node, node.op)
            elif node not in self.layouts and self._would_copy(node):
                self._claim(node, Layout.whole(Buffer(node.spec)))
        for node in graph.nodes:
            self._settle(node)

    def _claim(self, node: Node, layout: Layout, is_output: bool = False) -> bool:
        """Have `node` computed into `layout`, if nothing stands against that."""
        source: Layout | None = layout
        while node.op.kind is Kind.VIEW and node not in self.roles.stored and source is not None:
            node, source = node.inputs[0], strides.unviewed(node, source)
        if node.op.kind is Kind.PUT:  # It lies where its first version does, and may be revised.
            if not is_output or source is None or not strides.is_dense(source):
                return False
            while node.op.kind is Kind.PUT:
                node = node.inputs[0]
            source = strides.densely(source, node.shape)
        if source is None or node in self.layouts or node not in self.roles.stored:
            return False
        if node in self._early and layout.buffer.argument is not None:
            return False
        if isinstance(node.op, Contiguous) or _is_written_dense(node):
            fits = strides.is_dense(source)
        else:
            widest = _WIDEST_INTERLEAVE if self.roles.of[node] is Role.TERM else 1
            fits = strides.last_stride(source) in range(1, widest + 1)
        if fits:
            self.layouts[node] = source
        return fits

    def _place_parts(self, node: Node, op: Assemble) -> None:
        layout = self.layouts.setdefault(node, Layout.whole(Buffer(node.spec)))
        for box in _gap_boxes(op):
            self.gaps[layout.buffer].append((strides.boxed(layout, box), op.fill))
        for part, box in zip(node.inputs, op.boxes, strict=True):
            if not self._claim(part, strides.boxed(layout, box)):
                self.copies[node].append(Copy(part, strides.boxed(layout, box)))

    def _would_copy(self, node: Node) -> bool:
        """Tell whether a reshape fails on its source's natural layout."""
        if not isinstance(node.op, Reshape) or self.roles.of[node] is not Role.MEMORY_VIEW:
            return False
        views = [node]
        while self.roles.of[views[-1].inputs[0]] is Role.AXIS_VIEW:
            views.append(views[-1].inputs[0])
        layout: Layout | None = Layout.whole(Buffer(views[-1].inputs[0].spec))
        for view in reversed(views):
            layout = layout and strides.viewed(view, layout)
        return layout is None

    def _settle(self, node: Node) -> None:
        if node.op.kind is Kind.PUT:
            self.layouts[node] = strides.densely(self.layouts[node.inputs[0]], node.shape)
            self.layouts[node].buffer.is_revised = True
        elif node in self.roles.stored:
            self.layouts.setdefault(node, Layout.whole(Buffer(node.spec)))
        elif node.op.kind is Kind.VIEW and node.inputs[0] in self.layouts:
            layout = strides.viewed(node, self.layouts[node.inputs[0]])
            if layout is None:
                layout = Layout.whole(Buffer(node.spec))
                target = strides.unviewed(node, layout)
                assert target is not None
                self.copies[node].append(Copy(node.inputs[0], target))
            self.layouts[node] = layout


def _is_written_dense(node: Node) -> bool:
    if node.op.kind is Kind.RESULT:
        return not node.inputs[0].op.takes_strides  # type: ignore[attr-defined]
    return node.op.kind in _WRITTEN_DENSE


def _gap_boxes(op: Assemble) -> list[Box]:
    """Return boxes that cover what the parts leave: a padding's borders, or else everything."""
    whole = whole_box(op.shape)
    if not op.has_gaps:
        return []
    if len(op.boxes) > 1 or any(r.step != 1 and length(r) != 1 for r in op.boxes[0]):
        return [whole]
    (box,) = op.boxes
    borders = []
    for axis, (indices, size) in enumerate(zip(box, op.shape, strict=True)):
        end = indices.start + length(indices)
        sides = [spaced(0, indices.start), spaced(end, size - end)]
        if indices.start == 1 == size - end and not is_symbolic(size):
            sides = [spaced(0, 2, end)]
        for border in sides:
            if length(border) != 0:
                borders.append((*box[:axis], border, *whole[axis + 1 :]))
    return borders
