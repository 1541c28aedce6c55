"""Chooses the sizes at which a model is verified, and so those that its file accepts."""

from __future__ import annotations

import bisect
import itertools
import math
import random
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from staticgraph.export.dynamic.candidate import Sizes
from staticgraph.export.dynamic.landmarks import Landmarks
from staticgraph.export.dynamic.verifying import Verifier
from staticgraph.ir import Node, Shape
from staticgraph.ir.movement import Slice
from staticgraph.ir.sizes import Size, evaluator, larger, smaller, symbols_in

MEMORY_BUDGET = 200 << 20
"""An axis stops growing when the arrays that the model makes with NumPy take this much."""
_STEPS = (*range(1, 9), 10, 12, 14, 16, 32, 64, 128)
_ALL_UP_TO = 17
_RANDOM_RUNS = 24
_CORNER_ROUNDS = 8


class Probes:
    """`ranges` are the furthest sizes to try. Those in `insisted` are tried at any cost."""

    def __init__(
        self, verifier: Verifier, ranges: Sequence[tuple[int, int]], insisted: Sequence[bool]
    ) -> None:
        self.verifier, self.start, self._insisted = verifier, verifier.start, insisted
        self.low, self.high = [low for low, _ in ranges], [high for _, high in ranges]
        self._axes, self._random = range(len(ranges)), random.Random(0)
        self._steps = [self._step(axis) for axis in self._axes]

    def run(self, landmarks: Landmarks) -> None:
        """Verify the model, and narrow `low` and `high` to where it runs."""
        holds_at = self.verifier.holds_at
        for _ in range(8):
            near = [self._random.randint(max(n // 2, 2), 3 * n + 16) for n in self.start]
            self.verifier.runs_at(self._rounded(near))
        for size in range(2, _ALL_UP_TO + 1):
            self.verifier.runs_at(self._clamped([size + 3 * axis for axis in self._axes]))
        self.verifier.begin()
        self.low = self._shrunk()
        self.high = self._grown()
        for axis, base in itertools.product(self._axes, (self.low, self.high, self.start)):
            for size in (self.low[axis], self.high[axis]):
                holds_at(_with(base, axis, size))
        around = {size + shift for size in landmarks.seen for shift in (-1, 0, 1)}
        for size in sorted({2, 3, *around}):
            self._at(size)
        self._within(lambda node: (*node.shape, node.size), landmarks.compared)
        for number in range(_RANDOM_RUNS):
            # Half of them stay small, and a third need not be round.
            tops = [high if number % 2 else 8 * n + 64 for n, high in zip(self.start, self.high)]  # noqa: B905
            sizes = [round(top ** self._random.random()) for top in tops]
            holds_at(self._rounded(sizes) if number % 3 else self._clamped(sizes))
        if len({run.clamps for run in self.verifier.runs.values()}) > 1:
            self._within(_sliced_shape, landmarks.seen)
            for axis in self._axes:
                self._between_clamps(axis)
        self._settle_corners()

    def conditions(self) -> list[Size]:
        """Return what shuts out the sizes at which the model raised and the graph would not."""
        verifier, conditions = self.verifier, []
        candidate = verifier.candidate
        wrong = [s for s in verifier.failures if s == self._clamped(s) and candidate.accepts(s)]
        right = [run.sizes for run in verifier.runs.values() if candidate.explains(run)]
        rules = zip(candidate.symbols, self.start, self._steps, strict=True)
        likely = [-((size - start) % step) for size, start, step in rules if step > 1]
        for a, b in itertools.permutations(candidate.symbols, 2):
            likely += a - b, a - b - 1
        for size in likely:
            evaluate = evaluator(candidate.symbols, [size])
            left = [sizes for sizes in wrong if evaluate(*sizes)[0] >= 0]
            if left != wrong and all(evaluate(*sizes)[0] >= 0 for sizes in right):
                wrong = left
                conditions.append(size)
        if wrong:
            raise verifier.failure(wrong[0], "it raises at sizes that the file could not refuse.")
        return conditions

    def _step(self, axis: int) -> int:
        """Return the least distance between the sizes at which the model runs."""
        start, room = self.start[axis], range(self.low[axis], self.high[axis] + 1)
        steps = {*_STEPS, *[start // parts for parts in range(1, 65) if start % parts == 0]}
        failed = None
        for step, sign in itertools.product(sorted(steps), (1, -1)):
            sizes = [start + sign * step * count for count in (1, 2)[: len(room) - 1]]
            if all(size in room for size in sizes):
                tried = [_with(self.start, axis, size) for size in sizes]
                stuck = next(itertools.filterfalse(self.verifier.runs_at, tried), None)
                if stuck is None:
                    return step
                failed = failed or stuck
        if failed is None:
            return 1
        raise self.verifier.failure(failed, "it runs at too few sizes.")

    def _clamped(self, sizes: Sequence[int]) -> Sizes:
        return tuple(map(min, map(max, sizes, self.low), self.high))

    def _rounded(self, sizes: Sequence[int]) -> Sizes:
        """Return the nearest sizes, towards the example's, that lie whole steps from those."""
        axes = zip(self._clamped(sizes), self.start, self._steps, strict=True)
        return tuple([start + int((size - start) / step) * step for size, start, step in axes])

    def _edge(self, sizes: Sequence[int], axis: int, limit: int) -> int:
        """Return how far towards `limit` one axis can go from sizes for which the graph holds."""
        if self.verifier.holds_at(_with(sizes, axis, limit)):
            return limit
        step = self._steps[axis] if limit > sizes[axis] else -self._steps[axis]
        way = range(sizes[axis], limit, step)

        def fails(size: int) -> bool:
            return not self.verifier.holds_at(_with(sizes, axis, size))

        return way[bisect.bisect(way, False, 1, key=fails) - 1]

    def _shrunk(self) -> list[int]:
        """Return each axis's least size, which may need the others to be small, or not to be."""
        alone = [self._edge(self.start, axis, self.low[axis]) for axis in self._axes]
        sizes = list(self.start)
        for axis in (*self._axes, *self._axes):
            sizes[axis] = self._edge(sizes, axis, self.low[axis])
        return list(map(min, alone, sizes))

    def _grown(self) -> list[int]:
        """Enlarge the axes in turn, so that the largest sizes have all been tried together."""
        sizes, costs = list(self.start), [0]
        growing = list(self._axes)
        blocked: dict[int, int] = {}
        while growing:
            before = sizes.copy()
            for axis in growing.copy():
                # A power of two keeps a size as round as the example's, whatever the step.
                factor = 8 if max(costs) < MEMORY_BUDGET >> 8 else 2
                start, step = self.start[axis], self._steps[axis]
                reach = max((sizes[axis] - start) * factor, step << start.bit_length())
                tried = self._rounded(_with(sizes, axis, start + reach))
                costs.append(_peak_memory(self.verifier.runs_at, tried))
                is_costly = costs[-1] > max(MEMORY_BUDGET, 1.25 * max(costs[:-1]))
                if tried == tuple(sizes) or (is_costly and not self._insisted[axis]):
                    growing.remove(axis)
                if self.verifier.holds_at(tried):
                    sizes = list(tried)
                    blocked.pop(axis, None)
                else:
                    blocked[axis] = tried[axis]
            if sizes == before:
                break
        for axis, limit in blocked.items():
            sizes[axis] = self._edge(sizes, axis, limit)
        return sizes

    def _at(self, size: int) -> None:
        """Try each axis at a size, and at the round ones on either side if it is not round."""
        shifts = (0, -1, 1) if max(self._steps) > 1 else (0,)
        for shift in shifts:
            wanted = [size + shift * (step - 1) for step in self._steps]
            sizes = self._rounded(wanted) if shift else self._clamped(wanted)
            if not self.verifier.holds_at(sizes):
                for axis in self._axes:
                    self.verifier.holds_at(_with(self.start, axis, sizes[axis]))

    def _within(self, sizes_of: Callable[[Node], Iterable[Any]], landmarks: set[int]) -> None:
        """Bring sizes inside the graph to each landmark, and to either side of it."""
        candidate = self.verifier.candidate
        symbols, nodes = candidate.symbols, candidate.model.graph.nodes if landmarks else []
        for size in dict.fromkeys([n for x in nodes for n in sizes_of(x) if type(n) is Size]):
            axis = max(map(symbols.index, symbols_in(size)))
            way = range(self.low[axis], self.high[axis] + 1, self._steps[axis])
            values = [(base, _along(size, symbols, base, axis)) for base in (self.start, self.low)]
            for wanted, (base, value) in itertools.product(sorted(landmarks), values):
                place = bisect.bisect_left(way, wanted, key=value)
                is_met = place < len(way) and value(way[place]) == wanted
                near = way[max(place - 1, 0) : place + 2]
                for length in near if base is self.start else way[place : place + is_met]:
                    self.verifier.holds_at(_with(base, axis, length))

    def _between_clamps(self, axis: int) -> None:
        """Find the sizes at which a slice meets an end of its axis, or gains its first element."""
        verifier, seen = self.verifier, set()

        def clamps(size: int) -> int | None:
            sizes = self._rounded(_with(self.start, axis, size))
            return verifier.runs[sizes].clamps if verifier.holds_at(sizes) else None

        known = {s[axis] for s in verifier.runs if s == _with(self.start, axis, s[axis])}
        gaps = list(itertools.pairwise(sorted(known)))
        while gaps:
            a, b = gaps.pop()
            if b - a > 1 and clamps(a) != clamps(b):
                middle = max(math.isqrt(a * b), a + 1)
                sides = [(x, y) for x, y in ((middle, b), (a, middle)) if clamps(x) != clamps(y)]
                # What comes back, as a crop by the size's parity does, is not followed again.
                gaps += sides[-1:] if clamps(middle) in seen else sides
                seen.add(clamps(middle))

    def _settle_corners(self) -> None:
        """A maximum or a quotient fits any runs that miss its corners, so try those too."""
        verifier = self.verifier
        for _ in range(_CORNER_ROUNDS):
            verifier.finish()
            candidate = verifier.candidate
            for sizes in list(self._corners()):
                verifier.holds_at(sizes)
            if verifier.candidate is candidate:
                return
        raise verifier.unsettled()

    def _corners(self) -> Iterator[Sizes]:
        candidate = self.verifier.candidate
        for atom in candidate.atoms():
            if atom.divisor is not None and (type(atom.divisor) is Size or atom.divisor < 8):
                continue  # The small sizes have met every remainder.
            whole = atom.operand if atom.divisor is None else atom.operand // atom.divisor
            size = smaller(larger(whole, 0), 1) if atom.divisor is None else whole
            for axis in map(candidate.symbols.index, sorted(symbols_in(size), key=str)):
                way = range(self.low[axis], self.high[axis] + 1)
                value = _along(size, candidate.symbols, self.start, axis)
                first = value(way[0])
                corner = way[0] + bisect.bisect(way, False, key=lambda n: value(n) != first)  # noqa: B023
                for length in range(corner - 2, corner + 2):
                    yield self._clamped(_with(self.start, axis, length))


def _sliced_shape(node: Node) -> Shape:
    return node.inputs[0].shape if isinstance(node.op, Slice) else ()


def _along(
    size: Size, symbols: Sequence[Size], base: Sequence[int], axis: int
) -> Callable[[int], Any]:
    """Return a size as a function of one axis."""
    evaluate = evaluator(symbols, [size])

    def value(length: int) -> float:
        try:
            return evaluate(*_with(base, axis, length))[0]
        except ArithmeticError:
            return -math.inf

    return value


def _with(sizes: Sequence[int], axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _peak_memory(function: Callable[..., Any], *arguments: Any) -> int:
    was_tracing = tracemalloc.is_tracing()
    try:
        tracemalloc.start()
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        function(*arguments)
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
