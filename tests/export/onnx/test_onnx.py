import copy
import io

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.tuned import in_chainer, workloads
from staticgraph import ir
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.target import Target
from staticgraph.export.onnx import builder, protos
from staticgraph.ir import puts
from staticgraph.onnx import ExportError, export, export_testcase
from staticgraph.onnx.replace_func import as_funcnode
from tests.export.models import Cube, Residual, branching
from tests.export.running import assert_same, eager, normal, run, session_of

IMAGES = normal(2, 3, 12, 12)


def kinds(model):
    return [node.op_type for node in model.graph.node]


def shapes(ports):
    return [[d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] for x in ports]


def assert_exports(model, *args, **options):
    exported = export(model, args, **options)
    assert_same(run(session_of(exported), *args), eager(model, *args))
    return exported


def test_every_primitive_has_a_translation():
    public = [op for op in ir.op.OPS.values() if op.__module__.startswith("staticgraph.ir.")]
    bases = {base for op in ir.op.OPS.values() for base in op.__bases__}
    primitives = [op for op in public if op not in bases and op.name != "input"]
    primitives = [op for op in primitives if op.kind is not ir.Kind.COMPOSITE]
    primitives = [op for op in primitives if op is not puts.LastEqual]  # Only GPUs need it.
    assert len(primitives) > 40
    assert [op.name for op in primitives if op not in builder.RULES] == []


@pytest.mark.parametrize("opset", [None, 17, sg.onnx.MAXIMUM_OPSET_VERSION])
def test_usual_layers_become_the_usual_operators(opset):
    exported = assert_exports(Residual(), IMAGES, opset_version=opset)
    assert exported.opset_import[0].version == (opset or 21)
    assert kinds(exported) == [
        "Conv", "BatchNormalization", "Relu", "MaxPool", "Conv", "Add", "LeakyRelu", "MaxPool",
        "AveragePool", "ReduceMean", "Gemm", "Softmax",
    ]  # fmt: skip
    names = {tensor.name for tensor in exported.graph.initializer}
    assert {"param_stem_W", "param_norm_avg_var", "param_head_b"} <= names
    assert kinds(assert_exports(L.LayerNormalization(5), normal(2, 5))) == ["LayerNormalization"]


@pytest.mark.parametrize("name", workloads.NAMES)
def test_race_models_match_at_three_batch_sizes(name):
    workload = workloads.Workload(name, "public")
    model = in_chainer.make_model(sg, workload, decorate=True)
    for key, array in workload.weights().items():
        dict(model.namedparams())[f"/{key}"].array[...] = array
    x = workload.batches()[0][0]
    axis = int(workload.family == "lstm")
    shape = [*x.shape[:axis], "batch", *x.shape[axis + 1 :]]
    session = session_of(export(model, x, input_shapes=shape))
    for size in (x.shape[axis], 1 if x.shape[axis] > 1 else 3, 70):
        batch = x.take(np.arange(size), axis, mode="wrap")
        assert_same(run(session, batch), eager(model, batch), 1e-4)


def test_dynamic_axes_keep_their_names_and_the_usual_operators():
    exported = export(Residual().features, normal(1, 3, 16, 16), input_shapes=("n", 3, "h", "w"))
    assert shapes(exported.graph.input) == [["n", 3, "h", "w"]]
    assert shapes(exported.graph.output) == [["n", 4, "size_0", "size_1"]]
    counts = [kinds(exported).count(kind) for kind in ("Conv", "MaxPool", "AveragePool")]
    assert counts == [2, 2, 1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branching, r"models.py:\d+: .*\n +if h.array.max\(\) > 1:"),
        (lambda x: F.relu(x)[x > 0], r"test_onnx.py:\d+"),
        (lambda x: F.relu(x) + np.random.rand(3, 3).astype("f"), "something else on each call"),
        (lambda x: F.relu(x) * np.random.rand(), "something else on each call"),
        (lambda x: Cube().apply([x]), r"test_onnx.py:\d+: Cube cannot be exported"),
        (lambda x: F.inv(x), r"test_onnx.py:\d+: inv cannot be exported"),
        (lambda x: 3, "nothing to export"),
    ],
)
def test_a_refusal_names_the_line_and_leaves_files_alone(model, message, tmp_path):
    (tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ExportError, match=message):
        export(model, normal(3, 3), tmp_path / "model.onnx")
    with pytest.raises(ExportError):
        export_testcase(model, normal(3, 3), tmp_path / "new" / "case")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_state_that_feeds_later_calls_is_refused():
    link = sg.Link()
    link.add_persistent("total", np.zeros(3, "f"))

    def accumulate(x):
        link.total += x
        return F.relu(link.total)

    link.forward = accumulate
    with pytest.raises(ExportError, match="overwrites total"):
        export(link, normal(3))
    assert not link.total.any()


