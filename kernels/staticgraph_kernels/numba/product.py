"""The inner part of every contraction. It is compiled once for a dtype, and kernels call it."""

from __future__ import annotations

from typing import Any

from numpy import float32

ROWS, COLUMNS, DEPTH = 96, 96, 256
"""The most that one call takes."""


def add_product(
    a: Any, rows: Any, a_depths: Any, b: Any, start: int, step: int, b_depths: Any,
    height: int, width: int, depth: int, left: Any, right: Any, totals: Any,
) -> None:  # fmt: skip
    """Add to `totals[i * COLUMNS + j]` the sum over `k` of these products:

        a[rows[i] + a_depths[k]] * b[start + j * step + b_depths[k]]

    Both are first copied so that `k` runs along memory, and to whole tiles of four by four.
    """
    for i in range((height + 3) // 4 * 4):
        row = rows[min(i, height - 1)]
        for k in range(depth):
            left[i * DEPTH + k] = a[row + a_depths[k]]
    for j in range((width + 3) // 4 * 4):
        column = start + min(j, width - 1) * step
        for k in range(depth):
            right[j * DEPTH + k] = b[column + b_depths[k]]
    zero = float32(0)  # numba widens it if the operands are wider.
    for j in range(0, width, 4):
        for i in range(0, height, 4):
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = zero
            s20 = s21 = s22 = s23 = s30 = s31 = s32 = s33 = zero
            for k in range(depth):
                p, q = i * DEPTH + k, j * DEPTH + k
                a0, a1, a2, a3 = left[p], left[p + DEPTH], left[p + 2 * DEPTH], left[p + 3 * DEPTH]
                b0, b1 = right[q], right[q + DEPTH]
                b2, b3 = right[q + 2 * DEPTH], right[q + 3 * DEPTH]
                s00, s01, s02, s03 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2, s03 + a0 * b3
                s10, s11, s12, s13 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2, s13 + a1 * b3
                s20, s21, s22, s23 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2, s23 + a2 * b3
                s30, s31, s32, s33 = s30 + a3 * b0, s31 + a3 * b1, s32 + a3 * b2, s33 + a3 * b3
            _add_four(totals, i * COLUMNS + j, s00, s01, s02, s03)
            _add_four(totals, (i + 1) * COLUMNS + j, s10, s11, s12, s13)
            _add_four(totals, (i + 2) * COLUMNS + j, s20, s21, s22, s23)
            _add_four(totals, (i + 3) * COLUMNS + j, s30, s31, s32, s33)


def _add_four(totals: Any, at: int, a: Any, b: Any, c: Any, d: Any) -> None:
    totals[at] += a
    totals[at + 1] += b
    totals[at + 2] += c
    totals[at + 3] += d
