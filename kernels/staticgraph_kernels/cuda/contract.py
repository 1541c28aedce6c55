"""The contraction kernel: tiles staged in shared memory, with the next one on its way.

Each stage keeps its operand's orientation, so it is filled by plain vector copies. The sums go
back through shared memory, which lets the epilogue run along the result's rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.body import Point
from staticgraph_kernels.cuda.thread import THREADS, AlignedEmitter, Thread
from staticgraph_kernels.cuda.tiling import QUAD, Matrices, Side, Tile, as_matrices
from staticgraph_kernels.description import Contract, ceil_div, is_open, itemsize
from staticgraph_kernels.llvm import Index, Vector, constant

_UNROLLED_QUADS = 4


def emit_contract(
    thread: Thread, kernel: Contract, likely: Contract, tile: Tile, pointers: list[str]
) -> None:
    """With splits, the body's one store is repeated for each, a whole result further on."""
    matrices = as_matrices(likely)

    def extent(axes: Sequence[int]) -> Index:
        return thread.product(kernel.shape[axis] for axis in axes)

    rows = matrices.rows._replace(access=kernel.a, extent=extent(matrices.rows.axes))
    columns = matrices.columns._replace(access=kernel.b, extent=extent(matrices.columns.axes))
    batch, depth = extent(matrices.batch_axes), thread.product(kernel.depth)
    matrices = matrices._replace(batch=batch, rows=rows, columns=columns, depth=depth)
    grid = [tile.splits, batch]
    grid += thread.divide_up(rows.extent, tile.rows), thread.divide_up(columns.extent, tile.columns)
    with thread.blocks(thread.product(grid)):
        _Block(thread, kernel, matrices, tile, grid, pointers).emit()