@pytest.mark.parametrize("train", [False, True])
def test_exporting_changes_nothing_in_the_model(train, tmp_path):
    class Restarting(sg.Sequential):
        def forward(self, x):
            self[1].reset_state()
            return super().forward(x)

    model = Restarting(Residual(), L.LSTM(5, 2))
    model[1](normal(2, 5))
    state, before = (model[1].h, model[1].c), copy.deepcopy(model)
    sg.seed(1)
    export_testcase(model, IMAGES, tmp_path, output_grad=True, train=train)
    drawn = F.dropout(IMAGES).array
    assert model[1].h is state[0] and model[1].c is state[1]
    assert all(parameter.grad is None for parameter in model.params())
    np.testing.assert_equal(*map(sg.serializers.table.collect, (model, before)))
    sg.seed(1)
    np.testing.assert_array_equal(drawn, F.dropout(IMAGES).array)


def test_dropout_is_random_in_training_mode():
    ones = np.ones((100, 100), "f")
    session = session_of(export(lambda x: F.dropout(x, 0.25), ones, train=True))
    (first,), (second,) = run(session, ones), run(session, ones)
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3])
    assert abs(first.mean() - 1) < 0.05 and (first != second).any()


def test_an_id_out_of_range_still_fails():
    session = session_of(assert_exports(L.EmbedID(4, 2), np.array([3, -4], np.int32)))
    for wrong in (4, -5):
        with pytest.raises(Exception, match="out of data bounds"):
            run(session, np.array([0, wrong], np.int32))


