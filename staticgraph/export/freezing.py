"""A model with its example arguments, from which frozen models are made."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.capture import CaptureError
from staticgraph.capture.export import capture_call, is_tensor
from staticgraph.core.backprop import grad
from staticgraph.core.link import Link
from staticgraph.core.random import generator
from staticgraph.core.variable import as_array, as_variable
from staticgraph.devices.device import CPU
from staticgraph.errors import ExportError, refusal
from staticgraph.export.carrying import require_nothing_carried
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.ir import Array, Graph, Kind, Node, Shape, describe
from staticgraph.ir.scan import nested_nodes
from staticgraph.support.configuration import force_backprop_mode, using_config
from staticgraph.support.tree import leaves, map_leaves


def _indices(tree: Any) -> Any:
    """Return `tree` with each array replaced by its number, and all else by None."""
    numbers = itertools.count()
    return map_leaves(lambda x: next(numbers) if is_tensor(x) else None, tree)


def _frozen_schedule(model: Any) -> Frozen | None:
    """Return what a loaded or compiled schedule computes, or None for any other model."""
    if isinstance(frozen := getattr(model, "_frozen", None), Frozen):
        return frozen
    if isinstance(graph := getattr(model, "graph", None), Graph):
        return Frozen(graph, {}, tuple(range(len(graph.outputs))))
    return None


class Example:
    """`args` is one input, a list or tuple of arguments, or a dictionary of keyword arguments."""

    def __init__(
        self, model: Any, args: Any, train: bool = False, keeps_state: bool = False
    ) -> None:
        self.keeps_state = keeps_state
        self.model, self.train, self.schedule = model, train, _frozen_schedule(model)
        if self.schedule is None and not callable(model):
            raise TypeError(f"give a link, a function or a schedule, not a {type(model).__name__}")
        if not isinstance(args, list | tuple | dict):
            if not is_tensor(args):
                raise TypeError(f"args must hold arrays or Variables, not {type(args).__name__}")
            args = [args]
        self.args, self.structure = args, _indices(args)
        self.arrays = [CPU.send(as_array(x)) for x in leaves(args) if is_tensor(x)]

    def _call(self, function: Any, args: Any) -> Any:
        with using_config("train", self.train):
            return function(**args) if isinstance(args, dict) else function(*args)

    def freeze(self) -> Frozen:
        """Return the model for a file, none of which can ask for bfloat16 products."""
        frozen = self.checked_record()
        for node in nested_nodes(frozen.graph):
            if getattr(node.op, "precision", "float32") != "float32":
                raise refusal(
                    "the model cannot be exported while it multiplies in bfloat16.",
                    cause="the file would hold float32 products, whose results differ.",
                    fix='export it with config.matmul_precision = "float32".',
                    site=node.site,
                )
        return frozen

    def checked_record(self) -> Frozen:
        """Record the model on the example, and make sure that another call would do the same."""
        if self.schedule is not None:
            return self.schedule.at(self.schedule.sizes_of(self.arrays))
        first = self.record()
        _require_same(first, self.record())
        require_nothing_carried(first, self._record_two_calls())
        return first

    def record(self, shapes: Sequence[Shape] | None = None) -> Frozen:
        """Record the model on the example, or as if its arrays had other shapes."""
        results: list[Any] = []

        def run(args: Any) -> Any:
            results.append(_indices(result := self._call(self.model, args)))
            return result

        return Frozen(*self._captured(shapes, run, self.args), *results)

    def _record_two_calls(self) -> Frozen:
        def run(*calls: Any) -> Any:
            return [self._call(self.model, args) for args in calls][-1]

        return Frozen(*self._captured(None, run, self.args, self.args), None)

    def _captured(self, shapes: Any, run: Any, *calls: Any) -> tuple[Graph, dict[Node, Array]]:
        # The capture names parameters, and restores state, starting from this link.
        run.__self__ = getattr(self.model, "__self__", self.model)
        try:
            with using_config("train", self.train):
                captured = capture_call(run, calls, shapes, self.keeps_state)
        except CaptureError as error:
            raise ExportError(str(error)) from None
        graph = captured.graph
        if not graph.outputs:
            cause = "it returned no array or Variable."
            raise refusal("there is nothing to export.", cause, "return the model's results.")
        weights = zip(graph.inputs[len(calls) * len(self.arrays) :], captured.arrays, strict=True)
        # To the next recording, a model that held the state itself would seem able to read it.
        state = {target for target, _ in graph.writes}
        return graph, {node: CPU.send(x.copy() if node in state else x) for node, x in weights}

    def gradients(self, seeds: Sequence[Array] | None) -> dict[str, Array]:
        """Return the gradient of each parameter by its path, computed on a copy of the model."""
        if not isinstance(self.model, Link):
            raise TypeError("gradients are written for a link's parameters, so give a link")
        self.record()  # It initializes what is uninitialized, for the model and its copy alike.
        model, state = copy.deepcopy(self.model), generator.state
        with force_backprop_mode(), using_config("use_static_graph", False):
            ys = [as_variable(y) for y in leaves(self._call(model, self.args)) if is_tensor(y)]
            generator.state = state
            parameters = dict(model.namedparams(include_uninit=False))
            gradients = grad(ys, list(parameters.values()), seeds)
        return {
            path: CPU.send(np.zeros_like(x.array) if gx is None else gx.array)
            for (path, x), gx in zip(parameters.items(), gradients, strict=True)
        }


def listed(option: str, value: Any, structure: Any) -> list[Any]:
    """Return an option's entry, or None, for each index in `structure`."""
    count = sum(index is not None for index in leaves(structure))
    if value is None:
        return [None] * count
    if isinstance(value, Mapping):
        if not isinstance(structure, dict) or value.keys() - structure.keys():
            keys = list(structure) if isinstance(structure, dict) else "none"
            raise ValueError(f"{option} has the keys {list(value)}, but the model's are {keys}")
        parts = [listed(option, value.get(key), part) for key, part in structure.items()]
        return [entry for part in parts for entry in part]
    if option == "input_shapes":
        is_single = not any(size is None or isinstance(size, list | tuple) for size in value)
    else:
        is_single = isinstance(value, str)
    entries = [value] if is_single else list(value)
    if len(entries) != count:
        raise ValueError(f"{option} has {len(entries)} entries, but the model has {count} arrays")
    return entries


def _require_same(first: Frozen, second: Frozen) -> None:
    twins: dict[Node, Node] = {}
    for a, b in itertools.zip_longest(first.graph.nodes, second.graph.nodes):
        same = a and b and b.inputs == tuple(map(twins.get, a.inputs))
        same = same and (a.op == b.op or a.op.kind is b.op.kind is Kind.OPAQUE)
        if same and a in first.weights and not label_of(a):
            same = np.array_equal(first.weights[a], second.weights[b], equal_nan=True)
        if not same:
            raise refusal(
                "the model cannot be exported, since it does something else on each call.",
                cause="it uses NumPy's or Python's random numbers, or state that changes.",
                fix="draw with F.gaussian or F.dropout, or pass the value as an argument.",
                site=(a or b).site or next((x.site for x in first.graph.users.get(a, ())), None),
            )
        twins[a] = b


def require_stateless(model: Frozen, target: str) -> None:
    """Refuse a model that overwrites an array, apart from the counter behind random numbers."""
    for array, value in model.graph.writes:
        if array.spec != ((), np.uint64):
            raise refusal(
                f"the model overwrites {label_of(array) or describe(array)} on each call.",
                cause=f"a model in {target} keeps no state from one call to the next.",
                fix="take the state as an argument, and return its new value.",
                site=value.site,
            )
