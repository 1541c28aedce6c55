"""Factorisations of small matrices, in float64 as NumPy's are.

Whether a matrix is singular hangs on rounding. So those that fail do so well before LAPACK would,
and leave the verdict to it.
"""

from __future__ import annotations

import math

from numpy import ndarray

_CANCELLED = 1e-13


def _eliminate(a: ndarray, work: ndarray) -> tuple[float, bool]:
    """Make `work[0]` the triangle that row operations leave of `a`, with those on the identity
    beside it. Return the sign of the row swaps, and whether a pivot is lost in rounding.

    `work[1]` adds up the magnitudes that went into each entry.
    """
    size, rows, sums = len(a), work[0], work[1]
    width, sign, is_doubtful = rows.shape[1], 1.0, False
    for i in range(size):
        for j in range(width):
            rows[i, j] = a[i, j] if j < size else j - size == i
            sums[i, j] = abs(rows[i, j])
    for k in range(size):
        best = k
        for i in range(k + 1, size):
            if abs(rows[i, k]) > abs(rows[best, k]) or rows[i, k] != rows[i, k]:
                best = i
        if best != k:
            sign = -sign
            for j in range(k, width):
                rows[k, j], rows[best, j] = rows[best, j], rows[k, j]
                sums[k, j], sums[best, j] = sums[best, j], sums[k, j]
        is_doubtful |= not abs(rows[k, k]) > _CANCELLED * sums[k, k]
        for i in range(k + 1, size if rows[k, k] != 0 else 0):
            factor = rows[i, k] / rows[k, k]
            for j in range(k + 1, width):
                rows[i, j] -= factor * rows[k, j]
                sums[i, j] += abs(factor) * sums[k, j]
    return sign, is_doubtful


def determinant(a: ndarray, result: ndarray, work: ndarray) -> None:
    for n in range(len(a)):
        # The exponent is kept apart, since a part of the product may overflow where all does not.
        sign, logarithm = _eliminate(a[n], work[n])[0], 0.0
        for k in range(a.shape[1]):
            pivot = work[n, 0, k, k]
            sign, logarithm = -sign if pivot < 0 else sign, logarithm + math.log(abs(pivot))
        if not logarithm < math.inf:  # Where infinities give NaN hangs on the order of the steps.
            raise ArithmeticError("a matrix is not finite")
        result[n] = sign * math.exp(logarithm) + 0.0


def inverse(a: ndarray, result: ndarray, work: ndarray) -> None:
    size = a.shape[1]
    for n in range(len(a)):
        if _eliminate(a[n], work[n])[1]:
            raise ArithmeticError("a matrix may be singular")
        rows = work[n, 0]
        for i in range(size - 1, -1, -1):
            for j in range(size, 2 * size):
                total = rows[i, j]
                for k in range(i + 1, size):
                    total -= rows[i, k] * rows[k, j]
                result[n, i, j - size] = rows[i, j] = total / rows[i, i]


def cholesky(a: ndarray, result: ndarray, work: ndarray) -> None:
    for n in range(len(a)):
        lower = work[n]
        for i in range(a.shape[1]):
            for j in range(i + 1):
                rest = a[n, i, j] + 0.0
                for k in range(j):
                    rest -= lower[i, k] * lower[j, k]
                if i == j and not rest > _CANCELLED * abs(a[n, i, i]):
                    raise ArithmeticError("a matrix may not be positive definite")
                lower[i, j] = math.sqrt(rest) if i == j else rest / lower[j, j]
                result[n, i, j] = lower[i, j]
