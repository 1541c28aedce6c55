"""A graph in ONNX's vocabulary, as plain tuples."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.errors import ExportError, Site, refusal
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.export.names import Names
from staticgraph.export.onnx.sizes import Sizes
from staticgraph.ir import Array, Composite, Graph, Node, Op, Shape, Spec, trace
from staticgraph.ir.composite import Unexpanded, expansion
from staticgraph.ir.sizes import is_symbolic
from staticgraph.support.extras import require

Rule = Callable[..., str | None]
"""Takes the builder, a node and its operands' names. Returns its name, or None to decline."""

RULES: dict[type[Op], Rule] = {}


def translates(*operations: type[Op]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, rule))
        return rule

    return register


def element_type(dtype: Any) -> int:
    return require("onnx", "onnx").helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def parameter_name(label: str) -> str:
    return "param_" + re.sub(r"\W", "_", label)


class Step(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    domain: str = ""
    body: Subgraph | None = None  # Of a `Scan`.

    @property
    def reads(self) -> set[str]:
        return set(self.inputs).union(*[x.reads for x in self.body.steps] if self.body else ())

    @property
    def is_random(self) -> bool:
        is_inside = self.body is not None and any(step.is_random for step in self.body.steps)
        return self.kind.startswith("Random") or is_inside

    def giving(self, needed: set[str]) -> Step:
        """Return this step without the results of a scan that nobody reads."""
        if (body := self.body) is None:
            return self
        kept = {i for i, name in enumerate(self.outputs) if name in needed}
        while True:
            read = {body.outputs[i][0] for i in kept}
            steps = needed_steps(body.steps, read)
            if not (more := {i for i in range(body.carries) if body.inputs[i][0] in read} - kept):
                break
            kept |= more
        taken = [i for i in range(len(self.inputs)) if i in kept or i >= body.carries]
        inputs, outputs = [body.inputs[i] for i in taken], [body.outputs[i] for i in sorted(kept)]
        carries = sum(i < body.carries for i in kept)
        return self._replace(
            inputs=tuple([self.inputs[i] for i in taken]),
            outputs=tuple([self.outputs[i] for i in sorted(kept)]),
            body=Subgraph(inputs, outputs, steps, carries, body.reverse),
        )


class Subgraph(NamedTuple):
    inputs: list[tuple[str, Spec]]
    outputs: list[tuple[str, Spec]]
    steps: list[Step]
    carries: int
    reverse: bool


def needed_steps(steps: Sequence[Step], needed: set[str]) -> list[Step]:
    """Drop all that the `needed` names do not depend on, and add to them those that are left."""
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step.giving(needed))
            needed.update(kept[-1].reads)
    return kept[::-1]


