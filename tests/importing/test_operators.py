"""What the node tests leave out: gradients, control flow, old opsets and near misses."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.importing.operators import control
from tests.export.running import assert_same, normal, run, session_of
from tests.importing.models import arrays_of, assert_agrees, kinds, parse

IMAGE, FILTERS, ROWS = normal(2, 2, 5, 6), normal(2, 2, 3, 2), normal(4, 3)
SEQUENCES, LENGTHS = normal(4, 3, 2), np.int32([4, 1, 3])


def recurrent(gates):
    W, R, B = (
        normal(2, 2 * gates, 2),
        normal(2, 2, 2 * gates).reshape(2, -1, 2),
        normal(2, 4 * gates),
    )
    return {"x": SEQUENCES, "W": W, "R": R, "B": B, "lengths": LENGTHS}


BOTH_WAYS = '<hidden_size = 2, direction = "bidirectional"'
NODES = {
    'Conv<auto_pad = "SAME_LOWER", strides = [2, 1]>': {"x": IMAGE, "W": FILTERS},
    "Conv<pads = [0, 2, 1, 0], dilations = [1, 2]>": {"x": IMAGE, "W": FILTERS, "b": normal(2)},
    "ConvTranspose<strides = [2, 3], output_padding = [1, 2], pads = [1, 0, 1, 1], group = 2>": {
        "x": IMAGE, "W": FILTERS, "b": normal(4),
    },
    "MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, pads = [1, 0, 0, 0]>": {
        "x": IMAGE
    },
    "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, pads = [1, 1, 1, 1], "
    "count_include_pad = 1>": {"x": IMAGE},
    'Resize<mode = "cubic">': {"x": IMAGE, "": None, "_": np.float32([1, 1, 1.5, 0.7])},
    'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">': {
        "x": IMAGE, "": None, "_": np.float32([1, 1, 2, 1.5]),
    },
    'GridSample<padding_mode = "reflection">': {"x": IMAGE, "grid": normal(2, 3, 4, 2)},
    "ScatterND": {"x": ROWS, "at": np.int64([[3], [-4]]), "updates": normal(2, 3)},
    'ScatterElements<reduction = "add">': {
        "x": ROWS, "at": np.int64([[1, 1], [1, 0]]), "updates": normal(2, 2),
    },
    "Slice": {"x": ROWS, "a": np.int64([-9]), "b": np.int64([-9]), "c": [0], "d": np.int64([-1])},
    "LogSoftmax": {"x": np.float32([[1, 3, 3], [0, -1, -2]])},
    "Celu<alpha = -0.5>": {"x": np.float32([-1, 0.5, 2])},
    "ReduceMax<keepdims = 1>": {"x": ROWS, "axes": np.int64([1])},
    "Asinh": {"x": np.float32([-3, 0, 1e-3])},
    "Mod<fmod = 1>": {"x": np.float32([-3.5, 4.5, 0.2]), "y": np.float32([2, -2, 3])},
    f"RNN{BOTH_WAYS}>": recurrent(1),
    f"GRU{BOTH_WAYS}, linear_before_reset = 1>": recurrent(3),
    f"LSTM{BOTH_WAYS}, clip = 1.5>": recurrent(4),
}  # fmt: skip


@pytest.mark.parametrize("call", NODES)
def test_values_gradients_and_replays(call):
    """Operands that hold integers, or are named `_`, are constants."""
    given = {name: np.asarray(x) for name, x in NODES[call].items() if name}
    floats = {name: x for name, x in given.items() if x.dtype.kind == "f" and name != "_"}
    ports = ", ".join(f"float{list(x.shape)} {name}" for name, x in floats.items())
    rank = 4 if "lengths" in given else given["x"].ndim
    text = (
        f"({ports}) => (float[{', '.join('?' * rank)}] z) {{ z = {call}({','.join(NODES[call])}) }}"
    )
    proto = parse(text, **{name: given[name] for name in given.keys() - floats.keys()})
    model, inputs = assert_agrees(proto, *floats.values()), list(floats.values())

    def gradients(*arrays):
        xs = list(map(sg.Variable, arrays))
        F.sum(F.sin(model(*xs))).backward()
        return [x.grad for x in xs]

    session, compiled = session_of(proto), sg.static_graph(gradients, strict=True)
    ways = [np.random.default_rng(0).standard_normal(x.shape, np.float32) / 1000 for x in inputs]
    ends = [[x + sign * way for x, way in zip(inputs, ways, strict=True)] for sign in (1, -1)]
    high, low = (np.sin(run(session, *end)[0], dtype=float).sum() for end in ends)
    slope = sum(map(np.vdot, wanted := gradients(*inputs), ways))
    assert slope == pytest.approx((high - low) / 2, rel=0.02, abs=1e-5)
    for _ in range(7):
        assert_same(compiled(*inputs), wanted)


@pytest.mark.parametrize("call", ["ReduceMax(twice)", "ReduceMin(twice)", "GlobalMaxPool(twice)"])
def test_a_repeated_element_has_its_gradient_once(call):
    text = f"(float[1, 1, n] x) => (float[] y) {{ twice = Concat<axis = 2>(x, x) y = {call} }}"
    model = sg.onnx.load(parse(text))

    @sg.static_graph
    def gradient(array):
        F.sum(model(x := sg.Variable(array))).backward()
        return x.grad

    for length in range(2, 9):
        assert gradient(normal(1, 1, length)).sum() == 1


@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel"])
def test_a_scale_that_float32_rounds_moves_no_pixel(transform):
    text = f"""(float[n] x) => (float[m] y) {{
        y = Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "floor">(x, , s)
    }}"""
    for scale in (1.7, 1.1, 0.3):
        assert_agrees(parse(text, s=np.float32([scale])), np.arange(33, dtype=np.float32))


def test_a_sample_outside_the_image_is_zero_whatever_its_edge_holds():
    text = "(float[1, 1, 1, 2] x, float[1, 1, 2, 2] at) => (float[] y) { y = GridSample(x, at) }"
    x, at = np.float32([[[[np.nan, np.inf]]]]), np.float32([[[[-3, 0], [3, 0]]]])
    assert sg.onnx.load(parse(text))(x, at).array.tolist() == [[[[0, 0]]]]


def test_a_log_of_a_sigmoid_stays_finite():
    model = sg.onnx.load(parse("(float[3] x) => (float[3] y) { p = Sigmoid(x) y = Log(p) }"))
    F.sum(y := model(x := sg.Variable(np.float32([-200, 0, 200])))).backward()
    np.testing.assert_allclose([y.array, x.grad], [[-200, -np.log(2), 0], [1, 0.5, 0]], atol=1e-6)


def test_mean_variance_normalization_takes_doubles():
    text = "(double[2] x) => (double[2] y) { y = MeanVarianceNormalization<axes = [0]>(x) }"
    np.testing.assert_allclose(sg.onnx.load(parse(text))(np.float64([1, 5])).array, [-1, 1])


def test_sizes_are_divided_with_a_remainder_without_compiling_again():
    text = """(float[n] x) => (float[m] y) <int64[1] three = {3}> {
        size = Shape(x)
        minus = Neg(size)
        rest = Mod(minus, three)
        whole = Sub(minus, rest)
        start = Div(whole, three)
        tail = Slice(x, start, size)
        y = Tanh(tail)
    }"""
    model = sg.static_graph(sg.onnx.load(proto := parse(text)))
    for length in range(6, 26):
        assert_agrees(proto, normal(length), model=model)
    assert sg.stats(model).followed < 5


@pytest.mark.parametrize("call", ["ScatterND", "ScatterElements"])
def test_a_scatter_is_exported_again(call):
    ports = "(float[n, 1] x, int64[k, 1] at, float[k, 1] v) => (float[n, 1] y)"
    text = f"{ports} {{ y = {call}(x, at, v) }}"
    model, at = sg.onnx.load(parse(text)), np.int64([[3], [-4], [1]])
    shapes = [("n", 1), ("k", 1), ("k", 1)]
    again = sg.onnx.export(model, (normal(4, 1), at[:2], normal(2, 1)), input_shapes=shapes)
    assert_agrees(again, normal(6, 1), at, normal(3, 1), model=model)


LOOP = """(float[t, 3] x) => (float[3] last, float[t, 3] ys)
    <int64 zero = {0}, float[3] start = {1, 2, 3}, bool yes = {1}> {
    shape = Shape(x)
    trips = Gather(shape, zero)
    last, ys = Loop(trips, yes, start) <body = step (int64 i, bool go, float[3] h)
        => (bool on, float[3] new, float[3] y) {
        row = Gather(x, i)
        total = Add(h, row)
        new = Tanh(total)
        y = Mul(new, row)
        on = Identity(go)
    }>
}"""


def test_a_counted_loop_takes_any_length_without_compiling_again():
    model = sg.static_graph(sg.onnx.load(proto := parse(LOOP)))
    with sg.no_backprop_mode():
        for length in range(6, 16):
            assert_agrees(proto, normal(length, 3), model=model)
    assert sg.stats(model).traces <= 3 and not sg.stats(model).fallbacks
    assert [y.shape for y in sg.onnx.load(proto)(normal(0, 3))] == [(3,), (0, 3)]


def test_a_loop_ends_by_its_values_and_its_carry_may_grow():
    text = """(float[1] x, int64 most) => (float[n] y) <bool yes = {1}, float limit = {20}> {
        y = Loop(most, yes, x) <body = step (int64 i, bool go, float[k] h)
            => (bool on, float[m] new) {
            new = Concat<axis = 0>(h, h)
            total = ReduceSum<keepdims = 0>(new)
            on = CONDITION
        }>
    }"""
    for condition in ("Less(total, limit)", "Identity(go)"):
        proto = parse(text.replace("CONDITION", condition))
        model = sg.static_graph(sg.onnx.load(proto))
        for x, most in [(1, 7), (1, 7), (1, 7), (6, 7), (1, 2), (1, 0)]:
            assert_agrees(proto, np.float32([x]), np.array(most), model=model)


def test_a_branch_on_a_shape_replays_and_its_weights_train():
    text = """(float[n, 2] x) => (float[n, 2] y) <int64[1] three = {3}> {
        rows = Shape<end = 1>(x)
        is_long = Greater(rows, three)
        y = If(is_long) <
            then_branch = a () => (float[n, 2] h) <float[2] w = {1, 2}> { h = Mul(x, w) },
            else_branch = b () => (float[n, 2] h) <float[2] w = {3, 4}> { h = Add(x, w) }>
    }"""
    model = sg.static_graph(sg.onnx.load(proto := parse(text)), strict=True)
    for rows in [2] * 7 + [5] * 7:
        assert_agrees(proto, normal(rows, 2), model=model)
    assert len(list(model.params())) == 2


def test_local_functions_and_sequences():
    text = """(float[4, 3] x) => (float[3, 4] y) { y = own.Turned<slope = 0.3>(x) }
    <domain: "own", opset_import: ["": 18]> Turned<slope>(a) => (b) {
        leaky = LeakyRelu<alpha: float = @slope>(a)
        rows = SplitToSequence<keepdims = 0>(leaky)
        b = ConcatFromSequence<axis = 1, new_axis = 1>(rows)
    }"""
    assert_agrees(parse(text), ROWS)


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (9, "Pad<pads = [0, 1, 0, 0, 0, 2, 0, 0], value = 2.0>"),
        (9, "Clip<min = 0.0>"),
        (9, "Slice<starts = [1], ends = [3], axes = [2]>"),
        (11, "Softmax<axis = 2>"),
        (11, "Unsqueeze<axes = [-1]>(x) y = Squeeze<axes = [4]>"),
    ],
)
def test_older_opsets(opset, call):
    body = f"h = {call}(h)" if "Squeeze" in call else f"y = {call}(x)"
    assert_agrees(
        parse(f"(float[2, 2, 5, 6] x) => (float[a, b, c, d] y) {{ {body} }}", opset), IMAGE
    )


TANH_GELU = """(float[4, 3] x) => (float[4, 3] y)
    <float half = {HALF}, float one = {1}, float three = {3}, float a = {0.044715},
     float b = {0.7978845608}> {
    left = Mul(half, x)
    cube = Pow(x, three)
    small = Mul(cube, a)
    total = Add(x, small)
    inner = Mul(total, b)
    curve = Tanh(inner)
    gate = Add(one, curve)
    y = Mul(left, gate)
}"""


@pytest.mark.parametrize("half", ["0.5", "0.501"])
def test_only_the_right_constants_make_a_gelu(half):
    model = assert_agrees(parse(TANH_GELU.replace("HALF", half)), ROWS)
    assert (kinds(model) == ["Gelu"]) == (half == "0.5")


@pytest.mark.parametrize(("axis", "mask_shape"), [(-1, (4, 4)), (0, (4, 4)), (-1, (2, 4, 4))])
def test_attention_with_hidden_rows_and_its_near_misses(axis, mask_shape):
    text = f"""(float[4, 3] x, float{list(mask_shape)} mask)
        => (float{[*mask_shape[:-1], 3]} y) <float zero = {{0}}, float s = {{0.7}}> {{
        q = Mul(x, s)
        k = Transpose(x)
        scores = MatMul(q, k)
        masked = Add(mask, scores)
        p = Softmax<axis = {axis}>(masked)
        bad = IsNaN(p)
        weights = Where(bad, zero, p)
        y = MatMul(weights, x)
    }}"""
    mask = np.triu(np.full(mask_shape, -np.inf, np.float32))
    with np.errstate(invalid="ignore"):
        model = assert_agrees(parse(text), ROWS, mask)
    assert "staticgraph.Attention" in kinds(model)


GUARDS = {
    "none": "weights = Identity(p)",
    "PyTorch's": "bad = IsNaN(p) weights = Where(bad, zero, p)",
    "ONNX's": """top = ReduceMax(mask, last) bad = Equal(top, lowest)
        weights = Where(bad, zero, p)""",
}


@pytest.mark.parametrize("guard", GUARDS)
def test_attention_gives_nan_where_its_pieces_do(guard):
    text = f"""(float[4, 3] q, float[3, 4] k, float[4, 3] v, float[4, 4] mask) => (float[4, 3] y)
        <float zero = {{0}}, int64[1] last = {{-1}}> {{
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        p = Softmax<axis = -1>(masked)
        {GUARDS[guard]}
        y = MatMul(weights, v)
    }}"""
    proto = parse(text, lowest=np.float32(-np.inf))
    q, k, v, mask = ROWS.copy(), abs(normal(3, 4)), ROWS.copy(), np.zeros((4, 4), np.float32)
    mask[0], q[1, 0], q[2, 0] = -np.inf, -np.inf, np.nan
    model = sg.onnx.load(proto)
    compiled = sg.static_graph(model, strict=True)
    assert "Softmax" not in kinds(model)
    with np.errstate(invalid="ignore"), sg.no_backprop_mode():
        for v[0, 0] in 1, np.nan:
            assert_agrees(proto, q, k, v, mask, model=model)
            assert_agrees(proto, q, k, v, mask, model=compiled)


def test_group_normalization_of_opset_18_has_one_gain_for_each_group():
    text = """(float[2, 6, 3] x) => (float[2, 6, 3] y) {
        y = GroupNormalization<num_groups = 2>(x, gain, shift)
    }"""
    gain, shift, x = np.float32([2, -3]), np.float32([1, 5]), normal(2, 6, 3)
    model = sg.onnx.load(parse(text, 18, gain=gain, shift=shift))
    later = parse(text, 21, gain=gain.repeat(3), shift=shift.repeat(3))
    assert_agrees(later, x, model=model)
    model.cleargrads()
    F.sum(model(x)).backward()
    assert model.shift.grad.tolist() == [18, 18]


def test_a_deprecated_operator_is_lacking_and_no_damage():
    proto = parse("(float[2] x, int64[2] at) => (float[2] y) { y = Scatter(x, at, x) }", 11)
    with pytest.raises(sg.onnx.UnsupportedModel, match="the operator Scatter"):
        sg.onnx.load(proto)


def test_the_standards_attention_comes_back_whole():
    text = """(float[1, 2, 4, 3] x, bool[4, 4] mask) => (float[1, 2, 4, 3] y) {
        y = Attention(x, x, x, mask)
    }"""
    mask = np.tril(np.ones((4, 4), bool))
    assert "Softmax" not in kinds(assert_agrees(parse(text, 23), normal(1, 2, 4, 3), mask))


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomUniformLike<low = 1.0, high = 3.0>(x)", 2, 3**-0.5),
        ("RandomUniform<shape = [9000]>()", 0.5, 12**-0.5),
        ("RandomNormal<shape = [9000], mean = 3.0, scale = 0.5>()", 3, 0.5),
    ],
)
def test_each_call_draws_anew(call, mean, deviation):
    sg.seed(0)
    proto = parse(f"(float[9000] x) => (float[9000] y) {{ y = {call} }}")
    model = sg.static_graph(sg.onnx.load(proto), strict=True)
    *_, before, last = (model(normal(9000)).array.copy() for _ in range(7))
    assert (last.mean(), last.std()) == pytest.approx((mean, deviation), abs=0.03)
    assert (before != last).mean() > 0.99


def test_dropout_that_was_exported_for_training_follows_the_mode():
    text = """(float[n] x) => (float[n] y) <float ratio = {0.5}, bool yes = {1}> {
        y = Dropout(x, ratio, yes)
    }"""
    model, x = sg.static_graph(sg.onnx.load(parse(text))), np.ones(200, np.float32)
    draws = [model(x).array.copy() for _ in range(5)]
    assert set(draws[-1]) == {0, 2} and (draws[-1] != draws[-2]).any()
    with sg.using_config("train", False):
        assert_same(arrays_of(model(x)), [x])


@pytest.mark.parametrize(
    ("body", "x", "k", "wanted"),
    [
        ("y = Softsign(x)", np.float32([-3, 1]), 0, np.float32([-0.75, 0.5])),
        ("y = ThresholdedRelu(x)", np.float32([1, 2]), 0, np.float32([0, 2])),
        ("y = Celu<alpha = 2.0>(x)", np.float32(-2), 0, np.float32(2 * np.expm1(-1))),
        ("y = Mean(x, x)", np.float16([6e4]), 0, np.float16([6e4])),
        ("y = Pow(x, k)", np.float32([-1]), 2**24 + 1, np.float32([-1])),
        ("y = Pow(x, k)", np.float16([-1]), np.float32([2049]), np.float16([-1])),
        ("y = NonZero(x)", np.float32(2), 0, np.empty((0, 1), np.int64)),
        ("y = Resize(x, , , k)", normal(0, 2), [0, 3], normal(0, 3)),
        ("s = Shape(x) y = Mul(s, k)", normal(3, 5), 2**62, np.int64([-(2**62), 2**62])),
        ("s = Shape(x) h = Add(s, k) y = Less(h, s)", normal(3), 2**63 - 1, np.array([True])),
        ("s = Shape(x) y = Squeeze(s, k)", normal(3), np.int64([]), np.int64([3])),
    ],
)
def test_extreme_values_and_shapes(body, x, k, wanted):
    x, types = np.asarray(x), {"e": "float16", "f": "float", "?": "bool"}
    given, made = (f"{types.get(v.dtype.char, 'int64')}[]" for v in (x, wanted))
    model = sg.onnx.load(parse(f"({given} x) => ({made} y) {{ {body} }}", 17, k=k))
    for call in [model] + [sg.static_graph(model)] * 3:
        assert_same(arrays_of(call(x)), [np.asarray(wanted)])


def test_an_unnamed_piece_of_a_split_counts():
    proto = parse("(float[6] x) => (float[n] y) { a, y, b = Split(x) }", 13)
    proto.graph.node[0].output[2] = ""
    assert sg.onnx.load(proto)(np.arange(6, dtype=np.float32)).array.tolist() == [2, 3]


def test_only_an_axis_of_one_is_squeezed_even_if_the_array_is_empty():
    proto = parse("(float[n, m] x) => (float[n] y) { y = Squeeze<axes = [1]>(x) }", 11)
    with pytest.raises(ValueError, match="size 1"):
        sg.onnx.load(proto)(normal(0, 3))


def test_a_near_miss_of_attention_does_not_overflow_in_float16():
    text = """(float16[2, 2] x) => (float16[2, 2] y) {
        q = Mul(x, s)
        scores = MatMul(q, x)
        p = Softmax<axis = 0>(scores)
        y = MatMul(p, x)
    }"""
    model = sg.onnx.load(parse(text, s=np.float16(1 / 256)))
    assert model(x := np.float16([[300, 0], [0, 300]])).array.tolist() == x.tolist()


SCAN = """(float[t, 1, 2] x) => (float[t, 1, 2] y, float[] z) {
    y, z = Scan(x) <num_scan_inputs = 1, body = step (float[1, 2] row) => (float[] a, float[] b) {
        a = Mul(row, w)
        b = Identity(w)
    }>
}"""
WEIGHTED_LOOP = """(float[t, 1, 2] x) => (float[2] y, float[] z) <int64 zero = {0}> {
    shape = Shape(x)
    trips = Gather(shape, zero)
    y, z = Loop(trips, , w) <body = step (int64 i, bool go, float[2] h)
        => (bool on, float[2] new, float[] b) {
        new = Mul(h, w)
        b = Gather(x, i)
        on = Identity(go)
    }>
}"""
PEEPHOLES = """(float[t, 1, 2] x) => (float[] y, float[] z) {
    y, z = LSTM<hidden_size = 2>(x, W, R, B, , , , P)
}"""


@pytest.mark.parametrize("text", [SCAN, WEIGHTED_LOOP, PEEPHOLES], ids=["Scan", "Loop", "LSTM"])
def test_weights_in_a_loop_train_at_any_length_without_compiling_again(text):
    W, B, P = normal(1, 8, 2), normal(1, 16), normal(1, 6)
    model = sg.onnx.load(parse(text, w=np.float32([0.5, -0.9]), W=W, R=W / 2, B=B, P=P))

    def gradients(x):
        model.cleargrads()
        sum(F.sum(F.sin(y)) for y in model(x)).backward()
        return [parameter.grad for parameter in model.params()]

    decorated = sg.static_graph(gradients)
    for length in range(6, 14):
        x = normal(length, 1, 2)
        assert_same([g.copy() for g in decorated(x)], gradients(x))
    assert sg.stats(decorated).traces <= 3 and not sg.stats(decorated).fallbacks


def test_a_variable_that_a_scan_cannot_see_keeps_its_gradient(monkeypatch):
    monkeypatch.setattr(control, "closing_over", lambda step, variables: step)
    model = sg.onnx.load(parse(SCAN, w=normal(2)))

    @sg.static_graph
    def gradient(x):
        model.cleargrads()
        sum(F.sum(y) for y in model(x)).backward()
        return model.w.grad

    for _ in range(3):
        assert gradient(np.ones((5, 1, 2), np.float32)).tolist() == [10, 10]
