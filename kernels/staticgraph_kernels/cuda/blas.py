"""Large plain contractions, in the terms that cuBLAS takes."""

from __future__ import annotations

from typing import NamedTuple

from staticgraph_kernels.cuda.tiling import Matrices, Side
from staticgraph_kernels.description import Contract

_FEWEST_PRODUCTS = 1 << 30
_NARROWEST = 128
_LARGEST_INT = 2**31 - 1


class Matrix(NamedTuple):
    """A batch of column-major matrices."""

    transposed: bool
    pitch: int
    batch_stride: int


class Gemm(NamedTuple):
    """Operands: c[batch, n, m] in C order, a and b, where c = a[m, k] @ b[k, n] in column-major."""

    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    dtype: str
    tf32: bool


class GemmCall(NamedTuple):
    gemm: Gemm
    addresses: tuple[int, ...]


def suits_blas(kernel: Contract, matrices: Matrices, tf32: bool) -> bool:
    """Tell whether a product is so large that a fused epilogue saves less than cuBLAS gains."""
    rows, columns = matrices.rows, matrices.columns
    sizes = rows.extent, columns.extent, matrices.depth
    products = matrices.batch * sizes[0] * sizes[1] * sizes[2]
    return (
        kernel.a.dtype != "f2"
        and len(rows.axes) == len(columns.axes) == len(kernel.depth) == 1
        and len(matrices.batch_axes) <= 1
        and _NARROWEST >> tf32 <= min(sizes) <= max(*sizes, matrices.batch) <= _LARGEST_INT
        and products >= _FEWEST_PRODUCTS >> 3 * tf32
    )


def as_matrix(matrices: Matrices, side: Side, first: bool) -> Matrix | None:
    """Describe an operand as it lies, if cuBLAS can read it so. `first`: as its `a`."""
    strides = side.access.strides
    own, deep = strides[side.axes[0]], strides[-1]
    pitch, length = (own, matrices.depth) if side.along_depth else (deep, side.extent)
    batch_stride = sum(strides[axis] for axis in matrices.batch_axes)
    dense = (deep if side.along_depth else own) == 1
    if not dense or not length <= pitch <= _LARGEST_INT or batch_stride < 0:
        return None
    return Matrix(side.along_depth == first, pitch, batch_stride)
