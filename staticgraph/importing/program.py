"""Runs a graph, one operator at a time.

A value is a Variable, or else *known*: it follows from constants and shapes alone, and is `Sizes`
or a NumPy array.
Arithmetic on known values runs at once and is not recorded, so a trace has only its results.

Like the operators, this is part of the runtime, which no proof watches. So it reads nothing that
can change but its arguments, and leaves `config` to the functions that it calls.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.recording import Immutable
from staticgraph.core.variable import Variable, as_variable, distinct
from staticgraph.errors import ShapeError, explained
from staticgraph.importing.conditions import Condition, holds
from staticgraph.importing.graph import OF_SHAPE_ALONE, Graph, Node, Port
from staticgraph.importing.operators import OPERATORS
from staticgraph.importing.operators.control import Subgraph
from staticgraph.importing.operators.table import Operator, beside, read
from staticgraph.importing.sizes import SMALL, Sizes, on_sizes
from staticgraph.ir import Array, Value, describe, ops
from staticgraph.ir.op import suspended
from staticgraph.support.arrays import is_array

_NOWHERE = np.empty(0, np.float32)


def _call(entry: Operator, given: Sequence[Value], attributes: Any, like: Value) -> Sequence[Value]:
    operands = list(given)
    for place, x in enumerate(given):
        if place in entry.settings:
            operands[place] = None if x is None else read(x)
        elif type(x) is Sizes and place in entry.as_given:
            operands[place] = x.array()
        elif place not in entry.as_given:
            operands[place] = beside(like, x)
    if "like" in entry.signature.parameters:
        attributes = attributes | {"like": like}
    results = entry.function(*operands, **attributes)
    return results if type(results) is tuple else (results,)


def evaluate_known(node: Node, given: Sequence[Array]) -> list[Array]:
    entry = OPERATORS[node.kind]
    with suspended():
        like = _NOWHERE if entry.on_sizes else as_variable(_NOWHERE)
        results = _call(entry, given, node.attributes, like)
        return [np.asarray(y.array if isinstance(y, Variable) else y) for y in results]


class _Step(NamedTuple):
    node: Node
    known_up_to: float
    """If its inputs are known and none is larger, it runs at once."""
    blocks: dict[str, _Block]
    last_reads: list[str]


class _Block(NamedTuple):
    graph: Graph
    steps: list[_Step]
    outer: list[str]
    """The names that it uses and no node of its own defines."""


def _deciding_shapes(graph: Graph) -> set[str]:
    """Return the values that an operator needs as numbers, and those that they come from."""
    found: set[str] = set()
    for node in reversed(list(graph.all_nodes())):
        settings = OPERATORS[node.kind].settings
        found.update([name for place, name in enumerate(node.inputs) if place in settings])
        if node.kind not in OF_SHAPE_ALONE and not found.isdisjoint(node.outputs):
            found.update(node.inputs, *[each.outputs for each in node.subgraphs.values()])
        found.discard("")
    return found


class Program(Immutable):
    """A graph with its constants. The weights, which belong to the model, come with each call."""

    def __init__(
        self,
        graph: Graph,
        ports: Sequence[Port],
        weights: Mapping[str, tuple[str, ...]],
        constants: Mapping[str, Array],
    ) -> None:
        self._conditions: tuple[Condition, ...] = ()
        self.graph, self.ports, self.weights = graph, tuple(ports), dict(weights)
        used = set(graph.outputs).union(*[node.reads for node in graph.nodes])
        self._constants = {name: array for name, array in constants.items() if name in used}
        self._lock_constants()
        self._deciding = _deciding_shapes(graph)
        self._main = self._plan(graph)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock_constants()

    def _lock_constants(self) -> None:
        """A result may be a view of one."""
        for array in self._constants.values():
            array.flags.writeable = False

    def under(self, conditions: Iterable[Condition]) -> Program:
        """Return a program that refuses sizes which fail any of these."""
        confined = copy.copy(self)
        confined._conditions = tuple(conditions)
        return confined

    def value_names(self) -> list[str]:
        fixed = self.graph.free_of_data([*self._constants, *self.weights])
        return [name for node in self.graph.nodes for name in node.outputs if name not in fixed]

    def _plan(self, graph: Graph) -> _Block:
        steps, live = [], set(graph.outputs)
        own = {name for node in graph.nodes for name in node.outputs} - {""}
        for node in reversed(graph.nodes):
            if node.kind == "Loop":
                node = node._replace(
                    attributes=node.attributes | {"is_counted": self._counts(node)}
                )
            limit: float = SMALL if OPERATORS[node.kind].on_sizes else -1
            is_plain = not node.subgraphs and not node.kind.startswith(("Random", "Dropout"))
            is_plain = is_plain and "Sequence" not in node.kind
            limit = np.inf if is_plain and not self._deciding.isdisjoint(node.outputs) else limit
            blocks = {key: self._plan(each) for key, each in node.subgraphs.items()}
            named = node.reads.union(node.outputs)
            steps.append(_Step(node, limit, blocks, list((named & own) - live)))
            live |= named
        return _Block(graph, steps[::-1], sorted(live - own))

    def _counts(self, loop: Node) -> bool:
        """Tell whether every step of a loop does the same, until it has taken them all."""
        body = loop.attributes["body"]
        goes_on = body.outputs[0] == body.inputs[1] or self._constants.get(body.outputs[0])
        has_sequences = any(port.dtype is None for port in body.output_ports[1:])
        return bool(goes_on) and not has_sequences and self._deciding.isdisjoint(body.inputs)

    def run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: Mapping[Any, Any]
    ) -> Any:
        """`weights` has the model's parameters and persistent arrays by their paths."""
        inputs = self._inputs(args, kwargs)
        stored = {name: as_variable(weights[path]) for name, path in self.weights.items()}
        like = next(iter([*stored.values(), *inputs]), None)
        like = as_variable(_NOWHERE) if like is None else like
        results: list[Variable] = []
        for y in self._run(self._main, self._constants | stored, like, inputs):
            y = beside(like, y.copy() if type(y) is np.ndarray else y)
            is_taken = any([y is x for x in (*inputs, *results, *stored.values())])
            results.append(distinct(y, y) if is_taken else y)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, block: _Block, outer: dict[str, Any], like: Value, inputs: Any) -> list[Value]:
        values = outer | dict(zip(block.graph.inputs, inputs, strict=True))
        for node, limit, blocks, last_reads in block.steps:
            given: list[Any] = [values[name] if name else None for name in node.inputs]
            attributes = node.attributes
            for key, inner in blocks.items():
                run = functools.partial(self._run, inner, values, like)
                seen = [x for x in map(values.get, inner.outer) if isinstance(x, Variable)]
                attributes = attributes | {key: Subgraph(inner.graph, run, seen)}
            try:
                if (sizes := on_sizes(node, given)) is not None:
                    results: Sequence[Value] = [sizes]
                elif limit > 0 and _are_known(given, limit):
                    arrays = [x.array() if type(x) is Sizes else x for x in given]
                    results = evaluate_known(node, arrays)
                else:
                    results = _call(OPERATORS[node.kind], given, attributes, like)
            except Exception as error:
                error.add_note(
                    f"  in the imported {node.kind} node {node.name or node.outputs[0]!r}"
                )
                raise
            values.update(zip(node.outputs, results, strict=False))
            for name in last_reads:
                del values[name]
        return [values[name] for name in block.graph.outputs]

    def _inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Variable]:
        names = [port.name for port in self.ports]
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            summary = f"the model takes {', '.join(map(repr, self.ports)) or 'no input'}."
            cause = f"it received {len(args)} by position, and {list(kwargs)} by name."
            raise TypeError(explained(summary, cause, "give each input once."))
        given = [*args, *[kwargs[name] for name in names[len(args) :]]]
        inputs = [_checked(port, x) for port, x in zip(self.ports, given, strict=True)]
        shapes = {name: x.shape for name, x in zip(names, inputs, strict=True)}
        for term, text in self._conditions:
            if not holds(term, shapes):
                raise ShapeError(
                    f"the model was imported for sizes with {text}.",
                    cause=f"it received {shapes}, for which the module takes another branch.",
                    fix="import the module again, with examples of such sizes.",
                )
        return inputs


def _are_known(given: list[Any], limit: float) -> bool:
    for x in given:  # noqa: SIM110  (A generator takes three times as long.)
        if x is not None and (type(x) not in (np.ndarray, Sizes) or x.size > limit):
            return False
    return True


def _checked(port: Port, x: Any) -> Variable:
    assert port.dtype is not None
    if not (isinstance(x, Variable) or is_array(x)):
        summary, fix = f"the model takes {port!r}.", f"use numpy.asarray(value, '{port.dtype}')."
        fix = "unpack it, as in model(**inputs)." if isinstance(x, Mapping) else fix
        raise TypeError(explained(summary, f"it received a {x.__class__.__name__}.", fix))
    x = as_variable(x)
    is_widened = x.dtype.kind in "iub" and port.dtype.kind in "iu"
    if x.dtype != port.dtype and not (is_widened and np.can_cast(x.dtype, port.dtype)):
        fix = f"convert it with array.astype('{port.dtype}')."
    elif not port.takes(x.shape):
        fix = "give that shape, or export the model again for such sizes."
    else:
        return ops.cast(x, port.dtype)
    raise ShapeError(f"the model takes {port!r}.", cause=f"it received {describe(x)}.", fix=fix)
