"""bfloat16 is no dtype here: its values are the float32 values whose lower 16 bits are zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.support.arrays import Array, array_module

_SIGN, _EXPONENT, _QUIET_NAN = 0x80000000, 0x7F800000, 0x7FC00000


def rounded(x: Array) -> Array:
    """Round float32 to nearest, ties to even. Subnormals become zero, as on processors."""
    xp = array_module(x)
    bits: Any = xp.atleast_1d(x).view(np.uint32)
    nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) & 0xFFFF0000
    nearest = xp.where(bits & _EXPONENT, nearest, bits & _SIGN)
    return xp.where(x != x, np.uint32(_QUIET_NAN), nearest).view(np.float32).reshape(x.shape)


def at_precision(x: Array, precision: str) -> Array:
    """Return an operand as a product of this precision sees it."""
    return rounded(x) if precision == "bfloat16" else x
