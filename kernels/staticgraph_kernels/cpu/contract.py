"""The contract kernel: matrix products and convolutions on one register tile.

`a` is read in place, one number at a time, so any strides will do: that is why a convolution
needs no im2col copy. Tiles leave their sums in scratch memory, and the epilogue runs over each
finished strip of them while it is in the L1 cache.
"""

from __future__ import annotations

from typing import Any

from staticgraph_kernels.body import BodyEmitter, Point
from staticgraph_kernels.cpu.frame import Frame, KernelText
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.microkernel import LINE, Call, Microkernel, Stream
from staticgraph_kernels.cpu.packing import Packer
from staticgraph_kernels.cpu.tiling import choose_tiling
from staticgraph_kernels.description import (
    Access,
    Contract,
    ceil_div,
    is_open,
    itemsize,
    operand_count,
)
from staticgraph_kernels.llvm import Index, module_text


def emit_contract(kernel: Contract, cpu: Cpu) -> KernelText:
    return _Contraction(kernel, cpu).emit()


class _Contraction:
    def __init__(self, kernel: Contract, cpu: Cpu) -> None:
        self.kernel, self.dtype, self.rank = kernel, kernel.a.dtype, len(kernel.shape)
        self.frame = frame = Frame()
        self.tiling = tiling = choose_tiling(kernel, cpu, frame)
        self.most_parts = cpu.threads if isinstance(tiling.parts, str) else tiling.parts
        *self.pointers, scratch = map(frame.operand, range(operand_count(kernel) + 1))
        self.emitter = BodyEmitter(frame, kernel.body, self.pointers, range(self.rank), self.rank)
        self.emitter.masks_are_free = cpu.has_free_masks
        self.roots = [store.term for store in kernel.body.stores]
        self.packer = Packer(frame, kernel, tiling)
        self.width = tiling.vectors * tiling.lanes
        cut = tiling.depth_axis
        counts = map(frame.divide_up, kernel.depth[cut:], tiling.slab)
        # With nothing to sum there is still one slab, after which the epilogue runs.
        self.slabs = [*kernel.depth[:cut], *(frame.larger(count, 1) for count in counts)]
        self.slab_count, self.resumes = frame.product(self.slabs), tiling.strips > 0

        self.pitch = tiling.widest * self.width
        packed_size = tiling.widest * self.packer.panel_size * tiling.packs
        size = packed_size + max(tiling.strips, 1) * tiling.rows * self.pitch
        self.scratch_bytes = ceil_div(size * itemsize(self.dtype), 64) * 64
        self.packed = frame.advance(scratch, "u1", frame.affine([(frame.part, self.scratch_bytes)]))
        self.sums = frame.advance(self.packed, self.dtype, packed_size)
        self.microkernels: list[Microkernel] = []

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
        text = module_text(frame, *self.microkernels)
        return KernelText(text, self.most_parts, self.scratch_bytes)

    def _next_block(self, task: Index, slab: Index, grid: list[Index]) -> str | None:
        """Return where the block of `b` that is packed after this one starts, if that is far."""
        frame, tiling, slabs = self.frame, self.tiling, self.slab_count
        if not tiling.looks_ahead:
            return None
        following = frame.affine([(task, slabs), (slab, 1)], 1)
        indices = frame.unflatten(following, grid + self.slabs)
        *batch, _, block = indices[: len(grid)]
        column = frame.affine([(frame.share(block, tiling.blocks, tiling.panels)[0], self.width)])
        origin = dict(zip(tiling.batch_axes, batch, strict=True)) | {self.rank - 1: column}
        return self._address(self.kernel.b, origin | self._slab_start(indices[len(grid) :]))

    def _slab_start(self, numbers: list[Index]) -> dict[int, Index]:
        lengths = (1,) * self.tiling.depth_axis + self.tiling.slab
        return dict(
            enumerate(map(self.frame.product, zip(numbers, lengths, strict=True)), self.rank)
        )

    def _address(self, access: Access, indices: dict[int, Index]) -> str:
        moves = [(index, access.strides[axis]) for axis, index in indices.items()]
        offset = self.frame.affine(moves, access.offset)
        return self.frame.advance(self.pointers[access.operand], access.dtype, offset)

    def _slab(
        self,
        point: Point,
        slab: Index,
        tiles: tuple[Index, Index],
        panels: tuple[Index, Index],
        next_block: str | None,
    ) -> None:
        frame, tiling, kernel = self.frame, self.tiling, self.kernel
        origin = point.indices | self._slab_start(frame.unflatten(slab, self.slabs))
        lengths = []
        for axis, most in enumerate(tiling.slab, tiling.depth_axis):
            size, start = kernel.depth[axis], origin[self.rank + axis]
            even = not is_open(size) and not is_open(most) and size % most == 0
            lengths.append(most if even else frame.smaller(frame.minus(size, start), most))

        first, end = (frame.affine([(panel, tiling.vectors)]) for panel in panels)
        vectors = first, frame.smaller(end, frame.divide(kernel.shape[-1], tiling.lanes)[0])
        is_last = None if tiling.blocks == 1 else frame.compare("eq", panels[1], tiling.panels)
        b = self._address(kernel.b, origin | {self.rank - 1: frame.affine([(first, tiling.lanes)])})
        if tiling.packs:
            self.packer.pack(b, self.packed, lengths, vectors, is_last)
            b = self.packed
        resumed, finished = frame.compare("ne", slab, 0), None
        if self.resumes:
            finished = frame.compare("eq", slab, frame.minus(self.slab_count, 1))

        height = kernel.shape[tiling.row_axis]
        grid = [kernel.shape[axis] for axis in tiling.band_axes]
        grid.append(frame.divide_up(height, tiling.rows))
        with frame.loop(*tiles) as tile:
            *outer, number = frame.unflatten(tile, grid)
            band = dict(zip(tiling.band_axes, outer, strict=True))
            # The last tile moves up to end on the last row, or else repeats that row.
            top = first_new = frame.affine([(number, tiling.rows)])
            rows: Index = tiling.rows
            if is_open(height):
                rows = frame.smaller(frame.minus(height, top), rows)
            elif height % tiling.rows:
                top = frame.smaller(first_new, height - tiling.rows)
            corner = point.indices | band | {tiling.row_axis: top}
            a = self._address(kernel.a, origin | corner)
            strip = tiling.rows * self.pitch * self.resumes
            sums = frame.advance(
                self.sums, self.dtype, frame.affine([(tile, strip), (tiles[0], -strip)])
            )
            ahead = next_block and (next_block, frame.affine([(tile, 1), (tiles[0], -1)]))
            self._strip(corner, ahead, a, b, sums, panels, is_last, Call(lengths, rows, resumed))
            with frame.when(finished):
                self._epilogue(
                    point.at(band),
                    sums,
                    top,
                    (first_new, frame.affine([(top, 1)], rows)),
                    vectors,
                    is_last,
                )

    def _strip(
        self,
        corner: dict[int, Index],
        ahead: Any,
        a: str,
        b: str,
        sums: str,
        panels: tuple[Index, Index],
        is_last: str | None,
        given: Call,
    ) -> None:
        frame, tiling = self.frame, self.tiling
        # The last vector may be half as wide, which some processors multiply twice as fast.
        unit = tiling.lanes if is_open(self.kernel.shape[-1]) else max(tiling.lanes // 2, 2)
        padded = frame.product([frame.divide_up(self.kernel.shape[-1], unit), unit])
        whole, narrow = frame.divide(padded, self.width)
        if isinstance(narrow, str):
            is_last = frame.both(is_last, frame.compare("ne", narrow, 0))
            narrow = tiling.lanes * (tiling.vectors - 1)
        panel_size = self.packer.panel_size if tiling.packs else self.width

        def call(panel: Index, width: int) -> None:
            column = frame.affine([(panel, self.width), (panels[0], self.width)])
            streams = self._streams(corner | {self.rank - 1: column}, a, width)
            shapes = list(streams.values())
            runs, run = self.packer.runs(self.pitch) if ahead else (0, Stream(0, 0))
            tile = Microkernel(self.kernel, tiling, width, self.pitch, given, shapes, run)
            next_runs = b
            if ahead:
                # Each call takes a tile's height of runs, until none are left.
                number = frame.affine([(ahead[1], self.pitch // self.width), (panel, 1)])
                first = frame.smaller(
                    frame.affine([(number, tiling.rows)]), max(runs - tiling.rows, 0)
                )
                next_runs = frame.advance(ahead[0], "u1", frame.affine([(first, run.pitch)]))
            self.microkernels.append(tile)
            columns = frame.advance(b, self.dtype, frame.affine([(panel, panel_size)]))
            into = frame.advance(sums, self.dtype, frame.affine([(panel, self.width)]))
            pointers = ("%references", a, columns, into, next_runs, *streams)
            numbers = [f"i64 {number}" for number in (*given.lengths, given.rows)]
            typed = [f"ptr {pointer}" for pointer in pointers]
            frame.call("void", tile.name, *typed, *numbers, f"i1 {given.resumed}")

        count = frame.affine([(frame.smaller(panels[1], whole), 1), (panels[0], -1)])
        if whole:
            with frame.loop(0, count) as panel:
                call(panel, self.width)
        if narrow:
            with frame.when(is_last):
                call(count, narrow)

    def _streams(self, corner: dict[int, Index], a: str, width: int) -> dict[str, Stream]:
        """Return what a tile should prefetch: its epilogue's arrays, and the next rows of `a`."""
        kernel, tiling, streams = self.kernel, self.tiling, {}
        if not tiling.prefetches:
            return {}
        for access in dict.fromkeys(kernel.body.accesses()):
            size, pitch = itemsize(access.dtype), access.strides[tiling.row_axis]
            if access.operand >= 0 and access.strides[-1] == 1 and pitch and not is_open(pitch):
                written = any(store.access == access for store in kernel.body.stores)
                streams[self._address(access, corner)] = Stream(pitch * size, width * size, written)
        pitch, size = kernel.a.strides[tiling.row_axis], itemsize(self.dtype)
        in_a_row = kernel.a.strides[-1] == 1 and len(kernel.depth) == 1 and not is_open(pitch)
        if in_a_row and tiling.steps * size <= 8 * LINE:
            following = self.frame.advance(a, self.dtype, tiling.rows * pitch)
            streams[following] = Stream(pitch * size, tiling.steps * size)
        return streams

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
        with frame.loop(*rows) as row:
            point = point.at({tiling.row_axis: row})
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
