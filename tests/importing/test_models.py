import copy
import pickle
import sys

import numpy as np
import onnx
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.importing.conditions import Applied, Axis, Condition
from tests.export.running import assert_same, normal, run, session_of
from tests.importing.models import arrays_of, assert_agrees, encoder, kinds, parse, tokens


def test_patterns_come_back_whole():
    model = assert_agrees(encoder(), *tokens(2, 5))
    assert {"staticgraph.Attention", "staticgraph.LayerNorm", "Gelu"} <= set(kinds(model))
    assert not {"Softmax", "Erf", "ReduceMean"} & set(kinds(model))


def test_weights_are_parameters_under_readable_names():
    model = sg.onnx.load(encoder())
    assert sorted(dict(model.namedparams())) == [
        "/embed/positions/weight", "/embed/words/weight", "/layer/0/query/bias",
        "/layer/0/query/kernel", "/norm/bias", "/norm/weight",
    ]  # fmt: skip
    assert model.layer[0].query.kernel.shape == (8, 8)
    assert "input_ids: int64[n, t]" in repr(model)


def batch_norm():
    text = """(float[n, 2, 3] x) => (float[n, 2, 3] y) <float scale = {2}> {
        shift = Identity(gain)
        h = BatchNormalization(x, gain, shift, mean, var)
        hidden = Add(h, mask)
        kept = Relu(hidden)
        y = Mul(kept, scale)
    }"""
    ones, mask = np.ones(2, np.float32), np.float32([0, 0, -np.inf])
    proto = parse(text, gain=ones, mean=normal(2), var=ones * 3, mask=mask)
    proto.graph.node[0].name = "Identity_0"  # As PyTorch's older exporter merges equal weights.
    return proto


def test_statistics_are_saved_and_constants_are_not(tmp_path):
    model = assert_agrees(batch_norm(), normal(4, 2, 3))
    assert sorted(dict(model.namedparams())) == ["/gain", "/shift"]
    assert not np.shares_memory(model.gain.array, model.shift.array)
    sg.serializers.save_npz(tmp_path / "m.npz", model)
    with np.load(tmp_path / "m.npz") as saved:
        assert {"gain", "shift", "mean", "var"} <= set(saved) and "mask" not in saved


def test_statistics_behind_an_identity_are_no_parameters():
    text = """(float[n, 2] x) => (float[n, 2] y) {
        read = Identity(mean)
        y = BatchNormalization(x, gain, gain, read, var)
    }"""
    proto = parse(text, gain=normal(2), mean=normal(2), var=np.float32([1, 2]))
    assert list(dict(assert_agrees(proto, normal(3, 2)).namedparams())) == ["/gain"]


def test_what_a_setting_is_computed_from_is_no_parameter():
    text = """(float[1, 2, 3] x) => (float[1, 2, 6] y) {
        scales = Concat<axis = 0>(leading, last)
        y = Resize(x, , scales)
    }"""
    proto = parse(text, leading=np.float32([1, 1]), last=np.float32([2]))
    assert not list(assert_agrees(proto, normal(1, 2, 3)).params())


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    ("nodes", "shape", "is_weight"),
    [
        ("y = MatMul(x, val_1)", (3, 3), True),
        ("w = Transpose(val_1) y = MatMul(x, w)", (3, 3), True),
        ("y = Conv(x, val_1)", (2, 2, 1), True),
        ("y = Add(x, val_1)", (2, 3), False),
        ("y = RNN<hidden_size = 3>(x, W, W, , , val_1)", (1, 2, 3), False),
    ],
)
def test_a_nameless_weight_of_zeros_trains_unlike_a_mask_or_a_first_state(
    nodes, shape, is_weight, is_stored
):
    text = f"(float[1, 2, 3] x) => (float[] y) {{ {nodes} }}"
    proto = parse(text, W=normal(1, 3, 3), val_1=np.zeros(shape, np.float32))
    if not is_stored:
        zeros = proto.graph.initializer.pop()
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["val_1"], value=zeros))
    model = sg.onnx.load(proto)
    model.cleargrads()
    F.sum(model(normal(1, 2, 3))).backward()
    assert [p.grad.any() for p in model.params() if not p.array.any()] == [True] * is_weight


