"""The kernels that are neither map, reduce nor contract."""

from __future__ import annotations

from staticgraph_kernels import elementwise
from staticgraph_kernels.body import clamped_row
from staticgraph_kernels.cpu.frame import Frame, KernelText, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cumulative import emit_lines
from staticgraph_kernels.description import Cumulative, ScatterAdd, itemsize
from staticgraph_kernels.llvm import Index, module_text


def emit_check() -> KernelText:
    frame = Frame()
    flag = frame.let(f"load i8, ptr {frame.operand(0)}")
    frame.do(f"ret i32 {frame.let(f'zext i8 {flag} to i32')}")
    return KernelText(module_text(frame))


def emit_cumulative(kernel: Cumulative, cpu: Cpu) -> KernelText:
    """Threads share out the lines, in bands of neighbours."""
    lanes = min(4 * cpu.lanes(itemsize(kernel.carried_in)), kernel.width)
    whole, rest = divmod(kernel.width, lanes)
    grid = [kernel.rows, whole + bool(rest)]
    count = grid[0] * grid[1]
    parts = min(count, parts_for(4 * count * kernel.length, cpu))
    frame = Frame()
    pointers = [frame.operand(0), frame.operand(1)]
    with frame.loop(*frame.share(frame.part, parts, count)) as task:
        row, band = frame.unflatten(task, grid)
        with frame.when(frame.compare("slt", band, whole)):
            emit_lines(frame, kernel, pointers, row, frame.affine([(band, lanes)]), lanes)
        if rest:
            with frame.when(frame.compare("eq", band, whole)):
                emit_lines(frame, kernel, pointers, row, whole * lanes, rest)
    frame.finish()
    return KernelText(module_text(frame), parts)


def emit_scatter_add(kernel: ScatterAdd, cpu: Cpu) -> KernelText:
    """Each thread owns a band of rows, so that the order of additions is fixed."""
    rows, width, count, dtype, index_dtype = kernel
    lanes = min(cpu.lanes(itemsize(dtype)), width)
    parts = min(rows, parts_for((rows + 3 * count) * (width // lanes), cpu))
    frame = Frame()
    table, updates, indices = map(frame.operand, range(3))
    first, end = frame.share(frame.part, parts, rows)
    band = frame.advance(table, dtype, frame.affine([(first, width)]))
    band_bytes = frame.affine([(end, width * itemsize(dtype)), (first, -width * itemsize(dtype))])
    frame.call("void", "llvm.memset.p0.i64", f"ptr {band}", "i8 0", f"i64 {band_bytes}", "i1 0")

    with frame.loop(0, count) as number:
        index = frame.load(frame.advance(indices, index_dtype, number), index_dtype, 1)
        row = frame.lane(clamped_row(frame, index, rows).vector)

        def add(column: Index, lanes: int) -> None:
            into = frame.advance(table, dtype, frame.affine([(row, width), (column, 1)]))
            update = frame.advance(updates, dtype, frame.affine([(number, width), (column, 1)]))
            operands = [frame.load(pointer, dtype, lanes) for pointer in (into, update)]
            frame.store(into, elementwise.apply(frame, "add", dtype, operands))

        with (
            frame.when(frame.compare("sge", row, first)),
            frame.when(frame.compare("slt", row, end)),
        ):
            with frame.loop(0, width - width % lanes, lanes) as column:
                add(column, lanes)
            if width % lanes:
                add(width - width % lanes, width % lanes)
    frame.finish()
    return KernelText(module_text(frame), parts)
