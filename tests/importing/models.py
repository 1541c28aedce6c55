"""Small ONNX models, written in onnx's text syntax, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnx.parser

import staticgraph as sg
from tests.export.running import assert_same, run, session_of


def parse(text, opset=18, **initializers):
    """Take a graph without its name, and any functions after it."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} main {text}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def arrays_of(results):
    return [y.array for y in (results if isinstance(results, tuple) else [results])]


def assert_agrees(proto, *inputs, model=None):
    model = model or sg.onnx.load(proto)
    assert_same(arrays_of(model(*inputs)), run(session_of(proto), *inputs))
    return model


def kinds(model):
    return [node.kind for node in model._program.graph.all_nodes()]


LAYER_NORM = """
    mean = ReduceMean<axes = [-1]>(h)
    centered = Sub(h, mean)
    squares = Pow(centered, two)
    variance = ReduceMean<axes = [-1]>(squares)
    padded = Add(variance, eps)
    deviation = Sqrt(padded)
    standard = Div(centered, deviation)
    scaled = Mul(standard, "norm.weight")
    normal = Add(scaled, "norm.bias")
"""


def encoder(words=50, width=8):
    """One transformer layer in pieces, with MiniLM's inputs, as PyTorch's older exporter has it."""
    text = f"""(int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids)
        => (float[n, t, {width}] y)
        <float two = {{2}}, float eps = {{1e-5}}, float one = {{1}}, float half = {{0.5}},
         float root = {{1.4142135}}, float lowest = {{-3e38}}, int64 zero = {{0}},
         int64 step = {{1}}, int64[1] at0 = {{0}}, int64[1] at2 = {{2}}, int64[2] mid = {{1, 2}},
         int64[2] heads = {{2, -1}}> {{
        shape = Shape(input_ids)
        length = Gather(shape, step)
        places = Range(zero, length, step)
        words = Gather("embed.words.weight", input_ids)
        positions = Gather("embed.positions.weight", places)
        h = Add(words, positions)
        {LAYER_NORM}
        product = MatMul(normal, "onnx::MatMul_7")
        projected = Add("layer.0.query.bias", product)
        whole = Shape(projected)
        leading = Slice(whole, at0, at2)
        split = Concat<axis = 0>(leading, heads)
        parts = Reshape(projected, split)
        query = Transpose<perm = [0, 2, 1, 3]>(parts)
        columns = Transpose<perm = [0, 2, 3, 1]>(parts)
        raw = MatMul(query, columns)
        scores = Div(raw, two)
        floats = Cast<to = 1>(attention_mask)
        hidden = Sub(one, floats)
        penalties = Mul(hidden, lowest)
        mask = Unsqueeze(penalties, mid)
        masked = Add(scores, mask)
        weights = Softmax<axis = -1>(masked)
        mixed = MatMul(weights, query)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
        context = Reshape(joined, whole)
        inner = Div(context, root)
        curve = Erf(inner)
        gate = Add(curve, one)
        gated = Mul(context, gate)
        y = Mul(gated, half)
    }}"""
    shapes = {
        "embed.words.weight": (words, width),
        "embed.positions.weight": (64, width),
        "norm.weight": (width,),
        "norm.bias": (width,),
        "onnx::MatMul_7": (width, width),
        "layer.0.query.bias": (width,),
    }
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    # Older parsers take no quoted names.
    plain = {name: f"w{number}" for number, name in enumerate(shapes)}
    for name, stand_in in plain.items():
        text = text.replace(f'"{name}"', stand_in)
    model, real = parse(text, 14, **weights), {stand_in: name for name, stand_in in plain.items()}
    for node in model.graph.node:
        node.input[:] = [real.get(name, name) for name in node.input]
    return model


def tokens(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return rng.integers(0, 50, mask.shape), mask.astype(np.int64), np.zeros(mask.shape, np.int64)
