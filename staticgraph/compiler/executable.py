"""What every backend hands back: a graph that is ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staticgraph.compiler.schedule.steps import Layout, Reference
from staticgraph.ir.graph import Graph
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.op import Kind, slot
from staticgraph.support.aligned import aligned_empty
from staticgraph.support.arrays import Array, array_module


class Rejected(Exception):
    """A run was refused before it changed any array.

    An index check failed, an array does not have the type that was compiled for, or an input
    that is overwritten is read-only or shares memory with another.
    """


def run_reference(step: Reference, view: Callable[[Layout], Array]) -> None:
    """Run a step that has no kernel. These run before any write, so a failure is a refusal."""
    recorder, slot.recorder = slot.recorder, None
    try:
        result = step.op.reference(*map(view, step.inputs))
    except Exception as error:
        raise Rejected(f"{step.op.name} failed: {error}") from error
    finally:
        slot.recorder = recorder
    view(step.output)[...] = result


class Executable:
    """A compiled graph. Any number of threads may run it at once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.arena_bytes = 0
        self.code_bytes = 0

    def run(self, *arrays: Array) -> None:
        """Take the inputs and then the outputs; fill the outputs and apply the writes.

        Outputs come from `allocate`, or from an earlier run if nothing else holds them.
        """
        raise NotImplementedError

    def allocate(self, index: int) -> Array:
        """Return a new array to receive output `index`."""
        node = self.graph.outputs[index]
        return aligned_empty(node.shape, node.dtype)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Run on `inputs`, and return the outputs as new arrays."""
        outputs = [self.allocate(index) for index in range(len(self.graph.outputs))]
        self.run(*inputs, *outputs)
        return outputs

    def __str__(self) -> str:
        return str(self.graph)


def _cannot_be_overwritten(array: Array, others: Sequence[Array]) -> bool:
    shares = array_module(array).shares_memory
    is_locked = not getattr(array.flags, "writeable", True)
    return is_locked or any(type(other) is type(array) and shares(array, other) for other in others)


class Interpreted(Executable):
    """Runs each operation's reference."""

    def run(self, *arrays: Array) -> None:
        inputs, outputs = arrays[: len(self.graph.inputs)], arrays[len(self.graph.inputs) :]
        for node, array in zip(self.graph.inputs, inputs, strict=True):
            if node.spec != (getattr(array, "shape", None), getattr(array, "dtype", None)):
                raise Rejected(f"an input is not {node.spec}")
        written = {target for target, _ in self.graph.writes}
        for index, (node, array) in enumerate(zip(self.graph.inputs, inputs, strict=True)):
            if node in written and _cannot_be_overwritten(
                array, inputs[:index] + inputs[index + 1 :]
            ):
                raise Rejected("an input that is overwritten is read-only or shares memory")
        try:
            results = interpret(self.graph, inputs)
        except IndexError as error:
            if any(node.op.kind is Kind.COLLECTIVE for node in self.graph.nodes):
                raise  # Repeating the run would put this rank out of step.
            raise Rejected(str(error)) from error
        for output, result in zip(outputs, results, strict=True):
            output[...] = result
