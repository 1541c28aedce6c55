"""Ways to fill a new parameter. Random ones draw from `numpy.random`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.ir.spec import Array, Shape, array_module


class Initializer:
    """Fills an array in place. If `dtype` is set, parameters are made with it."""

    def __init__(self, dtype: Any = None) -> None:
        self.dtype = dtype

    def __call__(self, array: Array) -> None:
        raise NotImplementedError


class Constant(Initializer):
    """A scalar, or an array that is broadcast to the parameter."""

    def __init__(self, fill_value: Any, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.fill_value = fill_value

    def __call__(self, array: Array) -> None:
        array[...] = array_module(array).asarray(self.fill_value)


class Zero(Constant):
    def __init__(self, dtype: Any = None) -> None:
        super().__init__(0.0, dtype)


class One(Constant):
    def __init__(self, dtype: Any = None) -> None:
        super().__init__(1.0, dtype)


class _Random(Initializer):
    def __init__(self, scale: float = 1.0, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(dtype)
        self.scale = scale
        self.rng = rng

    def _fill_normal(self, array: Array, deviation: float) -> None:
        drawn = (self.rng or np.random).normal(0.0, deviation, array.shape)
        array[...] = array_module(array).asarray(drawn)

    def _fill_uniform(self, array: Array, bound: float) -> None:
        drawn = (self.rng or np.random).uniform(-bound, bound, array.shape)
        array[...] = array_module(array).asarray(drawn)


def get_fans(shape: Shape) -> tuple[int, int]:
    """Return how many inputs feed one output, and how many outputs one input feeds."""
    if len(shape) < 2:
        raise ValueError(f"this initializer needs a weight with two or more axes, not {shape}")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


class Normal(_Random):
    """Normal, with standard deviation `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None, *, rng: Any = None) -> None:
        super().__init__(scale, dtype, rng=rng)

    def __call__(self, array: Array) -> None:
        self._fill_normal(array, self.scale)


class LeCunNormal(_Random):
    """Normal, with variance `scale**2 / fan_in`. The default for weights."""

    def __call__(self, array: Array) -> None:
        self._fill_normal(array, self.scale * math.sqrt(1 / get_fans(array.shape)[0]))


def as_initializer(initializer: Any) -> Any:
    """Return a callable that fills an array: None means the default, a value means a constant."""
    if initializer is None:
        return LeCunNormal()
    if callable(initializer):
        return initializer
    if np.isscalar(initializer) or hasattr(initializer, "shape"):
        return Constant(initializer)
    raise TypeError(f"an initializer is a scalar, an array or a callable, not {initializer!r}")
