"""Ready-made hooks for functions."""

from __future__ import annotations

import sys
from typing import Any, TextIO

import numpy as np

from staticgraph.core.hooks import FunctionHook
from staticgraph.devices.device import CPU, Device, device_of
from staticgraph.ir import concrete, describe
from staticgraph.tools.timing import Stopwatch

__all__ = ["PrintHook", "TimerHook"]
__path__: list[str] = []  # Lets Chainer's modules below this one be imported.


def _busy_device(arrays: Any) -> Device:
    return next((device for device in map(device_of, arrays) if device is not CPU), CPU)


class TimerHook(Stopwatch, FunctionHook):
    """Times each function's forward and backward computation, in undecorated code."""

    name = "TimerHook"
    _heading = "FunctionName"

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        self._start(_busy_device(in_data))

    def forward_postprocess(self, function: Any, in_data: Any) -> None:
        self._stop(function.label)

    def backward_preprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        self._start(_busy_device(out_grad))

    def backward_postprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        self._stop(function.label)


class PrintHook(FunctionHook):
    """Prints each function's name, with statistics of its inputs and its outputs' gradients."""

    name = "PrintHook"

    def __init__(
        self,
        sep: str | None = None,
        end: str = "\n",
        file: TextIO | None = None,
        flush: bool = True,
    ) -> None:
        self.sep, self.end, self.file, self.flush = sep, end, file, flush

    def _print(self, *words: str) -> None:
        print(*words, sep=self.sep, end=self.end, file=self.file or sys.stdout, flush=self.flush)

    def _print_arrays(self, heading: str, arrays: Any) -> None:
        self._print(heading)
        for array in arrays:
            if array is None:
                self._print("- not kept")
                continue
            values = CPU.send(concrete(array)).astype(np.float64)
            statistics = f"mean={values.mean():.8f}, std={values.std():.8f}" if values.size else ""
            self._print(f"- {describe(array)} {statistics}")

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        self._print(f"function\t{function.label}")
        self._print_arrays("input data", in_data)

    def backward_preprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        self.forward_preprocess(function, in_data)
        self._print_arrays("output gradient", out_grad)
