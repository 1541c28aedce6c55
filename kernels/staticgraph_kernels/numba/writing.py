"""Writes a kernel's description as a Python function of pointers.

Its numbers are arguments, but for 0, 1 and -1. numba is slow to compile, and so one function serves
all kernels that differ only in their sizes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph_kernels.description import (
    Access,
    Body,
    Contract,
    Cumulative,
    Hash,
    Map,
    Put,
    Reduce,
    ScatterAdd,
    Store,
    Term,
    is_open,
    kept_axes,
    typical,
)
from staticgraph_kernels.elementwise import identity
from staticgraph_kernels.numba import expressions
from staticgraph_kernels.numba.expressions import cast, in_memory, literal, loaded, stored
from staticgraph_kernels.numba.product import COLUMNS, DEPTH, ROWS

_BAND = 256  # Neighbouring columns that are reduced together.
_ENOUGH_TO_SHARE = 32

Indices = dict[int, str]
"""For each axis of a grid, the name of its index."""


class Source(NamedTuple):
    """`kernel` takes the operands, the scratch arrays, the numbers, its part and the parts."""

    text: str
    operands: tuple[tuple[int, str], ...]
    """The position and the dtype in memory of each one that it uses."""
    scratch: tuple[tuple[str, int], ...]
    numbers: int
    product_dtype: str | None = None
    """That of the `add_product` which it calls."""


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.operands: dict[int, str] = {}
        self.scratch: dict[str, tuple[str, int]] = {}
        self.numbers: dict[Any, str] = {}
        self.product_dtype: str | None = None

    def finish(self) -> tuple[Source, list[Any]]:
        operands = sorted(self.operands.items())
        names = [*[f"p{i}" for i, _ in operands], *self.scratch, *self.numbers.values()]
        text = "\n".join([f"def kernel({', '.join([*names, 'part', 'parts'])}):", *self.lines, ""])
        scratch = tuple(self.scratch.values())
        source = Source(text, tuple(operands), scratch, len(self.numbers), self.product_dtype)
        return source, list(self.numbers)

    def line(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, *heads: str) -> Iterator[None]:
        for head in heads:
            self.line(head + ":")
            self.depth += 1
        yield
        self.depth -= len(heads)

    def number(self, number: Any) -> str:
        if not is_open(number) and number in (0, 1, -1):
            return str(number)
        return self.numbers.setdefault(number, f"n{len(self.numbers)}")

    def pointer(self, operand: int, dtype: str) -> str:
        self.operands[operand] = in_memory(dtype)
        return f"p{operand}"

    def array(self, name: str, dtype: str, length: int) -> str:
        self.scratch[name] = dtype, length
        return name

    def share(self, count: str) -> str:
        """Return the arguments of `range` for this part's share."""
        return f"{count} * part // parts, {count} * (part + 1) // parts"

    def place(self, strides: Sequence[Any], indices: Indices, offset: Any = 0) -> str:
        moves = [(index, strides[axis]) for axis, index in indices.items() if strides[axis] != 0]
        terms = [index if step == 1 else f"{index} * {self.number(step)}" for index, step in moves]
        return " + ".join(terms + [self.number(offset)] * (offset != 0)) or "0"

    def element(self, access: Access, indices: Indices, move: str = "") -> str:
        place = self.place(access.strides, indices, access.offset)
        return f"{self.pointer(access.operand, access.dtype)}[{move}{place}]"

    def clamped(self, index: str, rows: Any) -> str:
        return f"min(max(int64({index}), 0), {self.number(rows)} - 1)"

    def unflatten(self, flat: str, indices: Indices, grid: Sequence[Any]) -> None:
        for axis in list(indices)[:0:-1]:
            size = self.number(grid[axis])
            self.line(f"{indices[axis]}, rest = {flat} % {size}, {flat} // {size}")
            flat = "rest"
        self.line(*[f"{index} = {flat}" for index in list(indices.values())[:1]])