def test_a_replay_sees_every_change_to_the_model():
    model, x = sg.onnx.load(batch_norm()), normal(4, 2, 3)
    decorated = sg.static_graph(lambda model, x: model(x), strict=True)
    other = batch_norm()
    other.graph.node[3].op_type = "Sigmoid"
    changes = [
        lambda: None,
        lambda: model.mean.fill(1),
        lambda: setattr(model, "var", model.var * 2),
        lambda: setattr(model, "gain", sg.Parameter(normal(2))),
    ]
    for change in changes:
        change()
        for _ in range(4):
            assert_same(arrays_of(decorated(model, x)), arrays_of(model(x)))
    assert_agrees(other, x, model=lambda x: decorated(sg.onnx.load(other), x))


def test_it_replays_and_takes_new_sizes_without_compiling():
    proto = encoder()
    model, session = sg.static_graph(sg.onnx.load(proto)), session_of(proto)
    with sg.no_backprop_mode():
        for _ in range(6):
            model(*tokens(2, 5))
        assert sg.stats(model).followed <= 1
        for size in range(3, 24):
            inputs = tokens(2 + size % 5, size)
            assert_same(arrays_of(model(*inputs)), run(session, *inputs))
    assert sg.stats(model).traces <= 3 and not sg.stats(model).fallbacks
    assert sg.stats(model).followed < 12  # Sizes that are new replay too.


def test_a_new_head_trains_and_is_saved_and_exported(tmp_path):
    def build():
        return sg.Sequential(
            sg.onnx.load(encoder(), outputs="projected"), lambda h: h[:, 0], L.Linear(8, 2)
        )

    np.random.seed(0)
    model, (ids, _, _), t = build(), tokens(4, 5), np.int32([0, 1, 1, 0])
    inputs, twin = (ids, ids, ids), copy.deepcopy(model)
    optimizers = {id(each): sg.optimizers.SGD(0.1).setup(each) for each in (model, twin)}

    def step(model, optimizer):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model(*inputs), t)
        loss.backward()
        optimizer.update()
        return loss

    compiled = sg.static_graph(step, strict=True)
    losses = [float(compiled(model, optimizers[id(model)])) for _ in range(8)]
    np.testing.assert_allclose(
        losses, [float(step(twin, optimizers[id(twin)])) for _ in losses], 1e-4
    )
    assert losses[-1] < 0.9 * losses[0]
    sg.serializers.save_npz(tmp_path / "m.npz", model)
    sg.serializers.load_npz(tmp_path / "m.npz", restored := build())
    exported = sg.onnx.export(restored, tokens(4, 5), input_shapes=[("n", "t")] * 3)
    assert_agrees(exported, *tokens(3, 7), model=model)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: m.copy(), lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_computes_with_its_own_parameters(clone):
    model = sg.onnx.load(encoder())
    twin = clone(model)
    F.sum(assert_agrees(encoder(), *tokens(2, 3), model=twin)(*tokens(2, 3))).backward()
    assert twin.norm.weight.grad.any()
    assert model.norm.weight.grad is None or np.isnan(model.norm.weight.grad).all()


def test_inputs_go_by_position_or_by_name():
    model, (ids, mask, types) = sg.onnx.load(encoder()), tokens(2, 3)
    y = model(ids.astype(np.int32), token_type_ids=types, attention_mask=mask.astype(bool))
    assert_same(arrays_of(y), arrays_of(model(ids, mask, types)))
    for args, kwargs in [((ids,), {}), ((ids, mask, types), {"input_ids": ids})]:
        with pytest.raises(TypeError, match=r"test_models.py.*takes input_ids: int64\[n, t\]"):
            model(*args, **kwargs)
    with pytest.raises(sg.ShapeError, match="astype"):
        model(ids.astype(float), mask, types)
    with pytest.raises(sg.ShapeError, match=r"received i64\[3\]"):
        model(ids[0], mask, types)
    with pytest.raises(TypeError, match="received a list"):
        model(ids.tolist(), mask, types)
    with pytest.raises(IndexError, match="imported Gather node 'words'"):
        model(ids + 50, mask, types)


