"""`If`, `Loop` and `Scan`. A subgraph comes as a `Subgraph`, which can be called."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from staticgraph import functions as F
from staticgraph.errors import ShapeError
from staticgraph.importing.graph import Graph
from staticgraph.importing.operators.table import beside, operator, read, single
from staticgraph.ir import Value, ops
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import INDEX


class Subgraph(NamedTuple):
    graph: Graph
    run: Callable[[list[Value]], list[Value]]
    """It gives the outputs for these inputs. Those that are known stay NumPy arrays."""
    outer: list[Value]
    """The Variables that it reads from the graphs around it."""

    def no_steps(self, first: int, like: Value) -> list[Value]:
        """Return the stacks of a loop that takes no step. A size that is not declared is 0."""
        ports = self.graph.output_ports[first:]
        shapes = [(0, *[n if type(n) is int else 0 for n in port.shape or ()]) for port in ports]
        return [ops.full(s, 0, like, port.dtype) for s, port in zip(shapes, ports, strict=True)]


def closing_over(step: Callable[[Any, Any], Any], variables: list[Value]) -> Callable[..., Any]:
    """Show a scan the Variables that its step reads, or else their gradients would unroll it.

    It finds those of a user's closure by itself, but does not look into the runtime's.
    """
    return functools.partial(lambda _, carry, row: step(carry, row), variables)


@operator("If", settings="condition", most_outputs=None)
def branch(condition: Any, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    return tuple((then_branch if single(condition) else else_branch).run([]))


@operator("Loop", settings="trips", as_given="goes_on", most_outputs=None)
def loop(
    trips: Any = None,
    goes_on: Value = None,
    *carry: Value,
    body: Subgraph,
    is_counted: bool,
    like: Value,
) -> tuple[Value, ...]:
    """It `is_counted` if the body never ends it, and decides no shape by the step's number."""
    trips, count, stops = single(trips), len(carry), goes_on is not None
    goes_on = goes_on if stops else np.array(True)
    if is_counted and trips and trips > 0 and single(read(goes_on)):

        def step(state: list[Value], number: Value) -> tuple[list[Value], list[Value]]:
            results = [beside(like, y) for y in body.run([number, goes_on, *state])[1:]]
            return results[:count], results[count:]

        numbers = Iota(trips, INDEX)(like)
        with contextlib.suppress(ShapeError):  # A carry may grow, unlike that of a scan.
            last, stacks = F.scan(closing_over(step, body.outer), list(carry), numbers)
            return *last, *stacks
    rows = []
    for number in itertools.count() if trips is None else range(trips):
        if stops and not single(read(goes_on)):
            break
        goes_on, *results = body.run([np.array(number, INDEX), goes_on, *carry])
        carry = tuple(results[:count])
        rows.append([beside(like, y) for y in results[count:]])
    stacks = map(F.stack, zip(*rows, strict=True)) if rows else body.no_steps(1 + count, like)
    return *carry, *stacks


@operator("Scan", most_outputs=None)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
    like: Value,
) -> tuple[Value, ...]:
    count = len(operands) - num_scan_inputs

    def step(state: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        results = [beside(like, y) for y in body.run([*state, *row])]
        return results[:count], results[count:]

    def settings(values: Any, axes: Any, directions: Any) -> Any:
        zeros = [0] * len(values)
        return zip(values, axes or zeros, directions or zeros, strict=True)

    xs = [
        F.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1]
        for x, axis, is_reversed in settings(
            operands[count:], scan_input_axes, scan_input_directions
        )
    ]
    last, stacks = F.scan(closing_over(step, body.outer), list(operands[:count]), xs)
    stacks = stacks if len(xs[0]) else body.no_steps(count, like)
    return *last, *[
        F.moveaxis(y[:: -1 if is_reversed else 1], 0, axis)
        for y, axis, is_reversed in settings(stacks, scan_output_axes, scan_output_directions)
    ]