class _Values:
    """Writes a body's terms as they are needed, at one point of the grid."""

    def __init__(self, w: _Writer, body: Body, indices: Indices, given: dict[int, str]) -> None:
        self.w, self.body, self.indices, self.given = w, body, indices, given
        self.written: set[int] = set()

    def __getitem__(self, number: int) -> str:
        if number not in self.written:
            self.written.add(number)
            term = self.body.terms[number]
            self.w.line(f"t{number} = {self.given.get(number) or self._expression(term)}")
        return f"t{number}"

    def _expression(self, term: Term) -> str:
        w, args = self.w, [self[arg] for arg in term.args]
        if term.op == "constant" and is_open(term.detail):
            return expressions.from_word(w.number(term.detail), term.dtype)
        if term.op == "constant":
            return literal(np.frombuffer(term.detail, term.dtype)[0].item(), term.dtype)
        if term.access is None:
            source = self.body.terms[term.args[-1]].dtype
            return expressions.apply(term.op, term.dtype, source, args)
        if term.op == "index":
            return f"int64({w.place(term.access.strides, self.indices, term.access.offset)})"
        move = ""
        if term.op == "lookup":
            rows, pitch = term.detail
            move = f"{w.clamped(args[0], rows)} * {w.number(pitch)} + "
        return loaded(w.element(term.access, self.indices, move), term.dtype)

    def store(self, stores: Iterable[Store], move: str = "") -> None:
        """Compute all the values first, since a store may overwrite what another loads."""
        for access, value in [(access, self[term]) for access, term in stores]:
            self.w.line(
                f"{self.w.element(access, self.indices, move)} = {stored(value, access.dtype)}"
            )


def _indices(axes: Iterable[int]) -> Indices:
    return {axis: f"i{axis}" for axis in axes}


def _ranges(w: _Writer, shape: Sequence[Any], shared: Sequence[int]) -> dict[int, str]:
    """Return each axis's arguments of `range`. Threads share one of the `shared`."""
    ranges = {axis: w.number(size) for axis, size in enumerate(shape)}
    if shared:
        axis = max(shared, key=lambda axis: min(typical(shape[axis]), _ENOUGH_TO_SHARE))
        w.line(f"first, end = {w.share(ranges[axis])}")
        ranges[axis] = "first, end"
    else:
        w.line("if part != 0:", "    return")
    return ranges


def _loops(ranges: dict[int, str], axes: Iterable[int]) -> list[str]:
    return [f"for i{axis} in range({ranges[axis]})" for axis in axes]


def _map(w: _Writer, kernel: Map) -> None:
    axes = range(len(kernel.shape))
    with w.block(*_loops(_ranges(w, kernel.shape, axes), axes)):
        _Values(w, kernel.body, _indices(axes), {}).store(kernel.body.stores)


def _reduce(w: _Writer, kernel: Reduce) -> None:
    """If the last axis is kept, a band of it goes through the sweeps together."""
    body, kept, last = kernel.body, kept_axes(kernel), len(kernel.shape) - 1
    ranges, everywhere = _ranges(w, kernel.shape, kept), _indices(range(last + 1))
    outer, band, has_band = _loops(ranges, kept), [], last in kept
    if has_band:
        start, _, end = ranges[last].rpartition(", ")
        outer[-1] = f"for band in range({start or 0}, {end}, {_BAND})"
        band = [f"for i{last} in range(band, min(band + {_BAND}, {end}))"]
    sweeps, totals, known = body.sweeps(), {}, dict[int, str]()
    reductions = {n: term for n, term in enumerate(body.terms) if term.op == "reduce"}
    for n, term in reductions.items():
        # One running sum has to be wider than the several of a vector.
        wide = "f8" if term.detail == "add" and term.dtype[0] == "f" else term.dtype
        total = f"total{n}"
        if has_band:
            held_as = "f4" if wide == "f2" else in_memory(wide)
            total = f"{w.array(total, held_as, _BAND)}[i{last} - band]"
        totals[n] = total, wide

    def so_far(n: int) -> tuple[str, str]:
        total, wide = totals[n]
        return f"({total} != 0)" if wide == "b1" else total, wide

    inner = [x for x in body.stores if any(x.access.strides[axis] != 0 for axis in kernel.reduced)]
    # They come in the last sweep, since they may overwrite what the others read.
    count = max([*sweeps, *[sweeps[store.term] + 1 for store in inner]])
    with w.block(*outer):
        for sweep in range(1, count + 1):
            now = {n: term for n, term in reductions.items() if sweeps[n] == sweep}
            with w.block(*band * bool(now)):
                for n, term in now.items():
                    total, wide = totals[n]
                    w.line(f"{total} = {literal(identity(term.detail, wide), wide)}")
            with w.block(*_loops(ranges, kernel.reduced), *band):
                values = _Values(w, body, everywhere, known)
                for n, term in now.items():
                    (total, wide), element = totals[n], values[term.args[0]]
                    operands = [so_far(n)[0], cast(element, term.dtype, wide)]
                    w.line(f"{total} = {expressions.apply(term.detail, wide, wide, operands)}")
                values.store(inner if sweep == count else ())
            known |= {n: cast(*so_far(n), term.dtype) for n, term in now.items()}
        if by_row := [store for store in body.stores if store not in inner]:
            with w.block(*band):
                _Values(w, body, _indices(kept), known).store(by_row)


