"""Turns a schedule's steps into a GPU's: with tiles, split sums, and cuBLAS for the largest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from staticgraph.compiler.schedule.library_steps import fill_step
from staticgraph.compiler.schedule.steps import (
    Buffer,
    Layout,
    ReferenceCall,
    Step,
    contiguous_strides,
    summarize,
)
from staticgraph.ir.reductions import Cumprod, Cumsum
from staticgraph.ir.spec import Spec
from staticgraph_kernels import normalize
from staticgraph_kernels.cuda.blas import Gemm, Matrix, as_matrix, precision_for
from staticgraph_kernels.cuda.launch import assumed
from staticgraph_kernels.cuda.library import scatters_in_order
from staticgraph_kernels.cuda.thread import Gpu
from staticgraph_kernels.cuda.tiling import Matrices, Side, Tile, as_matrices, choose_tile
from staticgraph_kernels.description import (
    Access,
    Body,
    Contract,
    Cumulative,
    ScatterAdd,
    Store,
    Term,
    ceil_div,
    itemsize,
    typical,
)
from staticgraph_kernels.tabulating import open_numbers

_LONGEST_LINE = 512
_NARROW_RUN = 8  # Tensor cores are fastest on lines that start at multiples of 16 bytes.


class Task(NamedTuple):
    """A step, whose work may also be a `Gemm`."""

    step: Step
    tile: Tile | None = None
    waves: Sequence[list[Task]] = ()
    """Of one pass, if it is a loop."""

    def __str__(self) -> str:
        if self.tile is None:
            return str(self.step)
        splits = f", {self.tile.splits} splits" * (self.tile.splits > 1)
        return f"{self.step} in {self.tile.rows}x{self.tile.columns}x{self.tile.depth}{splits}"


def tasks_for(step: Step, gpu: Gpu, tf32: bool, is_in_loop: bool = False) -> Iterator[Task]:
    """In a loop, addresses move and Python does not run, so only our own kernels will do."""
    kernel = step.work
    if isinstance(kernel, ScatterAdd) and not scatters_in_order(assumed(kernel)):
        table, start = step.operands[0]
        rows = Layout(table, (kernel.rows * kernel.width,), (1,), start // itemsize(kernel.dtype))
        yield Task(fill_step(rows, 0))
    if isinstance(kernel, Cumulative) and _has_few_long_lines(kernel) and not is_in_loop:
        yield Task(_by_reference(step))
    elif not isinstance(kernel, Contract):
        yield Task(step)
    elif not is_in_loop and (precision := precision_for(assumed(kernel), gpu, tf32)):
        yield from map(Task, _through_blas(step, precision))
    else:
        yield from tiled(step, choose_tile(assumed(kernel), gpu))


def _has_few_long_lines(kernel: Cumulative) -> bool:
    return typical(kernel.length) > max(_LONGEST_LINE, typical(kernel.rows * kernel.width))


def _by_reference(step: Step) -> Step:
    """The kernel gives each line one thread. CuPy shares a few long ones among many."""
    kernel = step.work
    shape, size = (kernel.rows, kernel.length, kernel.width), itemsize(kernel.dtype)
    result, source = (
        Layout(buffer, shape, contiguous_strides(shape), start // size)
        for buffer, start in step.operands
    )
    op = Cumsum(1) if kernel.op == "add" else Cumprod(1)
    work = ReferenceCall(op, (source,), result)
    return step._replace(work=work, summary=f"{step.summary} by its reference")


def _scratch(shape: tuple[int, ...], dtype: str, name: str) -> Buffer:
    return Buffer(Spec(shape, np.dtype(dtype)), name=name)


def _with_product(body: Body, source: list[Term]) -> Body:
    """Return an epilogue that takes its product from the last of some terms."""
    shift = len(source)
    terms = [
        Term("cast", term.dtype, (shift - 1,))
        if term.op == "product"
        else term._replace(args=tuple(arg + shift for arg in term.args))
        for term in body.terms
    ]
    return Body((*source, *terms), tuple(Store(at, term + shift) for at, term in body.stores))


def tiled(step: Step, tile: Tile) -> Iterator[Task]:
    """Split-K: blocks leave partial sums, and a reduction adds them in a fixed order."""
    if tile.splits == 1:
        yield Task(step, tile)
        return
    kernel, number, dtype = step.work, len(step.operands), as_matrices(assumed(step.work)).dtype
    shape = (tile.splits, *kernel.shape)
    sums, strides = _scratch(shape, dtype, "sums"), contiguous_strides(shape)
    operands = (*step.operands, (sums, 0))
    partial = Body((Term("product", dtype),), (Store(Access(number, dtype, strides[1:]), 0),))
    pieces = kernel._replace(body=partial)
    yield Task(Step(pieces, operands, (sums,), summarize(pieces), step.site), tile)
    load = Term("load", dtype, access=Access(number, dtype, strides))
    epilogue = kernel.body.with_accesses(lambda at: at._replace(strides=(0, *at.strides)))
    body = _with_product(epilogue, [load, Term("reduce", dtype, (0,), detail="add")])
    total = normalize.loops(shape, (0,), body)
    yield Task(Step(total, operands, step.results, summarize(total), step.site))


def _through_blas(step: Step, precision: str) -> Iterator[Step]:
    """cuBLAS is recorded with fixed addresses, so it works in the arena alone."""
    kernel, matrices = step.work, as_matrices(assumed(step.work))
    rows, columns, dtype = matrices.rows, matrices.columns, matrices.dtype
    groups = matrices.batch_axes, rows.axes, columns.axes
    batch, n, m = (math.prod([kernel.shape[axis] for axis in axes]) for axes in groups)
    product = _scratch((batch, n, m), dtype, "product")
    operands, layouts = [(product, 0)], []
    # A result in C order is its own transpose in column-major.
    for side, access in (columns, kernel.b), (rows, kernel.a):
        buffer, offset = step.operands[access.operand]
        must_copy = precision == "bfloat16" or buffer.argument is not None or open_numbers(kernel)
        layout = None if must_copy else as_matrix(matrices, side, side is columns)
        if layout is None:
            copy, layout = _packed(step, matrices, side, access, precision == "bfloat16")
            operands.append(copy.operands[1])
            yield copy
        else:
            operands.append((buffer, offset + access.offset * itemsize(dtype)))
        layouts.append(layout)
    gemm = Gemm(batch, m, n, math.prod(kernel.depth), layouts[0], layouts[1], precision)
    head = summarize(kernel._replace(body=Body((), ())))
    yield Step(gemm, tuple(operands), (product,), f"{head} by cuBLAS in {precision}", step.site)

    axes = [axis for group in groups for axis in group]
    on_axis = dict(zip(axes, contiguous_strides(tuple(kernel.shape[i] for i in axes)), strict=True))
    access = Access(len(step.operands), dtype, tuple(on_axis[axis] for axis in sorted(axes)))
    body = _with_product(kernel.body, [Term("load", dtype, access=access)])
    epilogue = normalize.loops(kernel.shape, (), body)
    yield Step(
        epilogue, (*step.operands, (product, 0)), step.results, summarize(epilogue), step.site
    )


def _packed(
    step: Step, matrices: Matrices, side: Side, access: Access, narrows: bool
) -> tuple[Step, Matrix]:
    """Copy an operand into dense matrices. Of rounded values, bfloat16 is the upper half."""
    kernel = step.work
    grid = kernel.shape + kernel.depth
    pair = side.axes, range(len(kernel.shape), len(grid))
    outer, inner = pair if side.along_depth else pair[::-1]
    batch, lines, line = (
        tuple(grid[axis] for axis in axes) for axes in (matrices.batch_axes, outer, inner)
    )
    run, dtype = (_NARROW_RUN, "u2") if narrows else (1, access.dtype)
    pitch = ceil_div(math.prod(line), run) * run if narrows else math.prod(line)
    strides = contiguous_strides((*batch, *lines, pitch))[:-1] + contiguous_strides(line)
    axes = (*matrices.batch_axes, *outer, *inner)
    source = access._replace(operand=0, strides=tuple(access.strides[axis] for axis in axes))
    terms = [
        Term("load", access.dtype, access=source),
        *[Term("upper_half", dtype, (0,))] * narrows,
    ]
    body = Body(tuple(terms), (Store(Access(1, dtype, strides), len(terms) - 1),))
    packed = _scratch((*batch, *lines, pitch), dtype, "packed")
    operands = (step.operands[access.operand], (packed, 0))
    work = normalize.loops((*batch, *lines, *line), (), body)
    transposed = side.along_depth == (side is matrices.columns)
    layout = Matrix(transposed, pitch, math.prod(lines) * pitch)
    return Step(work, operands, (packed,), "copy", step.site), layout
