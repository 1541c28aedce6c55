"""Users' own translations: `external_converters`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.export import Call, Foreign
from staticgraph.core.variable import as_array
from staticgraph.export.onnx.builder import Builder, Step
from staticgraph.ir import Node, routines
from staticgraph.ir.numbering import split_op
from staticgraph.ir.sizes import is_symbolic


class Context:
    """Lets a converter add constants to the graph."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def add_const(self, array: Any, name: str = "") -> str:
        """Return the name under which nodes can read `array`."""
        array = np.asarray(as_array(array))
        if array.dtype == object and any(map(is_symbolic, array.flat)):  # An operation's sizes.
            return self._builder.literal(array.tolist())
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

    def __init__(self, converters: Mapping[str, Callable[..., Any]], opset: int) -> None:
        self.converters, self.opset = converters, opset
        self.converted: dict[Any, list[str]] = {}

    def identify(self, call: Call) -> Hashable:
        """Return what a call becomes, which must be the same for every size."""
        if call.name not in self.converters:
            return call.name
        b = Builder(self.opset, (), self)
        operands = tuple([b.names.numbered("operand") for _ in range(call.operands)])
        self._convert(b, call.name, call.function, operands, len(call.results))
        return repr(b.steps), *[(x.dtype, x.shape, x.tobytes()) for x in b.literals.values()]

    def __call__(self, b: Builder, node: Node, *operands: str) -> str | None:
        op = node.op
        if isinstance(op, routines.Call):
            return self._kernel(b, op, operands)
        if not isinstance(op, Foreign):
            name = type(op).__name__
            try:
                return (
                    self._convert(b, name, op, operands, 1)[0] if name in self.converters else None
                )
            except (TypeError, ValueError) as error:
                if not any(map(is_symbolic, split_op(op)[1])):
                    raise
                cause = f"its settings follow a dynamic axis, and its converter raised: {error}"
                fix = "pass such settings to add_const, or give that axis a fixed size."
                return b.refuse(f"{name} cannot be exported with dynamic axes.", cause, fix)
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

    def _kernel(self, b: Builder, op: routines.Call, operands: tuple[str, ...]) -> str:
        whole, count = b.names.numbered(op.name), len(op.shapes)
        if op.name in self.converters:
            b.results[whole] = tuple(self._convert(b, op.name, op, operands, count))
        else:
            refused = b.refuse(
                f"{op.name} cannot be exported to ONNX.",
                cause="it is a kernel, whose code ONNX cannot hold.",
                fix=f"write it with functions, or give external_converters a {op.name!r} entry.",
            )
            b.results[whole] = (refused,) * count
        return whole

    def _convert(
        self, b: Builder, name: str, function: Any, operands: tuple[str, ...], count: int
    ) -> list[str]:
        outputs = [b.names.numbered(name) for _ in range(count)]
        params = FunctionConverterParams(function, b.opset, [*operands], [*outputs], Context(b))
        nodes, first = self.converters[name](params), len(b.steps)
        # A converter may use the same names for its inner values each time it is called.
        renamed = {known: known for known in ("", *outputs)}
        for node in [nodes] if hasattr(nodes, "op_type") else nodes:
            inputs = tuple([renamed.get(x, x) for x in node.input])
            renamed.update({x: b.names.like(x) for x in node.output if x not in renamed})
            results = tuple([renamed[x] for x in node.output])
            attributes = {attribute.name: attribute for attribute in node.attribute}
            b.steps.append(Step(node.op_type, inputs, results, attributes, node.domain))
        computed = {output for step in b.steps[first:] for output in step.outputs}
        if missing := [output for output in outputs if output not in computed]:
            raise ValueError(f"the converter for {name} returned no node that computes {missing}")
        return outputs
