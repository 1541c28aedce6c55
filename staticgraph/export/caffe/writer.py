"""Export a model as Caffe's prototxt and caffemodel."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np

from staticgraph.capture.export import Foreign
from staticgraph.errors import ExportError, refusal
from staticgraph.export.caffe.schema import MAX_BYTES, messages, protobuf
from staticgraph.export.freezing import Example, require_stateless
from staticgraph.export.frozen import Frozen, label_of
from staticgraph.export.names import Names
from staticgraph.export.patterns import concatenation_axis
from staticgraph.functions import activation, dense
from staticgraph.functions.conv import convolution_ops, pooling
from staticgraph.functions.normalization import standardizing
from staticgraph.ir import Array, Graph, Node, describe, elementwise, interpret, movement, ops
from staticgraph.ir.graph import ancestry
from staticgraph.support.files import PathLike, atomic_write, folder_for

__all__ = ["export"]

Message = dict[str, Any]
"""The fields of one of the schema's messages."""

_LAYERS = (
    "linear, 2-D convolution, deconvolution and pooling, fixed batch and local response "
    "normalization, relu, leaky_relu, sigmoid, tanh, softmax, concat, reshape and +"
)


def export(
    model: Any,
    args: Any,
    directory: PathLike | None = None,
    export_params: bool = True,
    graph_name: str = "Graph",
) -> None:
    """Write what `model` does to the one input in `args`, in test mode, to `directory`.

    The files are `chainer_model.prototxt` and, with `export_params`, `chainer_model.caffemodel`.
    Without a directory, this only checks that Caffe can express the model.
    """
    example = Example(model, args)
    if len(example.arrays) != 1:
        raise ValueError(f"Caffe export takes one input array, not {len(example.arrays)}")
    frozen = example.freeze()
    require_stateless(frozen, "Caffe")
    translation = _Net(frozen)
    net = messages()["Net"](name=str(graph_name), layer=translation.layers)
    files = {"prototxt": protobuf("text_format").MessageToString(net).encode()}
    if export_params:
        arrays = [(layer, x) for layer in net.layer for x in translation.arrays[layer.name]]
        if sum(4 * x.size for _, x in arrays) + len(files["prototxt"]) > MAX_BYTES:
            cause = "a caffemodel holds at most 2 GiB."
            raise refusal("the model is too large.", cause, "export it to ONNX.")
        for layer, x in arrays:
            floats = messages()["BlobBytes"](data=x.astype("<f4").tobytes())
            layer.blobs.add(shape={"dim": x.shape}).MergeFromString(floats.SerializeToString())
        files["caffemodel"] = net.SerializeToString()
    if directory is None:
        return
    with folder_for(directory), contextlib.ExitStack() as drafts:
        for suffix, contents in files.items():
            path = Path(directory, f"chainer_model.{suffix}")
            Path(drafts.enter_context(atomic_write(path))).write_bytes(contents)


def _unsupported(node: Node, cause: str) -> ExportError:
    name = node.op.call.name if isinstance(node.op, Foreign) else node.op.name
    fix = f"export to ONNX, or keep to {_LAYERS}."
    return refusal(f"{name} cannot be exported to Caffe.", cause, fix, node.site)


def _both_axes(**pairs: Any) -> Message:
    return {
        f"{key}_{axis}": int(size)
        for key, sizes in pairs.items()
        for axis, size in zip("hw", sizes, strict=True)
    }