class Builder:
    """Translates a frozen model. The same structure always gets the same names."""

    def __init__(self, opset: int, reserved: Iterable[str], custom: Rule) -> None:
        self.opset, self.custom = opset, custom
        self.names = Names(reserved)
        self.steps: list[Step] = []
        self.outputs: list[str] = []
        self.weights: dict[str, Array] = {}
        self.parameters: dict[str, str] = {}  # The name for each path in the model.
        self.literals: dict[str, Array] = {}
        self.values: dict[Node, str] = {}
        self.results: dict[str, tuple[str, ...]] = {}  # Of each scan.
        self._sizes: Sizes
        self.site: Site | None = None
        self._refusals: dict[str, ExportError] = {}

    def emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_as(self.names.numbered(kind), kind, *inputs, **attributes)

    def emit_as(self, name: str, kind: str, *inputs: str, **attributes: Any) -> str:
        self.steps.append(Step(kind, inputs, (name,), attributes))
        return name

    def literal(self, value: Any, dtype: Any = np.int64) -> str:
        """Return a number or an array. A number or a list that is symbolic is computed."""
        if is_symbolic(value):
            return self.emit("Squeeze", self._sizes.vector([value], dtype))
        if isinstance(value, list | tuple) and any(map(is_symbolic, value)):
            return self._sizes.vector(value, dtype)
        name = self.names.numbered("const")
        self.literals[name] = np.asarray(value, dtype)
        return name

    def cast(self, x: str, source: Any, target: Any) -> str:
        return x if source == target else self.emit("Cast", x, to=element_type(target))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        if 0 not in shape and sum(map(is_symbolic, shape)) == 1 and -1 not in shape:
            shape = [-1 if is_symbolic(size) else size for size in shape]
        options = {"allowzero": 1} if 0 in shape or any(map(is_symbolic, shape)) else {}
        return self.emit("Reshape", x, self.literal(shape), **options)

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        return x if list(axes) == sorted(axes) else self.emit("Transpose", x, perm=list(axes))

    def full(self, shape: Shape, value: Any, dtype: Any) -> str:
        scalar = self.literal(value, dtype)
        return self.emit("Expand", scalar, self.literal(shape)) if shape else scalar

    def ramp(self, count: int, step: int = 1) -> str:
        return self.emit("Range", *map(self.literal, (0, count * step, step)))

    def formula(self, function: Callable[..., Any], node: Node) -> str:
        """Translate a function of the node's operands that is written with `ops`."""
        return self._inline(trace(function, *[x.spec for x in node.inputs]), node)

    def refuse(self, summary: str, cause: str, fix: str) -> str:
        """Return a value that fails the export if an output depends on it."""
        name = self.names.numbered("refused")
        self._refusals[name] = refusal(summary, cause, fix, self.site)
        return name

    def translate(self, model: Frozen, input_names: Sequence[str]) -> None:
        self._sizes = Sizes(self, model, input_names)
        self.values.update(zip(model.arguments, input_names, strict=True))
        for node, array in model.weights.items():
            self.values[node] = self._weight(label_of(node), array)
        self.run(model.graph)
        self.outputs = [self.values[node] for node in model.graph.outputs]
        if model.axes:
            self.outputs = self._sizes.guarded(self.outputs, model.graph.outputs)
        needed = self._prune()
        for name, error in self._refusals.items():
            if name in needed:
                raise error

    def _prune(self) -> set[str]:
        """Drop all that no output depends on, and return the names that are left."""
        self.steps = needed_steps(self.steps, needed := set(self.outputs))
        self.weights = {name: x for name, x in self.weights.items() if name in needed}
        self.literals = {name: x for name, x in self.literals.items() if name in needed}
        return needed

    def _weight(self, label: str, array: Array) -> str:
        if label:
            name = self.parameters[label] = self.names.like(parameter_name(label))
            self.weights[name] = array
            return name
        if array.size and array.tobytes() == array.flat[0].tobytes() * array.size:
            return self.full(array.shape, array.flat[0], array.dtype)
        return self.literal(array, array.dtype)

    def run(self, graph: Graph) -> None:
        inputs = set(graph.inputs)
        for node in graph.nodes:
            if node not in inputs:
                self.site = node.site or self.site
                self.values[node] = self._translate(node)

    def _translate(self, node: Node) -> str:
        operands = [self.values[source] for source in node.inputs]
        for rule in (self.custom, RULES.get(type(node.op))):
            if rule and (name := rule(self, node, *operands)) is not None:
                return name
        if isinstance(node.op, Composite):
            return self._inline(expansion(node.op, *[x.spec for x in node.inputs]), node)
        if isinstance(node.op, Unexpanded):
            return self.refuse(
                f"{node.op.composite.name} cannot be exported with dynamic axes.",
                cause="the number of operations that it stands for depends on a size.",
                fix="give that axis a fixed size in input_shapes.",
            )
        return self.refuse(
            f"{node.op.name} cannot be exported to ONNX.",
            cause=f"opset {self.opset} has no operator for it.",
            fix=f"give external_converters an entry for {type(node.op).__name__!r}.",
        )

    def _inline(self, graph: Graph, node: Node) -> str:
        self.values.update(zip(graph.inputs, [self.values[x] for x in node.inputs], strict=True))
        self.run(graph)
        return self.values[graph.outputs[0]]
