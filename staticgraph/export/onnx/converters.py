"""Users' own translations: `external_converters`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.export import Foreign
from staticgraph.core.variable import as_array
from staticgraph.export.onnx.builder import Builder, Step
from staticgraph.ir import Node


class Context:
    """Lets a converter add constants to the graph."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def add_const(self, array: Any, name: str = "") -> str:
        """Return the name under which nodes can read `array`."""
        array = np.asarray(as_array(array))
        return self._builder.literal(array, array.dtype)

    add_param = add_const


class FunctionConverterParams(NamedTuple):
    """What a converter receives. It returns the nodes that compute the outputs from the inputs."""

    func: Any
    opset_version: int
    input_names: list[str]
    output_names: list[str]
    context: Context


class Converters:
    """The rule that comes before all others, for one translation."""

    def __init__(self, converters: Mapping[str, Callable[..., Any]]) -> None:
        self.converters = converters
        self.converted: dict[Any, list[str]] = {}

    def __call__(self, b: Builder, node: Node, *operands: str) -> str | None:
        op = node.op
        if not isinstance(op, Foreign):
            name = type(op).__name__
            return self._convert(b, name, op, operands, 1)[0] if name in self.converters else None
        call = op.call
        if call.name not in self.converters:
            return b.refuse(
                f"{call.name} cannot be exported to ONNX.",
                cause="it computes with NumPy arrays, where its operations cannot be recorded.",
                fix=f"write it with functions, or give external_converters a {call.name!r} entry.",
            )
        if call not in self.converted:
            count = len(call.results)
            self.converted[call] = self._convert(b, call.name, call.function, operands, count)
        return self.converted[call][op.index]

    def _convert(
        self, b: Builder, name: str, function: Any, operands: tuple[str, ...], count: int
    ) -> list[str]:
        outputs = [b.names.numbered(name) for _ in range(count)]
        params = FunctionConverterParams(function, b.opset, [*operands], [*outputs], Context(b))
        nodes = self.converters[name](params)
        # A converter may use the same names for its inner values each time it is called.
        renamed = {known: known for known in ("", *outputs)}
        for node in [nodes] if hasattr(nodes, "op_type") else nodes:
            inputs = tuple([renamed.get(x, x) for x in node.input])
            renamed.update({x: b.names.like(x) for x in node.output if x not in renamed})
            results = tuple([renamed[x] for x in node.output])
            attributes = {attribute.name: attribute for attribute in node.attribute}
            b.add(Step(node.op_type, inputs, results, attributes, node.domain))
        if missing := [output for output in outputs if output not in b.sites]:
            raise ValueError(f"the converter for {name} returned no node that computes {missing}")
        return outputs
