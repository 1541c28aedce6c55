"""Finds attention among primitives, however it was written, together with its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from staticgraph.compiler.passes.internal_ops import RoundedContract, RoundToBfloat16
from staticgraph.ir import ops
from staticgraph.ir.elementwise import (
    GOLDEN_GAMMA,
    Add,
    BitwiseAnd,
    Cast,
    Divide,
    Exp,
    LessEqual,
    Maximum,
    Multiply,
    Subtract,
    Uniform,
    Where,
)
from staticgraph.ir.graph import Graph, Node
from staticgraph.ir.movement import Reshape
from staticgraph.ir.op import Kind, Op
from staticgraph.ir.reductions import Contract, Max, Sum
from staticgraph.ir.sources import Constant, Iota

QUERY, KEY = -2, -1
"""The axes of the scores."""


class Factor(NamedTuple):
    """An operand of a contraction, and its axes in the order (batch..., queries or keys, other)."""

    node: Node
    axes: tuple[int | None, ...]

    @property
    def width(self) -> Any:
        return self.node.shape[self.axes[-1] or 0]

    def matrices(self) -> Node:
        """Return it in that order, with a size of 1 where it lacks an axis."""
        turned = ops.transpose(self.node, [axis for axis in self.axes if axis is not None])
        return ops.reshape(turned, [1 if i is None else self.node.shape[i] for i in self.axes])


class Use(NamedTuple):
    """A contraction of something shaped like the scores with `other`."""

    other: Factor
    result: Factor


@dataclass
class Match:
    """The names of `operands` and `uses` are those of the kernel's description."""

    weights: Node
    operands: dict[str, Node] = field(default_factory=dict)
    uses: dict[str, Use] = field(default_factory=dict)
    factors: dict[str, Factor] = field(default_factory=dict)
    """The operands of the contractions that give the scores and the weights' gradient."""
    is_causal: bool = False
    zeroes_empty_rows: bool = False
    rounds_to_bfloat16: bool = False

    @property
    def widths(self) -> list[Any]:
        factors = [*self.factors.values(), *[use.other for use in self.uses.values()]]
        return [factor.width for factor in factors]


class _Mismatch(Exception):
    pass


def find_attention(graph: Graph) -> Iterator[Match]:
    """Yield each softmax that has no use but in attention, so that it need not be stored."""
    for node in graph.nodes:
        if type(node.op) is Exp and node.ndim >= 2 and node.dtype.char in "fd":
            try:
                yield _Matcher(graph, node).match
            except _Mismatch:
                continue


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _is(node: Node, value: float) -> bool:
    return isinstance(node.op, Constant) and node.op.value == value


def _other(node: Node, operand: Node) -> Node:
    return node.inputs[node.inputs[0] is operand]


def _factor(node: Node, letters: str, wanted: str) -> Factor:
    _require(set(letters) <= set(wanted) and set(wanted[-2:]) <= set(letters))
    return Factor(node, tuple([letters.index(x) if x in letters else None for x in wanted]))


def _unviewed(node: Node) -> Node:
    while node.op.kind is Kind.VIEW:
        node = node.inputs[0]
    return node


