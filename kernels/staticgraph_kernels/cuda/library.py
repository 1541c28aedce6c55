"""The kernels that are neither map, reduce nor contract."""

from __future__ import annotations

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.body import Point, clamped_row
from staticgraph_kernels.cuda.thread import THREADS, WARP, Thread
from staticgraph_kernels.cumulative import emit_lines
from staticgraph_kernels.description import Cumulative, Hash, Put, ScatterAdd, ceil_div
from staticgraph_kernels.llvm import Index, constant, element_type
from staticgraph_kernels.rows import emit_insertion, row_copier, row_to_put

_MOST_SCANS = 1 << 25
_LANES = 4
_SCANS_AT_ONCE = 4


def emit_check(thread: Thread, pointers: list[str], stop: str, serial: str) -> None:
    """Tell later kernels to stop, if need be, and the host that this run's verdict is in."""
    flag, verdict = pointers
    with thread.when(thread.compare("eq", thread.index, 0)):
        failed = thread.let(f"icmp ne i8 {thread.let(f'load i8, ptr {flag}')}, 0")
        with thread.when(failed):
            thread.do(f"store i64 1, ptr {stop}, align 8")
        number = thread.let(f"load i64, ptr {serial}, align 8")
        reply = thread.affine([(number, 2), (thread.let(f"zext i1 {failed} to i64"), 1)])
        thread.do(f"store volatile i64 {reply}, ptr {verdict}, align 8")


def cumulative_blocks(kernel: Cumulative) -> int:
    return ceil_div(kernel.rows * kernel.width, THREADS)


def emit_cumulative(thread: Thread, kernel: Cumulative, pointers: list[str]) -> None:
    """Each thread takes one line."""
    lines = thread.product([kernel.rows, kernel.width])
    with thread.blocks(thread.divide_up(lines, THREADS)):
        line = thread.affine([(thread.block, THREADS), (thread.index, 1)])
        with thread.when(thread.compare("slt", line, lines)):
            emit_lines(thread, kernel, pointers, *thread.divide(line, kernel.width), 1)


def emit_put(thread: Thread, kernel: Put, pointers: list[str]) -> None:
    """Each thread takes one element, so all values for a row have to be equal."""
    grid = [kernel.updates, *kernel.copy.shape]
    elements = thread.product(grid)
    with thread.blocks(thread.divide_up(elements, THREADS)):
        flat = thread.affine([(thread.block, THREADS), (thread.index, 1)])
        with thread.when(thread.compare("slt", flat, elements)):
            number, *indices = thread.unflatten(flat, grid)
            row = row_to_put(thread, kernel, pointers[2], number)
            emitter = row_copier(thread, kernel, pointers, number, row)
            emitter.store(Point(dict(enumerate(indices))), list(kernel.copy.body.stores))


def emit_hash(thread: Thread, kernel: Hash, pointers: list[str]) -> None:
    with thread.blocks(thread.divide_up(kernel.keys, THREADS)):
        number = thread.affine([(thread.block, THREADS), (thread.index, 1)])
        with thread.when(thread.compare("slt", number, kernel.keys)):
            emit_insertion(thread, kernel, pointers, number, has_rivals=True)


def _lanes(kernel: ScatterAdd) -> int:
    return _LANES if kernel.width > WARP else 1


def _bands(kernel: ScatterAdd) -> int:
    return ceil_div(kernel.width, WARP * _lanes(kernel))


def scatters_in_order(kernel: ScatterAdd) -> bool:
    """Tell whether each row can afford to scan every index. If not, the table must be zeroed."""
    return kernel.rows * _bands(kernel) * ceil_div(kernel.updates, WARP) <= _MOST_SCANS


def scatter_blocks(kernel: ScatterAdd) -> int:
    if scatters_in_order(kernel):
        return kernel.rows * _bands(kernel)
    return ceil_div(kernel.updates * kernel.width, THREADS)