def test_inner_values_by_name():
    assert "context" in sg.onnx.load(encoder()).value_names
    trunk = sg.onnx.load(encoder(), outputs=["words", "length"])
    words, length = trunk(*(inputs := tokens(2, 3)))
    assert list(dict(trunk.namedparams())) == ["/embed/words/weight"] and length.array == 3
    assert_same([words.array], [trunk.embed.words.weight.array[inputs[0]]])
    with pytest.raises(ValueError, match="nearest names are context"):
        sg.onnx.load(encoder(), outputs="contxt")


def test_writing_to_a_result_changes_no_constant():
    text = """(float[2] x) => (int64[2, 20] a, int64[40] b) <int64[2] shape = {2, 20}> {
        a = Reshape(table, shape)
        b = Identity(table)
    }"""
    model = sg.onnx.load(parse(text, table=np.arange(40)))
    restored = pickle.loads(pickle.dumps(model, protocol=4))
    for call in [model, restored] * 2 + [sg.static_graph(model)] * 5:
        for y in call(normal(2)):
            assert y.array.sum() == 780
            if y.array.flags.writeable:
                y.array[...] = 0


def test_from_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        sg.from_torch(object(), normal(2))


@pytest.mark.parametrize(
    ("name", "w", "gradients"),
    [
        ("node_clone", normal(2), [2]),
        ("node_detach_3", normal(2), [1]),
        ("/norm/Identity_1", normal(2), [2]),
        ("Identity_1", normal(2, 2), [2]),
        ("Identity_1", normal(2), [1, 1]),
        ("Identity_1", np.zeros((2, 2), np.float32), [1, 1]),
    ],
)
def test_a_weight_that_is_used_twice_is_one_unless_the_exporter_merged_two(name, w, gradients):
    proto = parse("() => (float[] y) { v = Identity(w) y = Add(v, w) }", w=w)
    proto.graph.node[0].name = name
    model = sg.onnx.load(proto)
    model.cleargrads()
    F.sum(model()).backward()
    assert [parameter.grad.mean() for parameter in model.params()] == gradients


def test_layers_that_start_as_copies_have_weights_of_their_own():
    proto = parse("() => (float[] y) { bweight = Identity(w) y = Add(bweight, w) }", w=normal(2, 2))
    proto.graph.node[0].name = "Identity_0"
    assert sorted(dict(sg.onnx.load(proto).namedparams())) == ["/bweight", "/w"]


def test_a_subgraph_takes_no_name_from_the_main_graph():
    text = """(float[2] x, bool c) => (float[2] y) {
        g = If(c) <then_branch = a () => (float[2] h) { h = Neg(x) },
                   else_branch = b () => (float[2] y) { y = Abs(x) }>
        h = Exp(g)
        y = Sin(h)
    }"""
    model = assert_agrees(parse(text), normal(2), np.array(True))
    assert model.value_names == ["g", "h", "y"] and model.output_ports[0].name == "y"


def test_a_condition_on_sizes_is_checked_in_replays_and_copies():
    model = sg.onnx.load(parse("(float[n, m] x) => (float[n, m] y) { y = Tanh(x) }"))
    area = Applied("Mul", (Axis("x", 0), Axis("x", 1)))
    is_rest = Applied("Unequality", (Applied("Mod", (area, 41)), 0))
    model._program = model._program.under([Condition(is_rest, "n * m % 41 != 0")])
    decorated = sg.static_graph(model)
    for rows in range(2, 41):
        x = normal(rows, 3)
        np.testing.assert_allclose(decorated(x).array, np.tanh(x), atol=1e-6)
    assert sg.stats(decorated).followed < 20
    for each in decorated, pickle.loads(pickle.dumps(model)):
        with pytest.raises(sg.ShapeError, match=r"% 41 != 0\.\n(.*\n)?.*\(41, 3\)"):
            each(normal(41, 3))