def _contract(w: _Writer, kernel: Contract) -> None:
    """A task is a block of rows and columns. All axes along which only `a` moves count as rows."""
    a, b, body, grid = kernel.a, kernel.b, kernel.body, kernel.shape + kernel.depth
    last, w.product_dtype = len(kernel.shape) - 1, a.dtype
    rows = _indices(axis for axis in range(last) if b.strides[axis] == 0)
    batch = _indices(axis for axis in range(last) if axis not in rows)
    depth = _indices(range(last + 1, len(grid)))
    for name, axes in (("rows", rows), ("columns", [last]), ("depth", depth), ("batch", batch)):
        w.line(f"{name} = {' * '.join([w.number(grid[axis]) for axis in axes]) or 1}")
    tables = [w.array(name, "i8", max(ROWS, DEPTH)) for name in ("a_rows", "a_depths", "b_depths")]
    copies = w.array("left", a.dtype, ROWS * DEPTH), w.array("right", a.dtype, COLUMNS * DEPTH)
    w.array("totals", "f8", ROWS * COLUMNS)
    w.line(
        f"across = (columns + {COLUMNS - 1}) // {COLUMNS}",
        "# Blocks are made lower until each thread has one.",
        f"most = max(min({ROWS}, (rows * across * batch + parts - 1) // parts), 1)",
        "down = (rows + most - 1) // most",
        "tasks = batch * across * down",
    )
    with w.block(f"for task in range({w.share('tasks')})"):
        w.line(
            f"top, first = task % down * most, task // down % across * {COLUMNS}",
            f"height, width = min(most, rows - top), min({COLUMNS}, columns - first)",
        )
        w.unflatten("task // down // across", batch, grid)
        w.line(f"start = {w.place(b.strides, batch | {last: 'first'}, b.offset)}")
        with w.block("for row in range((height + 3) // 4 * 4)"):
            w.unflatten("(top + row)", rows, grid)
            w.line(f"a_rows[row] = {w.place(a.strides, batch | rows, a.offset)}")
            with w.block("for column in range((width + 3) // 4 * 4)"):
                w.line(f"totals[row * {COLUMNS} + column] = 0")
        with w.block(f"for done in range(0, depth, {DEPTH})"):
            w.line(f"run = min({DEPTH}, depth - done)")
            with w.block("for k in range(run)"):
                w.unflatten("(done + k)", depth, grid)
                for table, access in zip(tables[1:], (a, b), strict=True):
                    w.line(f"{table}[k] = {w.place(access.strides, depth)}")
            left, right = (w.pointer(x.operand, x.dtype) for x in (a, b))
            step = w.number(b.strides[last])
            w.line(
                f"add_product({left}, a_rows, a_depths, {right}, start, {step},",
                f"            b_depths, height, width, run, {', '.join(copies)}, totals)",
            )
        with w.block("for row in range(height)"):
            w.unflatten("(top + row)", rows, grid)
            with w.block(f"for i{last} in range(first, first + width)"):
                total = f"totals[row * {COLUMNS} + i{last} - first]"
                terms = enumerate(body.terms)
                given = {n: cast(total, "f8", x.dtype) for n, x in terms if x.op == "product"}
                given = {n: f"{x} + {literal(0, a.dtype)}" for n, x in given.items()}  # Never -0.
                _Values(w, body, _indices(range(last + 1)), given).store(body.stores)


