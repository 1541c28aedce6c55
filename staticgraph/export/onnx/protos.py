"""From a translation to ONNX's messages and files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph._version import __version__
from staticgraph.errors import refusal
from staticgraph.export.onnx.builder import Builder, Step, Subgraph, element_type
from staticgraph.ir import Array, Spec
from staticgraph.ir.sizes import is_symbolic
from staticgraph.support.extras import require
from staticgraph.support.files import atomic_write

INLINE_BYTES = 2**31 - 2**26
"""Arrays past this total go to a second file; protobuf's limit is 2 GiB, the graph included."""
_SMALL_BYTES = 1024
_PAGE = 4096


class Port(NamedTuple):
    """An input or output of the graph. A size is a number or a symbol."""

    name: str
    dtype: Any
    shape: Sequence[int | str]


def _value_info(port: Port) -> Any:
    helper = require("onnx", "onnx").helper
    return helper.make_tensor_value_info(port.name, element_type(port.dtype), port.shape)


def _node(step: Step, renamed: Mapping[str, str]) -> Any:
    onnx = require("onnx", "onnx")
    inputs, outputs = ([renamed.get(x, x) for x in names] for names in (step.inputs, step.outputs))
    node = onnx.helper.make_node(step.kind, inputs, outputs, step.outputs[0], None, step.domain)
    for key, value in (step.attributes | _scan_attributes(step.body, renamed)).items():
        is_ready = isinstance(value, onnx.AttributeProto)
        node.attribute.append(value if is_ready else onnx.helper.make_attribute(key, value))
    return node


def _scan_attributes(body: Subgraph | None, renamed: Mapping[str, str]) -> dict[str, Any]:
    if body is None:
        return {}

    def info(name: str, spec: Spec) -> Any:
        shape: Any = [None if is_symbolic(size) else size for size in spec.shape]
        return _value_info(Port(name, spec.dtype, shape))

    inputs, outputs = ([info(*port) for port in ports] for ports in (body.inputs, body.outputs))
    nodes = [_node(step, renamed) for step in body.steps]
    sliced, stacked = len(inputs) - body.carries, len(outputs) - body.carries
    counts = {"scan_input_directions": sliced, "scan_output_directions": stacked}
    directions = {key: [1] * count for key, count in counts.items() if count and body.reverse}
    graph = require("onnx", "onnx").helper.make_graph(nodes, "Step", inputs, outputs)
    return {"body": graph, "num_scan_inputs": sliced, **directions}


def tensor(array: Array, name: str) -> Any:
    return require("onnx", "onnx").numpy_helper.from_array(np.asarray(array), name)


