"""A schedule: a graph with its plan of kernels and buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import Site
from staticgraph.ir.graph import Graph
from staticgraph.ir.op import Op
from staticgraph.ir.printing import format_bytes
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Shape


@dataclass(eq=False)
class Buffer:
    """An argument of the call (the inputs, then the outputs), or a stretch of the arena."""

    spec: Spec
    argument: int | None = None
    offset: int = 0
    name: str = ""


class Layout(NamedTuple):
    """Where a value lies in a buffer. The offset and strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer) -> Layout:
        return cls(buffer, buffer.spec.shape, contiguous_strides(buffer.spec.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.spec.dtype


def contiguous_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


class Reference(NamedTuple):
    """A step with no kernel: the operation's NumPy or CuPy reference runs on these views."""

    op: Op
    inputs: tuple[Layout, ...]
    output: Layout


class Step(NamedTuple):
    work: Any
    """A kernel description, or a `Reference`."""
    operands: tuple[tuple[Buffer, int], ...]
    """A buffer and a byte offset for each of the kernel's pointers."""
    results: tuple[Buffer, ...]
    summary: str
    site: Site | None

    @property
    def sources(self) -> list[Buffer]:
        return list(dict.fromkeys(b for b, _ in self.operands if b not in self.results))

    def __str__(self) -> str:
        results = ", ".join(f"{b.name}: {b.spec}{_place(b)}" for b in self.results)
        sources = ", ".join(buffer.name for buffer in self.sources)
        return f"{results}{' = ' * bool(results)}{self.summary} ({sources})"


@dataclass(eq=False)
class Schedule:
    graph: Graph
    """The graph as it was given, composites whole."""
    steps: list[Step]
    buffers: list[Buffer]
    """Those in the arena."""
    arena_bytes: int
    live_bytes: int
    """The most that is in use at one step: no plan for this order could take less."""

    def __str__(self) -> str:
        apart = format_bytes(sum(buffer.spec.nbytes for buffer in self.buffers))
        head = f"{len(self.steps)} kernels, arena {format_bytes(self.arena_bytes)}"
        lines = (f"  {step}    {step.site or ''}".rstrip() for step in self.steps)
        return "\n".join([f"{head} ({apart} without reuse)", *lines])


def _place(buffer: Buffer) -> str:
    return f" @{buffer.offset}" if buffer.argument is None else ""
