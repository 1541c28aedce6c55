"""Loops that are no map, reduction or contraction, and so are written by hand for numba."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from staticgraph.ir import autodiff
from staticgraph.ir.composite import Composite, expansion
from staticgraph.ir.graph import Graph, Node, ancestry
from staticgraph.ir.op import Kind, Op, bind
from staticgraph.ir.scan import Result, Results, Several
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import BOOL, Spec, Value
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, Shape, array_module


class Routine(Protocol):
    """A function that fills its last arguments. Equal ones compute the same."""

    @property
    def name(self) -> str: ...

    def run(self, arrays: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
        """Return new arrays, or raise what the function does."""

    def describe(self, operands: Sequence[Any], results: Sequence[Spec]) -> Any:
        """Return the kernel's description."""


@dataclass(frozen=True, repr=False, eq=False)
class Call(Several):
    """Runs a routine. Its caller says what the results' types are."""

    routine: Routine
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype[Any], ...]
    failure: Literal["raises", "flags", "never"] = "never"
    """With "flags" there is one more result, which says whether it has raised."""
    sized = ("shapes",)
    kind = Kind.ROUTINE
    differentiable = False

    @property
    def name(self) -> str:
        return self.routine.name

    @property
    def may_fail(self) -> bool:
        return self.failure == "raises"

    @property
    def outputs(self) -> list[Spec]:
        return list(map(Spec, self.shapes, self.dtypes))

    def results(self, operands: Sequence[Any]) -> list[Spec]:
        return self.outputs + [Spec((), BOOL)] * (self.failure == "flags")

    def infer(self, *operands: Any) -> Spec:
        return Spec((), BOOL)

    def reference(self, *arrays: Any) -> Results:
        return Results([*self.routine.run(arrays, self.outputs), unpatched.zeros((), BOOL)])

    def flagging(self) -> Call:
        return replace(self, failure="flags")


def call(
    routine: Routine, operands: Sequence[Value], *results: Any, may_fail: bool = False
) -> list[Value]:
    """Run or record a routine on arrays or nodes. `results` are pairs of a shape and a dtype."""
    specs = [Spec(tuple(shape), np.dtype(dtype)) for shape, dtype in results]
    shapes, dtypes = zip(*specs, strict=True)
    whole = bind(Call(routine, shapes, dtypes, "raises" if may_fail else "never"), *operands)
    if type(whole) is Results:
        return list(whole.arrays[: len(specs)])
    return [Result(index, spec)(whole) for index, spec in enumerate(specs)]


class Irregular(Op):
    """An operation that routines compute on the host. Other backends and exporters see it whole."""

    def by_routines(self, *operands: Any) -> Value | None:
        """Compute the result, on arrays or nodes, with `call`. None leaves it to the usual way."""
        raise NotImplementedError


class OnHost(Irregular):
    """It has no expansion, so a GPU's arrays visit the host for it."""

    kind = Kind.OPAQUE
    may_fail = False
    differentiable = False

    def reference(self, *arrays: Any) -> Array:
        if (xp := array_module(*arrays)) is np:
            return self.by_routines(*arrays)
        return xp.asarray(self.by_routines(*[xp.asnumpy(x) for x in arrays]))


class Looped(Irregular, Composite):
    """Its expansion says what it means, and serves GPUs, exporters and second derivatives."""

    def checked(self, *operands: Any) -> Value:
        return operands[0]  # Its callers check its indices.

    def reference(self, *arrays: Any) -> Array:
        fits = array_module(*arrays) is np and all([x.dtype.char != "g" for x in arrays])
        return self.by_routines(*arrays) if fits else self.expand(*arrays)

    def gradient_by_routines(self, wrt: int, gy: Any, *operands: Any) -> Value:
        raise NotImplementedError

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        return LoopedGradient(self, wrt)(gy, *operands)


@dataclass(frozen=True, repr=False, eq=False)
class LoopedGradient(Looped):
    """(gy, *operands) -> the gradient of an operand. `op` has no `sized` settings."""

    op: Looped
    wrt: int
    name = "looped_gradient"
    vjp = Op.vjp  # The tape holds its expansion.

    def infer(self, gy: Any, *operands: Any) -> Spec:
        return Spec(operands[self.wrt].shape, operands[self.wrt].dtype)

    def by_routines(self, gy: Any, *operands: Any) -> Value:
        return self.op.gradient_by_routines(self.wrt, gy, *operands)

    def expand(self, gy: Any, *operands: Any) -> Value:
        forward = expansion(self.op, *[Spec(x.shape, x.dtype) for x in operands])
        graph: Graph = autodiff.with_gradients_defined(forward)
        seed, x = Node(Input(graph.outputs[0].spec)), graph.inputs[self.wrt]
        found = autodiff.gradients(graph, autodiff.needing_gradients(graph, [x]), {0: seed})
        values = {seed: gy, **dict(zip(graph.inputs, operands, strict=True))}
        for node in ancestry([found[x]]):
            if node not in values:
                values[node] = bind(node.op, *[values[source] for source in node.inputs] or [gy])
        return values[found[x]]


@dataclass(frozen=True, repr=False, eq=False)
class OneResult(Op):
    """A call and one of its results together, for a backend that has to leave it to Python."""

    call: Call
    index: int
    sized = ("call",)
    kind = Kind.OPAQUE

    @property
    def name(self) -> str:
        return self.call.name

    def infer(self, *operands: Any) -> Spec:
        return self.call.outputs[self.index]

    def reference(self, *arrays: Any) -> Array:
        return self.call.reference(*arrays).arrays[self.index]
