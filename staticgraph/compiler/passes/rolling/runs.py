"""Finds the runs of a graph's nodes that one step, repeated, can stand for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.compiler.passes.rolling.periods import FEWEST_STEPS, Stretch, periodic_stretches
from staticgraph.ir.boxes import Box
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Slice
from staticgraph.ir.op import Kind
from staticgraph.ir.sizes import typical
from staticgraph.ir.sources import Input
from staticgraph.support.arrays import Array

LONGEST_LAG = 8
"""How many steps back a step may read."""
_UNROLLED_KINDS = (Kind.COLLECTIVE, Kind.LOOP, Kind.OPAQUE, Kind.RESULT, Kind.ROUTINE)
_MOST_RETURNED = 2  # Values of each step. Each is copied out, which more would not repay.
_TOO_MANY_TO_UNROLL = 250  # Steps. Compiling them would cost more than any copies do.
_FEW_BYTES = 256
_UNREAD_BYTES, _UNREAD_BYTES_IF_LEAN = 1 << 24, 1 << 18  # That a loop's stacks may hold.


class Run(NamedTuple):
    """`count` steps of `period` operations each, from the operation with number `start`."""

    start: int
    period: int
    count: int  # type: ignore[assignment]

    @property
    def end(self) -> int:
        return self.start + self.period * self.count


class Numbered:
    """A graph as arrays. Operations count up from 0 in order, and sources down from -1."""

    def __init__(self, graph: Graph, is_lean: bool) -> None:
        self.is_lean = is_lean
        operations = self.operations = [node for node in graph.nodes if node.inputs]
        sources = [node for node in graph.nodes if not node.inputs]
        self.nodes = operations + sources[::-1]
        numbers = dict(zip(self.nodes, [*range(len(operations)), *range(-len(sources), 0)]))  # noqa: B905
        operands = [numbers[x] for node in operations for x in node.inputs]
        arities = [len(node.inputs) for node in operations]
        self.operands, self.offsets = np.array(operands), [0, *itertools.accumulate(arities)]
        self.last_use = np.zeros(len(self.nodes), np.int64)
        np.maximum.at(self.last_use, self.operands, np.repeat(np.arange(len(arities)), arities))
        self.returned = np.zeros(len(self.nodes), np.bool_)
        self.returned[[numbers[x] for x in graph.roots[len(graph.effects) :]]] = True
        self.last_use[self.returned] = len(operations)
        self.effects, self.written = set(graph.effects), {target for target, _ in graph.writes}
        self._popular = {self.nodes[x] for x, n in Counter(operands).items() if n >= FEWEST_STEPS}

    def keys(self) -> list[int]:
        """Return a number for each operation, which its twins in other steps share."""
        forms: dict[Any, int] = {}
        by_identity: dict[int, int] = {}  # Most operations are shared, and slow to hash.
        keys: dict[Any, int] = {}
        found, popular, effects = [], self._popular, self.effects
        for node in self.operations:
            op = node.op
            if (form := by_identity.get(id(op))) is None:
                moved = tuple([r.step for r in op.box]) if type(op) is Slice else op
                form = by_identity[id(op)] = forms.setdefault(moved, len(forms))
            shared = [x if x in popular else x.shape for x in node.inputs]
            key = (form, node.shape, node.dtype, node in effects, *shared)
            found.append(keys.setdefault(key, len(keys)))
        return found

    def table(self, run: Run) -> Array:
        """Return the numbers of all the operands, with a row for each step."""
        flat = self.operands[self.offsets[run.start] : self.offsets[run.end]]
        return flat.reshape(run.count, -1)

    def escapes(self, run: Run) -> Array:
        """Tell which values are read after the run, with a row for each step."""
        return (self.last_use[run.start : run.end] >= run.end).reshape(run.count, run.period)

    def twins(self, run: Run, position: int) -> list[Node]:
        return self.operations[run.start + position : run.end : run.period]


def box_move(boxes: Sequence[Box]) -> tuple[int, int] | None:
    """Return the axis along which boxes move evenly, and how far, if together they are a box."""
    first, second = boxes[:2]
    axes = [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]
    if len(axes) != 1 or {type(first[axes[0]]), type(second[axes[0]])} != {range}:
        return None
    (axis,) = axes
    taken, move = first[axis], second[axis].start - first[axis].start
    if len(taken) != 1 and (taken.step != 1 or abs(move) != len(taken)):
        return None
    for t, box in enumerate(boxes):
        moved = range(taken.start + t * move, taken.stop + t * move, taken.step)
        if box != (*first[:axis], moved, *first[axis + 1 :]):
            return None
    return axis, move


def moving_boxes(twins: Sequence[Node]) -> list[Box]:
    """Return the boxes of slices, unless they are all one, or these are no slices."""
    boxes = [node.op.box for node in twins] if type(twins[0].op) is Slice else []  # type: ignore[attr-defined]
    return boxes if boxes and boxes.count(boxes[0]) < len(boxes) else []


def find_runs(graph: Numbered) -> list[Run]:
    runs: list[Run] = []
    for stretch in periodic_stretches(graph.keys()):
        step = graph.operations[stretch.start : stretch.start + stretch.period]
        if not any(node.op.kind in _UNROLLED_KINDS for node in step):
            start = stretch.start + _best_cut(graph, stretch)
            _add_runs(
                graph, Run(start, stretch.period, (stretch.end - start) // stretch.period), runs
            )
    return runs


def _best_cut(graph: Numbered, stretch: Stretch) -> int:
    """Return where in a period the least data passes, which is where a step should start."""
    period = stretch.period
    first = stretch.start + (stretch.end - stretch.start) // period // 2 * period
    reach: dict[int, int] = {}  # How far each value of a step is needed, as seen from its users.
    for user in range(first, first + period):
        for source in graph.operands[graph.offsets[user] : graph.offsets[user + 1]].tolist():
            if 0 < user - source <= LONGEST_LAG * period and source >= stretch.start:
                position = (source - first) % period
                reach[position] = max(reach.get(position, 0), user - source)
    changes = np.zeros((LONGEST_LAG + 2) * period, np.int64)
    for position, distance in reach.items():
        weight = _FEW_BYTES + _bytes(graph.operations[first + position])
        changes[position + 1] += weight
        changes[position + distance + 1] -= weight
    return int(changes.cumsum().reshape(-1, period).sum(0).argmin())


def _bytes(node: Node) -> int:
    return typical(node.size) * node.dtype.itemsize


def _add_runs(graph: Numbered, run: Run, runs: list[Run]) -> None:
    """Add the steps about the middle one that are like it, and then see to those on each side."""
    if run.count < FEWEST_STEPS:
        return
    low, high = 0, run.count
    for first, end in _limits(graph, run, runs):
        low, high = max(low, first), min(high, end)
    if high - low < FEWEST_STEPS:  # The middle is no step like the others, as where two loops meet.
        low = high = run.count // 2
    _add_runs(graph, run._replace(count=low), runs)
    middle = Run(run.start + low * run.period, run.period, high - low)
    if (pieces := _pieces_with_fuller_stacks(graph, middle) if middle.count else []) is not None:
        for piece in pieces:
            _add_runs(graph, piece, runs)
    elif _is_sound(graph, middle) and _is_worthwhile(graph, middle, runs):
        runs.append(middle)
    _add_runs(graph, Run(middle.end, run.period, run.count - high), runs)


def _pieces_with_fuller_stacks(graph: Numbered, run: Run) -> list[Run] | None:
    """Cut a run that would stack every step's value for the sake of a few, as of checkpoints."""
    escapes = graph.escapes(run)[:-LONGEST_LAG]
    counts = escapes.sum(0)
    sparse = np.flatnonzero((counts > 0) & (counts < len(escapes) // 4))
    unread = run.count * sum(_bytes(graph.operations[run.start + x]) for x in sparse.tolist())
    if unread <= (_UNREAD_BYTES_IF_LEAN if graph.is_lean else _UNREAD_BYTES):
        return None
    ends = [0, *(np.flatnonzero(escapes[:, sparse].any(1)) + 1).tolist(), run.count]
    gaps = [gap for gap in itertools.pairwise(ends) if gap[1] - gap[0] >= FEWEST_STEPS]
    cuts = itertools.pairwise([0, *itertools.chain(*gaps), run.count] if gaps else [])
    return [Run(run.start + first * run.period, run.period, end - first) for first, end in cuts]


def lag_of(run: Run, column: Array) -> int | None:
    """Return how many steps back an operand is made, or None if it comes from outside the run."""
    middle = run.count // 2
    source = int(column[middle])
    if source < run.start or source == column[middle - 1]:
        return None
    return middle - (source - run.start) // run.period


def _limits(graph: Numbered, run: Run, runs: list[Run]) -> Iterator[tuple[int, int]]:
    """For each operand, yield the steps about the middle one in which it follows one rule."""
    middle, steps = run.count // 2, np.arange(run.count)
    for column in graph.table(run).T:
        source, lag = int(column[middle]), lag_of(run, column)
        move = source - int(column[middle - 1])
        follows = column == source + (steps - middle) * move
        if lag is None and move == 0:
            follows &= source < run.start + steps * run.period
        elif lag is None:  # Rows of an earlier loop's stack need no copy.
            earlier = next((x for x in runs if x.start <= source < x.end), None)
            if earlier is None or move % earlier.period:
                continue
            follows &= (earlier.start <= column) & (column < earlier.end)
        first, end = _about_the_middle(follows)
        yield first - (lag or 0), end
    for position in range(run.period):
        if boxes := moving_boxes(graph.twins(run, position)):
            starts = np.array([sum(typical(axis.start) for axis in box) for box in boxes])
            move = starts[middle] - starts[middle - 1]
            yield _about_the_middle(starts == starts[middle] + (steps - middle) * move)


def _about_the_middle(follows: Array) -> tuple[int, int]:
    breaks, middle = np.flatnonzero(~follows), len(follows) // 2
    first = int(breaks[breaks <= middle].max(initial=-1)) + 1
    return first, int(breaks[breaks > middle].min(initial=len(follows)))


def _is_sound(graph: Numbered, run: Run) -> bool:
    """Check all that rolling relies on. The rest of this file only guesses."""
    for column in graph.table(run).T:
        lag = lag_of(run, column)
        if lag is not None and (lag > LONGEST_LAG or (np.diff(column[lag:]) != run.period).any()):
            return False
        outside = column[:lag]
        dtypes = {graph.nodes[x].dtype for x in (*outside.tolist(), column[-1])}
        if (outside >= run.start).any() or len(dtypes) > 1:
            return False
    for position in range(run.period):
        boxes = moving_boxes(twins := graph.twins(run, position))
        if boxes and (box_move(boxes) is None or len({node.inputs[0] for node in twins}) > 1):
            return False
    return True


def _is_worthwhile(graph: Numbered, run: Run, runs: list[Run]) -> bool:
    """Layers that only look alike have weights of their own, which would have to be copied."""
    shared, gathered = set(), set()
    for column in graph.table(run).T:
        source = int(column[run.count // 2])
        node = graph.nodes[source]
        if (column == source).all():
            shared.add(node)
        elif lag_of(run, column) is None and not any(x.start <= source < x.end for x in runs):
            gathered.update([node] * (type(node.op) is Input or bool(node.inputs)))
    if not graph.written.isdisjoint(gathered):
        return False
    if run.count >= _TOO_MANY_TO_UNROLL:
        return True
    escaping = [graph.operations[run.start + x] for x in np.flatnonzero(graph.escapes(run).all(0))]
    if run.count * sum(_bytes(x) for x in escaping if x.op.is_recomputed) > _UNREAD_BYTES:
        return False  # A loop would stack attention's weights, which kernels need not store.
    returned = graph.returned[run.start : run.end].sum()
    is_small = sum(map(_bytes, gathered)) <= max(sum(map(_bytes, shared)), _FEW_BYTES)
    return is_small and returned <= _MOST_RETURNED * (run.count + run.period)
