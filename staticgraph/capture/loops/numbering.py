"""Value numbering of a step, by which two steps are seen to compute the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.capture.tracing.array_recorder import ArrayRecording
from staticgraph.capture.tracing.trace import needed_by
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.movement import Reshape, StopGradient
from staticgraph.ir.op import Op
from staticgraph.ir.scan import Result, Scan
from staticgraph.ir.scan_gradient import Attach, AttachAll
from staticgraph.ir.sources import Constant, Input
from staticgraph.ir.spec import Spec


class Numbering:
    """It sees through what is there for a gradient, which the first step often does not need."""

    def __init__(self, recording: ArrayRecording) -> None:
        self._recording = recording
        self._numbers: dict[Any, int] = {}
        self._results: dict[int, list[int]] = {}  # Of each scan.

    def _number(self, *key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_step(self, start: int, inputs: Sequence[int], wanted: Sequence[int]) -> list[int]:
        """Return numbers for some entries of the step that begins at `start`."""
        entries, scalars = self._recording.entries, self._recording.scalars
        contents = {source.index: source.content for source in self._recording.sources}
        known = {index: self._number("input", position) for position, index in enumerate(inputs)}

        # A view enters the trace when a step first uses it, so earlier views are followed too.
        ends = {index for index in range(start) if not entries[index][0].is_view} | known.keys()

        def number(index: int) -> int:
            if index in known:
                return known[index]
            # Each step makes its own constants with NumPy. The trace has a copy of those.
            content = contents.get(index)
            return (
                self._number(index)
                if content is None
                else self._number(entries[index][0].type, content)
            )

        for index in needed_by(entries, wanted, ends):
            signature, *operands = entries[index]
            if type(signature.op) is not Input:
                dtype = signature.scalar_dtype
                numbers = [
                    number(i) if i >= 0 else self._number(Constant.of(scalars[~i], dtype))
                    for i in operands
                ]
                specs = [Spec(entries[i][0].shape, entries[i][0].dtype) for i in operands if i >= 0]
                known[index] = self._applied(signature.op, numbers, specs, 0)
        return list(map(number, wanted))

    def _applied(self, op: Op, operands: list[int], specs: list[Spec], depth: int) -> int:
        if isinstance(op, Attach | StopGradient):
            return operands[-1]
        is_same = isinstance(op, Cast | Reshape) and bool(specs) and op.infer(*specs) == specs[0]
        if is_same or isinstance(op, AttachAll):
            return operands[0]
        if isinstance(op, Result) and operands[0] in self._results:
            return self._results[operands[0]][op.index]
        if not isinstance(op, Scan):
            return self._number(op, *operands)
        graph, first_whole = op.graph(specs), op.carries + op.sliced
        values = {
            x: outer
            if i >= first_whole
            else self._number(depth, min(i, op.carries), op.carries, outer)
            for i, (x, outer) in enumerate(zip(graph.inputs, operands, strict=True))
        }
        for node in graph.nodes:
            if node not in values:
                sources = [values[x] for x in node.inputs], [x.spec for x in node.inputs]
                values[node] = self._applied(node.op, *sources, depth + 1)
        outputs = [values[y] for y in graph.outputs]
        checks = frozenset([values[x] for x in graph.effects])
        loop = op.length, op.reverse, checks, *outputs[: op.carries], *operands[: op.carries]
        results = [self._number(loop, min(i, op.carries), y) for i, y in enumerate(outputs)]
        self._results[scan := self._number(loop)] = results
        return scan
