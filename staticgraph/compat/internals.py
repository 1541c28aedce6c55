"""Helpers that Chainer never documented and that libraries call anyway."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.support.arrays import Shape, loaded_cupy
from staticgraph.support.configuration import config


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