def emit_scatter_add(
    thread: Thread, kernel: ScatterAdd, likely: ScatterAdd, pointers: list[str]
) -> None:
    if scatters_in_order(likely):
        bands = thread.divide_up(kernel.width, WARP * _lanes(likely))
        with thread.blocks(thread.product([kernel.rows, bands])):
            _gather_rows(thread, kernel, likely, bands, *pointers)
    else:
        elements = thread.product([kernel.updates, kernel.width])
        with thread.blocks(thread.divide_up(elements, THREADS)):
            _add_atomically(thread, kernel, *pointers)


def _row_of(thread: Thread, kernel: ScatterAdd, indices: str, number: Index) -> str:
    dtype = kernel.index_dtype
    index = thread.load(thread.advance(indices, dtype, number), dtype, 1)
    return thread.lane(clamped_row(thread, index, kernel.rows).vector)


def _gather_rows(
    thread: Thread, kernel: ScatterAdd, likely: ScatterAdd, bands: Index, *pointers: str
) -> None:
    """A block owns a band of one row, and its warps share the indices, so the order is fixed."""
    rows, width, count, dtype, _ = kernel
    lanes, (table, updates, indices) = _lanes(likely), pointers
    row, band = thread.unflatten(thread.block, [rows, bands])
    warp, member = thread.divide(thread.index, WARP)
    starts = [thread.affine([(band, WARP * lanes), (member, 1)], i * WARP) for i in range(lanes)]
    highest = thread.affine([(bands, lanes * WARP)], -1)
    columns = [thread.clamp(start, thread.minus(width, 1), highest) for start in starts]
    total = thread.register(constant(0, dtype, lanes))
    scans = min(_SCANS_AT_ONCE, ceil_div(likely.updates, THREADS))
    with thread.loop(0, count, scans * THREADS) as first:
        matches = []
        for scan in range(scans):
            number = thread.affine([(first, 1), (thread.index, 1)], scan * THREADS)
            number, exists = thread.clamp(number, thread.minus(count, 1), count)
            same = thread.compare("eq", _row_of(thread, kernel, indices, number), row)
            matches.append(thread.both(exists, same) or same)
        for scan, match in enumerate(matches):
            waiting = thread.register(thread.from_scalar(thread.ballot(match), "u4"))
            with thread.forever() as done:
                bits = Lanes(thread, waiting.get())
                thread.leave_if(thread.lane(bits.equals(0).vector), done)
                waiting.set((bits & (bits - 1)).vector)
                lowest = ((bits - 1) & (bits ^ -1)).intrinsic("ctpop")
                moves = [
                    (first, 1),
                    (warp, WARP),
                    (thread.lane(elementwise.cast(lowest, "i8").vector), 1),
                ]
                number = thread.affine(moves, scan * THREADS)
                places = [thread.affine([(number, width), (at, 1)]) for at, _ in columns]
                values = [
                    thread.load(thread.advance(updates, dtype, at), dtype, 1) for at in places
                ]
                total.set(thread.fold("add", [total.get(), thread.join(values)]))
    result = thread.combine("add", total.get(), WARP, THREADS // WARP)
    for lane, (column, exists) in enumerate(columns):
        with thread.when(thread.both(thread.compare("eq", warp, 0), exists)):
            into = thread.advance(table, dtype, thread.affine([(row, width), (column, 1)]))
            thread.store(into, thread.shuffle(result, None, [lane]))


def _add_atomically(
    thread: Thread, kernel: ScatterAdd, table: str, updates: str, indices: str
) -> None:
    _, width, count, dtype, _ = kernel
    flat = thread.affine([(thread.block, THREADS), (thread.index, 1)])
    with thread.when(thread.compare("slt", flat, thread.product([count, width]))):
        number, column = thread.divide(flat, width)
        place = thread.affine([(_row_of(thread, kernel, indices, number), width), (column, 1)])
        value = thread.lane(thread.load(thread.advance(updates, dtype, flat), dtype, 1))
        into, op = thread.advance(table, dtype, place), "fadd" if dtype[0] == "f" else "add"
        thread.let(f"atomicrmw {op} ptr {into}, {element_type(dtype)} {value} monotonic")
