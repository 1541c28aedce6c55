"""What recording must know of GPUs, so that each value ends up where eager mode puts it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from staticgraph.devices.device import CPU, device_of
from staticgraph.errors import PACKAGE_FOLDER
from staticgraph.support.arrays import Array, is_gpu_array, loaded_cupy

_IN_BETWEEN = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep)


class GpuWork:
    """The pending operations of a call, which all belong to one GPU."""

    def __init__(self, array: Array) -> None:
        self.device, self._ours = array.device, device_of(array)
        self._streams: set[int] = set()

    def note_stream(self) -> None:
        self._streams.add(loaded_cupy().cuda.get_current_stream(self.device.id).ptr)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All runs on the current stream. If some was meant for another, the GPU is waited for."""
        self.note_stream()
        wait = self.device.synchronize if len(self._streams) > 1 else lambda: None
        with self.device:
            wait()
            yield
            wait()

    def placed(self, results: list[Array], tracers: list[Any]) -> list[Array]:
        """A schedule makes constants where it sees fit, and so may misplace what they feed."""
        return [
            x if is_gpu_array(x) == on_gpu else (self._ours if on_gpu else CPU).send_array(x)
            for x, on_gpu in zip(results, map(is_gpu_array, tracers), strict=True)
        ]


def arrays_among(values: Iterable[Any]) -> list[Array]:
    flat = [x for value in values for x in (value if type(value) in (list, tuple) else (value,))]
    return [x for x in flat if isinstance(x, np.ndarray) or is_gpu_array(x)]


def are_on_gpus(values: Iterable[Any]) -> bool:
    """Tell whether a CuPy function does with these what NumPy's of the same name does."""
    arrays = arrays_among(values)
    return bool(arrays) and all(map(is_gpu_array, arrays))


def is_for_cupy_to_judge(arrays: list[Array]) -> bool:
    """Tell whether user code mixes devices, or works on a GPU that is not the current one.

    CuPy then raises, warns or copies. The framework's own code may do both.
    """
    places = {array.device.id if is_gpu_array(array) else None for array in arrays}
    if places <= {None} or places == {loaded_cupy().cuda.runtime.getDevice()}:
        return False
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_IN_BETWEEN):
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
