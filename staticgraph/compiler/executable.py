"""What every backend hands back: a graph that is ready to run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from staticgraph.ir.families import instantiate
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.op import Kind, assign_now
from staticgraph.ir.sizes import Size
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import Spec
from staticgraph.support.aligned import aligned_empty
from staticgraph.support.arrays import Array, array_module, is_array, is_gpu_array, loaded_cupy


class Rejected(Exception):
    """A run was refused before it changed any array.

    An index check failed, an array does not have the type that was compiled for, or an input
    that is overwritten is read-only or shares memory with another.
    """


def require_apart(arrays: Sequence[Array], written: Sequence[bool]) -> None:
    """Raise `Rejected` if an array that is written is read-only, or shares memory with another."""
    extents = []
    for number, array in enumerate(arrays):
        if written[number] and not getattr(array.flags, "writeable", True):
            raise Rejected(f"argument {number} is read-only")
        if array.size and is_array(array):
            extents.append((*_byte_bounds(array), number))
    extents.sort()
    for index, (_, end, low) in enumerate(extents):
        for start, _, high in itertools.islice(extents, index + 1, None):
            if start >= end:
                break
            a, b = arrays[low], arrays[high]
            if (written[low] or written[high]) and array_module(a).shares_memory(a, b):
                raise Rejected(f"arguments {low} and {high} share memory, and one is written")


def _byte_bounds(array: Array) -> tuple[int, int]:
    start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    moves = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    start += sum(min(move, 0) for move in moves)
    return start, start + sum(map(abs, moves)) + array.itemsize


class Executable:
    """A compiled graph. Any number of threads may run it at once."""

    def __init__(self, graph: Graph, sizes: Mapping[Size, int] | None = None) -> None:
        self._graph, self._sizes = graph, sizes
        self.arena_bytes = 0
        self.code_bytes = 0

    @functools.cached_property
    def graph(self) -> Graph:
        """With no symbolic sizes. Making it takes far longer than binding them does."""
        return instantiate(self._graph, self._sizes) if self._sizes else self._graph

    @functools.cached_property
    def outputs(self) -> list[Spec]:
        return [node.spec for node in self.graph.outputs]

    @property
    def output_bytes(self) -> int:
        return sum([spec.nbytes for spec in self.outputs])

    def run(self, *arrays: Array) -> None:
        """Take the inputs and then the outputs; fill the outputs and apply the writes.

        Outputs come from `allocate`, or from an earlier run if nothing else holds them.
        """
        raise NotImplementedError

    def allocate(self, index: int) -> Array:
        """Return a new array to receive output `index`."""
        return aligned_empty(*self.outputs[index])

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Run on `inputs`, and return the outputs as new arrays."""
        outputs = [self.allocate(index) for index in range(len(self.outputs))]
        self.run(*inputs, *outputs)
        return outputs

    def __str__(self) -> str:
        return str(self.graph)


class Compiled:
    """Machine code for a graph whose sizes may be symbolic."""

    arena_bytes = 0
    """For the largest sizes so far."""
    code_bytes = 0

    def bind(self, sizes: Sequence[int]) -> Executable:
        """Give each symbol a value. No pass runs, and no code is generated.

        Raises `Unsupported` if a kernel would then reach outside its buffers.
        """
        raise NotImplementedError


class Interpreted(Executable):
    """Runs each operation's reference."""

    reason: str | None = None  # Why the graph could not be compiled.

    def __init__(
        self, graph: Graph, sizes: Mapping[Size, int] | None = None, inputs: Sequence[Array] = ()
    ) -> None:
        """An output lies on the GPU of `inputs`, unless it comes from those on the host alone."""
        super().__init__(graph, sizes)
        on_gpu = {node: x for node, x in zip(graph.inputs, inputs, strict=False) if is_gpu_array(x)}
        self._gpu = next((x.device for x in on_gpu.values()), None)
        self._on_host = [
            not on_gpu or _comes_from(node, set(graph.inputs) - on_gpu.keys())
            for node in graph.outputs
        ]

    def allocate(self, index: int) -> Array:
        if self._gpu is None or self._on_host[index]:
            return super().allocate(index)
        with self._gpu:
            return loaded_cupy().empty(*self.outputs[index])

    def run(self, *arrays: Array) -> None:
        inputs, outputs = arrays[: len(self.graph.inputs)], arrays[len(self.graph.inputs) :]
        for node, array in zip(self.graph.inputs, inputs, strict=True):
            if node.spec != (getattr(array, "shape", None), getattr(array, "dtype", None)):
                raise Rejected(f"an input is not {node.spec}")
        written = {target for target, _ in self.graph.writes}
        require_apart(inputs, [node in written for node in self.graph.inputs])
        try:
            results = interpret(self.graph, inputs)
        except IndexError as error:
            if any(node.op.kind is Kind.COLLECTIVE for node in self.graph.nodes):
                raise  # Repeating the run would put this rank out of step.
            raise Rejected(str(error)) from error
        for output, result in zip(outputs, results, strict=True):
            assign_now(output, result)


def _comes_from(node: Node, inputs: set[Node]) -> bool:
    """Tell whether it depends on some of these, and otherwise only on single numbers."""
    sources = {x for x in ancestry([node]) if not x.inputs}
    others = [x for x in sources - inputs if x.shape or isinstance(x.op, Input)]
    return not (others or sources.isdisjoint(inputs))
