"""The contract kernel: matrix products and convolutions on one register tile.

`a` is read one number at a time, so any strides will do: that is why a convolution needs no im2col
copy. Tiles leave their sums in scratch memory, and the epilogue runs over each finished strip of
them while it is in the L1 cache. Tiles and packers are subroutines, which kernels share.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from staticgraph_kernels.body import BodyEmitter, Point
from staticgraph_kernels.cpu.frame import Frame, KernelText
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.microkernel import (
    LINE,
    STREAM_WORDS,
    UNROLLED_STEPS,
    Ahead,
    Level,
    Microkernel,
)
from staticgraph_kernels.cpu.packing import Panels, pack
from staticgraph_kernels.cpu.sharing import Arguments, Calls
from staticgraph_kernels.cpu.tiling import MOST_ROW_POINTERS, choose_tiling
from staticgraph_kernels.description import (
    Access,
    Contract,
    ceil_div,
    is_open,
    itemsize,
    operand_count,
)
from staticgraph_kernels.llvm import Index, module_text

# A strip with fewer steps would notice the cost of a microkernel that is not made for its numbers.
_FEWEST_SHARED_STEPS = 256


def emit_contract(kernel: Contract, cpu: Cpu) -> KernelText:
    return _Contraction(kernel, cpu).emit()


class _Slab(NamedTuple):
    """One slab of one task."""

    origin: dict[int, Index]
    lengths: list[Index]
    resumed: Index
    tiles: tuple[Index, Index]
    panels: tuple[Index, Index]
    is_last: str | None
    """Whether the block ends on the last column."""
    b: str
    next_block: str | None


class _Strip(NamedTuple):
    """One tile's height of a slab."""

    corner: dict[int, Index]
    a: str
    rows: Index
    sums: str
    number: Index
    """Within the band."""


class _Stream(NamedTuple):
    """Memory that is needed soon, with its moves in bytes."""

    written: bool
    start: str
    by_row: Index
    by_panel: int


