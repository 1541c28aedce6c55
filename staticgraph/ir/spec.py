"""What is known about a value without computing it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support.arrays import Shape

Value: TypeAlias = Any
"""Whatever `bind` takes: an array, a Variable, a graph node or a Python scalar."""

BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)
SCALAR_TYPES = (float, int, bool, TracedSize)


class Spec(NamedTuple):
    """A shape and a dtype. Arrays, Variables and nodes can stand wherever one is read."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return describe(self)


def describe(value: Value) -> str:
    """Return a value's type as messages and schedules print it, such as `f32[64,10]`."""
    if type(value) in SCALAR_TYPES:
        return repr(value)
    dtype = value.dtype
    name = f"{dtype.kind}{dtype.itemsize * 8}" if dtype.kind in "fiu" else dtype.name
    return f"{name}[{','.join(map(str, value.shape))}]"
