"""Helpers that Chainer never documented and that libraries call anyway."""

from __future__ import annotations

import collections.abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions import average_pooling_2d, relu
from staticgraph.support.arrays import Shape, loaded_cupy
from staticgraph.support.configuration import config

collections_abc = collections.abc


class _FunctionClass(type):
    operation: str

    def __instancecheck__(cls, value: Any) -> bool:
        """The step that the function leaves on the tape counts as an instance."""
        return getattr(
            getattr(value, "op", None), "name", None
        ) == cls.operation or super().__instancecheck__(value)


class ReLU(metaclass=_FunctionClass):
    operation = "relu"

    def apply(self, inputs: Sequence[VariableLike]) -> tuple[Variable]:
        return (relu(*inputs),)


class AveragePooling2D(metaclass=_FunctionClass):
    operation = "average_pooling"

    def __init__(
        self, ksize: Any, stride: Any = None, pad: Any = 0, cover_all: bool = True
    ) -> None:
        self.settings = ksize, stride, pad  # Chainer's ignores `cover_all` too.

    def apply(self, inputs: Sequence[VariableLike]) -> tuple[Variable]:
        return (average_pooling_2d(*inputs, *self.settings),)


def as_tuple(x: Any, n: int) -> tuple[Any, ...]:
    """Return a sequence of `n` as a tuple, and anything else `n` times."""
    if np.iterable(x) and len(tuple(x)) != n:
        raise ValueError(f"give one value or {n}, not {x}")
    return tuple(x) if np.iterable(x) else (x,) * n


def link_hooks() -> dict[str, Any]:
    return {hook.name: hook for hook in config.link_hooks}


def cpu_array_types() -> tuple[type, ...]:
    return (np.ndarray,)


def array_types() -> tuple[type, ...]:
    return (np.ndarray, cupy.ndarray) if (cupy := loaded_cupy()) else (np.ndarray,)


def should_use_cudnn(level: str, lowest_version: int = 0) -> bool:
    """cuDNN is never used."""
    return False


def size_of_shape(shape: Shape) -> int:
    return int(math.prod(shape))


def erase_console(x: int, y: int, mode: int = 0) -> None:
    """Erase the terminal after the cursor (mode 0), before it (1) or all of it (2)."""
    print(f"\033[{mode}J", end="", flush=True)