class _Block:
    def __init__(
        self,
        thread: Thread,
        kernel: Contract,
        matrices: Matrices,
        tile: Tile,
        grid: list[Index],
        pointers: list[str],
    ) -> None:
        self.thread, self.kernel, self.tile, self.pointers = thread, kernel, tile, pointers
        self.matrices, self.dtype = matrices, matrices.dtype
        self.stages = thread.divide_up(matrices.depth, tile.depth * tile.splits)
        self.split, batch, down, across = thread.unflatten(thread.block, grid)
        self.batch = self.indices(matrices.batch_axes, batch)
        team = [tile.groups, tile.rows // tile.thread_rows, tile.columns // QUAD]
        self.group, row, column = thread.unflatten(thread.index, team)
        self.a = _Operand(self, matrices.rows, tile.rows, down, tile.thread_rows, row)
        self.b = _Operand(self, matrices.columns, tile.columns, across, QUAD, column)

        outputs, last = tile.rows * tile.columns, len(kernel.shape) - 1
        in_quads = matrices.columns.axes[-1] == last and not is_open(kernel.shape[last])
        in_quads = in_quads and kernel.shape[last] % QUAD == 0
        self.lanes = QUAD if in_quads and outputs >= QUAD * THREADS else 1
        self.rounds = ceil_div(outputs, self.lanes * THREADS)
        targets = list(pointers)
        if tile.splits > 1:
            ((access, _),) = kernel.body.stores
            move = thread.product([self.split, *kernel.shape])
            start = pointers[access.operand]
            targets[access.operand] = thread.aligned(start, access.dtype, move, self.lanes)
        self.emitter = AlignedEmitter(thread, kernel.body, targets, range(last + 1), last + 1)

    def indices(self, axes: Sequence[int], flat: Index) -> dict[int, Index]:
        grid = self.kernel.shape + self.kernel.depth
        return dict(zip(axes, self.thread.unflatten(flat, [grid[a] for a in axes]), strict=True))

    def depth_at(self, stage: Index) -> Index:
        depth = self.tile.depth
        return self.thread.product([self.thread.affine([(self.split, self.stages)], stage), depth])

    def emit(self) -> None:
        thread, operands = self.thread, (self.a, self.b)
        with thread.when(thread.compare("ne", self.stages, 0) if is_open(self.stages) else None):
            for operand in operands:
                operand.fetch(0)
        early = self._output(0) if self.rounds == 1 else None
        sums = thread.register(constant(0, self.dtype, self.tile.thread_rows * QUAD))
        with thread.loop(0, self.stages) as stage:
            for operand in operands:
                operand.stash(stage)
            thread.barrier()
            if self.stages != 1:
                with thread.when(thread.compare("slt", stage, thread.minus(self.stages, 1))):
                    for operand in operands:
                        operand.fetch(thread.affine([(stage, 1)], 1))
            quads = self.tile.depth // (QUAD * self.tile.groups)
            with thread.loop(0, quads, _UNROLLED_QUADS) as first:
                for extra in range(min(quads, _UNROLLED_QUADS)):
                    sums.set(self._add_quad(sums.get(), thread.affine([(first, 1)], extra)))
            thread.release_shared()
        board = self._publish(Lanes(thread, sums.get()).as_sum().vector)
        with thread.loop(0, self.rounds) as round_:
            self._finish(board, *(early or self._output(round_)))

    def _add_quad(self, sums: Vector, quad: Index) -> Vector:
        thread = self.thread
        depth = thread.affine([(quad, QUAD * self.tile.groups), (self.group, QUAD)])
        a, b = self.a.fragment(depth), self.b.fragment(depth)
        cells = list(itertools.product(range(self.tile.thread_rows), range(QUAD)))
        for k in range(QUAD):
            left = thread.shuffle(a, None, [self.a.lane(i, k) for i, _ in cells])
            right = thread.shuffle(b, None, [self.b.lane(j, k) for _, j in cells])
            sums = Lanes(thread, left).fma(Lanes(thread, right), Lanes(thread, sums)).vector
        return sums

    def _publish(self, sums: Vector) -> str:
        """Lay every group's sums out in shared memory, as [group, row, column]."""
        thread, tile, pitch = self.thread, self.tile, self.tile.columns + QUAD
        board = thread.shared(tile.groups * tile.rows * pitch * itemsize(self.dtype))
        run = 1 if self.b.side.along_depth else QUAD
        for i, j in itertools.product(range(tile.thread_rows), range(0, QUAD, run)):
            moves = [(self.group, tile.rows * pitch), (self.a.own(i), pitch), (self.b.own(j), 1)]
            value = thread.shuffle(sums, None, range(i * QUAD + j, i * QUAD + j + run))
            thread.store(thread.aligned(board, self.dtype, thread.affine(moves), run), value)
        thread.barrier()
        return board

    def _output(self, round_: Index) -> tuple[Point, Index, str | None]:
        """Return a point of the result, its place on the board, and whether it exists."""
        thread, tile, lanes = self.thread, self.tile, self.lanes
        cell = thread.affine([(round_, THREADS * lanes), (thread.index, lanes)])
        highest = (self.rounds * THREADS - 1) * lanes
        cell, inside = thread.clamp(cell, tile.rows * tile.columns - lanes, highest)
        row, column = thread.divide(cell, tile.columns)
        indices = dict(self.batch)
        for operand, place, run in ((self.a, row, 1), (self.b, column, lanes)):
            found, exists = operand.locate(place, run)
            indices, inside = indices | found, thread.both(inside, exists)
        point = Point(indices, lanes)
        self.emitter.hoist(point, [store.term for store in self.kernel.body.stores])
        return point, thread.affine([(row, tile.columns + QUAD), (column, 1)]), inside

    def _finish(self, board: str, point: Point, place: Index, inside: str | None) -> None:
        thread, tile, body = self.thread, self.tile, self.kernel.body
        with thread.when(inside):
            size = tile.rows * (tile.columns + QUAD)
            places = [thread.affine([(place, 1)], group * size) for group in range(tile.groups)]
            starts = [thread.aligned(board, self.dtype, at, self.lanes) for at in places]
            total = thread.fold("add", [thread.load(at, self.dtype, self.lanes) for at in starts])
            for number, term in enumerate(body.terms):
                if term.op == "product":
                    point.values[number] = elementwise.apply(thread, "cast", term.dtype, [total])
            self.emitter.store(point, list(body.stores))


class _Operand:
    """One side's way from global memory, through registers and its stage, to the products."""

    def __init__(
        self, block: _Block, side: Side, width: int, tile_number: Index, share: int, member: Index
    ) -> None:
        self.block, self.thread, self.side = block, block.thread, side
        self.width, self.tile_number, self.share, self.member = width, tile_number, share, member
        thread, access = self.thread, side.access
        self.start = block.pointers[access.operand]
        aligned = thread.alignments.get(self.start, 1) >= min(16, QUAD * itemsize(access.dtype))
        self.run = QUAD if side.in_quads and aligned else 1
        lines, self.pitch = block.tile.staged(side, width)
        self.stage = thread.shared(lines * self.pitch * itemsize(block.dtype))
        self.cells = list(self._cells(lines))
        self.offsets = [self._offset(block.batch | self._place_of(cell)) for cell in self.cells]
        self.fetched = [thread.register(constant(0, access.dtype, self.run)) for _ in self.cells]

    def _cells(self, lines: int) -> Iterator[tuple[Index, Index]]:
        """Yield the line and the place in it of each run that this thread copies."""
        thread, per_line = self.thread, (self.pitch - QUAD) // self.run
        line, place = thread.divide(thread.index, per_line)
        place = thread.affine([(place, self.run)])
        if lines < THREADS // per_line:  # Spare threads repeat the others' copies.
            line = thread.divide(line, lines)[1]
        for first in range(0, lines, THREADS // per_line):
            yield thread.affine([(line, 1)], first), place

    def _place_of(self, cell: tuple[Index, Index]) -> dict[int, Index]:
        along_depth = self.side.along_depth
        return self.locate(cell[not along_depth], 1 if along_depth else self.run)[0]

    def _offset(self, indices: dict[int, Index]) -> Index:
        strides = self.side.access.strides
        return self.thread.affine([(index, strides[axis]) for axis, index in indices.items()])

    def locate(self, place: Index, run: int) -> tuple[dict[int, Index], str | None]:
        """Return the indices of a place in the tile, held within the result, and if it was."""
        extent, width = self.side.extent, self.width
        flat = self.thread.affine([(self.tile_number, width), (place, 1)])
        highest = self.thread.affine([(self.thread.divide_up(extent, width), width)], -run)
        flat, inside = self.thread.clamp(flat, self.thread.minus(extent, run), highest)
        return self.block.indices(self.side.axes, flat), inside

    def _depth_of(self, cell: tuple[Index, Index], stage: Index) -> tuple[Index, str | None]:
        block, along_depth = self.block, self.side.along_depth
        run = self.run if along_depth else 1
        depth = self.thread.affine([(block.depth_at(stage), 1), (cell[along_depth], 1)])
        highest = self.thread.affine([(block.stages, block.tile.splits * block.tile.depth)], -run)
        return self.thread.clamp(depth, self.thread.minus(block.matrices.depth, run), highest)

    def fetch(self, stage: Index) -> None:
        thread, access = self.thread, self.side.access
        axes = range(len(self.block.kernel.shape), len(access.strides))
        for cell, offset, register in zip(self.cells, self.offsets, self.fetched, strict=True):
            move = self._offset(self.block.indices(axes, self._depth_of(cell, stage)[0]))
            at = thread.affine([(offset, 1), (move, 1)], access.offset)
            pointer = thread.aligned(self.start, access.dtype, at, self.run)
            register.set(thread.load(pointer, access.dtype, self.run))

    def stash(self, stage: Index) -> None:
        """Only here are values past the depth zeroed, so that nothing waits for a fetch."""
        thread, dtype = self.thread, self.block.dtype
        for cell, register in zip(self.cells, self.fetched, strict=True):
            value = elementwise.apply(thread, "cast", dtype, [register.get()])
            value = thread.select(
                self._depth_of(cell, stage)[1], value, constant(0, dtype, self.run)
            )
            thread.store(self._in_stage(*cell, self.run), value)

    def _in_stage(self, line: Index, place: Index, run: int) -> str:
        at = self.thread.affine([(line, self.pitch), (place, 1)])
        return self.thread.aligned(self.stage, self.block.dtype, at, run)

    def own(self, i: int) -> Index:
        """Return the i-th place of this thread's share. Neighbours get different banks."""
        members = self.width // self.share
        if self.side.along_depth:
            return self.thread.affine([(self.member, 1)], i * members)
        return self.thread.affine([(self.member, QUAD)], i // QUAD * QUAD * members + i % QUAD)

    def fragment(self, depth: Index) -> Vector:
        """Return this thread's share over one quad of depth."""
        thread = self.thread
        if self.side.along_depth:
            cells = [(self.own(i), depth) for i in range(self.share)]
        else:
            pairs = itertools.product(range(QUAD), range(0, self.share, QUAD))
            cells = [(thread.affine([(depth, 1)], k), self.own(i)) for k, i in pairs]
        starts = [self._in_stage(*cell, QUAD) for cell in cells]
        return thread.join([thread.load(start, self.block.dtype, QUAD) for start in starts])

    def lane(self, i: int, k: int) -> int:
        """Return where a fragment holds place `i` at depth `k`."""
        return i * QUAD + k if self.side.along_depth else k * self.share + i
