"""Copies part of a contraction's operand into panels that a tile reads front to back.

The layout is [panel][step][width], and the last panel is padded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from staticgraph_kernels.cpu.microkernel import prefetch
from staticgraph_kernels.cpu.sharing import Arguments, Calls
from staticgraph_kernels.description import is_open, itemsize
from staticgraph_kernels.llvm import Function, Index, Vector

_STEPS_AHEAD = 8


class Panels(NamedTuple):
    """The form of the copy."""

    dtype: str
    lanes: int
    width: int
    pitch: int
    """From one panel to the next."""


class _Axis(NamedTuple):
    length: Index
    stride: Index
    pitch: Index  # In the copy.


class _Block(NamedTuple):
    """What a packer is told, besides the pointers `source` and `packed`."""

    columns: Index
    column_stride: Index
    panel_pitch: Index
    outer: tuple[_Axis, ...]
    steps: _Axis

    def passed(self, given: Arguments) -> _Block:
        *outer, steps = (_Axis(*map(given.passed, axis)) for axis in (*self.outer, self.steps))
        columns, column_stride, panel_pitch = map(given.passed, self[:3])
        return _Block(columns, column_stride, panel_pitch, tuple(outer), steps)


def pack(
    call: Calls,
    panels: Panels,
    source: str,
    packed: str,
    across: tuple[Index, Index],
    along: Sequence[tuple[Index, Index]],
) -> None:
    """`across` is the columns' number and stride, and `along` holds those of each summed axis."""
    f, (dtype, lanes, width, panel_pitch), (columns, column_stride) = call.function, panels, across
    # One operand may walk axes as one that the other cannot.
    axes: list[_Axis] = []
    for position, (length, stride) in enumerate(along):
        pitch = f.product([*(later for later, _ in along[position + 1 :]), width])
        if axes and not is_open(length) and axes[-1].stride == f.product([stride, length]):
            length = f.product([axes.pop().length, length])
        axes.append(_Axis(length, stride, pitch))

    turns = [x for x in axes if x.stride == 1 and (isinstance(x.length, str) or x.length >= lanes)]
    inner = turns[-1] if turns and column_stride != 1 else axes[-1]
    block = _Block(
        columns, column_stride, panel_pitch, tuple(x for x in axes if x is not inner), inner
    )
    given = Arguments(source=source, packed=packed)
    if column_stride == 1:
        call(Copy(dtype, lanes, width, block.passed(given)), given)
    else:
        kind = Transposition if turns else Gather
        call(kind(dtype, lanes, given.passed(width), block.passed(given)), given)


def transpose(
    call: Calls, form: Panels, source: str, packed: str, across: tuple[Index, Index], length: Index
) -> None:
    """Pack columns of `length` adjacent steps. The last is repeated to the end of its vector."""
    given = Arguments(source=source, packed=packed)
    block = _Block(*across, form.pitch, (), _Axis(length, 1, form.width))
    call(
        Transposition(form.dtype, form.lanes, given.passed(form.width), block.passed(given)), given
    )


@contextlib.contextmanager
def _nested_loops(f: Function, axes: Sequence[_Axis]) -> Iterator[tuple[Index, Index]]:
    """Yield the place in the source, and that in the copy."""
    with contextlib.ExitStack() as loops:
        source: Index = 0
        packed: Index = 0
        for length, stride, pitch in axes:
            step = loops.enter_context(f.loop(0, length))
            source, packed = f.affine([(step, stride)], source), f.affine([(step, pitch)], packed)
        yield source, packed


