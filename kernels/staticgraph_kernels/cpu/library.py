"""The kernels that are neither map, reduce nor contract."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from staticgraph_kernels import elementwise
from staticgraph_kernels.body import Point, clamped_row
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText, parts_for
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cumulative import emit_lines
from staticgraph_kernels.description import (
    Callback,
    Cumulative,
    Hash,
    Put,
    ScatterAdd,
    is_open,
    itemsize,
)
from staticgraph_kernels.llvm import Index, Vector, module_text
from staticgraph_kernels.rows import emit_insertion, row_copier, row_to_put
from staticgraph_kernels.tabulating import open_numbers


def emit_check() -> KernelText:
    frame = Frame()
    flag = frame.let(f"load i8, ptr {frame.operand(0)}")
    frame.do(f"ret i32 {frame.let(f'zext i8 {flag} to i32')}")
    return KernelText(module_text(frame))


def emit_callback(kernel: Callback) -> KernelText:
    """It has one part, so the caller's own thread runs it, and then finds any exception set."""
    frame = Frame()
    state = frame.call("i32", "PyGILState_Ensure")
    function = frame.let(f"inttoptr i64 {kernel.function} to ptr")
    bases = frame.call("ptr", "PyLong_FromVoidPtr", "ptr %bases")
    status = frame.variable("i32")
    frame.do(f"store i32 1, ptr {status}")
    with frame.when(frame.let(f"icmp ne ptr {bases}, null")):
        result = frame.call("ptr", "PyObject_CallOneArg", f"ptr {function}", f"ptr {bases}")
        with frame.when(frame.let(f"icmp ne ptr {result}, null")):
            frame.do(f"store i32 0, ptr {status}")
            frame.call("void", "Py_DecRef", f"ptr {result}")
        frame.call("void", "Py_DecRef", f"ptr {bases}")
    frame.call("void", "PyGILState_Release", f"i32 {state}")
    frame.do(f"ret i32 {frame.let(f'load i32, ptr {status}')}")
    return KernelText(module_text(frame))


def emit_cumulative(kernel: Cumulative, cpu: Cpu) -> KernelText:
    """Threads share out the lines, in bands of neighbours."""
    frame, lanes, width = Frame(), cpu.lanes(itemsize(kernel.carried_in)), kernel.width
    lanes = lanes if is_open(width) else min(4 * lanes, width)
    grid = [kernel.rows, frame.divide_up(width, lanes)]
    count: Any = frame.product(grid)
    parts: Index
    if open_numbers(kernel):
        most, parts = cpu.threads, PARTS
    else:
        most = parts = min(count, parts_for(4 * count * kernel.length, cpu))
    pointers = [frame.operand(0), frame.operand(1)]
    with frame.loop(*frame.share(frame.part, parts, count)) as task:
        row, band = frame.unflatten(task, grid)
        column = frame.product([band, lanes])
        if is_open(width):
            mask = frame.first_lanes(frame.minus(width, column), lanes)
            emit_lines(frame, kernel, pointers, row, column, lanes, mask)
        else:
            with frame.when(frame.compare("slt", band, width // lanes)):
                emit_lines(frame, kernel, pointers, row, column, lanes)
            if width % lanes:
                with frame.when(frame.compare("eq", band, width // lanes)):
                    emit_lines(frame, kernel, pointers, row, column, width % lanes)
    frame.finish()
    return KernelText(module_text(frame), most)


def emit_scatter_add(kernel: ScatterAdd, cpu: Cpu) -> KernelText:
    """Each thread owns a band of rows, so that the order of additions is fixed."""
    rows, width, count, dtype, index_dtype = kernel
    parts: Index
    lanes, frame = cpu.lanes(itemsize(dtype)), Frame()
    lanes = lanes if is_open(width) else min(lanes, width)
    if open_numbers(kernel):
        most, parts = cpu.threads, PARTS
    else:
        most = parts = min(rows, parts_for((rows + 3 * count) * (width // lanes), cpu))
    table, updates, indices = map(frame.operand, range(3))
    first, end = frame.share(frame.part, parts, rows)
    band = frame.advance(table, dtype, frame.affine([(first, width)]))
    band_bytes = frame.product([frame.minus(end, first), width, itemsize(dtype)])
    whole, rest = frame.divide(width, lanes)
    tail = frame.product([whole, lanes])
    frame.call("void", "llvm.memset.p0.i64", f"ptr {band}", "i8 0", f"i64 {band_bytes}", "i1 0")

    with frame.loop(0, count) as number:
        index = frame.load(frame.advance(indices, index_dtype, number), index_dtype, 1)
        row = frame.lane(clamped_row(frame, index, rows).vector)

        def add(column: Index, lanes: int, mask: Vector | None = None) -> None:
            into = frame.advance(table, dtype, frame.affine([(row, width), (column, 1)]))
            update = frame.advance(updates, dtype, frame.affine([(number, width), (column, 1)]))
            operands = [frame.load_where(mask, pointer, dtype, lanes) for pointer in (into, update)]
            frame.store_where(mask, into, elementwise.apply(frame, "add", dtype, operands))

        with (
            frame.when(frame.compare("sge", row, first)),
            frame.when(frame.compare("slt", row, end)),
        ):
            with frame.loop(0, tail, lanes) as column:
                add(column, lanes)
            if isinstance(rest, str):
                add(tail, lanes, frame.first_lanes(rest, lanes))
            elif rest:
                add(tail, rest)
    frame.finish()
    return KernelText(module_text(frame), most)


def put_cycles(kernel: Put, cpu: Cpu) -> Any:
    return kernel.updates * (4 + 3 * math.prod(kernel.copy.shape) // cpu.lanes(4))


def emit_put(kernel: Put, cpu: Cpu) -> KernelText:
    """Each thread owns a band of rows, so that the last value for a row stays."""
    frame, shape = Frame(), kernel.copy.shape
    lanes = cpu.lanes(max(itemsize(kernel.copy.body.terms[0].dtype), 4))
    parts: Index
    if open_numbers(kernel):
        most, parts = cpu.threads, PARTS
    else:
        most = parts = min(kernel.updates, parts_for(put_cycles(kernel, cpu), cpu))
    pointers = list(map(frame.operand, range(3)))
    first, end = frame.share(frame.part, parts, frame.product(kernel.rows))
    with frame.loop(0, kernel.updates) as number, contextlib.ExitStack() as nest:
        row = row_to_put(frame, kernel, pointers[2], number)
        is_mine = frame.both(frame.compare("sge", row, first), frame.compare("slt", row, end))
        nest.enter_context(frame.when(is_mine))
        emitter = row_copier(frame, kernel, pointers, number, row)
        indices = [nest.enter_context(frame.loop(0, size)) for size in shape[:-1]]
        point, stores = Point(dict(enumerate(indices))), list(kernel.copy.body.stores)
        if shape:
            emitter.along_vectors(point, shape[-1], lanes, lambda at: emitter.store(at, stores))
        else:
            emitter.store(point, stores)
    frame.finish()
    return KernelText(module_text(frame), most)


def emit_hash(kernel: Hash) -> KernelText:
    frame = Frame()
    pointers = [frame.operand(0), frame.operand(1)]
    with frame.loop(0, kernel.keys) as number:
        emit_insertion(frame, kernel, pointers, number, has_rivals=False)
    frame.finish()
    return KernelText(module_text(frame))
