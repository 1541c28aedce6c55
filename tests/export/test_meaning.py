"""An exported model means what the model does."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.exporters import caffe
from staticgraph.links.caffe import CaffeFunction

X = np.float32([[1, 2]])


def run(proto, *arrays):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {f"Input_{i}": x for i, x in enumerate(arrays)})


@pytest.mark.parametrize(
    ("dtype", "limit", "tolerance"), [("e", 2.5, 1e-3), ("f", 9, 1e-5), ("d", 26, 1e-12)]
)
def test_erfc_keeps_its_tail(dtype, limit, tolerance):
    x = np.array([*np.linspace(-limit, limit, 999), 100, np.inf, -np.inf, np.nan], dtype)
    (y,) = run(sg.onnx.export(F.erfc, x), x)
    np.testing.assert_allclose(y, list(map(math.erfc, x.tolist())), tolerance)


class Keeping(sg.Link):
    def __init__(self, step, kept):
        super().__init__()
        self.step, self.kept = step, kept

    def forward(self, x):
        y, self.kept = self.step(x, self.kept)
        return F.identity(y)


def after_a_call(model):
    model(X)
    return model


CARRYING = {
    "fresh lstm": lambda: L.LSTM(2, 2),
    "used lstm": lambda: after_a_call(L.LSTM(2, 2)),
    "gru in a closure": lambda: lambda x, gru=L.GRU(2, 2): gru(x),  # noqa: B008
    "last input": lambda: Keeping(lambda x, last: (x - last, x), X * 0),
    "count": lambda: Keeping(lambda x, n: (x * n, n + 1), 2),
    "decay": lambda: Keeping(lambda x, a: (x * a, a * 0.5), sg.Variable(X.copy())),
}


@pytest.mark.parametrize("name", CARRYING)
def test_state_that_a_graph_would_freeze_is_refused(name, tmp_path):
    with pytest.raises(sg.ExportError, match="test_meaning.py.* carries state"):
        sg.serializers.save_schedule(tmp_path / "model", CARRYING[name](), X)
    with pytest.raises(sg.ExportError, match="carries state"):
        sg.onnx.export(CARRYING[name](), X, train=True)


def test_state_that_is_reset_passed_or_only_cached_is_exported():
    lstm = after_a_call(L.LSTM(2, 2))

    def from_the_start(x):
        lstm.reset_state()
        return lstm(lstm(x))

    def one_step(x, c, h):
        lstm.set_state(sg.as_variable(c), sg.as_variable(h))
        return lstm(x), lstm.c

    def caching(x, table):
        table = F.exp(X) if table is None else table
        return x * table, table

    for model, arrays in (from_the_start, [X]), (one_step, [X] * 3), (Keeping(caching, None), [X]):
        found, *_ = run(sg.onnx.export(model, arrays), *arrays)
        np.testing.assert_allclose(found, model(*arrays)[0].array.reshape(1, 2), 1e-4, 1e-6)


class Awkward(sg.Chain):
    def __init__(self):
        nested = sg.Chain(b=L.Linear(2, 2))
        super().__init__(μ=L.Linear(2, 2), σ=L.Linear(2, 2), a_b=L.Linear(2, 2), a=nested)

    def forward(self, x):
        return self.a.b(self.σ(self.μ(self.a_b(x))))


def test_each_gradient_has_its_parameters_name(tmp_path):
    sg.onnx.export_testcase(model := Awkward(), X, tmp_path, output_grad=True)
    stored = {x.name: x for x in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert "param_μ_W" in stored
    for index, param in enumerate(model.params()):
        gradient = onnx.load_tensor(tmp_path / f"test_data_set_0/gradient_{index}.pb")
        weights = onnx.numpy_helper.to_array(stored.pop(gradient.name))
        np.testing.assert_array_equal(weights, param.array)


def test_names_outside_ascii_in_the_other_formats(tmp_path):
    sg.serializers.save_schedule(tmp_path / "模型", model := Awkward(), X)
    caffe.export(model, [X], tmp_path)
    read = CaffeFunction(*[tmp_path / f"chainer_model.{x}" for x in ("caffemodel", "prototxt")])
    np.testing.assert_array_equal(read.σ.W.array, model.σ.W.array)
    for y in read({"data": X}, ["a/b"])[0], sg.serializers.load_schedule(tmp_path / "模型")(X):
        np.testing.assert_allclose(y.array, model(X).array, 1e-4, 1e-6)


@pytest.mark.parametrize("suffix", ["onnx", "json", "txtpb", "bin"])
def test_onnx_reads_back_a_file_of_any_suffix(suffix, tmp_path):
    model = sg.Sequential(L.Linear(2, 300), L.Linear(300, 3))
    proto = sg.onnx.export(model, X, tmp_path / f"model.{suffix}")
    assert onnx.load(tmp_path / f"model.{suffix}") == proto


def test_a_test_case_is_written_whole_or_not_at_all(tmp_path):
    def export():
        sg.onnx.export_testcase(L.Linear(2, 2), np.ones((1000, 2), "f"), tmp_path)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    resource = pytest.importorskip("resource")
    export()
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError):
            export()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before
