"""What a schedule needs of a GPU. `driver.py` has a real one, and `emulator.py` a stand-in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from staticgraph_kernels.cuda.blas import GemmCall
from staticgraph_kernels.cuda.launch import Launch
from staticgraph_kernels.cuda.thread import Gpu

Command = Launch | GemmCall


class Queue(Protocol):
    """One schedule's memory and code on a device. One thread uses it at a time."""

    arena: Any
    """A device array of bytes."""
    call_address: int
    """Where `submit` puts the call block."""
    verdicts: Any
    """Words in host memory, which kernels write while they run."""
    verdict_address: int
    code_bytes: int

    def record(self, commands: Sequence[Command]) -> Any:
        """Compile commands, and return what `submit` takes."""

    def submit(self, recording: Any, upload: bool) -> None:
        """Start a recording after the caller's earlier work. The call block is free on return."""

    def multiplier(self) -> Callable[[GemmCall], None]:
        """Return a function that queues a product after the last submission."""

    def replace_spare(self, size: int) -> Any:
        """Return a device array of bytes, in place of the last one. The queue must be idle."""

    def is_idle(self) -> bool:
        """Tell whether all that was submitted has ended. Raise if any of it failed."""


class Device(Protocol):
    gpu: Gpu
    xp: ModuleType

    def current(self) -> AbstractContextManager[Any]:
        """Return a context in which `xp` works on this device."""

    def holds(self, array: Any) -> bool: ...

    def address(self, array: Any) -> int: ...

    def view(self, array: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
        """Return a view of a contiguous array. The strides and the offset count bytes."""

    def to_host(self, array: Any) -> np.ndarray: ...

    def queue(self, arena_bytes: int, call_block: np.ndarray, checks: int) -> Queue: ...