class _Contraction:
    def __init__(self, kernel: Contract, cpu: Cpu) -> None:
        self.kernel, self.rank = kernel, len(kernel.shape)
        self.pair_instruction = cpu.pair_instruction if kernel.a.dtype == "u4" else ""
        # Pairs are moved about as the sums' type, which is as wide.
        self.dtype = "f4" if self.pair_instruction else kernel.a.dtype
        self.b_dtype = kernel.b.dtype if kernel.panels else self.dtype
        self.size = size = itemsize(self.dtype)
        self.frame = frame = Frame()
        self.call = Calls(frame)
        self.tiling = tiling = choose_tiling(kernel, cpu, frame)
        self.most_parts = cpu.threads if isinstance(tiling.parts, str) else tiling.parts
        *self.pointers, scratch = map(frame.operand, range(operand_count(kernel) + 1))
        self.emitter = BodyEmitter(frame, kernel.body, self.pointers, range(self.rank), self.rank)
        self.emitter.masks_are_free = cpu.has_free_masks
        self.roots = [store.term for store in kernel.body.stores]
        self.width = width = tiling.vectors * tiling.lanes
        cut = tiling.depth_axis
        counts = map(frame.divide_up, kernel.depth[cut:], tiling.slab)
        # With nothing to sum there is still one slab, after which the epilogue runs.
        self.slabs = [*kernel.depth[:cut], *(frame.larger(count, 1) for count in counts)]
        self.slab_count, self.resumes = frame.product(self.slabs), tiling.strips > 0
        self.row_extents = [kernel.shape[axis] for axis in tiling.row_axes]
        self.height = frame.product(self.row_extents)
        self.offsets = frame.variable(f"[{tiling.rows} x i64]")

        # A line between panels keeps a packer's stores out of one set of the cache.
        self.b_panels, self.a_panels = (
            Panels(
                self.dtype,
                tiling.lanes,
                n,
                (ceil_div(tiling.steps * n * size, LINE) | 1) * LINE // size,
            )
            for n in (width, tiling.rows)
        )
        self.pitch = tiling.widest * width
        sizes = [tiling.widest * self.b_panels.pitch * tiling.packs]
        sizes.append(tiling.packed_tiles * self.a_panels.pitch)
        sizes.append(max(tiling.strips, 1) * tiling.rows * self.pitch)
        self.scratch_bytes = ceil_div(sum(sizes) * size, LINE) * LINE
        self.packed = frame.advance(scratch, "u1", frame.affine([(frame.part, self.scratch_bytes)]))
        self.packed_rows = frame.advance(self.packed, self.dtype, sizes[0])
        self.sums = frame.advance(self.packed_rows, self.dtype, sizes[1])

    def emit(self) -> KernelText:
        frame, tiling = self.frame, self.tiling
        point = Point()
        if not is_open(self.kernel.shape[-1]) and self.kernel.shape[-1] <= tiling.lanes:
            point = point.at({self.rank - 1: 0}, self.kernel.shape[-1])
        self.emitter.hoist(point, self.roots)
        grid = [self.kernel.shape[axis] for axis in tiling.batch_axes]
        grid += tiling.bands, tiling.blocks
        with frame.loop(*frame.share(frame.part, tiling.parts, frame.product(grid))) as task:
            *batch, band, block = frame.unflatten(task, grid)
            point = point.at(dict(zip(tiling.batch_axes, batch, strict=True)))
            tiles = frame.share(band, tiling.bands, tiling.tiles)
            panels = frame.share(block, tiling.blocks, tiling.panels)
            with frame.loop(0, self.slab_count) as slab:
                self._slab(point, slab, tiles, panels, self._next_block(task, slab, grid))
        frame.finish()
        return KernelText(module_text(frame), self.most_parts, self.scratch_bytes, self.call.texts)

    def _next_block(self, task: Index, slab: Index, grid: list[Index]) -> str | None:
        """Return where the block of `b` that is used after this one starts, if that is far."""
        frame, tiling, slabs = self.frame, self.tiling, self.slab_count
        if not tiling.looks_ahead:
            return None
        following = frame.affine([(task, slabs), (slab, 1)], 1)
        indices = frame.unflatten(following, grid + self.slabs)
        *batch, _, block = indices[: len(grid)]
        origin = dict(zip(tiling.batch_axes, batch, strict=True))
        origin |= self._slab_start(indices[len(grid) :])
        return self._panel_of_b(origin, frame.share(block, tiling.blocks, tiling.panels)[0])

    def _slab_start(self, numbers: list[Index]) -> dict[int, Index]:
        lengths = (1,) * self.tiling.depth_axis + self.tiling.slab
        return dict(
            enumerate(map(self.frame.product, zip(numbers, lengths, strict=True)), self.rank)
        )

    def _address(self, access: Access, indices: dict[int, Index]) -> str:
        moves = [(index, access.strides[axis]) for axis, index in indices.items()]
        offset = self.frame.affine(moves, access.offset)
        return self.frame.advance(self.pointers[access.operand], access.dtype, offset)

    def _panel_of_b(self, origin: dict[int, Index], panel: Index) -> str:
        b, panels = self.kernel.b, self.kernel.panels
        move = [panels.pitch] if panels else [self.width, b.strides[self.rank - 1]]
        start = self._address(b, origin | {self.rank - 1: 0})
        return self.frame.advance(start, self.b_dtype, self.frame.product([panel, *move]))

    def _along(self, access: Access, lengths: list[Any]) -> list[tuple[Any, Any]]:
        return list(zip(lengths, access.strides[self.rank + self.tiling.depth_axis :], strict=True))

    def _row(self, number: Index) -> dict[int, Index]:
        indices = self.frame.unflatten(number, self.row_extents)
        return dict(zip(self.tiling.row_axes, indices, strict=True))

    def _slab(
        self,
        point: Point,
        number: Index,
        tiles: tuple[Index, Index],
        panels: tuple[Index, Index],
        next_block: str | None,
    ) -> None:
        frame, tiling, kernel = self.frame, self.tiling, self.kernel
        origin = point.indices | self._slab_start(frame.unflatten(number, self.slabs))
        lengths = []
        for axis, most in enumerate(tiling.slab, tiling.depth_axis):
            size, start = kernel.depth[axis], origin[self.rank + axis]
            even = not is_open(size) and not is_open(most) and size % most == 0
            lengths.append(most if even else frame.smaller(frame.minus(size, start), most))

        first, end = (frame.affine([(panel, tiling.vectors)]) for panel in panels)
        vectors = first, frame.smaller(end, frame.divide(kernel.shape[-1], tiling.lanes)[0])
        is_last = None if tiling.blocks == 1 else frame.compare("eq", panels[1], tiling.panels)
        b = self._panel_of_b(origin, panels[0])
        if tiling.packs:
            end = frame.smaller(frame.product([panels[1], self.width]), kernel.shape[-1])
            across = frame.affine([(panels[0], -self.width)], end), kernel.b.strides[self.rank - 1]
            pack(self.call, self.b_panels, b, self.packed, across, self._along(kernel.b, lengths))
            b = self.packed
        resumed, finished = frame.smaller(number, 1), None
        if self.resumes:
            finished = frame.compare("eq", number, frame.minus(self.slab_count, 1))
        slab = _Slab(origin, lengths, resumed, tiles, panels, is_last, b, next_block)

        grid = [kernel.shape[axis] for axis in tiling.band_axes]
        grid.append(frame.divide_up(self.height, tiling.rows))
        with frame.loop(*tiles) as tile:
            *outer, place = frame.unflatten(tile, grid)
            band = dict(zip(tiling.band_axes, outer, strict=True))
            # The last tile moves up to end on the last row, or else has fewer rows.
            top = first_new = frame.affine([(place, tiling.rows)])
            rows: Index = tiling.rows
            if isinstance(self.height, str) or tiling.packed_tiles:
                rows = frame.smaller(frame.minus(self.height, top), rows)
            elif self.height % tiling.rows:
                top = frame.smaller(first_new, self.height - tiling.rows)
            corner = point.indices | band | self._row(top)
            within = frame.minus(tile, tiles[0])
            waiting = frame.product([within, tiling.rows * self.pitch * self.resumes])
            sums = frame.advance(self.sums, self.dtype, waiting)
            a = self._address(kernel.a, origin | corner)
            if tiling.packed_tiles:
                a = self._packed_rows(a, slab, tile, place)
            elif len(tiling.row_axes) > 1:
                a = self._address(kernel.a, origin | band)
                self._list_rows(top, rows)
            self._strip(slab, _Strip(corner, a, rows, sums, within))
            with frame.when(finished):
                new = first_new, frame.affine([(top, 1)], rows)
                self._epilogue(point.at(band), sums, top, new, vectors, is_last)

    def _packed_rows(self, source: str, slab: _Slab, tile: Index, place: Index) -> str:
        """Return a tile's rows of `a`, which are packed with those of the next few tiles."""
        frame, tiling, (first, end) = self.frame, self.tiling, slab.tiles
        slot = frame.divide(place, tiling.packed_tiles)[1]
        packed = frame.advance(
            self.packed_rows, self.dtype, frame.product([slot, self.a_panels.pitch])
        )
        with frame.when(frame.compare("eq", frame.smaller(slot, frame.minus(tile, first)), 0)):
            tiles = frame.smaller(frame.minus(tiling.packed_tiles, slot), frame.minus(end, tile))
            left = frame.affine([(place, -tiling.rows)], self.height)
            rows = frame.smaller(frame.product([tiles, tiling.rows]), left)
            along = self._along(self.kernel.a, slab.lengths)
            pack(self.call, self.a_panels, source, packed, (rows, 1), along)
        return packed

    def _list_rows(self, top: Index, rows: Index) -> None:
        frame, strides = self.frame, self.kernel.a.strides
        with frame.loop(0, self.tiling.rows) as row:
            indices = self._row(frame.affine([(frame.smaller(row, frame.minus(rows, 1)), 1)], top))
            offset = frame.affine([(index, strides[axis]) for axis, index in indices.items()])
            frame.do(f"store i64 {offset}, ptr {frame.advance(self.offsets, 'i8', row)}")

    def _levels(self, lengths: list[Index]) -> list[tuple[Level, Any]]:
        """Return the loops over a slab from the outermost, each with its greatest length."""
        frame, tiling = self.frame, self.tiling

        def strides(access: Access, packed_width: int) -> list[Index]:
            if not packed_width:
                return [stride for _, stride in self._along(access, lengths)]
            return [frame.product([*lengths[i + 1 :], packed_width]) for i in range(len(lengths))]

        a = strides(self.kernel.a, tiling.rows * bool(tiling.packed_tiles))
        b = strides(self.kernel.b, self.width * tiling.packs)
        levels: list[tuple[Level, Any]] = []
        for level, most in zip(map(Level, lengths, a, b), tiling.slab, strict=True):
            # A packed operand walks any two axes as one, and the other operand may too.
            if (
                levels
                and isinstance(level.length, int)
                and not any(map(is_open, levels[-1][0][1:] + level[1:]))
            ):
                (length, *outer), outer_most = levels[-1]
                if outer == [stride * level.length for stride in level[1:]]:
                    level = level._replace(length=frame.product([length, level.length]))
                    most = frame.product([outer_most, most])
                    levels.pop()
            levels.append((level, most))
        if tiling.packed_tiles and tiling.packs:
            return [(Level(frame.product(lengths), a[-1], b[-1]), tiling.steps)]
        # Taps are few and far apart in `a`, so a run of channels is the better inner loop.
        runs = [x for x in levels if x[0].a_stride == 1 and not is_open(x[1]) and x[1] >= 16]
        if runs and levels[-1][1] in range(8):
            levels.append(levels.pop(levels.index(runs[0])))
        return levels

    def _strip(self, slab: _Slab, strip: _Strip) -> None:
        frame, tiling, kernel = self.frame, self.tiling, self.kernel
        # The last vector may be half as wide, which some processors multiply twice as fast.
        is_whole = is_open(kernel.shape[-1]) or self.pair_instruction
        unit = tiling.lanes if is_whole else max(tiling.lanes // 2, 2)
        padded = frame.product([frame.divide_up(kernel.shape[-1], unit), unit])
        whole, narrow = frame.divide(padded, self.width)
        is_last = slab.is_last
        if isinstance(narrow, str):
            is_last = frame.both(is_last, frame.compare("ne", narrow, 0))
            narrow = tiling.lanes * (tiling.vectors - 1)
        count = frame.minus(frame.smaller(slab.panels[1], whole), slab.panels[0])
        if whole:
            self._tiles(slab, strip, 0, count, self.width)
        if narrow:
            with frame.when(is_last):
                self._tiles(slab, strip, count, 1, narrow)

    def _tiles(self, slab: _Slab, strip: _Strip, first: Index, count: Index, columns: int) -> None:
        frame, tiling, kernel = self.frame, self.tiling, self.kernel
        panel_pitch = kernel.panels.pitch if kernel.panels else self.width
        panel_pitch = self.b_panels.pitch if tiling.packs else panel_pitch
        levels = self._levels(slab.lengths)
        is_brief = tiling.steps * tiling.widest < _FEWEST_SHARED_STEPS
        is_brief |= len(levels) > 1 and levels[-1][1] in range(_FEWEST_SHARED_STEPS // 2)
        given = Arguments(
            is_shared=not is_brief,
            a=strip.a,
            b=frame.advance(slab.b, self.b_dtype, frame.product([first, panel_pitch])),
            sums=frame.advance(strip.sums, self.dtype, frame.product([first, self.width])),
        )
        row_stride: Index | None = kernel.a.strides[tiling.row_axes[-1]]
        last_row: Index = tiling.rows - 1
        runs_ahead = tiling.prefetches and row_stride == 1 and not tiling.packed_tiles
        if tiling.packed_tiles:
            row_stride = 1
        elif len(tiling.row_axes) > 1:
            row_stride, given.pointers["offsets"] = None, self.offsets
        else:
            number = given.number if tiling.rows <= MOST_ROW_POINTERS else given.built_in
            row_stride = number(kernel.a.strides[tiling.row_axes[-1]])
            last_row = number(frame.minus(strip.rows, 1))

        *outer, (length, *strides) = (level for level, _ in levels)
        is_unrolled = outer and length in range(UNROLLED_STEPS + 1)
        inner = Level(
            length if is_unrolled else given.number(length), *map(given.built_in, strides)
        )
        loops = *(Level(*map(given.number, level)) for level in outer), inner

        column = frame.affine([(slab.panels[0], self.width), (first, self.width)])
        streams = self._streams(strip, column, columns, given)
        stage, ahead = frame.divide_up(levels[0][1], tiling.rows), None
        if slab.next_block:
            most = [length for _, length in levels]
            ahead = self._ahead(slab.next_block, strip.number, first, most, given)
        microkernel = Microkernel(
            self.dtype,
            self.b_dtype,
            tiling.lanes,
            tiling.rows,
            columns,
            panels=given.number(count),
            panel_pitch=given.number(panel_pitch),
            sums_pitch=given.number(self.pitch),
            levels=loops,
            row_stride=row_stride,
            last_row=last_row,
            resumed=given.number(slab.resumed),
            stage_length=given.number(stage) if streams or ahead else None,
            streams=streams,
            ahead=ahead,
            runs_ahead=runs_ahead,
            pair_instruction=self.pair_instruction,
        )
        self.call(microkernel, given)

    def _ahead(
        self, block: str, strip: Index, first: Index, lengths: list[int], given: Arguments
    ) -> Ahead:
        """Spread the prefetching of the next block of `b` over the band.

        The block is roughly a number of runs of adjacent bytes. Each stage takes a piece of one.
        """
        frame, tiling, kernel, size = self.frame, self.tiling, self.kernel, itemsize(self.b_dtype)
        each = ceil_div(lengths[0], tiling.rows)
        stages, steps = ceil_div(lengths[0], each), each * math.prod(lengths[1:])
        column_stride = kernel.b.strides[self.rank - 1]
        if kernel.panels:
            runs, length = tiling.widest * stages, steps * self.width * size
            by_stage, by_panel = length, kernel.panels.pitch * size
        else:
            axes = [(self.pitch, column_stride), *self._along(kernel.b, list(tiling.slab))]
            *near, (runs, stride) = sorted(axes, key=lambda axis: abs(axis[1]) * (axis[0] > 1))
            length = (
                min(
                    1 + sum((n - 1) * abs(step) for n, step in near),
                    4 * self.pitch * tiling.steps // runs,
                )
                * size
            )
            by_stage, by_panel = stride * size, stages * stride * size
        groups = ceil_div(runs, tiling.widest * stages)
        strips = frame.divide(tiling.tiles, tiling.bands)[0]
        pieces = frame.larger(frame.divide(strips, groups)[0], 1)
        piece = frame.divide_up(length, pieces)
        group, place = frame.divide(strip, pieces)
        moves = [(frame.smaller(group, groups - 1), tiling.widest * by_panel), (first, by_panel)]
        given.pointers["next"] = frame.advance(block, "u1", frame.affine([*moves, (place, piece)]))
        by_step = frame.smaller(frame.divide_up(piece, steps), LINE)
        return Ahead(*map(given.number, (by_panel, by_stage, by_step)))

    def _streams(
        self, strip: _Strip, column: Index, columns: int, given: Arguments
    ) -> tuple[Index, Index] | None:
        """List what tiles should prefetch: the epilogue's arrays, and the next rows of `a`."""
        frame, kernel, tiling, streams = self.frame, self.kernel, self.tiling, []
        if not tiling.prefetches:
            return None
        corner, row_axis = strip.corner | {self.rank - 1: column}, tiling.row_axes[-1]
        for access in dict.fromkeys(kernel.body.accesses()):
            size, pitch = itemsize(access.dtype), access.strides[row_axis]
            if access.operand >= 0 and access.strides[-1] == 1 and pitch:
                written = any(store.access == access for store in kernel.body.stores)
                start, by_row = self._address(access, corner), frame.product([pitch, size])
                streams.append(_Stream(written, start, by_row, self.width * size))
        pitch, length = kernel.a.strides[row_axis], tiling.steps * self.size
        in_a_row = kernel.a.strides[-1] == 1 and len(kernel.depth) == len(tiling.row_axes) == 1
        if in_a_row and not is_open(pitch) and length <= 8 * LINE:
            each = ceil_div(columns * self.size, LINE) * LINE
            by_panel = min(each, ceil_div(length, tiling.widest))
            for at in range(0, length, tiling.widest * by_panel):
                start = frame.advance(strip.a, "u1", tiling.rows * pitch * self.size + at)
                streams.append(_Stream(False, start, pitch * self.size, by_panel))
        table = given.pointers["streams"] = frame.variable(f"[{STREAM_WORDS * len(streams)} x i64]")
        words = [
            (f"ptr {x.start}", f"i64 {x.by_row}", f"i64 {x.by_panel}")
            for x in sorted(streams, key=lambda x: x.written)
        ]
        for place, word in enumerate(itertools.chain(*words)):
            frame.do(f"store {word}, ptr {frame.advance(table, 'i8', place)}")
        return given.number(sum(not x.written for x in streams)), given.number(len(streams))

    def _epilogue(
        self,
        point: Point,
        sums: str,
        top: Index,
        rows: tuple[Index, Index],
        vectors: tuple[Index, Index],
        is_last: str | None,
    ) -> None:
        frame, tiling, body = self.frame, self.tiling, self.kernel.body
        # Where the rows are evenly spaced, the last axis may simply count on past its end.
        are_even = all(
            not is_open(extent)
            and not is_open(step := at.strides[inner])
            and at.strides[outer] == step * extent
            for (outer, inner), extent in zip(
                itertools.pairwise(tiling.row_axes), self.row_extents[1:], strict=True
            )
            for at in body.accesses()
        )
        with frame.loop(*rows) as row:
            counted = dict.fromkeys(tiling.row_axes, 0) | {tiling.row_axes[-1]: row}
            point = point.at(counted if are_even else self._row(row))
            self.emitter.hoist(point, self.roots)

            def finish(point: Point) -> None:
                moves = [(row, self.pitch), (top, -self.pitch), (vectors[0], -tiling.lanes)]
                offset = frame.affine([*moves, (point.indices[self.rank - 1], 1)])
                total = frame.load(frame.advance(sums, self.dtype, offset), self.dtype, point.lanes)
                for number, term in enumerate(body.terms):
                    if term.op == "product":
                        point.values[number] = total
                self.emitter.store(point, list(body.stores))

            if self.rank - 1 in point.indices:
                finish(point)
            else:
                size = self.kernel.shape[-1]
                self.emitter.along_vectors(point, size, tiling.lanes, finish, vectors, is_last)
