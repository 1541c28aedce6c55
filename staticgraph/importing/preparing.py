"""Has onnx's own tools check a model, convert its opset, inline its functions and infer types."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter

from staticgraph.importing.growth import MAX_CALL_DEPTH, require_bounded
from staticgraph.importing.operators import OPERATORS
from staticgraph.importing.operators.table import DTYPES, NEWEST_OPSET
from staticgraph.importing.reading import TensorReader, graphs_in, tensors_in
from staticgraph.ir import Array

OLDEST_OPSET = 11
_INLINE_ELEMENTS = 64  # Shape inference reads tensors up to this size.
_MISCONVERTED = ("Scan", "Resize", "Upsample")
"""The converter drops a scan's batch axis, and not all its versions keep where pixels lie."""
_MISDEFINED = ("Bernoulli",)
"""Its body gives 1 where the draw is above the probability, and not below."""
_BODIES, _FOREIGN = "staticgraph.bodies", "staticgraph.foreign"


def domain_of(holder: Any) -> str:
    return "" if holder.domain == "ai.onnx" else holder.domain


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def schema_of(node: onnx.NodeProto, opsets: dict[str, int]) -> Any:
    version, domain = opsets.get(domain_of(node), 0), domain_of(node)
    try:
        return onnx.defs.get_schema(node.op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def is_in_table(node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
    """Tell whether the table has this operator, with the meaning that its opset gives it."""
    schema = schema_of(node, opsets)
    if schema is None or domain_of(node) or node.op_type not in OPERATORS:
        return False
    return schema.since_version <= NEWEST_OPSET and not _is_outdated(node, opsets)


def _is_outdated(node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
    if domain_of(node) or opsets.get("", OLDEST_OPSET) >= OLDEST_OPSET:
        return False
    own, later = schema_of(node, opsets), schema_of(node, {"": OLDEST_OPSET})
    return bool(own and later) and (own.since_version != later.since_version or later.deprecated)


def nodes_in(holder: Any) -> Iterator[onnx.NodeProto]:
    return (node for graph in graphs_in(holder) for node in graph.node)


def take_tensors(model: onnx.ModelProto, reader: TensorReader) -> dict[str, Array]:
    """Make inputs of the large initializers, and return them: onnx's tools copy the whole model."""
    graph, taken = model.graph, {}
    declared = {port.name for port in graph.input}
    for place in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[place]
        if tensor.data_type in DTYPES and math.prod(tensor.dims) > _INLINE_ELEMENTS:
            if tensor.name in taken:
                raise ValueError(f"two tensors are named {tensor.name!r}")
            taken[tensor.name] = reader.read(tensor)
            if tensor.name not in declared:
                port = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(port)
            del graph.initializer[place]
    for tensor in itertools.chain(*map(tensors_in, (graph, *model.functions))):
        if tensor.data_type not in DTYPES:  # It is refused later, for which its type is enough.
            tensor.CopyFrom(
                onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0])
            )
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(reader.read(tensor), tensor.name))
    return taken


def check(given: onnx.ModelProto) -> None:
    """Run the checker on a copy, without what runtimes forgive or what is refused in one list."""
    model = onnx.ModelProto()
    model.CopyFrom(given)
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)
    model.graph.name = "main"
    for port in (*model.graph.input, *model.graph.output):
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.shape.SetInParent()
    local = {(function.domain, function.name) for function in model.functions}
    for holder, importer in [(model.graph, model), *[(f, f) for f in model.functions]]:
        opsets = opsets_of(importer)
        importer.opset_import.append(onnx.helper.make_opsetid(_FOREIGN, 1))
        for node in nodes_in(holder):
            schema = None if (node.domain, node.op_type) in local else schema_of(node, opsets)
            if schema is not None and not schema.deprecated:
                known = [x for x in node.attribute if x.name in schema.attributes]
                node.ClearField("attribute")
                node.attribute.extend(known)
                node.domain = domain_of(node)
            elif (node.domain, node.op_type) not in local:
                node.domain = _FOREIGN
    onnx.checker.check_model(model)


def flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a checked model with types, in which as many nodes as can be are in the table."""
    model.ir_version = max(model.ir_version, 8)  # The first that has functions.
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    for graph in graphs_in(model.graph):
        graph.ClearField("value_info")  # Editors leave stale ones.
    opsets = opsets_of(model)
    outdated = {node.op_type for node in nodes_in(model.graph) if _is_outdated(node, opsets)}
    if outdated and outdated.isdisjoint(_MISCONVERTED):
        # If this fails, the old nodes are refused by name.
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    for _ in range(MAX_CALL_DEPTH):
        model = onnx.shape_inference.infer_shapes(model)
        if not _attach_bodies(model, model.graph, {}):
            break
        if _BODIES not in opsets_of(model):
            model.opset_import.append(onnx.helper.make_opsetid(_BODIES, 1))
        require_bounded(model)
        model = onnx.inliner.inline_local_functions(model)
    return model


def types_in(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {port.name: port.type for port in (*graph.output, *graph.value_info, *graph.input)}
    for tensor in graph.initializer:
        types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def _attach_bodies(model: onnx.ModelProto, graph: onnx.GraphProto, outer: Any) -> int:
    """Turn the nodes that the table lacks into calls of the bodies that define them. Count them."""
    types, opsets, count = ChainMap(types_in(graph), outer), opsets_of(model), 0
    for node in graph.node:
        count += sum(_attach_bodies(model, x.g, types) for x in node.attribute if x.HasField("g"))
        schema = schema_of(node, opsets)
        if schema is None or is_in_table(node, opsets) or node.op_type in _MISDEFINED:
            continue
        call = onnx.NodeProto()
        call.CopyFrom(node)
        for name in schema.attributes.keys() - {attribute.name for attribute in node.attribute}:
            if (default := schema.attributes[name].default_value).type:
                call.attribute.append(default)
        body = _body_of(call, schema, opsets, types)
        if body is not None and all(_can_be_had(inner, opsets) for inner in nodes_in(body)):
            body.name = call.op_type = f"{node.op_type}_{len(model.functions)}"
            body.domain = call.domain = _BODIES
            body.ClearField("opset_import")
            body.opset_import.extend(model.opset_import)
            model.functions.append(body)
            node.CopyFrom(call)
            count += 1
    return count


def _can_be_had(node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
    """A refusal should name the operator in the file, and not a part of its definition."""
    schema = schema_of(node, opsets)
    has_body = schema is not None and (schema.has_function or schema.has_context_dependent_function)
    return has_body or node.op_type == "Constant" or is_in_table(node, opsets)


def _body_of(node: Any, schema: Any, opsets: dict[str, int], types: Mapping[str, Any]) -> Any:
    def latest(versions: list[int]) -> int:
        return max([v for v in versions if v <= opsets.get("", 0)], default=0)

    if version := latest(schema.context_dependent_function_opset_versions):
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            text = build(version, node.SerializeToString(), given)
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError):
            return None
    elif version := latest(schema.function_opset_versions):
        text = schema.get_function_with_opset_version(version)
    else:
        return None
    body = onnx.FunctionProto.FromString(text)
    return body if body.node else None
