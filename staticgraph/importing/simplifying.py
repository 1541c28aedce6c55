"""Drops the nodes that change nothing, that repeat another, or that small constants decide."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from staticgraph.errors import InvalidType
from staticgraph.importing.graph import Graph, Node, Port
from staticgraph.importing.operators import OPERATORS
from staticgraph.importing.operators.table import DTYPES
from staticgraph.importing.patterns import Patterns
from staticgraph.importing.program import evaluate_known
from staticgraph.importing.sizes import SMALL
from staticgraph.ir import Array

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_MOST_FOLDED_INPUTS = 3  # Each may multiply the size of a result, unless they are concatenated.


class Simplifier:
    """Adds what it folds to `constants`."""

    def __init__(self, constants: dict[str, Array], ports: dict[str, Port]) -> None:
        self._constants, self._ports = constants, ports
        self._aliases: dict[str, str] = {}
        self._small: dict[Any, str] = {}
        for name in list(constants):
            self._note_constant(name, constants[name])

    def simplify(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        seen: dict[Any, Node] = {}
        patterns = Patterns(self._constants, self._ports)
        for node in graph.nodes:
            inner = {key: self.simplify(each) for key, each in node.subgraphs.items()}
            node = node._replace(
                inputs=self._renamed(node.inputs), attributes=node.attributes | inner
            )
            node = self._with_known_dtype(node)
            if self._changes_nothing(node):
                self._aliases[node.outputs[0]] = node.inputs[0]
            elif not self._is_folded(node) and not self._repeats(node, seen):
                nodes.append(patterns.made_whole(node))
        return graph._replace(nodes=tuple(nodes), outputs=self._renamed(graph.outputs))

    def _renamed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple([self._aliases.get(name, name) for name in names])

    def _note_constant(self, name: str, array: Array) -> None:
        self._constants[name] = array
        if array.size <= SMALL:
            key = (array.dtype, array.shape, array.tobytes())
            self._aliases[name] = self._small.setdefault(key, name)

    def _dtype(self, name: str) -> Any:
        return (self._constants[name] if name in self._constants else self._ports[name]).dtype

    def _with_known_dtype(self, node: Node) -> Node:
        if node.kind != "CastLike" or (dtype := self._dtype(node.inputs[1])) is None:
            return node
        return node._replace(kind="Cast", inputs=node.inputs[:1], attributes={"to": _CODES[dtype]})

    def _changes_nothing(self, node: Node) -> bool:
        if node.kind == "Dropout" and len(node.outputs) == 1:
            return not node.inputs[2:] or not np.any(self._constants.get(node.inputs[2], True))
        if node.kind == "Cast":
            return _CODES.get(self._dtype(node.inputs[0])) == node.attributes["to"]
        return node.kind == "Identity"

    def _is_folded(self, node: Node) -> bool:
        given: list[Any] = [self._constants.get(name) for name in node.inputs]
        pairs = zip(node.inputs, given, strict=True)
        are_small = all([x is not None and x.size <= SMALL for name, x in pairs if name])
        is_bounded = len(given) <= _MOST_FOLDED_INPUTS or node.kind in ("Concat", "Slice")
        if OPERATORS[node.kind].on_sizes and are_small and is_bounded:
            # A branch that is never taken may hold a mistake, so errors wait for the call.
            errors = (ArithmeticError, InvalidType, LookupError, TypeError, ValueError)
            with contextlib.suppress(*errors), np.errstate(all="ignore"):
                (result,) = evaluate_known(node, given)
                if result.size <= SMALL:
                    self._note_constant(node.outputs[0], result)
                    return True
        return False

    def _repeats(self, node: Node, seen: dict[Any, Node]) -> bool:
        if not OPERATORS[node.kind].on_sizes:
            return False
        first = seen.setdefault((node.kind, node.inputs, repr(node.attributes)), node)
        if first is not node:
            self._aliases[node.outputs[0]] = first.outputs[0]
        return first is not node
