"""Finding state that a model carries from one call to the next, and that its graph would not."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.errors import refusal
from staticgraph.export.frozen import Frozen
from staticgraph.ir import Kind, Node, elementwise
from staticgraph.ir.loops import Loop
from staticgraph.ir.scan import Result, Scan


class _Numbering:
    """Gives one number to values that are computed alike, in any graph."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._checksums: dict[int, int] = {}

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_arguments(self, count: int) -> list[int]:
        return [self._number("argument", index) for index in range(count)]

    def of_weights(self, model: Frozen) -> dict[Node, int]:
        for array in model.weights.values():
            if id(array) not in self._checksums:
                self._checksums[id(array)] = zlib.crc32(
                    np.ascontiguousarray(array).reshape(-1).data
                )
        return {x: self._number(x.spec, self._checksums[id(a)]) for x, a in model.weights.items()}

    def of_call(
        self, model: Frozen, arguments: Sequence[int], weights: dict[Node, int]
    ) -> dict[Node, int]:
        given = weights | dict(zip(model.arguments, arguments, strict=True))
        return self._of_nodes(model.graph.nodes, given)

    def _of_result(self, loop: Loop, index: int, outer: dict[Node, int]) -> int:
        """Only the carries that it depends on count, since an unused one may have been dropped."""
        nexts, result = (
            dict(zip(loop.carried, loop.nexts, strict=True)),
            [*loop.nexts, *loop.ys][index],
        )
        stack, needed = [result], set()
        while stack:
            if (node := stack.pop()) not in needed and not isinstance(node.op, elementwise.Uniform):
                needed.add(node)
                stack += [nexts[node]] if node in nexts else node.inputs
        carries = {x: i for i, x in enumerate(filter(needed.__contains__, nexts))}
        given = {
            x: self._number("operand", carries.get(x), x in loop.sliced, outer[value])
            for x, value in loop.operands.items()
        }
        inner = self._of_nodes(loop.graph().nodes, given)
        steps = [inner[x] for x in (result, *map(nexts.__getitem__, carries))]
        return self._number(Result, loop.length, loop.reverse, index < len(nexts), *steps)

    def _of_nodes(self, nodes: Sequence[Node], numbers: dict[Node, int]) -> dict[Node, int]:
        for node in nodes:
            if isinstance(node.op, elementwise.Uniform):
                numbers[node] = self._number("random", node.spec)
            elif isinstance(node.op, Result) and isinstance(node.inputs[0].op, Scan):
                loop = Loop.of(node.inputs[0].op, node.inputs[0].inputs)
                numbers[node] = self._of_result(loop, node.op.index, numbers)
            elif node not in numbers:
                op = node.op.name if node.op.kind is Kind.OPAQUE else node.op
                numbers[node] = self._number(op, node.spec, *[numbers[x] for x in node.inputs])
        return numbers


def require_nothing_carried(once: Frozen, twice: Frozen) -> None:
    """Refuse a model unless its second call is the second run of the graph of its first.

    `twice` takes the arguments of two calls in a row, and gives the results of the second.
    """
    numbering, count = _Numbering(), len(once.arguments)
    arguments, weights = numbering.of_arguments(2 * count), numbering.of_weights(once)
    first = numbering.of_call(once, arguments[:count], weights)
    written = {array: first[value] for array, value in once.graph.writes if array in weights}
    expected = numbering.of_call(once, arguments[count:], weights | written)
    found = numbering.of_call(twice, arguments, numbering.of_weights(twice))
    if [found[y] for y in twice.graph.outputs] != [expected[y] for y in once.graph.outputs]:
        known = {*first.values(), *expected.values()}
        raise refusal(
            "the model cannot be exported, since it carries state from one call to the next.",
            cause="its results depend on what the call before left behind, as an LSTM's do.",
            fix="export a function that calls reset_state() first, or one that takes the state as "
            "arguments, calls set_state and returns the new state.",
            site=next(
                (x.site for x in twice.graph.nodes if x.site and found[x] not in known), None
            ),
        )
