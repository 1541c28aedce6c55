"""Symbolic sizes as ONNX computes them: from the inputs' shapes, in vectors of one element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from staticgraph.export.dynamic.bounds import bounds_of
from staticgraph.export.frozen import Frozen
from staticgraph.export.inlining import primitives_of
from staticgraph.ir import Node
from staticgraph.ir.sizes import Atom, Formula, Size, is_never_negative, substitute

if TYPE_CHECKING:
    from staticgraph.export.onnx.builder import Builder

_FUNCTIONS: dict[Any, str] = {
    operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.truediv: "Div",
    operator.pow: "Pow", math.log: "Log",
}  # fmt: skip


class Sizes:
    def __init__(self, b: Builder, model: Frozen, input_names: Sequence[str]) -> None:
        self._b, self._model = b, model
        self._computed: dict[Any, str] = {}
        self._margins: list[str] = []  # None of these may be negative.
        for name, node in zip(input_names, model.arguments, strict=True):
            for axis, size in enumerate(node.shape):
                if type(size) is Size:
                    actual = b.emit("Shape", name, start=axis, end=axis + 1)
                    first = self._computed.setdefault(size.terms[0][0][0], actual)
                    # Runtimes do not hold axes of one name to one size.
                    pairs = [(first, actual), (actual, first)] if first != actual else []
                    self._margins += [b.emit("Sub", *pair) for pair in pairs]

    def vector(self, numbers: Sequence[Any], dtype: Any) -> str:
        parts = [self._converted(number, np.dtype(dtype)) for number in numbers]
        return self._b.emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _converted(self, number: Any, dtype: np.dtype[Any]) -> str:
        if type(number) is Size:
            return self._b.cast(self._whole(number), np.int64, dtype)
        if type(number) is not Formula:
            return self._b.literal([number], dtype)
        if number.function not in _FUNCTIONS:
            cause = f"ONNX has no operator for {number}."
            return self._b.refuse("a number cannot be exported.", cause, "fix the axis's size.")
        # Python computes in double precision.
        operands = [self._converted(x, np.dtype(np.float64)) for x in number.operands]
        return self._b.cast(self._b.emit(_FUNCTIONS[number.function], *operands), np.float64, dtype)

    def _whole(self, size: Any) -> str:
        if type(size) is int:
            return self._b.literal([size])
        if size not in self._computed:
            if type(size) is Atom:
                self._computed[size] = self._atom(size)
            else:
                terms = [[*atoms, *[c] * (c != 1 or not atoms)] for atoms, c in size.terms]
                products = [self._joined("Mul", list(map(self._whole, term))) for term in terms]
                self._computed[size] = self._joined("Add", products)
        return self._computed[size]

    def _joined(self, kind: str, names: list[str]) -> str:
        return functools.reduce(lambda x, y: self._b.emit(kind, x, y), names)

    def _atom(self, atom: Atom) -> str:
        emit, operand = self._b.emit, self._whole(atom.operand)
        if atom.divisor is None:
            return emit("Max", operand, self._whole(0))
        divisor = self._whole(atom.divisor)
        if type(atom.divisor) is Size:  # A division by 0 might end the process before the check.
            self._margins += operand, self._whole(atom.divisor - 1)
            divisor = emit("Max", divisor, self._whole(1))
        return emit("Div", operand, divisor)

    def guarded(self, outputs: list[str], nodes: Sequence[Node]) -> list[str]:
        """Return the outputs, behind a step that fails for sizes that were not verified."""
        b, model = self._b, self._model
        least = {axis.symbol: axis.symbol + axis.low for axis in model.axes}
        needed = dict.fromkeys([*model.conditions, *bounds_of(primitives_of(model.graph))])
        open_ = [size for size in needed if not is_never_negative(substitute(size, least))]
        for axis in model.axes:
            open_ += axis.symbol - axis.low, axis.high - axis.symbol
        margins = list(map(self._whole, open_))
        below = b.emit("Less", b.emit("Concat", *margins, *self._margins, axis=0), b.literal(0))
        count = b.emit("ReduceSum", b.cast(below, np.bool_, np.int64))
        # ONNX has no assertion, but an index out of range is an error, which names its node.
        name = f"These sizes were not verified. The model takes those that fit it{model.ranges()}"
        zero = b.emit_as(b.names.like(name), "Gather", b.literal([0]), count)

        def behind(y: str, node: Node) -> str:
            if not node.shape:
                return b.emit("Squeeze", b.emit("Unsqueeze", y, zero))
            return b.emit("Reshape", y, b.emit("Add", b.emit("Shape", y), zero), allowzero=1)

        return list(map(behind, outputs, nodes))
