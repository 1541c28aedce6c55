"""A schedule: a graph with its plan of kernels and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.compiler.executable import Rejected
from staticgraph.errors import Site
from staticgraph.ir.op import Kind, Op, suspended
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.spec import Spec
from staticgraph.ir.strides import contiguous_strides
from staticgraph.support.arrays import Array, Shape
from staticgraph_kernels.description import Allreduce, Check, Contract, Map, Reduce, ScatterMap


@dataclass(eq=False)
class Buffer:
    """An argument of the call (the inputs, then the outputs), or a stretch of the arena."""

    spec: Spec
    argument: int | None = None
    offset: int = 0
    """In the latest plan, for printing."""
    name: str = ""
    is_revised: bool = False
    """Whether puts overwrite values in it."""


class Layout(NamedTuple):
    """Where a value lies in a buffer. The offset and strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Any = 0

    @classmethod
    def whole(cls, buffer: Buffer) -> Layout:
        return cls(buffer, buffer.spec.shape, contiguous_strides(buffer.spec.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.spec.dtype


class ReferenceCall(NamedTuple):
    """A step with no kernel: the operation's NumPy or CuPy reference runs on these views."""

    op: Op
    inputs: tuple[Layout, ...]
    output: Layout

    def run(self, view: Callable[[Layout], Array]) -> None:
        """These run before any write, so a failure is a refusal."""
        try:
            with suspended():
                result = self.op.reference(*map(view, self.inputs))
        except Exception as error:
            raise Rejected(f"{self.op.name} failed: {error}") from error
        view(self.output)[...] = result


@dataclass(frozen=True, eq=False)
class Repeat:
    """A loop. Its `steps` have `arguments` of their own, and temporaries in the same arena.

    In pass t, argument i lies `start + t * stride` bytes into operand i of the loop's step.
    """

    length: Any
    steps: list[Step]
    arguments: list[Buffer]
    moves: list[tuple[Any, Any]]
    """For each argument, the start and the stride."""


class Step(NamedTuple):
    work: Any
    """A kernel description, a `ReferenceCall` or a `Repeat`."""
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


def nested_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield the steps, with a loop both before and after its own: its operands last so long."""
    for step in steps:
        yield step
        if isinstance(step.work, Repeat):
            yield from nested_steps(step.work.steps)
            yield step


def _place(buffer: Buffer) -> str:
    return f" @{buffer.offset}" if buffer.argument is None else ""


def may_stop_after_communicating(steps: list[Step]) -> bool:
    """Tell whether a run could be refused when it can no longer be repeated."""
    communicated = False
    for step in steps:
        kind = step.work.op.kind if isinstance(step.work, ReferenceCall) else None
        if isinstance(step.work, Allreduce) or kind is Kind.COLLECTIVE:
            communicated = True
        elif communicated and (kind is not None or isinstance(step.work, Check)):
            return True
    return False


def final_error(refusal: Exception) -> BaseException:
    """Return what eager mode would have raised, for a run that cannot be repeated to find out."""
    return refusal.__cause__ or IndexError(str(refusal))


_REDUCTION_NAMES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def summarize(kernel: Map | Reduce | Contract | ScatterMap) -> str:
    """Return a fused kernel's form and the operations in it."""
    silent = ("load", "constant", "index", "cast", "product")
    words = [
        _REDUCTION_NAMES[term.detail] if term.op == "reduce" else term.op
        for term in kernel.body.terms
        if term.op not in silent
    ]
    words = list(dict.fromkeys(words))
    grid = format_grid(kernel.shape)
    if isinstance(kernel, ScatterMap):
        return " | ".join([f"scatter_add {grid}", *words])
    if isinstance(kernel, Contract):
        return " | ".join([f"contract {grid} over {format_grid(kernel.depth)}", *words])
    return " | ".join([f"{type(kernel).__name__.lower()} {grid}", *(words or ["copy"])])


def format_grid(shape: Shape) -> str:
    return "x".join(f"({size})" if is_symbolic(size) else str(size) for size in shape) or "1"
