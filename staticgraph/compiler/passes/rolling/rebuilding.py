"""Builds a graph again with a scan for each run. Values pass between scans as rows of stacks."""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from staticgraph.compiler.passes.batching import are_disjoint
from staticgraph.compiler.passes.internal_ops import Listed
from staticgraph.compiler.passes.rolling.periods import FEWEST_STEPS
from staticgraph.compiler.passes.rolling.runs import (
    LONGEST_LAG,
    Numbered,
    Run,
    box_move,
    find_runs,
    lag_of,
    moving_boxes,
)
from staticgraph.ir import ops
from staticgraph.ir.boxes import Box, spaced, whole_box
from staticgraph.ir.elementwise import Add
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.loops import Loop, bound, copied
from staticgraph.ir.movement import Assemble, Slice
from staticgraph.ir.sources import Constant, Input, Iota
from staticgraph.ir.spec import INDEX

_FEWEST_NODES = 400


def roll_loops(graph: Graph, is_lean: bool = False) -> Graph:
    if len(graph.nodes) < _FEWEST_NODES:
        return graph
    joined = _with_slice_gradients_joined(graph)
    numbered = Numbered(joined, is_lean)
    if not (runs := find_runs(numbered)):
        return graph
    builder, done = _Builder(numbered), 0
    for run in runs:
        builder.copy(numbered.operations[done : run.start])
        builder.roll(run)
        done = run.end
    builder.copy(numbered.operations[done:])
    rolled = replace(joined, effects=()).with_roots(builder.value)
    return replace(rolled, effects=tuple(builder.effects))


def _with_slice_gradients_joined(graph: Graph) -> Graph:
    """Each step's gradient of `xs[t]` is a whole array. Put the rows into one, after the last."""
    placed = [x for x in graph.nodes if type(x.op) is Assemble and x.op.fill == 0]
    if len(placed) < FEWEST_STEPS:
        return graph
    users, roots = graph.users, set(graph.roots)
    sums: dict[Node, tuple[list[Node], list[Node]]] = {x: ([x], []) for x in placed}
    for node in graph.nodes:
        if type(node.op) is Add and (node.inputs[0] in sums or node.inputs[1] in sums):
            sides = [
                sums.pop(x)
                if x in sums and len(users[x]) == 1 and x not in roots and x.shape == node.shape
                else ([], [x])
                for x in node.inputs
            ]
            shorter, longer = sorted(sides, key=lambda side: len(side[0]) + len(side[1]))
            longer[0].extend(shorter[0])
            longer[1].extend(shorter[1])
            sums[node] = longer
    long = {x: _layers(terms) for x, (terms, _) in sums.items() if len(terms) >= FEWEST_STEPS}
    totals = {x: layers for x, layers in long.items() if all(are_disjoint([*y]) for y in layers)}
    if not totals:
        return graph
    first = min(total.serial for total in totals)
    copies = {node: node for node in graph.nodes if node.serial < first or not node.inputs}
    for node in graph.nodes:
        if node in totals:
            wholes = [
                Node(
                    Assemble(node.shape, tuple(layer)),
                    [copies[x] for x in layer.values()],
                    node.site,
                )
                for layer in totals[node]
            ]
            terms = [*wholes, *[copies[x] for x in sums[node][1]]]
            copies[node] = functools.reduce(operator.add, terms) + 0  # The sum turns -0 into 0.
        elif node not in copies:
            copied([node], copies)
    return graph.copied(copies)


def _layers(terms: list[Node]) -> list[dict[Box, Node]]:
    """Return the parts by their boxes. Each loop that reads the same rows gets its own layer."""
    layers: dict[int, dict[Box, Node]] = defaultdict(dict)
    seen: Counter[Box] = Counter()
    for term in sorted(terms, key=lambda term: term.serial):
        for box, part in zip(term.op.boxes, term.inputs, strict=True):  # type: ignore[attr-defined]
            seen[box] += 1
            layers[seen[box]][box] = part
    return list(layers.values())


