"""Map and reduce kernels. A team of threads takes each row; in a map, a row is one vector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from staticgraph_kernels import elementwise
from staticgraph_kernels.body import Point
from staticgraph_kernels.cuda.thread import (
    THREADS,
    WARP,
    AlignedEmitter,
    Gpu,
    Register,
    Thread,
    power_of_two,
)
from staticgraph_kernels.description import Map, Reduce, Store, ceil_div, is_open, itemsize
from staticgraph_kernels.llvm import Index, constant

_LANES = 4
_SECTOR_BYTES = 32
_MOST_UNROLLED = 16
_MOST_UNROLLED_TERMS = 256


class Teams(NamedTuple):
    """How threads cover a grid. Axes are listed slowest first, and sizes count vectors."""

    kept: list[int]
    reduced: list[int]
    sizes: list[Any]
    lanes: int
    size: int
    """Threads in a team."""
    adjacent: bool
    """Whether a team's threads are neighbours. Otherwise neighbours take neighbouring rows."""

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[axis] for axis in self.kept)

    @property
    def length(self) -> int:
        return math.prod(self.sizes[axis] for axis in self.reduced)

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows * self.size, THREADS)


def choose_teams(kernel: Map | Reduce, gpu: Gpu) -> Teams:
    """Put neighbouring threads along the axis on which they touch the fewest sectors."""
    shape, accesses = kernel.shape, list(kernel.body.accesses())

    def spread(axis: int) -> tuple[int, int]:
        steps = [abs(access.strides[axis]) * itemsize(access.dtype) for access in accesses]
        return sum(min(step, _SECTOR_BYTES) for step in steps), sum(steps)

    order = sorted(range(len(shape)), key=spread, reverse=True)
    summed = kernel.reduced if isinstance(kernel, Reduce) else ()
    kept, reduced = [a for a in order if a not in summed], [a for a in order if a in summed]
    adjacent = bool(order) and order[-1] in summed
    enough = 2 * THREADS * gpu.processors
    vectors = (
        math.prod(shape) >= 2 * enough
        and order[-1] == len(shape) - 1
        and shape[-1] % _LANES == 0
        and (adjacent or not summed)
    )
    sizes = [*shape[:-1], shape[-1] // _LANES] if vectors else list(shape)
    teams = Teams(kept, reduced, sizes, _LANES if vectors else 1, 1, adjacent)
    wanted, most = power_of_two(enough // teams.rows), power_of_two(teams.length)
    if adjacent:  # A short row is quicker in one warp, which needs no barrier.
        size = WARP if teams.length <= 4 * WARP else max(WARP, min(wanted, THREADS))
    else:
        size = min(wanted, THREADS // min(power_of_two(teams.rows), _SECTOR_BYTES // 4))
    return teams._replace(size=min(size, most))


def emit_loops(thread: Thread, kernel: Map | Reduce, teams: Teams, pointers: list[str]) -> None:
    """`teams` may have been chosen for other values of the kernel's open numbers."""
    sizes = [n if is_open(n) else size for n, size in zip(kernel.shape, teams.sizes, strict=True)]
    rows = thread.product(sizes[axis] for axis in teams.kept)
    with thread.blocks(thread.divide_up(thread.product([rows, teams.size]), THREADS)):
        _Row(thread, kernel, teams, sizes, pointers).emit()


class _Row:
    """Threads beyond the grid's edge repeat its last point, and neither count nor store."""

    def __init__(
        self,
        thread: Thread,
        kernel: Map | Reduce,
        teams: Teams,
        sizes: list[Any],
        pointers: list[str],
    ) -> None:
        self.sizes = sizes
        rows, self.length = (
            thread.product(sizes[a] for a in axes) for axes in (teams.kept, teams.reduced)
        )
        self.thread, self.teams, self.body = thread, teams, kernel.body
        self.emitter = AlignedEmitter(thread, self.body, pointers, teams.kept, len(kernel.shape))
        self.sweep_of = self.body.sweeps()
        per_block = THREADS // teams.size
        if teams.adjacent:
            place, self.member = thread.divide(thread.index, teams.size)
        else:
            self.member, place = thread.divide(thread.index, per_block)
        number = thread.affine([(thread.block, per_block), (place, 1)])
        highest = teams.blocks * per_block - 1
        number, self.exists = thread.clamp(number, thread.minus(rows, 1), highest)
        self.row = self._at(Point(), teams.kept, number)
        self.visits = ceil_div(teams.length, teams.size)
        most = max(1, min(_MOST_UNROLLED, _MOST_UNROLLED_TERMS // len(self.body.terms)))
        self.unrolled = ceil_div(self.visits, ceil_div(self.visits, most))
        self.rounds = thread.divide_up(self.length, self.unrolled * teams.size)
        self.held: list[tuple[Point, str | None]] = []

    def _at(self, point: Point, axes: list[int], flat: Index) -> Point:
        sizes, lanes, last = self.sizes, self.teams.lanes, len(self.sizes) - 1
        indices = dict(
            zip(axes, self.thread.unflatten(flat, [sizes[a] for a in axes]), strict=True)
        )
        if last not in indices:
            return point.at(indices)
        return point.at(indices | {last: self.thread.affine([(indices[last], lanes)])}, lanes)

    def emit(self) -> None:
        thread, teams, stores = self.thread, self.teams, self.body.stores
        self.emitter.hoist(self.row, [store.term for store in stores])
        inner = [s for s in stores if any(s.access.strides[axis] for axis in teams.reduced)]
        outer = [store for store in stores if store not in inner]
        # Stores wait for the last sweep, which may be the last to read what they overwrite.
        storing = max([max(self.sweep_of) - 1, *(self.sweep_of[store.term] for store in inner)])
        for sweep in range(storing + 1):
            self._sweep(sweep, inner if sweep == storing else [])
        if not outer:
            return
        leads = None
        if teams.size > 1:
            leads = thread.compare("eq", self.member, 0)
            loaded = {term.access.operand for term in self.body.terms if term.access is not None}
            if any(store.access.operand in loaded for store in outer):
                thread.barrier()  # The rest of the team may still need the old value.
        with thread.when(thread.both(self.exists, leads)):
            self.emitter.store(self.row, outer)

    def _points(self, round_: Index) -> Iterator[tuple[Point, str | None]]:
        teams, stride = self.teams, self.unrolled * self.teams.size
        for start in range(0, stride, teams.size):
            flat = self.thread.affine([(round_, stride), (self.member, 1)], start)
            highest = self.thread.affine([(self.rounds, stride)], start + teams.size - 1 - stride)
            flat, inside = self.thread.clamp(flat, self.thread.minus(self.length, 1), highest)
            yield self._at(self.row, teams.reduced, flat), inside

    def _sweep(self, sweep: int, stores: list[Store]) -> None:
        thread, teams, terms = self.thread, self.teams, self.body.terms
        starts = {
            number: constant(elementwise.identity(term.detail, term.dtype), term.dtype, teams.lanes)
            for number, term in enumerate(terms)
            if term.op == "reduce" and self.sweep_of[number] == sweep + 1
        }
        totals: dict[int, Register] = {n: thread.register(start) for n, start in starts.items()}
        roots = [*(terms[number].args[0] for number in totals), *(s.term for s in stores)]
        self.emitter.hoist(self.row, roots)
        with thread.loop(0, self.rounds) as round_:
            # A row that takes one round stays in registers from sweep to sweep.
            points = self.held or list(self._points(round_))
            self.held = points if self.rounds == 1 else []
            for point, _ in points:  # Every load is under way before the first store.
                point.values.update(self.row.values)
                for root in roots:
                    self.emitter.value(point, root)
            for point, inside in points:
                for number, total in totals.items():
                    term = terms[number]
                    value = thread.splat(point.values[term.args[0]], teams.lanes)
                    value = thread.select(inside, value, starts[number])
                    total.set(thread.fold(term.detail, [total.get(), value]))
                if stores:
                    with thread.when(thread.both(self.exists, inside)):
                        self.emitter.store(point.at({}), stores)
        spacing = 1 if teams.adjacent else THREADS // teams.size
        for number, total in totals.items():
            op, value = terms[number].detail, total.get()
            value = thread.fold(op, [thread.shuffle(value, None, [i]) for i in range(teams.lanes)])
            self.row.values[number] = thread.combine(op, value, spacing, teams.size)
