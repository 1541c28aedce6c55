"""CuPy computes on the current GPU, wherever its operands are. These make that the right one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from staticgraph.ir.spec import Array

_ANYWHERE = contextlib.nullcontext()


def is_gpu_array(value: Any) -> bool:
    # Whoever has a CuPy array has imported CuPy.
    return "cupy" in sys.modules and isinstance(value, getattr(sys.modules["cupy"], "ndarray", ()))


def working_on(value: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the GPU of an array or a Variable, if it has one, is current."""
    array = getattr(value, "_data", value)
    return array.device if is_gpu_array(array) else _ANYWHERE


@contextlib.contextmanager
def going_between_gpus() -> Iterator[Callable[[Any], None]]:
    """Yield a function that does what `working_on` does, until its next call or the block's end."""
    current = None

    def turn_to(value: Any) -> None:
        nonlocal current
        if (device := working_on(value)) is not _ANYWHERE and device != current:
            entered.close()
            entered.enter_context(current := device)

    with contextlib.ExitStack() as entered:
        yield turn_to


def duplicate(array: Array) -> Array:
    """Return a copy on the same device. CuPy's own `copy` goes to the current one."""
    with working_on(array):
        return array.copy()
