"""A step with no kernel, as the native call runs it: by calling back to Python for that alone."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from staticgraph.compiler.schedule.binding import Binding
from staticgraph.compiler.schedule.steps import Layout, ReferenceCall
from staticgraph.support.arrays import Array
from staticgraph_kernels.cpu.program import ARENA


class ReferenceStep:
    """It is called with the address of the bases. Its views serve again while those stay."""

    def __init__(self, call: ReferenceCall, binding: Binding) -> None:
        self._symbolic, self._binding = call, binding
        layouts = (*call.inputs, call.output)
        self._bases = [_base(layout) for layout in layouts]
        self._words = ctypes.c_uint64 * (max(self._bases) + 1)
        self._last: tuple[list[int], dict[int, Array]] = [], {}

    @functools.cached_property
    def _call(self) -> ReferenceCall:
        return self._binding.reference(self._symbolic)

    def __call__(self, bases: int) -> None:
        words, call = self._words.from_address(bases), self._call
        addresses = [words[base] for base in self._bases]
        known, views = self._last
        if addresses != known:
            views = {id(x): self._view(words, x) for x in (*call.inputs, call.output)}
            self._last = addresses, views
        call.run(lambda layout: views[id(layout)])

    def _view(self, words: Any, layout: Layout) -> Array:
        if 0 in layout.shape:
            return np.empty(layout.shape, layout.dtype)
        buffer, size = layout.buffer, layout.dtype.itemsize
        start = self._binding.offset(buffer) if buffer.argument is None else 0
        memory = _Memory(words[_base(layout)] + start, self._binding.value(buffer.spec.nbytes))
        strides = [stride * size for stride in layout.strides]
        return np.ndarray(
            layout.shape, layout.dtype, np.asarray(memory), layout.offset * size, strides
        )


def _base(layout: Layout) -> int:
    return ARENA if layout.buffer.argument is None else layout.buffer.argument + 1


class _Memory:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3,
        }  # fmt: skip
