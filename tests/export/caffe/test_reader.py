"""Reading caffemodel files."""

from pathlib import Path

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.exporters import caffe
from staticgraph.links.caffe import CaffeFunction

FOLDER = Path(__file__).parent
MODEL = (FOLDER / "new.caffemodel").read_bytes()


@pytest.mark.parametrize("decorate", [lambda function: function, sg.static_graph])
@pytest.mark.parametrize(("form", "outputs"), [("old", ("y", "loss")), ("new", ("y", "loss", "z"))])
def test_both_formats_give_chainers_numbers(form, outputs, decorate):
    model = CaffeFunction(FOLDER / f"{form}.caffemodel").copy()
    with np.load(FOLDER / "caffe.npz") as recorded, sg.using_config("train", False):
        results = decorate(lambda x, t: model({"x": x, "t": t}, outputs))(
            recorded["x"], recorded["t"]
        )
        for name, y in zip(outputs, results, strict=True):
            np.testing.assert_allclose(y.array, recorded[f"{form}:{name}"], 1e-4, 1e-6)


def test_an_exported_model_reads_back(tmp_path):
    model = sg.Sequential(
        L.Convolution2D(2, 4, (3, 2), (2, 1), (1, 0), dilate=2), F.tanh, L.Linear(3)
    )
    x = np.random.normal(size=(2, 2, 7, 7)).astype(np.float32)
    expected = model(x).array
    caffe.export(model, [sg.Variable(x)], tmp_path)
    read = CaffeFunction(tmp_path / "chainer_model.caffemodel")
    (y,) = read({read.layers[0][1][0]: x}, read.layers[-1][2])
    np.testing.assert_allclose(y.array, expected, atol=1e-5)


def test_a_missing_blob_is_named():
    model = CaffeFunction(FOLDER / "old.caffemodel")
    with pytest.raises(KeyError, match="'y' was not computed"):
        model({"x": np.ones((1, 4, 6, 6), np.float32)}, ["y"], disable=["Concat/8"])


def test_what_depends_on_an_unknown_layer_is_refused(tmp_path):
    (tmp_path / "model").write_bytes(MODEL.replace(b"\x07Sigmoid", b"\x07Mystery"))
    with pytest.warns(UserWarning, match="Mystery, is not supported"):
        model = CaffeFunction(tmp_path / "model")
    inputs = {"x": np.ones((2, 4, 6, 6), np.float32)}
    assert model(inputs, ["y"])[0].shape == (2, 3)
    for blob in "l", "z":  # The layer works in place, on l.
        with pytest.raises(RuntimeError, match="layer Sigmoid/16 cannot run"):
            model(inputs, [blob])
    (z,) = model({"l": np.ones((2, 2), "f")}, ["z"], ["BatchNorm/14", "Scale/15", "Sigmoid/16"])
    assert z.array.tolist() == [[1, 1], [1, 1]]


NOT_TEXT = MODEL.replace(b"Convolution/0", b"Convolution/\xff")


@pytest.mark.parametrize(
    "data", [b"", MODEL[:-3], MODEL[:100], b'name: "a prototxt"\n', NOT_TEXT], ids=len
)
def test_a_damaged_file_is_refused(data, tmp_path):
    (tmp_path / "model").write_bytes(data)
    with pytest.raises(ValueError, match="cannot read"):
        CaffeFunction(tmp_path / "model")
