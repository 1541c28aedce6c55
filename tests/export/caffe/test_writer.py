"""Caffe export, read by OpenCV."""

import itertools

import cv2
import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.exporters import ExportError, caffe
from tests.export.models import Cube, Residual, branching
from tests.export.running import assert_same, eager, normal


def assert_exports(model, x, folder, other=None):
    caffe.export(model, [sg.Variable(x)], folder, graph_name='a "net"\n')
    files = [str(folder / f"chainer_model.{suffix}") for suffix in ("prototxt", "caffemodel")]
    net = cv2.dnn.readNetFromCaffe(*files)
    last = [name for name in net.getLayerNames() if not name.startswith("Silence")][-1]
    x = x if other is None else other
    net.setInput(x)
    assert_same([net.forward(last)], eager(model, x))


@pytest.mark.parametrize("size", [(12, 12), (13, 18), (15, 9)])
def test_a_residual_network(size, tmp_path):
    model = Residual()
    assert_exports(model.features, normal(2, 3, *size), tmp_path)
    assert_exports(model, normal(2, 3, *size), tmp_path, other=normal(5, 3, *size))


@pytest.mark.parametrize("cover_all", [True, False, None])
def test_pooling_of_every_geometry(cover_all, tmp_path):
    x, exported = normal(1, 2, 7, 8), 0
    for ksize, stride, pad in itertools.product((2, 3, (4, 2)), (1, 2, 3), (0, 1, (1, 0))):

        def pool(x, geometry=(ksize, stride, pad)):
            if cover_all is None:
                return F.average_pooling_2d(x, *geometry)
            return F.max_pooling_2d(x, *geometry, cover_all)

        if np.isfinite(pool(x).array).all():
            assert_exports(pool, x, tmp_path)
            exported += 1
        else:
            with pytest.raises(ExportError, match="wholly in the padding"):
                caffe.export(pool, [x])
    assert exported > 20


LAYERS = {
    "linear on images": lambda: L.Linear(None, 3),
    "grouped": lambda: L.Convolution2D(4, 6, (3, 2), (2, 1), (1, 0), groups=2, initial_bias=1),
    "dilated": lambda: L.Convolution2D(4, 2, 3, pad=2, dilate=2),
    "deconvolution": lambda: L.Deconvolution2D(4, 3, 4, 2, 1, initial_bias=1),
    "lrn": lambda: lambda x: F.local_response_normalization(x, 3, 2, 0.3),
    "concat": lambda: lambda x: F.concat([F.sigmoid(x), F.tanh(x)], 2),
    "reshape": lambda: lambda x: F.softmax(F.reshape(x, (2, 12, -1)), 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, tmp_path):
    assert_exports(LAYERS[name](), normal(2, 4, 6, 5), tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branching, r"models.py:\d+"),
        (lambda x: F.exp(x), r"test_writer.py:\d+: exp cannot be exported"),
        (lambda x: Cube().apply([x]), "Cube cannot be exported"),
        (lambda x: F.relu(x) + np.ones(x.shape, "f"), "constants only as the weights"),
        (lambda x: F.convolution_2d(x, x), "depend on the input"),
        (L.Deconvolution2D(1, 1, 3, 2, outsize=(10, 10)), "no outsize"),
    ],
)
def test_a_refusal_writes_nothing(model, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        caffe.export(model, [normal(1, 1, 4, 4)], tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_options(tmp_path):
    caffe.export(Residual(), [normal(1, 3, 8, 8)], tmp_path, export_params=False)
    (path,) = tmp_path.iterdir()
    assert path.name == "chainer_model.prototxt" and 'name: "stem"' in path.read_text()
    with pytest.raises(ValueError, match="one input"):
        caffe.export(F.add, [normal(2), normal(2)])