class Copy(NamedTuple):
    """Packs columns that are adjacent."""

    dtype: str
    lanes: int
    width: int
    block: _Block

    def emit(self, f: Function) -> None:
        dtype, lanes, width, (columns, _, panel_pitch, outer, steps) = self
        whole, rest = f.divide(columns, width)
        pieces = [(at, min(lanes, width - at)) for at in range(0, width, lanes)]
        masks = [f.first_lanes(f.minus(rest, at), lanes) for at, _ in pieces]
        ahead = f.product([steps.stride, _STEPS_AHEAD * itemsize(dtype)])
        with _nested_loops(f, (*outer, steps)) as (source, packed):

            def copy(panel: Index, is_whole: bool) -> None:
                start = f.advance("%source", dtype, f.affine([(panel, width)], source))
                into = f.affine([(panel, panel_pitch)], packed)
                prefetch(f, start, ahead)  # Hardware sees no stream in rows that lie far apart.
                for (at, count), mask in zip(pieces, masks, strict=True):
                    if is_whole:
                        value = f.load(f.advance(start, dtype, at), dtype, count)
                    else:
                        value = f.load_where(mask, f.advance(start, dtype, at), dtype, lanes)
                        value = f.shuffle(value, None, range(count))
                    f.store(f.advance("%packed", dtype, f.affine([(into, 1)], at)), value)

            with f.loop(0, whole) as panel:
                copy(panel, True)
            with f.when(f.compare("ne", rest, 0)):
                copy(whole, False)


class _Columns:
    """A vector of columns that lie apart. Those past the last repeat it."""

    def __init__(self, f: Function, packer: Gather | Transposition, first: Index) -> None:
        self.f, self.dtype, self.steps, block = f, packer.dtype, packer.block.steps, packer.block
        panel, within = f.divide(first, packer.width)
        self.packed = f.advance(
            "%packed", self.dtype, f.affine([(panel, block.panel_pitch)], within)
        )
        last = f.minus(block.columns, 1)
        columns = [f.smaller(f.affine([(first, 1)], lane), last) for lane in range(packer.lanes)]
        self.starts = [
            f.advance("%source", self.dtype, f.product([column, block.column_stride]))
            for column in columns
        ]

    def load(self, offset: Index, lanes: int) -> list[Vector]:
        f = self.f
        return [f.load(f.advance(x, self.dtype, offset), self.dtype, lanes) for x in self.starts]

    def store(self, offset: Index, vectors: list[Vector]) -> None:
        into = self.f.advance(self.packed, self.dtype, offset)
        for vector in vectors:
            self.f.store(into, vector)
            into = self.f.advance(into, self.dtype, self.steps.pitch)

    def gather(self, source: Index, packed: Index, length: Index) -> None:
        """Load by load, which on many processors is quicker than their gather instruction."""
        f = self.f
        with f.loop(0, length) as step:
            parts = self.load(f.affine([(step, self.steps.stride)], source), 1)
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [f.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
            self.store(f.affine([(step, self.steps.pitch)], packed), parts)


class Gather(NamedTuple):
    """Packs through any strides."""

    dtype: str
    lanes: int
    width: Index
    block: _Block

    def emit(self, f: Function) -> None:
        with f.loop(0, self.block.columns, self.lanes) as first:
            columns = _Columns(f, self, first)
            with _nested_loops(f, self.block.outer) as (source, packed):
                columns.gather(source, packed, self.block.steps.length)


class Transposition(NamedTuple):
    """Packs columns whose steps are adjacent, by transposing squares."""

    dtype: str
    lanes: int
    width: Index
    block: _Block

    def emit(self, f: Function) -> None:
        lanes, length = self.lanes, self.block.steps.length
        is_short = f.compare("slt", length, lanes)
        with f.loop(0, self.block.columns, lanes) as first:
            columns = _Columns(f, self, first)
            with _nested_loops(f, self.block.outer) as (source, packed):
                columns.gather(source, packed, f.choose(is_short, length, 0))
                with f.loop(0, f.choose(is_short, 0, length), lanes) as wanted:
                    step = f.smaller(wanted, f.minus(length, lanes))  # The last square overlaps.
                    square = _transposed(f, columns.load(f.affine([(step, 1)], source), lanes))
                    columns.store(f.affine([(step, self.block.steps.pitch)], packed), square)


def _transposed(function: Function, rows: list[Vector]) -> list[Vector]:
    """Transpose a square by riffling its halves together, log2(n) times."""
    lanes, half = len(rows), len(rows) // 2
    riffles = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [function.shuffle(a, b, riffle) for a, b in pairs for riffle in riffles]
    return rows
