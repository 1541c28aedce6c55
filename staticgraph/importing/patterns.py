"""Finds attention, layer normalization, GELU and log-sigmoid that were exported in pieces.

Only the last node of a pattern is replaced. The others stay if anything else reads them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from staticgraph.importing.graph import Node, Port
from staticgraph.importing.operators.attention import Zeroed
from staticgraph.ir import Array

_MOST_FACTORS = 8


def _is_near(value: float | None, wanted: float) -> bool:
    """Allow for constants that were rounded to float32, or typed with seven digits."""
    return value is not None and math.isclose(value, wanted, rel_tol=1e-6)


class Patterns:
    """Is shown the nodes of one graph, in order."""

    def __init__(self, constants: dict[str, Array], ports: dict[str, Port]) -> None:
        self._constants, self._ports = constants, ports
        self._makers: dict[str, Node] = {}

    def made_whole(self, node: Node) -> Node:
        """Return one node for the pattern that ends with this one, or else this one."""
        self._makers[node.outputs[0]] = node
        finders = {"Mul": self._gelu, "Div": self._gelu, "Add": self._layer_norm}
        find = (finders | {"MatMul": self._attention, "Log": self._log_sigmoid}).get(node.kind)
        for kind, inputs, attributes in find(node.outputs[0]) if find else ():
            node = self._makers[node.outputs[0]] = Node(
                kind, inputs, node.outputs, attributes, node.name
            )
            break
        return node

    def _operands(self, name: str, kind: str) -> Iterator[tuple[str, ...]]:
        """Yield the inputs of the node that makes a value, in each order that means the same."""
        node = self._makers.get(name)
        if node is not None and node.kind == kind:
            yield node.inputs
            if kind in ("Add", "Mul"):
                yield node.inputs[::-1]

    def _number(self, name: str) -> float | None:
        array = self._constants.get(name)
        return None if array is None or array.shape not in ((), (1,)) else float(array.item())

    def _scaled(self, name: str) -> tuple[float, str]:
        """Split a value into a constant factor and the rest."""
        scale = 1.0
        for _ in range(_MOST_FACTORS):
            options = [(x, self._number(k), 1) for x, k in self._operands(name, "Mul")]
            options += [(x, self._number(k), -1) for x, k in self._operands(name, "Div")]
            found = [(x, k**power) for x, k, power in options if k and 1e-30 < abs(k) < 1e30]
            if not found:
                break
            name, scale = found[0][0], scale * found[0][1]
        return scale, name

    def _factors(self, name: str, x: str = "", depth: int = 3) -> tuple[float, list[str]]:
        """Split a product into its constant and its other factors. `x` is not split further."""
        scale, name = (1.0, name) if name == x else self._scaled(name)
        for base, exponent in self._operands(name, "Pow") if name != x else ():
            if self._number(exponent) in (2, 3):
                return scale, [base] * int(self._constants[exponent].item())
        for pair in self._operands(name, "Mul") if depth and name != x else ():
            (a, left), (b, right) = (self._factors(each, x, depth - 1) for each in pair)
            return scale * a * b, left + right
        return scale, [name]

    def _is_term(self, name: str, scale: float, x: str, power: int = 1) -> bool:
        found, factors = self._factors(name, x)
        return _is_near(found, scale) and factors == [x] * power

    def _gelu(self, y: str) -> Iterator[Any]:
        """x * (1 + erf(x / sqrt(2))) / 2, or the tanh form, in any order of the factors."""
        scale, product = self._scaled(y)
        for left, right in self._operands(product, "Mul"):
            gain, gate = self._scaled(right)
            half, bare = self._scaled(left)
            for x, rest in ((left, 1.0), (bare, half)):
                for one, curve in self._operands(gate, "Add"):
                    if self._number(one) == 1 and _is_near(scale * gain * rest, 0.5):
                        yield from (
                            ("Gelu", (x,), {"approximate": f}) for f in self._forms(curve, x)
                        )

    def _forms(self, curve: str, x: str) -> Iterator[str]:
        if self._ports[x].shape == ():  # A number of shape (1,) would give it an axis.
            return
        for (inner,) in self._operands(curve, "Erf"):
            if self._is_term(inner, math.sqrt(0.5), x):
                yield "none"
        for (inner,) in self._operands(curve, "Tanh"):
            scale, total = self._scaled(inner)
            for linear, cubic in self._operands(total, "Add"):
                is_polynomial = linear == x and self._is_term(cubic, 0.044715, x, 3)
                if is_polynomial and _is_near(scale, math.sqrt(2 / math.pi)):
                    yield "tanh"

    def _log_sigmoid(self, y: str) -> Iterator[Any]:
        """In pieces, it is -inf below -104, and so is a cross entropy that is made of it."""
        for operands in self._operands(self._makers[y].inputs[0], "Sigmoid"):
            yield "staticgraph.LogSigmoid", operands, {}

    def _reduced(self, name: str, kind: str = "ReduceMean") -> tuple[str, Any]:
        """Return what this is a reduction of, and the axes, if those are constant and kept."""
        for x, *given in self._operands(name, kind):
            attributes = self._makers[name].attributes
            axes = self._constants.get(given[0]) if given else attributes.get("axes")
            if axes is not None and attributes.get("keepdims", 1):
                return x, axes.ravel().tolist() if given else axes
        return "", None

    def _layer_norm(self, y: str) -> Iterator[Any]:
        for scaled, beta in self._operands(y, "Add"):
            for standard, gamma in self._operands(scaled, "Mul"):
                for centered, deviation in self._operands(standard, "Div"):
                    for x, axes, epsilon in self._standardized(centered, deviation):
                        settings = {"axes": axes, "epsilon": epsilon}
                        yield "staticgraph.LayerNorm", (x, gamma, beta), settings

    def _standardized(self, centered: str, deviation: str) -> Iterator[tuple[str, Any, float]]:
        for x, mean in self._operands(centered, "Sub"):
            for (total,) in self._operands(deviation, "Sqrt"):
                for variance, small in self._operands(total, "Add"):
                    (squares, axes), epsilon = self._reduced(variance), self._number(small)
                    is_variance = axes and self._factors(squares, centered) == (1, [centered] * 2)
                    if is_variance and self._reduced(mean) == (x, axes) and epsilon is not None:
                        yield x, axes, epsilon

    def _attention(self, y: str) -> Iterator[Any]:
        weights, value = self._makers[y].inputs
        guard = ""
        for is_hidden, zero, kept in self._operands(weights, "Where"):
            if self._number(zero) == 0:
                guard, weights = is_hidden, kept
        for (total,) in self._operands(weights, "Softmax"):
            for scores, *mask in [(total,), *self._operands(total, "Add")]:
                scale, product = self._scaled(scores)
                if (zeroed := self._zeroed(guard, weights, mask) if guard else "nothing") is None:
                    continue
                for pair in self._operands(product, "MatMul"):
                    (a, query), (b, columns) = map(self._scaled, pair)
                    settings = {
                        "scale": scale * a * b,
                        "normalizing": self._makers[weights].attributes,
                        "zeroed": zeroed,
                    }
                    yield "staticgraph.Attention", (query, columns, value, *mask), settings

    def _zeroed(self, guard: str, weights: str, mask: list[str]) -> Zeroed | None:
        """PyTorch looks for NaN in the weights, and ONNX's `Attention` for -inf in the mask."""
        is_by_rows = self._makers[weights].attributes.get("axis", -1) == -1
        for largest, lowest in self._operands(guard, "Equal") if mask and is_by_rows else ():
            is_infinite = self._number(lowest) == -math.inf
            if is_infinite and self._reduced(largest, "ReduceMax") == (mask[0], [-1]):
                return "hidden rows"
        return "NaN" if (weights,) in self._operands(guard, "IsNaN") else None