def _cumulative(w: _Writer, kernel: Cumulative) -> None:
    result, source = (w.pointer(operand, kernel.dtype) for operand in (0, 1))
    length, width, wide = w.number(kernel.length), w.number(kernel.width), kernel.carried_in
    w.line(f"lines = {w.number(kernel.rows)} * {width}")
    with w.block(f"for line in range({w.share('lines')})"):
        start = -0.0 if wide[0] == "f" else 0  # Only -0 leaves both zeros as they are.
        w.line(f"total = {literal(start if kernel.op == 'add' else 1, wide)}")
        w.line(f"place = line // {width} * {length} * {width} + line % {width}")
        with w.block(f"for step in range({length})"):
            w.line(
                f"element = {loaded(f'{source}[place]', kernel.dtype)}",
                f"widened = {cast('element', kernel.dtype, wide)}",
                f"total = {expressions.apply(kernel.op, wide, wide, ['total', 'widened'])}",
                f"{result}[place] = {stored(cast('total', wide, kernel.dtype), kernel.dtype)}",
                f"place += {width}",
            )


def _scatter_add(w: _Writer, kernel: ScatterAdd) -> None:
    """Each thread owns a band of rows, so that the order of additions is fixed."""
    dtype, width = kernel.dtype, w.number(kernel.width)
    table, updates = w.pointer(0, dtype), w.pointer(1, dtype)
    w.line(f"first, end = {w.share(w.number(kernel.rows))}")
    with w.block(f"for place in range(first * {width}, end * {width})"):
        w.line(f"{table}[place] = 0")
    with w.block(f"for update in range({w.number(kernel.updates)})"):
        w.line(f"row = {w.clamped(f'{w.pointer(2, kernel.index_dtype)}[update]', kernel.rows)}")
        with w.block("if first <= row < end", f"for column in range({width})"):
            into = f"{table}[row * {width} + column]"
            w.line(f"old = {loaded(into, dtype)}")
            w.line(f"new = {loaded(f'{updates}[update * {width} + column]', dtype)}")
            total = expressions.apply("add", dtype, dtype, ["old", "new"])
            w.line(f"{into} = {stored(total, dtype)}")


def _put(w: _Writer, kernel: Put) -> None:
    """Each thread owns a band of rows, so that the last value for a row stays."""
    (shape, body), count = kernel.copy, math.prod(kernel.rows)
    (load, store), axes = body.accesses(), range(len(shape))
    rows = {axis: f"r{axis}" for axis in range(len(kernel.rows))}
    w.line(f"first, end = {w.share(w.number(count))}")
    with w.block(f"for update in range({w.number(kernel.updates)})"):
        w.line(f"row = {w.clamped(w.pointer(2, 'i8') + '[update]', count)}")
        with w.block("if first <= row < end"):
            w.unflatten("row", rows, kernel.rows)
            with w.block(*_loops({axis: w.number(shape[axis]) for axis in axes}, axes)):
                into = w.element(store, _indices(axes), f"{w.place(kernel.pitches, rows)} + ")
                pitch = w.number(kernel.source_pitch)
                w.line(f"{into} = {w.element(load, _indices(axes), f'update * {pitch} + ')}")


def _hash(w: _Writer, kernel: Hash) -> None:
    words, keys, slots = w.pointer(0, "i8"), w.pointer(1, "i8"), w.number(kernel.slots)
    with w.block("if part == 0", f"for number in range({w.number(kernel.keys)})"):
        w.line(f"slot = int64(mixed(uint64({keys}[number])) % uint64({slots}))")
        with w.block(f"while {words}[slot] >= 0 and {keys}[{words}[slot]] != {keys}[number]"):
            w.line(f"slot = (slot + 1) % {slots}")
        w.line(f"{words}[slot], {words}[{slots} + number] = number, slot")


WRITERS: dict[type, Any] = {
    Map: _map, Reduce: _reduce, Contract: _contract, Cumulative: _cumulative,
    ScatterAdd: _scatter_add, Put: _put, Hash: _hash,
}  # fmt: skip


def source_of(kernel: Any) -> tuple[Source, list[Any]]:
    """Return the function for a description, and the numbers that it is to be given."""
    writer = _Writer()
    WRITERS[type(kernel)](writer, kernel)
    return writer.finish()
