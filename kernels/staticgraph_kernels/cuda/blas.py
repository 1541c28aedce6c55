"""Large contractions, in the terms that cuBLAS takes."""

from __future__ import annotations

from typing import Any, NamedTuple

from staticgraph_kernels.cuda.thread import Gpu
from staticgraph_kernels.cuda.tiling import Matrices, Side, as_matrices
from staticgraph_kernels.description import Contract

_FEWEST_PRODUCTS = 1 << 30
_NARROWEST = 128
_MOST_UNFOLDED = 1 << 27
_LARGEST_INT = 2**31 - 1


class Matrix(NamedTuple):
    """A batch of column-major matrices."""

    transposed: bool
    pitch: Any
    batch_stride: Any


class Gemm(NamedTuple):
    """Operands: c[batch, n, m] in C order, a and b, where c = a[m, k] @ b[k, n] in column-major."""

    batch: Any
    m: Any
    n: Any
    k: Any
    a: Matrix
    b: Matrix
    precision: str
    """One of "float64", "float32", "tf32" or "bfloat16". The last takes operands of 16 bits."""


class GemmCall(NamedTuple):
    gemm: Gemm
    addresses: tuple[int, ...]


def precision_for(kernel: Contract, gpu: Gpu, tf32: bool) -> str | None:
    """Return how cuBLAS is to multiply, or None if a fused epilogue saves more than it gains."""
    matrices = as_matrices(kernel)
    precision = "float64" if matrices.dtype == "f8" else "tf32" if tf32 else "float32"
    if kernel.precision == "bfloat16" and gpu.multiplies_bfloat16:
        precision = "bfloat16"
    rows, columns, is_fast = matrices.rows, matrices.columns, precision in ("tf32", "bfloat16")
    sizes = rows.extent, columns.extent, matrices.depth
    is_large = (
        _NARROWEST >> is_fast <= min(sizes) <= max(*sizes, matrices.batch) <= _LARGEST_INT
        and matrices.batch * sizes[0] * sizes[1] * sizes[2] >= _FEWEST_PRODUCTS >> 3 * is_fast
    )
    is_plain = len(rows.axes) == len(columns.axes) == len(kernel.depth) == 1
    is_plain &= len(matrices.batch_axes) <= 1
    # Narrowing copies the operands anyway, so it may as well unfold a convolution's windows.
    unfolded = matrices.batch * (rows.extent + columns.extent) * matrices.depth
    can_copy = precision == "bfloat16" and unfolded <= _MOST_UNFOLDED
    return precision if kernel.a.dtype != "f2" and is_large and (is_plain or can_copy) else None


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