class _Builder:
    def __init__(self, graph: Numbered) -> None:
        self.graph = graph
        self.effects: list[Node] = []
        self._values: dict[Node, Node] = {}
        self._rows: dict[Node, tuple[Node, int]] = {}  # A stack, and a place in it.

    def value(self, node: Node) -> Node:
        if node not in self._values:
            is_row = node in self._rows
            self._values[node] = ops.reshape(self._stack([node]), node.shape) if is_row else node
        return self._values[node]

    def copy(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            op, operands = node.op, node.inputs
            if type(op) is Assemble and len(operands) >= FEWEST_STEPS:
                boxes, parts = zip(*self._joined(op.boxes, operands), strict=True)
                made = Node(replace(op, boxes=boxes), parts, node.site)
            else:
                made = Node(op, list(map(self.value, operands)), node.site, node.spec)
            self._values[node] = made
            self.effects += [made] * (node in self.graph.effects)

    def _neighbours(self, nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
        """Cut a list into stretches that are evenly spaced rows of one stack, or single values."""
        places, start = list(map(self._rows.get, nodes)), 0
        while start < len(nodes):
            first, end, step = places[start], start + 1, 0
            while first and end < len(nodes) and (place := places[end]) and place[0] is first[0]:
                step = step or place[1] - first[1]
                if not step or place[1] != first[1] + step * (end - start):
                    break
                end += 1
            yield start, end
            start = end

    def _stack(self, nodes: Sequence[Node]) -> Node:
        if all(type(node.op) is Constant and not node.shape for node in nodes):
            bits = b"".join([node.op.bits for node in nodes])  # type: ignore[attr-defined]
            return Listed(bits, nodes[0].dtype)(Node(Iota(len(nodes), INDEX)))
        parts = []
        for start, end in self._neighbours(nodes):
            if (node := nodes[start]) not in self._rows:
                parts.append(ops.reshape(self.value(node), (1, *node.shape)))
                continue
            stack, row = self._rows[node]
            step = self._rows[nodes[start + 1]][1] - row if end > start + 1 else 1
            parts.append(Slice((spaced(row, end - start, step), *whole_box(node.shape)))(stack))
        return parts[0] if len(parts) == 1 else ops.concat(parts, 0)

    def _joined(self, boxes: Sequence[Box], parts: Sequence[Node]) -> Iterator[tuple[Box, Node]]:
        """Yield the parts of an assembly, with rows that lie side by side as one."""
        for start, end in self._neighbours(parts):
            rows, places = parts[start:end], boxes[start:end]
            if len(rows) == 1 or (move := box_move(places)) is None:
                yield from zip(places, map(self.value, rows), strict=True)
                continue
            (axis, step), shape = move, rows[0].shape
            if step < 0:
                rows, places = rows[::-1], places[::-1]
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
            size, box = shape[axis] * len(rows), list(places[0])
            box[axis] = spaced(box[axis].start, size, abs(step) if shape[axis] == 1 else 1)
            turned = ops.transpose(self._stack(rows), order)
            yield tuple(box), ops.reshape(turned, (*shape[:axis], size, *shape[axis + 1 :]))

    def _goes_backwards(self, run: Run) -> bool:
        """Tell whether the steps mostly read the rows of earlier stacks from last to first."""
        table, votes = self.graph.table(run), 0
        for numbers in table[run.count // 2 :][:2].T.tolist():
            a, b = (self._rows.get(self.graph.nodes[number]) for number in numbers)
            votes += int(np.sign(a[1] - b[1])) if a and b else 0
        return votes > 0

    def roll(self, run: Run) -> None:
        graph, reverse = self.graph, self._goes_backwards(run)
        step, order = graph.operations[run.start :][: run.period], -1 if reverse else 1
        loop = Loop(run.count, reverse, graph.is_lean, site=step[0].site)
        made: list[Node] = []
        carries: dict[tuple[Any, ...], Node] = {}
        outer: dict[bytes, Node] = {}

        def carry(position: int, firsts: Sequence[Node | None]) -> Node:
            """Return a value of `len(firsts)` steps ago. Before there is one, take `firsts[-1]`."""
            if (key := (position, *firsts)) not in carries:
                first, like = firsts[-1], step[position]
                carries[key] = loop.add_carry(self.value(first) if first else ops.zeros_like(like))
                if firsts[:-1]:
                    carry(position, firsts[:-1])
            return carries[key]

        def operand(column: Any) -> Node:
            if (lag := lag_of(run, column)) is not None:
                position = int(column[-1] - run.start) % run.period
                firsts = [graph.nodes[number] for number in column[:lag].tolist()]
                return carry(position, firsts[::-1]) if lag else made[position]
            if (key := column.tobytes()) not in outer:
                nodes = [graph.nodes[number] for number in column.tolist()]
                first = nodes[0]
                is_formula = not first.inputs and type(first.op) is not Input
                if is_formula and all([vars(x.op) == vars(first.op) for x in nodes]):
                    outer[key] = Node(first.op)
                elif (column == column[0]).all():
                    outer[key] = loop.add_whole(self.value(first))
                else:
                    outer[key] = loop.add_sliced(self._stack(nodes[::order]))
            return outer[key]

        columns = iter(graph.table(run).T)
        for position, node in enumerate(step):
            own = [next(columns) for _ in node.inputs]
            if boxes := moving_boxes(graph.twins(run, position)):
                made.append(loop.add_sliced(self._slices(node, boxes[::order])))
                continue
            made.append(Node(node.op, list(map(operand, own)), node.site, node.spec))
            loop.effects += made[-1:] * (node in graph.effects)

        escapes, stacked = graph.escapes(run), []
        for position in np.flatnonzero(escapes.any(0)).tolist():
            depth = run.count - int(escapes[:, position].argmax())
            if depth > LONGEST_LAG:
                stacked.append(position)
            elif not any(key[0] == position and len(key) > depth for key in carries):
                carry(position, [None] * depth)
        loop.nexts = [carries[key[:-1]] if key[2:] else made[key[0]] for key in carries]
        loop.ys = [made[position] for position in stacked]

        results, effects = bound(loop)
        self.effects += effects
        for key, result in zip(carries, results, strict=False):
            self._values[graph.twins(run, key[0])[1 - len(key)]] = result
        for position, stack in zip(stacked, results[len(carries) :], strict=True):
            twins = graph.twins(run, position)[::order]
            self._rows.update(zip(twins, [(stack, row) for row in range(run.count)], strict=True))

    def _slices(self, first: Node, boxes: list[Box]) -> Node:
        """Return a view that stacks slices like this one."""
        (axis, move), count = box_move(boxes) or (0, 0), len(boxes)
        box, size = list(boxes[0 if move > 0 else -1]), first.shape[axis]
        box[axis] = spaced(box[axis].start, count * size, abs(move) if size == 1 else 1)
        whole = Slice(tuple(box))(self.value(first.inputs[0]))
        split = ops.reshape(whole, (*first.shape[:axis], count, *first.shape[axis:]))
        turned = ops.transpose(split, [axis, *range(axis), *range(axis + 1, split.ndim)])
        return turned if move > 0 else ops.slice_axis(turned, 0, None, None, -1)