def test_names_follow_the_structure_of_arguments_and_results():
    def model(a, scale, b):
        total = F.relu(a) + b * scale
        return {"sum": total, "again": total, "same": a, "unused": None}

    a, b = normal(2, 3), normal(3)
    exported, inputs, outputs = export(
        model,
        {"b": sg.Variable(b), "scale": 2, "a": a},
        input_names={"a": "Relu_0", "b": "right"},
        output_names={"sum": "total"},
        input_shapes={"a": ("n", 3)},
        graph_name="net",
        return_named_inout=True,
    )
    assert (exported.graph.name, list(inputs)) == ("net", ["right", "Relu_0"])
    assert list(outputs) == [y.name for y in exported.graph.output]
    assert list(outputs) == ["total", "Output_0", "Output_1"]
    expected = [np.maximum(a, 0) + b * 2] * 2 + [a]
    assert_same(run(session_of(exported), b, a), expected)
    assert_same([y.array for y in outputs.values()], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 11}, "from 17 to"),
        ({"input_names": ["a", "b"]}, "2 entries"),
        ({"input_names": {"x": "a"}}, "keys"),
        ({"input_names": "a", "output_names": "a"}, "distinct"),
        ({"input_shapes": ("n", 4)}, "the example has"),
        ({"input_shapes": ("n", "n")}, "the example has"),
        ({"input_shapes": ("n",)}, "the example has"),
        ({"input_shapes": ("n", 3), "size_ranges": {"m": (1, 4)}}, "names"),
        ({"input_shapes": ("n", 3), "size_ranges": {"n": (3, 4)}}, "between them"),
        ({"input_shapes": ("n", 3), "size_ranges": {"n": (0, 4)}}, "between them"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        export(F.relu, normal(2, 3), **options)


def test_parameters_can_be_inputs():
    link, x = L.Linear(3, 2), normal(4, 3)
    exported = export(link, x, export_params=False)
    assert [port.name for port in exported.graph.input] == ["Input_0", "param_W", "param_b"]
    assert_same(run(session_of(exported), x, link.W.array, link.b.array), eager(link, x))


def test_files_text_and_streams(tmp_path):
    stream = io.BytesIO()
    exported = export(F.relu, normal(2), tmp_path / "m.onnx", save_text=True)
    export(F.relu, normal(2), stream)
    assert onnx.load(tmp_path / "m.onnx") == exported == onnx.load_from_string(stream.getvalue())
    assert 'op_type: "Relu"' in (tmp_path / "m.onnx.txt").read_text()


def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(protos, "INLINE_BYTES", 5000)
    model, x = sg.Sequential(L.Linear(30, 40), L.Linear(40, 20)), normal(2, 30)
    for _ in range(2):
        export(model, x, tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx.data").stat().st_size == 8192 + 40 * 20 * 4
    assert (tmp_path / "m.onnx").stat().st_size < 1500
    assert_same(run(session_of(tmp_path / "m.onnx"), x), eager(model, x))
    with pytest.raises(ExportError, match="needs a file name"):
        export(model, x)


def test_decorated_functions_and_schedules(tmp_path):
    model = Residual()
    decorated = sg.static_graph(lambda x: model(x / 255))
    with sg.using_config("train", False):
        before = [decorated(IMAGES).array.copy() for _ in range(4)]
        assert_exports(decorated, IMAGES)
        assert_same([decorated(IMAGES).array], before[-1:])
    assert sg.stats(decorated).traces == 1
    sg.serializers.save_schedule(tmp_path / "saved", model, IMAGES)
    loaded = sg.serializers.load_schedule(tmp_path / "saved")
    assert_exports(loaded, IMAGES)
    with pytest.raises(ExportError, match="fixed when it was recorded"):
        export(loaded, IMAGES, input_shapes=("n", 3, 12, 12))
    schedule = make_schedule(ir.trace(ir.ops.tanh, IMAGES), Target())
    assert_same(run(session_of(export(schedule, IMAGES)), IMAGES), [np.tanh(IMAGES)])


def convert_cube(params):
    (x,), (y,) = params.input_names, params.output_names
    three, scale = (params.context.add_const(np.float32(c), "c") for c in (3, params.func.scale))
    return helper.make_node("Pow", [x, three], ["t"]), helper.make_node("Mul", ["t", scale], [y])


def test_a_users_function_node_is_converted():
    def model(x):
        (h,) = Cube(0.5).apply([F.tanh(x)])
        return Cube(2.0).apply([h + 1])

    options = {"external_converters": {"Cube": convert_cube}, "input_shapes": ("n", 3)}
    session = session_of(assert_exports(model, normal(2, 3), **options))
    assert_same(run(session, normal(30, 3)), eager(model, normal(30, 3)))


def test_a_converter_gets_sizes_that_are_computed_or_the_export_is_refused():
    def convert(params):
        shape = params.context.add_const(np.array(params.func.shape))
        return helper.make_node("Reshape", [*params.input_names, shape], params.output_names)

    def flat(x):
        return F.reshape(x, (len(x) * 3, 1))

    def scaled(x):
        return Cube(len(x)).apply([x])

    options = {"external_converters": {"Reshape": convert, "Cube": convert_cube}}
    session = session_of(export(flat, normal(2, 3), input_shapes=("n", 3), **options))
    assert_same(run(session, normal(30, 3)), eager(flat, normal(30, 3)))
    with pytest.raises(ExportError, match=r"Cube\(len\(x\)\)"):
        export(scaled, normal(2, 3), input_shapes=("n", 3), **options)


def test_dropout_takes_any_size():
    def model(x):
        return F.dropout(F.dropout(x, 0.25), 0.25)

    session = session_of(export(model, normal(2, 3), train=True, input_shapes=("n", "m")))
    (y,) = run(session, np.ones((90, 110), "f"))
    assert np.unique(y).tolist() == pytest.approx([0, 16 / 9]) and abs(y.mean() - 1) < 0.05


def test_a_replaced_function_is_converted():
    @as_funcnode("Largest", rename_attributes=[(1, "k")])
    def largest(x, k, axis=1):
        order = np.argsort(-x.array, axis)[:, :k]
        return sg.Variable(np.take_along_axis(x.array, order, axis)), order

    def convert(params):
        inputs = [*params.input_names, params.context.add_const(np.array([params.func.k]))]
        return [helper.make_node("TopK", inputs, params.output_names, axis=params.func.axis)]

    options = {"external_converters": {"Largest": convert}}
    exported = assert_exports(lambda x: largest(F.tanh(x), 2), normal(3, 5), **options)
    assert kinds(exported) == ["Tanh", "TopK"]


def test_a_converter_may_use_its_own_domain_for_a_built_in_operation():
    def convert(params):
        return [helper.make_node("Fast", params.input_names, params.output_names, domain="org.x")]

    options = {"external_converters": {"Relu": convert}, "external_opset_imports": {"org.x": 3}}
    exported = export(F.relu, normal(2), **options)
    assert kinds(exported) == ["Fast"]
    assert {(x.domain, x.version) for x in exported.opset_import} == {("", 21), ("org.x", 3)}


@pytest.mark.parametrize("seed", [True, normal(4, 2)])
def test_testcase_holds_inputs_outputs_and_gradients(seed, tmp_path):
    link, x = L.Linear(3, 2), normal(4, 3)
    export_testcase(link, x, tmp_path, output_grad=seed, input_names="x", output_names="y")
    stored = {p.stem: onnx.load_tensor(p) for p in (tmp_path / "test_data_set_0").iterdir()}
    names = {"input_0": "x", "output_0": "y", "gradient_0": "param_W", "gradient_1": "param_b"}
    assert {key: tensor.name for key, tensor in stored.items()} == names
    gy = np.ones((4, 2), "f") if seed is True else seed
    (y,) = run(session_of(tmp_path / "model.onnx"), x)
    assert_same([numpy_helper.to_array(stored[key]) for key in names], [x, y, gy.T @ x, gy.sum(0)])
    export_testcase(link, x, tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("*/*")) == ["input_0", "output_0"]