class _Net:
    """The layers of a frozen model. Each blob is named after the layer that makes it."""

    def __init__(self, model: Frozen) -> None:
        self.model, self.names = model, Names()
        self.layers: list[Message] = []
        self.arrays: dict[str, tuple[Array, ...]] = {}  # The weights of each layer.
        (self.data,) = model.arguments
        self.varying = {self.data}
        for node in model.graph.nodes:
            if not self.varying.isdisjoint(node.inputs):
                self.varying.add(node)
        shape = {"shape": [{"dim": self.data.shape}]}
        self.blobs = {self.data: self.add("Input", [], name="data", input_param=shape)}
        needed = set(model.graph.outputs)
        for node in reversed(model.graph.nodes):
            if node in needed and node in self.varying:
                needed.update(self.sources(node))
        for node in model.graph.nodes:
            if node in needed and node in self.varying and node is not self.data:
                if node.dtype.kind != "f" or not node.shape:
                    raise _unsupported(node, f"its result is {describe(node)}, not floats.")
                self.blobs[node] = self.translate(node)
        for node in model.graph.outputs:
            self.blob(node, node)

    def sources(self, node: Node) -> tuple[Node, ...]:
        """Return the nodes that a layer reads, past those that it stands for as well."""
        if isinstance(node.op, dense.Linear) and isinstance(node.inputs[0].op, movement.Reshape):
            (whole,) = node.inputs[0].inputs
            return (whole,) if whole.ndim > 1 and whole.shape[0] == node.shape[0] else node.inputs
        return node.inputs

    def add(
        self, kind: str, bottoms: list[str], *arrays: Array, name: str = "", **more: Any
    ) -> str:
        name = self.names.like(name) if name else self.names.numbered(kind)
        self.arrays[name] = arrays
        self.layers.append({"name": name, "type": kind, "bottom": bottoms, "top": [name]} | more)
        return name

    def blob(self, source: Node, user: Node) -> str:
        if source not in self.blobs:
            raise _unsupported(user, "Caffe takes constants only as the weights of a layer.")
        return self.blobs[source]

    def weights(self, node: Node) -> tuple[list[Array], str]:
        """Return the operands after the first as arrays, and the path of their link."""
        operands = node.inputs[1:]
        if not self.varying.isdisjoint(operands):
            raise _unsupported(node, "its weights depend on the input.")
        stored = tuple(x for x in ancestry(operands) if x in self.model.weights)
        arrays = interpret(Graph(stored, operands), [self.model.weights[x] for x in stored])
        return arrays, label_of(stored[0]).rpartition("/")[0] if stored else ""

    def translate(self, node: Node) -> str:
        op, sources = node.op, self.sources(node)
        x = [self.blob(sources[0], node)]
        match op:
            case dense.Linear():
                arrays, name = self.weights(node)
                sizes = {"num_output": node.shape[1], "bias_term": len(arrays) > 1}
                return self.add("InnerProduct", x, *arrays, name=name, inner_product_param=sizes)
            case convolution_ops.Convolution() | convolution_ops.Deconvolution():
                return self.convolution(node, x)
            case pooling.MaxPooling() | pooling.AveragePooling():
                return self.pooling(node, x)
            case standardizing.FixedBatchNormalization(axes) if axes == (0, *range(2, node.ndim)):
                (gamma, beta, mean, var), name = self.weights(node)
                fixed = {"use_global_stats": True, "eps": op.eps}
                y = self.add(
                    "BatchNorm", x, mean, var, np.ones(1), name=name, batch_norm_param=fixed
                )
                scale = {"axis": 1, "bias_term": True}
                return self.add("Scale", [y], gamma, beta, name=f"{y}/scale", scale_param=scale)
            case standardizing.LocalResponseNormalization() if node.ndim == 4:
                size = op.n // 2 * 2 + 1
                terms = {"local_size": size, "alpha": op.alpha * size, "beta": op.beta, "k": op.k}
                if op.k != 1 and op.k > 0:
                    return self.rescaled_lrn(node, x, terms)
                return self.add("LRN", x, lrn_param=terms)
            case activation.Relu():
                return self.add("ReLU", x)
            case activation.LeakyRelu(slope):
                return self.add("ReLU", x, relu_param={"negative_slope": slope})
            case activation.Sigmoid():
                return self.add("Sigmoid", x)
            case elementwise.Tanh():
                return self.add("TanH", x)
            case activation.Softmax(axis):
                return self.add("Softmax", x, softmax_param={"axis": axis})
            case movement.Reshape():
                return self.reshape(x, sources[0], node)
            case movement.StopGradient():
                return x[0]
            case movement.Assemble() if (along := concatenation_axis(op)) is not None:
                parts = [self.blob(source, node) for source in sources]
                return self.add("Concat", parts, concat_param={"axis": along})
            case elementwise.Add() if sources[0].shape == sources[1].shape:
                parts = [*x, self.blob(sources[1], node)]
                return self.add("Eltwise", parts, eltwise_param={"operation": "SUM"})
            case ops.Mean((2, 3), keepdims) if sources[0].ndim == 4:
                y = self.add("Pooling", x, pooling_param={"pool": "AVE", "global_pooling": True})
                return y if keepdims else self.reshape([y], sources[0], node)
        operands = " and ".join(map(describe, node.inputs))
        raise _unsupported(node, f"Caffe has no layer that does this to {operands}.")

    def rescaled_lrn(self, node: Node, x: list[str], terms: Message) -> str:
        """Take `k` out of the power, since OpenCV's reader assumes that it is 1."""
        y = self.add("LRN", x, lrn_param=terms | {"alpha": terms["alpha"] / terms["k"], "k": 1.0})
        factor = np.full(node.shape[1], terms["k"] ** -terms["beta"])
        return self.add("Scale", [y], factor, scale_param={"axis": 1, "bias_term": False})

    def reshape(self, x: list[str], source: Node, node: Node) -> str:
        # The first size is copied or inferred, so that the batch size may change.
        sizes = [0 if source.shape[:1] == node.shape[:1] else -1, *node.shape[1:]]
        return self.add("Reshape", x, reshape_param={"shape": {"dim": sizes}})

    def geometry(self, node: Any) -> Message:
        if len(node.op.window) != 2:
            raise _unsupported(node, "only two spatial axes are supported.")
        pads = [before for before, _ in node.op.pads]
        return _both_axes(kernel=node.op.window, stride=node.op.strides, pad=pads)

    def convolution(self, node: Any, x: list[str]) -> str:
        op, (arrays, name), geometry = node.op, self.weights(node), self.geometry(node)
        is_transposed = isinstance(op, convolution_ops.Deconvolution)
        axes = zip(op.padded_size, op.window, op.strides, op.dilations, strict=True)
        unreached = any((size - (k - 1) * d - 1) % s for size, k, s, d in axes)
        if any(before != after for before, after in op.pads) or (is_transposed and unreached):
            raise _unsupported(node, "Caffe's convolutions have no cover_all and no outsize.")
        settings = {"num_output": node.shape[1], "bias_term": len(arrays) > 1, "group": op.groups}
        if max(op.dilations) > 1:
            settings["dilation"] = list(op.dilations)
        kind = "Deconvolution" if is_transposed else "Convolution"
        return self.add(kind, x, *arrays, name=name, convolution_param=settings | geometry)

    def pooling(self, node: Any, x: list[str]) -> str:
        op, method = node.op, "MAX" if isinstance(node.op, pooling.MaxPooling) else "AVE"
        y = self.add("Pooling", x, pooling_param={"pool": method} | self.geometry(node))
        is_padded = any(before for before, _ in op.pads)
        for axis, (n, k, s) in enumerate(zip(op.size, op.window, op.strides, strict=True)):
            pad, wanted = op.pads[axis][0], op.positions[axis]
            if pad >= k or (wanted - 1) * s >= n + pad:
                raise _unsupported(node, "one of its windows lies wholly in the padding.")
            count = math.ceil((n + 2 * pad - k) / s) + 1
            count -= is_padded and (count - 1) * s >= n + pad
            if count > wanted:
                # Caffe rounds up, and readers disagree on the option that would round down.
                cut = {"axis": axis + 2, "slice_point": [wanted]}
                y = self.add("Slice", [y], slice_param=cut)
                self.layers[-1]["top"].append(rest := self.names.like(f"{y}/rest"))
                self.add("Silence", [rest], top=[])
        return y
