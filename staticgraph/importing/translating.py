"""Turns onnx's messages into a `Graph`, and lists all that the table of operators lacks."""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from staticgraph.importing.graph import Graph, Node, Port
from staticgraph.importing.operators import OPERATORS
from staticgraph.importing.operators.table import DTYPES
from staticgraph.importing.preparing import (
    domain_of,
    is_in_table,
    opsets_of,
    schema_of,
    types_in,
)
from staticgraph.importing.reading import TensorReader
from staticgraph.ir import Array

Scope = ChainMap[str, str]
"""The unique name for each name in the file that a graph can see."""

_DETACH = re.compile(r"node_detach_*\d*")
"""How PyTorch names the `Identity` that it writes for `detach()`."""

_LISTED_CONSTANTS = {
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}


def shown(text: Any) -> str:
    """Return a name from a file in a form that is short, and safe on a terminal."""
    return (text if isinstance(text, str) and text.isprintable() else repr(text))[:100]


def _name_of(node: onnx.NodeProto) -> str:
    return f"{shown(domain_of(node))}.{shown(node.op_type)}".removeprefix(".")


def port_of(name: str, type_: onnx.TypeProto) -> Port:
    tensor, shape = type_.tensor_type, None
    if tensor.HasField("shape"):
        shape = tuple([_size_of(size) for size in tensor.shape.dim])
    return Port(name, DTYPES.get(tensor.elem_type), shape)


def _size_of(size: Any) -> int | str | None:
    is_fixed = size.HasField("dim_value") and size.dim_value >= 0
    return size.dim_value if is_fixed else size.dim_param or None


