"""The loop of a running sum or product, which every backend shares."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph_kernels import elementwise
from staticgraph_kernels.description import Cumulative
from staticgraph_kernels.llvm import Function, Index, Vector, constant, memory_dtype, vector_type


def emit_lines(
    f: Function,
    kernel: Cumulative,
    pointers: Sequence[str],
    row: Index,
    column: Index,
    lanes: int,
    mask: Vector | None = None,
) -> None:
    """Run along `lanes` neighbouring lines."""
    stored, carried = memory_dtype(kernel.dtype), kernel.carried_in
    total = f.variable(type_ := vector_type(carried, lanes))
    start = -0.0 if kernel.op == "add" else 1  # Only -0 leaves both zeros as they are.
    f.do(f"store {constant(start, carried, lanes)}, ptr {total}")
    with f.loop(0, kernel.length) as step:
        place = f.affine([(f.affine([(row, kernel.length)], step), kernel.width)], column)
        result, source = (f.advance(pointer, stored, place) for pointer in pointers)
        element = elementwise.apply(f, "cast", carried, [f.load_where(mask, source, stored, lanes)])
        so_far = Vector(f.let(f"load {type_}, ptr {total}"), carried, lanes)
        value = elementwise.apply(f, kernel.op, carried, [so_far, element])
        f.do(f"store {value}, ptr {total}")
        f.store_where(mask, result, elementwise.apply(f, "cast", stored, [value]))