class Model:
    """A ModelProto whose large arrays are added last, once it is known where they go."""

    def __init__(
        self,
        b: Builder,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        graph_name: str = "Graph",
        domains: Mapping[str, int] | None = None,
        export_params: bool = True,
    ) -> None:
        helper = require("onnx", "onnx").helper
        renamed, arrays, first_with = {}, dict(b.weights), {}  # type: ignore[var-annotated]
        for name, array in b.literals.items():
            renamed[name] = first_with.setdefault((array.dtype, array.shape, array.tobytes()), name)
            arrays[renamed[name]] = array
        steps, computed = list(b.steps), {name for step in b.steps for name in step.outputs}
        for name, port in zip(b.outputs, outputs, strict=True):
            if name in computed and name not in renamed:
                renamed[name] = port.name
            else:
                steps.append(Step("Identity", (name,), (port.name,), {}))
        given = {} if export_params else {name: arrays.pop(name) for name in b.weights}
        self.large = {name: x for name, x in arrays.items() if x.nbytes > _SMALL_BYTES}
        # Large arrays pose as inputs until the checker has run, which spares it a copy of them.
        ports = [Port(name, x.dtype, x.shape) for name, x in (given | self.large).items()]
        graph = helper.make_graph(
            [_node(step, renamed) for step in steps],
            graph_name,
            list(map(_value_info, [*inputs, *ports])),
            list(map(_value_info, outputs)),
            [tensor(x, name) for name, x in arrays.items() if name not in self.large],
        )
        versions = {step.domain: 1 for step in steps} | dict(domains or {}) | {"": b.opset}
        self.proto = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*pair) for pair in sorted(versions.items())],
            ir_version=helper.find_min_ir_version_for([helper.make_opsetid("", b.opset)]),
            producer_name="staticgraph",
            producer_version=__version__,
        )

    def check(self) -> None:
        onnx = require("onnx", "onnx")
        try:
            onnx.checker.check_model(self.proto, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise refusal(
                "the exported graph is not valid ONNX.",
                cause=" ".join(str(error).split()),
                fix="use float32 and int32 values, and give a custom operator its own domain.",
            ) from error

    def finish(self, filename: Any, save_text: bool, drafts: contextlib.ExitStack) -> Any:
        """Add the large arrays, write the files if there is a name, and return the ModelProto.

        The files replace earlier ones when `drafts` closes.
        """
        graph = self.proto.graph
        del graph.input[len(graph.input) - len(self.large) :]
        is_path = isinstance(filename, str | os.PathLike)

        def create(suffix: str) -> Any:
            return open(drafts.enter_context(atomic_write(os.fspath(filename) + suffix)), "wb")

        # Drafts replace their files in reverse order, so the model comes after its data.
        with create("") if is_path else contextlib.nullcontext(filename) as main:
            inline, text_format = self.large, _text_format(filename) if is_path else None
            if sum(x.nbytes for x in self.large.values()) > INLINE_BYTES:
                if not is_path:
                    cause = "ONNX keeps weights past 2 GB in a second file, beside the model."
                    raise refusal("the model needs a file name.", cause, "give filename a path.")
                with create(".data") as file:
                    self._write_externally(file, os.path.basename(filename) + ".data")
                inline = {}
            if main is not None and text_format is None:
                self._write_with(inline, main)
            for name, array in inline.items():
                graph.initializer.add(**_header(name, array)).raw_data = bytes(_raw(array))
            if text_format is not None:
                main.write(text_format.serialize_proto(self.proto))
        if save_text and is_path:
            with create(".txt") as file:
                file.write(str(self.proto).encode())
        return self.proto

    def _write_with(self, arrays: Mapping[str, Array], file: Any) -> None:
        """Write the model with more initializers, of which protobuf would make two more copies."""
        onnx = require("onnx", "onnx")
        graph, heads = self.proto.graph.SerializeToString(), []
        for name, x in arrays.items():
            head = onnx.TensorProto(**_header(name, x)).SerializeToString()
            head += _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, x.nbytes)
            heads.append(
                _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + x.nbytes) + head
            )
        rest = {f.name: value for f, value in self.proto.ListFields() if f.name != "graph"}
        size = len(graph) + sum(map(len, heads)) + sum(x.nbytes for x in arrays.values())
        file.write(onnx.ModelProto(**rest).SerializeToString())
        file.write(_field(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for head, x in zip(heads, arrays.values(), strict=True):
            file.write(head)
            file.write(_raw(x))

    def _write_externally(self, file: Any, location: str) -> None:
        for name, array in self.large.items():
            file.write(bytes(-file.tell() % _PAGE))
            stored = self.proto.graph.initializer.add(**_header(name, array))
            stored.data_location = stored.EXTERNAL
            place = {"location": location, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                stored.external_data.add(key=key, value=str(value))
            file.write(_raw(array))


def _text_format(path: Any) -> Any:
    """Return the serializer that `onnx.load` would take for this suffix, unless it is binary."""
    registry = require("onnx", "onnx").serialization.registry
    name = registry.get_format_from_file_extension(os.path.splitext(path)[1])
    return None if name in (None, "protobuf") else registry.get(name)


def _header(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "dims": array.shape, "data_type": element_type(array.dtype)}


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("B").data


def _field(number: int, size: int) -> bytes:
    """Return what precedes `size` bytes in one of the first 15 fields of a message."""
    groups = [size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number << 3 | 2, *[group | 128 for group in groups[:-1]], groups[-1]])
