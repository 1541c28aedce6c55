"""Where CuPy's arithmetic on floats is not NumPy's. Its arrays are traced as it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir import elementwise, ops
from staticgraph.ir.spec import SCALAR_TYPES
from staticgraph.support.arrays import Array


def _as_arrays(*operands: Any) -> list[Array]:
    like = next(x for x in operands if type(x) not in SCALAR_TYPES)
    return [ops.full((), x, like) if type(x) in SCALAR_TYPES else x for x in operands]


def _floor_divide(a: Any, b: Any) -> Array:
    a, b = _as_arrays(a, b)
    wide = np.promote_types(a.dtype, "f")
    return ops.cast(ops.floor(elementwise.divide(ops.cast(a, wide), ops.cast(b, wide))), a.dtype)


def _remainder(a: Any, b: Any) -> Array:
    """It is `a - a // b * b`, whose value depends on whether the driver fuses the product."""
    raise TypeError("not recordable")


def clip(a: Array, low: Any, high: Any) -> Array:
    """A bound that is NaN is no bound."""
    a, low, high = _as_arrays(a, low, high)
    clipped = ops.where(ops.less(a, low), low, ops.where(ops.less(high, a), high, a))
    return ops.where(ops.less(high, low), high, clipped)


UFUNCS: dict[Any, Callable[..., Array]] = {np.floor_divide: _floor_divide, np.remainder: _remainder}