class Translation:
    """The graph that gives `outputs`, with the tensors and types of all its values."""

    def __init__(
        self, model: onnx.ModelProto, tensors: dict[str, Array], outputs: list[str]
    ) -> None:
        self.tensors = dict(tensors)
        self.initializers = set(tensors)
        self.ports: dict[str, Port] = {}
        self._opsets, self._reader = opsets_of(model), TensorReader(None)
        self._lacks: dict[str, list[str]] = {}  # By the value that cannot be had.
        self._sequences: set[str] = set()
        self._main_names = {name for node in model.graph.node for name in node.output}
        graph = self._graph(model.graph, ChainMap({"": ""}), outputs)
        inputs = [name for name in graph.inputs if name not in self.initializers]
        self.graph = graph._replace(inputs=tuple(inputs))

    def lacks(self) -> Counter[str]:
        """Count what is missing. A part of the file that no output needs may hold anything."""
        graph = self.graph.pruned()
        names = {*graph.inputs, *graph.outputs}
        for node in graph.all_nodes():
            names.update(node.reads, node.outputs)
        found = Counter(lack for name in names for lack in self._lacks.get(name, ()))
        for name in (*graph.inputs, *graph.outputs):
            is_other = self.ports[name].dtype is None and name not in self._lacks
            if is_other and (name in graph.inputs or name in self._sequences):
                found[f"{shown(name)}, an input or output that is no tensor"] += 1
        return found

    def _graph(self, proto: onnx.GraphProto, outer: Scope, outputs: list[str]) -> Graph:
        names, types = outer.new_child(), types_in(proto)
        reserved = self._main_names if outer.parents else set()

        def define(name: str) -> str:
            unique = name
            # A subgraph may use a name that its sibling has, or that the main graph will have.
            while name and (unique in self.ports or unique in reserved):
                unique = f"{unique}#{len(self.ports)}"
            names[name] = unique
            if name:
                self._note_type(unique, types.get(name, onnx.TypeProto()))
            return unique

        inputs = {port.name: define(port.name) for port in proto.input}
        for tensor in proto.initializer:
            name = inputs.get(tensor.name) or define(tensor.name)
            self.initializers.add(name)
            if tensor.data_type in DTYPES:
                self.tensors[name] = self._reader.read(tensor)
        for sparse in proto.sparse_initializer:
            self._lack(define(sparse.values.name), "a sparse tensor")
        nodes = []
        for given in proto.node:
            operands = _trimmed([names[name] for name in given.input])
            attributes = {x.name: self._attribute(x, names) for x in given.attribute}
            results = _trimmed([define(name) for name in given.output])
            node = Node(given.op_type, operands, results, attributes, shown(given.name))
            if _name_of(given) == "Constant":
                self._note_constant(node)
            elif results:
                self._supply(node, given)
                for lack in self._lacks_of(node, given):
                    self._lack(results[-1], lack)
                nodes.append(self._detached(node))
        results = tuple([names[name] for name in outputs])
        ports = tuple([self.ports[name] for name in results])
        return Graph(tuple(inputs.values()), tuple(nodes), results, ports)

    def _detached(self, node: Node) -> Node:
        if node.kind == "Identity" and _DETACH.fullmatch(node.name):
            dtype = self.ports[node.outputs[0]].dtype
            if dtype is None or dtype.kind == "f":
                return node._replace(kind="staticgraph.Detach")
        return node

    def _lack(self, name: str, lack: str) -> None:
        self._lacks.setdefault(name, []).append(lack)

    def _note_type(self, name: str, type_: onnx.TypeProto) -> None:
        self.ports[name] = port_of(name, type_)
        if (kind := type_.WhichOneof("value")) == "sequence_type":
            self._sequences.add(name)
            type_ = type_.sequence_type.elem_type
        elif kind not in (None, "tensor_type"):
            self._lack(name, f"values of {kind.replace('_', ' ')}")
        if (code := type_.tensor_type.elem_type) and code not in DTYPES:
            known = {number: text.lower() for text, number in onnx.TensorProto.DataType.items()}
            self._lack(name, f"the dtype {known.get(code, code)}")

    def _attribute(self, attribute: onnx.AttributeProto, names: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self._graph(value, names, [port.name for port in value.output])
        if isinstance(value, onnx.TensorProto):
            return self._reader.read(value) if value.data_type in DTYPES else None
        if attribute.type == attribute.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _note_constant(self, node: Node) -> None:
        ((key, value),), (name,) = node.attributes.items(), node.outputs
        if key in _LISTED_CONSTANTS or isinstance(value, np.ndarray):
            self.tensors[name] = np.asarray(value, _LISTED_CONSTANTS.get(key))
        elif name not in self._lacks:
            self._lack(name, f"a Constant with this {key}")

    def _supply(self, node: Node, given: onnx.NodeProto) -> None:
        """Add to the attributes what an operator's function asks to know of its node."""
        wanted = OPERATORS[node.kind].signature.parameters if node.kind in OPERATORS else ()
        count = len(given.output if node.kind == "Split" else node.outputs)  # Unnamed pieces too.
        facts = {"opset": self._opsets.get(""), "outputs": count}
        node.attributes.update({key: value for key, value in facts.items() if key in wanted})
        if node.kind == "Range":
            node.attributes["dtype"] = self.ports[node.outputs[0]].dtype

    def _lacks_of(self, node: Node, given: onnx.NodeProto) -> Iterator[str]:
        if not is_in_table(given, self._opsets):
            is_versioned = _name_of(given) in OPERATORS
            yield (
                f"the operator {_name_of(given)}"
                + f" of opset {self._opsets.get('')}" * is_versioned
            )
            return
        entry, kind = OPERATORS[node.kind], node.kind
        parameters = entry.signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        standard = schema_of(given, self._opsets).attributes
        for key in [attribute.name for attribute in given.attribute]:
            value = node.attributes[key]
            items = value if isinstance(value, list) else [value]
            if key not in standard or not (key in parameters or takes_any):
                yield f"the attribute {shown(key)} of {kind}"
            elif key in entry.choices and any(x not in entry.choices[key] for x in items):
                yield f"{kind} with {key}={shown(repr(value))}"
        if len(node.outputs) > (entry.most_outputs or len(node.outputs)):
            yield f"{kind} with {len(node.outputs)} outputs"
        if kind == "BatchNormalization" and node.outputs[1:] and self._opsets[""] < 14:
            yield f"{kind} in training mode, before opset 14"
        if kind == "Dropout" and "seed" in node.attributes and node.inputs[2:]:
            mode = self.tensors.get(node.inputs[2])
            if mode is None or mode.any():
                yield "Dropout in training mode with a seed"
        options = node.attributes
        is_dilated = kind == "AveragePool" and max(options.get("dilations") or [1]) > 1
        if is_dilated and options.get("ceil_mode") and options.get("count_include_pad"):
            # The standard's test counts what `ceil_mode` adds, and ONNX Runtime does not.
            yield "AveragePool with dilations, ceil_mode and count_include_pad together"
        if kind == "Range" and node.attributes["dtype"] is None and not self._lacks:
            yield "a Range whose dtype onnx cannot infer"


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)
