"""Factorisations and Fourier transforms. All but small matrices go to NumPy or CuPy."""

from __future__ import annotations

import contextlib
import importlib
import math
from typing import Any, ClassVar

import numpy as np

from staticgraph.core.routine import library
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.arguments import as_alike, as_float, require, widened
from staticgraph.functions.array.joining import separate, stack
from staticgraph.ir import Array, Kind, Op, Saves, Shape, Spec, Value, operation, ops
from staticgraph.ir.routines import Irregular, call
from staticgraph.ir.sizes import typical
from staticgraph.support import unpatched
from staticgraph.support.arrays import array_module

__all__ = ["batch_det", "batch_inv", "cholesky", "det", "fft", "ifft", "inv"]


_LARGEST = 16  # Past this many rows, LAPACK makes up for the call to Python.


class MatrixFunction(Irregular):
    """The routine of `numpy.linalg` that has the operation's name, over the last two axes."""

    kind = Kind.OPAQUE
    saves = Saves.BOTH
    routine: ClassVar[str]

    def work(self, size: int) -> Shape:
        """Return the shape of the memory that the routine needs for one matrix."""
        raise NotImplementedError

    def by_routines(self, a: Any) -> Value | None:
        size, count = a.shape[-1], math.prod(a.shape[:-2])
        if typical(size) > _LARGEST:
            return None
        stack, spec = widened(ops.reshape(a, (count, size, size))), self.infer(a)
        result = (count, *spec.shape[a.ndim - 2 :]), stack.dtype
        work = (count, *self.work(size)), np.float64
        routine = library(f"linalg.{self.routine}", "r", 4)
        y, _ = call(routine, [stack], result, work, may_fail=True)
        return ops.cast(y, a.dtype)

    def infer(self, a: Any) -> Spec:
        return Spec(a.shape, a.dtype)

    def reference(self, a: Any) -> Array:
        xp = array_module(a)
        wide = a.astype(np.promote_types(a.dtype, np.float32), copy=False)
        routine = getattr(unpatched if xp is np else xp.linalg, self.name)
        with _raising_as_numpy_does(xp):
            return xp.asarray(routine(wide), a.dtype)


def _raising_as_numpy_does(xp: Any) -> contextlib.AbstractContextManager[Any]:
    """Unless asked, CuPy returns whatever a failed factorization left behind."""
    if xp is np:
        return contextlib.nullcontext()
    return importlib.import_module("cupyx").errstate(linalg="raise")


def _transposed(a: Value) -> Value:
    return ops.transpose(a, (*range(len(a.shape) - 2), -1, -2))


@operation
class Inv(MatrixFunction):
    routine = "inverse"

    def work(self, size: int) -> Shape:
        return 2, size, 2 * size

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any) -> Value:
        return -ops.matmul(ops.matmul(y, gy, transa=True), y, transb=True)


@operation
class Det(MatrixFunction):
    routine = "determinant"

    def work(self, size: int) -> Shape:
        return 2, size, size

    def infer(self, a: Any) -> Spec:
        return Spec(a.shape[:-2], a.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any) -> Value:
        return ops.reshape(gy * y, (*y.shape, 1, 1)) * _transposed(Inv()(a))


@operation
class Cholesky(MatrixFunction):
    routine = "cholesky"

    def work(self, size: int) -> Shape:
        return size, size

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any) -> Value:
        # Murray, "Differentiation of the Cholesky decomposition" (2016), for symmetric input.
        product = ops.matmul(y, gy, transa=True)
        below = ops.less_equal(ops.iota(y, -1), ops.iota(y, -2))
        symmetric = ops.where(below, product, _transposed(product)) * 0.5
        inverse = Inv()(y)
        return ops.matmul(ops.matmul(inverse, symmetric, transa=True), inverse)


def _as_square(function: str, a: VariableLike, rank: int) -> Variable:
    a = as_float(function, a)
    shape = "(n, n)" if rank == 2 else "(batch, n, n)"
    square = a.ndim == rank and a.shape[-1] == a.shape[-2]
    require(square, f"{function} takes square matrices.", f"give the shape {shape}.", a=a)
    return a


def inv(a: VariableLike) -> Variable:
    """Return the inverse of a matrix. A singular one raises `numpy.linalg.LinAlgError`."""
    return Inv()(_as_square("inv", a, 2))


def batch_inv(a: VariableLike) -> Variable:
    """Return the inverse of each matrix in a batch."""
    return Inv()(_as_square("batch_inv", a, 3))


def det(a: VariableLike) -> Variable:
    """Return the determinant of a matrix. The gradient needs one that is not singular."""
    return Det()(_as_square("det", a, 2))


def batch_det(a: VariableLike) -> Variable:
    """Return the determinant of each matrix in a batch."""
    return Det()(_as_square("batch_det", a, 3))


def cholesky(a: VariableLike) -> Variable:
    """Return the lower triangular `L` with `L @ L.T == a`, for a positive definite matrix."""
    return Cholesky()(_as_square("cholesky", a, 2))


@operation
class Fourier(Op):
    """The unscaled transform of the last axis. Axis 0 holds the real and imaginary parts."""

    inverse: bool
    kind = Kind.OPAQUE
    may_fail = False
    saves = Saves.NOTHING

    def infer(self, parts: Any) -> Spec:
        return Spec(parts.shape, parts.dtype)

    def reference(self, parts: Any) -> Array:
        xp, z = array_module(parts), parts[0] + 1j * parts[1]
        z = xp.fft.ifft(z, norm="forward") if self.inverse else xp.fft.fft(z)
        return xp.stack([z.real, z.imag]).astype(parts.dtype, copy=False)

    def vjp(self, wrt: int, gy: Any, y: Any, parts: Any) -> Value:
        return Fourier(not self.inverse)(gy)


def _as_parts(function: str, x: tuple[VariableLike, VariableLike]) -> Variable:
    real, imaginary = x
    real, imaginary = as_alike(function, real=real, imaginary=imaginary)
    summary = f"{function} transforms the last axis."
    require(real.ndim > 0 and real.shape[-1] > 0, summary, "give it elements.", real=real)
    return stack([real, imaginary])


def fft(x: tuple[VariableLike, VariableLike]) -> tuple[Variable, ...]:
    """Return the Fourier transform along the last axis. Complex values are (real, imaginary)."""
    return separate(Fourier(inverse=False)(_as_parts("fft", x)))


def ifft(x: tuple[VariableLike, VariableLike]) -> tuple[Variable, ...]:
    """Return the inverse of `fft`."""
    parts = _as_parts("ifft", x)
    return separate(Fourier(inverse=True)(parts) / parts.shape[-1])