class _Matcher:
    """Goes back from an exponential to its product, and then on to all that comes of it."""

    def __init__(self, graph: Graph, exponential: Node) -> None:
        self.users, self.shape = graph.users, exponential.shape
        self.inside: set[Node] = set()
        """The values that the kernels would never store."""
        self.scaling: Node | None = None
        self.hiding: Node | None = None
        self.match = match = Match(exponential)
        self._scores(self._softmax(exponential))
        self._uses()
        ends = {use.result.node for use in match.uses.values()}
        _require(self.inside.isdisjoint(graph.roots))
        _require(all([x in self.inside or x in ends for y in self.inside for x in self.users[y]]))
        given = [*match.operands.values(), *[x.node for x in match.factors.values()]]
        _require(self.inside.isdisjoint(given))
        # One kernel gives all gradients, so none may lead to an operand.
        gradients = [use for name, use in match.uses.items() if name != "result"]
        given += [use.other.node for use in gradients]
        first = min([use.result.node.serial for use in gradients], default=math.inf)
        older = [x for node in given for x in ([node] if node in self.users else node.inputs)]
        _require(all([_unviewed(node).serial < first for node in older]))

    @property
    def contraction(self) -> type[Op]:
        return RoundedContract if self.match.rounds_to_bfloat16 else Contract

    def _take(self, node: Node, kind: type[Op]) -> tuple[Node, ...]:
        """Return the operands of a node that has to be of this kind."""
        _require(type(node.op) is kind)
        if kind in (Max, Sum):
            _require(node.op.axes == (len(self.shape) - 1,))  # type: ignore[attr-defined]
        self.inside.add(node)
        return node.inputs

    def _users(self, node: Node, *kinds: type[Op]) -> list[Node]:
        return [user for user in self.users[node] if type(user.op) in kinds]

    def _only_user(self, node: Node, *kinds: type[Op]) -> Node:
        users = self._users(node, *kinds)
        _require(len(users) == 1)
        self._take(users[0], type(users[0].op))
        return users[0]

    def _softmax(self, exponential: Node) -> Node:
        """Return the scores."""
        (shifted,) = self._take(exponential, Exp)
        scores, peak = self._take(shifted, Subtract)
        total = self._only_user(exponential, Sum)
        if type(peak.op) is Maximum:
            peak, lowest = self._take(peak, Maximum)
            total = self._only_user(total, Maximum)
            _require(_is(lowest, np.finfo(peak.dtype).min) and _is(total.inputs[1], 1))
            self.match.zeroes_empty_rows = True
        _require(self._take(peak, Max) == (scores,))
        weights = self._only_user(total, Divide)
        if weights.inputs != (exponential, total):
            _require(_is(weights.inputs[0], 1))
            weights = self._only_user(inverse := weights, Multiply)
            _require(_other(weights, inverse) is exponential)
        self.match.weights = weights
        return scores

    def _scores(self, node: Node) -> None:
        operands = self.match.operands
        if type(node.op) is Where:
            self.hiding = node
            allowed, node, hidden = self._take(node, Where)
            if is_inverted := hidden.size != 1:
                node, hidden = hidden, node
            _require(hidden.size == 1)
            operands["hidden"] = hidden
            if is_inverted:
                operands["allowed"] = ops.invert(allowed)
            elif (rest := self._without_causal(allowed, hidden)) is not None:
                operands["allowed"] = rest
        if type(node.op) is Add:
            node, operands["bias"] = sorted(
                self._take(node, Add), key=self._is_product, reverse=True
            )
        if type(node.op) in (Multiply, Divide):
            self.scaling = node
            node, operands["scale"] = self._scaled(node)
        self.match.rounds_to_bfloat16 = type(node.op) is RoundedContract
        self.match.factors["query"], self.match.factors["key"] = self._product(node)

    def _is_product(self, node: Node) -> bool:
        sources = node.inputs if type(node.op) in (Multiply, Divide) else [node]
        return any([isinstance(x.op, Contract) and x.shape == self.shape for x in sources])

    def _scaled(self, node: Node) -> tuple[Node, Node]:
        x, scale = self._take(node, type(node.op))
        if type(node.op) is Divide:
            _require(isinstance(scale.op, Constant) and 2**-32 < abs(float(scale.op.value)) < 2**32)
            return x, Node(Constant.of(1 / scale.op.value, scale.dtype))  # type: ignore[attr-defined]
        x, scale = (x, scale) if scale.size == 1 else (scale, x)
        _require(scale.size == 1)
        return x, scale

    def _without_causal(self, allowed: Node, hidden: Node) -> Node | None:
        """Note a causal mask, and return what else there is."""
        parts = allowed.inputs if type(allowed.op) is BitwiseAnd else (allowed,)
        others = [part for part in parts if not self._is_causal(part)]
        if len(others) == len(parts) or not _is(hidden, -math.inf):
            return allowed
        self.match.is_causal = True
        return others[0] if others else None

    def _is_causal(self, node: Node) -> bool:
        match node:
            case Node(LessEqual(), [Node(Reshape(), [Node(Iota())]) as keys, queries]):
                is_ramp = type(queries.op) is Reshape and type(queries.inputs[0].op) is Iota
                rows, columns = self.shape[QUERY:]
                is_across = keys.shape[KEY:] == (columns,) and keys.size == columns
                is_down = queries.shape[QUERY:] == (rows, 1) and queries.size == rows
                return is_ramp and is_across and is_down and keys.dtype == np.int64
        return False

    def _product(self, node: Node) -> tuple[Factor, Factor]:
        """Return the factor with a row for each query, and the one with a row for each key."""
        a, b = self._take(node, self.contraction)
        op = node.op
        assert isinstance(op, Contract)
        summed = "".join(x for x in op.left if x not in op.result)
        _require(node.shape == self.shape and len(summed) == 1)
        pairs = [(a, op.left), (b, op.right)][:: 1 if op.result[QUERY] in op.left else -1]
        rows, columns = (
            _factor(*pair, op.result[:QUERY] + op.result[axis] + summed)
            for pair, axis in zip(pairs, (QUERY, KEY), strict=True)
        )
        return rows, columns

    def _uses(self) -> None:
        weights = dropped = self.match.weights
        factors = None
        for user in self._users(weights, Multiply):
            if factors is None and self._is_dropout(_other(user, weights)):
                dropped, factors = user, _other(user, weights)
                self.inside.add(dropped)
        self._contractions(dropped, "result", "value_gradient")
        for user in self._users(weights, Multiply):
            if self._users(user, Sum):
                slopes = self._slopes(user, factors)
                self._contractions(slopes, "query_gradient", "key_gradient")
                break
        uses, given = self.match.uses, self.match.factors
        if "value_gradient" in uses:
            gradient = uses["value_gradient"].other
            _require(given.setdefault("gradient", gradient) == gradient)
        others = [uses[x].other for x in ("query_gradient", "key_gradient") if x in uses]
        _require(uses and all([other.width == given["key"].width for other in others]))

    def _is_dropout(self, node: Node) -> bool:
        node = node.inputs[0] if type(node.op) is Reshape and node.shape == self.shape else node
        match node:
            case Node(Multiply(), [Node(Cast(), [Node(LessEqual(), [ratio, numbers])]), gain]):
                pass
            case _:
                return False
        match numbers:
            case Node(
                Uniform(), [Node(Add(), [Node(Multiply(), [Node(Iota()) as ramp, step]), at])]
            ):
                fits = numbers.dtype == np.float32 and ramp.size == self.match.weights.size
                if fits and _is(step, GOLDEN_GAMMA) and ratio.size == gain.size == at.size == 1:
                    self.match.operands |= {"counter": at, "ratio": ratio, "gain": gain}
                    return True
        return False

    def _slopes(self, weighted: Node, factors: Node | None) -> Node:
        """Follow the softmax's gradient from its first product, and return that of the scores'."""
        weights = self.match.weights
        self.inside.add(weighted)
        product = given = _other(weighted, weights)
        if factors is not None:
            _require(factors in self._take(given, Multiply))
            product = _other(given, factors)
        self.match.factors["gradient"], self.match.factors["value"] = self._product(product)
        mean = self._only_user(weighted, Sum)
        centred = self._only_user(mean, Subtract)
        node = self._only_user(centred, Multiply)
        _require(centred.inputs == (given, mean) and _other(node, centred) is weights)
        if self.hiding is not None:
            slopes, node = node, self._only_user(node, Where)
            kept = 2 if self.hiding.inputs[1] is self.match.operands["hidden"] else 1
            _require(node.inputs[0] is self.hiding.inputs[0] and node.inputs[kept] is slopes)
            _require(_is(node.inputs[3 - kept], 0))
        if self.scaling is not None:
            slopes, node = node, self._only_user(node, type(self.scaling.op))
            scale = _other(self.scaling, self._scaled(self.scaling)[0])
            _require(node.inputs == (slopes, scale))
        return node

    def _contractions(self, node: Node, over_keys: str, over_queries: str) -> None:
        if self.match.rounds_to_bfloat16 and self._users(node, RoundToBfloat16):
            node = self._only_user(node, RoundToBfloat16)
        for user in self._users(node, self.contraction):
            op, other = user.op, _other(user, node)
            assert isinstance(op, Contract)
            own, letters = (op.left, op.right)[:: 1 if user.inputs[0] is node else -1]
            last = "".join(x for x in letters if x not in own)
            name, summed, kept = over_keys, own[KEY], own[QUERY]
            if summed in op.result:
                name, summed, kept = over_queries, kept, summed
            _require(len(last) == 1 and name not in self.match.uses and other not in self.inside)
            self.match.uses[name] = Use(
                _factor(other, letters, own[:QUERY] + summed + last),
                _factor(user, op.result, own[:QUERY] + kept + last),
            )
