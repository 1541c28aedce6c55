"""The primitive that runs a body several times, and the one that picks among its results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from staticgraph.ir.body import Body
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.op import Kind, Op, evaluate, operation
from staticgraph.ir.spec import BOOL, Spec, describe
from staticgraph.support.arrays import Array, array_module


@dataclass(frozen=True)
class Results:
    """What the reference of `Several` returns. It has the node's type, which says nothing."""

    arrays: Sequence[Array]
    shape = ()
    dtype = BOOL

    def copy(self, order: str = "C") -> Results:
        return self


class Several(Op):
    """An operation with several results. Only a `Result` may take its node as an operand."""

    takes_strides: ClassVar[bool] = False
    """Whether its kernel reads and writes arrays that are not in C order."""

    def results(self, operands: Sequence[Any]) -> list[Spec]:
        raise NotImplementedError


@operation
class Scan(Several):
    """Runs `body` `length` times.

    Its operands are the first values of the `carries`, then arrays that are `sliced` along axis 0,
    then values that every step sees whole. The body gives the carries' next values, and then
    others, which are stacked. `ir/scan_gradient.py` gives it a gradient.
    """

    length: int
    body: Body
    carries: int
    sliced: int
    reverse: bool = False
    """Whether the steps go from the last slice to the first, and are stacked likewise."""
    is_lean: bool = False
    """Whether to spend time rather than store values for every step."""
    sized = ("length", "body")
    kind = Kind.LOOP
    differentiable = False

    def step_types(self, operands: Sequence[Any]) -> list[Spec]:
        """Return the types of the body's inputs."""
        rows = range(self.carries, self.carries + self.sliced)
        return [Spec(x.shape[i in rows :], x.dtype) for i, x in enumerate(operands)]

    def graph(self, operands: Sequence[Any]) -> Graph:
        return self.body.graph(*self.step_types(operands))

    def results(self, operands: Sequence[Any]) -> list[Spec]:
        outputs = self.graph(operands).outputs
        stacks = [Spec((self.length, *y.shape), y.dtype) for y in outputs[self.carries :]]
        return [y.spec for y in outputs[: self.carries]] + stacks

    def infer(self, *operands: Any) -> Spec:
        if self.carries + self.sliced > len(operands) or self.carries > len(self.body.outputs):
            raise ValueError("a scan lacks operands or results")
        for x in operands[self.carries : self.carries + self.sliced]:
            if x.shape[:1] != (self.length,):
                raise ValueError(f"{describe(x)} does not have {self.length} slices")
        for x, y in zip(operands[: self.carries], self.graph(operands).outputs, strict=False):
            if y.spec != (x.shape, x.dtype):
                raise ValueError(f"a step turns a carry of {describe(x)} into {describe(y)}")
        return Spec((), BOOL)

    def reference(self, *arrays: Any) -> Results:
        xp, graph, first_whole = (
            array_module(*arrays),
            self.graph(arrays),
            self.carries + self.sliced,
        )
        carries, sliced = arrays[: self.carries], arrays[self.carries : first_whole]
        stacks = [xp.empty(*spec) for spec in self.results(arrays)[self.carries :]]
        values = dict(zip(graph.inputs, arrays, strict=True))
        like = [x for x in arrays if array_module(x) is xp][:1]
        steps = [node for node in graph.nodes if node not in values]
        for t in range(self.length)[:: -1 if self.reverse else 1]:
            values.update(zip(graph.inputs, [*carries, *[x[t, ...] for x in sliced]], strict=False))
            for node in steps:
                values[node] = evaluate(node.op, [values[x] for x in node.inputs] or like)
            carries = tuple([values[y] for y in graph.outputs[: self.carries]])
            for stack, y in zip(stacks, graph.outputs[self.carries :], strict=True):
                stack[t] = values[y]
        return Results([*[x.copy() for x in carries], *stacks])


@operation
class Result(Op):
    """One of several results. A scan's are its carries' last values, and then its stacks."""

    index: int
    spec: Spec
    sized = ("spec",)
    kind = Kind.RESULT
    differentiable = False

    @classmethod
    def of(cls, scan: Node, index: int) -> Result:
        assert isinstance(scan.op, Several)
        return cls(index, scan.op.results(scan.inputs)[index])

    def infer(self, scan: Any) -> Spec:
        return self.spec

    def reference(self, results: Any) -> Array:
        return results.arrays[self.index]


def nested_nodes(graph: Graph) -> Iterator[Node]:
    """Yield a graph's nodes, and those of the bodies in it."""
    for node in graph.nodes:
        yield node
        if isinstance(node.op, Scan):
            yield from nested_nodes(node.op.graph(node.inputs))
