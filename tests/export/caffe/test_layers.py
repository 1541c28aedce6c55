"""Each layer that is read, against OpenCV or against its formula."""

import itertools
import pickle

import cv2
import numpy as np
import pytest
from google.protobuf import text_format

import staticgraph as sg
from staticgraph.export.caffe.schema import messages
from staticgraph.links.caffe import CaffeFunction

RNG = np.random.default_rng(0)


def positive(*shape):
    return RNG.uniform(0.5, 1.5, shape).astype(np.float32)


def layer(kind, settings="", bottoms="x", top="y"):
    inputs = " ".join(f'bottom: "{name}"' for name in bottoms)
    return f'layer {{ name: "{top}" type: "{kind}" {inputs} top: "{top}" {settings} }}\n'


@pytest.fixture
def write(tmp_path):
    def write(text, *blobs):
        """Return a caffemodel and a prototxt. The last layer gets the blobs."""
        net = text_format.Parse(text, messages()["Net"](), allow_unknown_field=True)
        for blob in blobs:
            [*net.layer, *net.layers][-1].blobs.add(shape={"dim": blob.shape}, data=blob.ravel())
        (tmp_path / "model").write_bytes(net.SerializeToString())
        (tmp_path / "text").write_bytes(f'input: "x"\n{text}'.encode())
        return str(tmp_path / "model"), str(tmp_path / "text")

    return write


def ours(files, x, **others):
    model = pickle.loads(pickle.dumps(CaffeFunction(*files)))
    with sg.using_config("train", False):
        return model({"x": x, **others}, ["y"])[0].array


def theirs(files, x):
    net = cv2.dnn.readNetFromCaffe(*files[::-1])
    net.setInput(x)
    return net.forward("y")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=np.ndim(expected) > 0)


POOLED = layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", top="h")
PRIORS = """prior_box_param { min_size: 2 min_size: 3 max_size: 4 max_size: 5 aspect_ratio: 2
    aspect_ratio: 3 clip: %s variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2 %s }"""
C, COUNT = positive(4), np.float32([2])
LAYERS = [
    (layer("AbsVal"),),
    (layer("BatchNorm", "batch_norm_param { use_global_stats: true }"), C, positive(4), COUNT),
    (layer("BatchNorm", "batch_norm_param { scale_bias: true }"), C, C + 1, COUNT, C + 2, -C),
    (POOLED + layer("Crop", "crop_param { axis: 2 offset: 1 offset: 2 }", "xh"),),
    (layer("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),),
    (layer("ELU", "elu_param { alpha: 0.5 }"),),
    (layer("Flatten"),),
    (layer("Flatten", "flatten_param { axis: 1 end_axis: -2 }"),),
    (layer("InnerProduct", "inner_product_param { num_output: 4 axis: 2 }"), positive(4, 56), C),
    (layer("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),),
    (layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"), C),
    (layer("Normalize", "norm_param { across_spatial: true }"), COUNT),
    (layer("PReLU"), C),
    (layer("PReLU", "prelu_param { channel_shared: true }"), COUNT),
    (layer("Permute", "permute_param { order: 0 order: 2 order: 3 order: 1 }"),),
    (layer("Power", "power_param { power: 2 scale: 3 shift: -1 }"),),
    (POOLED + layer("PriorBox", PRIORS % ("true", ""), "hx"),),
    (POOLED + layer("PriorBox", PRIORS % ("false", "flip: false step: 3 offset: 0.25"), "hx"),),
    (layer("Reshape", "reshape_param { shape { dim: 2 dim: -1 } axis: 1 num_axes: 1 }"),),
    (layer("Scale", "scale_param { bias_term: true }"), C, -C),
    ('layers { name: "y" type: FLATTEN bottom: "x" top: "y" }',),
]
X = RNG.normal(size=(2, 4, 7, 8)).astype(np.float32)


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case[0].split("type: ")[-1][:14])
def test_a_layer_gives_what_opencv_does(case, write):
    expected = theirs(files := write(*case), X)
    assert_close(ours(files, X), expected)
    assert_close(ours(files[:1], X), expected)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_pooling_of_every_geometry(method, write):
    for k, s, p, rounding in itertools.product(
        (3, 4), (1, 2, 3), (0, 1, 2), ("", "ceil_mode: false")
    ):
        sizes = f"kernel_size: {k} stride_h: {s} stride_w: 3 pad: {p} {rounding}"
        files = write(layer("Pooling", f"pooling_param {{ pool: {method} {sizes} }}"))
        assert_close(ours(files, X), theirs(files, X))


def test_pooling_rounds_as_a_prototxt_says_and_a_caffemodel_cannot(write):
    pooling = layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 %s }")
    assert ours(write(pooling % "round_mode: FLOOR"), X).shape == (2, 4, 3, 4)
    with pytest.raises(RuntimeError, match="only the prototxt tells"):
        CaffeFunction(write(pooling % "rounding: 1")[0])


@pytest.mark.parametrize("coding", ["CORNER", "CENTER_SIZE"])
def test_detections(coding, write):
    settings = f"""detection_output_param {{ num_classes: 4 share_location: true code_type: {coding}
        background_label_id: 0 keep_top_k: 20 confidence_threshold: 0.2
        nms_param {{ nms_threshold: 0.3 top_k: 30 }} }}"""
    text = layer("PriorBox", "prior_box_param { min_size: 3 clip: false variance: 0.1 }", "xx", "p")
    text += layer("Flatten", top="f") + layer("Sigmoid", "", "f", "s")
    files = write(text + layer("DetectionOutput", settings, "fsp"))
    found, expected = ours(files, X)[0, 0], theirs(files, X)[0, 0]
    assert 20 < len(found) <= 40
    expected = expected[expected[:, 2] > 0]  # OpenCV pads, and unlike Caffe mixes the classes.
    assert_close(found, expected[np.lexsort(expected.T[1::-1])])


def test_batch_norm_follows_the_file_before_the_mode(write):
    x, blobs = np.float32([[1], [3]]), np.float32([[0], [1], [1]])
    norm = layer("BatchNorm", "batch_norm_param { use_global_stats: %s }")
    model = CaffeFunction(write(norm % "true", *blobs)[0])
    assert_close(model({"x": x}, ["y"])[0].array, x)
    assert model.y.avg_mean == 0
    assert_close(ours(files := write(norm % "false", *blobs), x), x - 2)
    assert_close(ours(files[:1], x), x)


def test_layers_that_opencv_reads_otherwise(write):
    usual = ours(write(layer("BatchNorm"), C, C + 1, COUNT, C + 2, -C), X)
    assert_close(ours(write(layer("BatchNorm"), C + 2, -C, C, C + 1, COUNT), X), usual)
    assert_close(ours(write(layer("Bias"), C), X), X + C[:, None, None])
    assert_close(ours(write(layer("Scale"), np.float32(3)), X), X * 3)
    assert_close(ours(write(layer("Scale", "", "xt")), X, t=C), X * C[:, None, None])
    product = layer("InnerProduct", "inner_product_param { transpose: true axis: -1 }")
    assert_close(ours(write(product, W := positive(8, 3)), X), X @ W)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("SoftmaxWithLoss", "loss_param { ignore_label: 0 }", np.log(2)),
        ("SoftmaxWithLoss", "loss_param { ignore_label: 0 normalize: false }", 3 * np.log(2)),
        ("SoftmaxWithLoss", "loss_param { ignore_label: 0 normalization: FULL }", 0.75 * np.log(2)),
        ("SoftmaxWithLoss", "loss_param { normalization: NONE }", np.log(8 + 8 * np.e**9)),
        ("Accuracy", "accuracy_param { top_k: 2 ignore_label: 0 }", 1),
        ("Accuracy", "", 0),
    ],
)
def test_losses(kind, settings, expected, write):
    x, t = np.float32([[[0, 0, 0, 0], [9, 0, 0, 0]]]), np.float32([[[0, 1, 1, 1]]])
    assert_close(ours(write(layer(kind, settings, "xt"))[:1], x, t=t), expected)


def test_euclidean_loss(write):
    assert_close(ours(write(layer("EuclideanLoss", "", "xt")), X, t=X + 1), X[0].size / 2)


def test_a_setting_of_a_fork_is_refused(write, tmp_path):
    model, text = write(layer("ReLU", "relu_param { negative_slope: 2 engine: CAFFE cap: 6 }"))
    data = (tmp_path / "model").read_bytes()
    (tmp_path / "model").write_bytes(data[:-5] + b"\x1d" + data[-4:])
    for files, setting in ([model], "number 3"), ([model, text], "cap"):
        with pytest.warns(UserWarning, match=f"{setting} of relu_param"):
            network = CaffeFunction(*files)
        with pytest.raises(RuntimeError, match=f"{setting} of relu_param"):
            network({"x": X}, ["y"])


def test_a_prototxt_as_windows_saves_it_and_one_that_does_not_fit(write, tmp_path):
    training = layer("TanH", "include { phase: TRAIN } # not {\n")
    product = layer("InnerProduct", "inner_product_param { num_output: 1 }")
    files, text = write(training + product, C[None]), tmp_path / "text"
    text.write_bytes((clean := text.read_text()).replace("\n", "\r\n\t").encode("utf-8-sig"))
    assert_close(ours(files, C[None]), (C @ C).reshape(1, 1))
    for contents, message in [
        (clean.replace("num_output: 1", "num_output: 2").encode(), "1 outputs, not 2"),
        (clean.replace('name: "y"', 'name: "z"').encode(), "layer z .* 0 arrays"),
        (clean.encode("utf-16"), "UTF-8"),
        (clean.encode()[:-9], "cannot read"),
    ]:
        text.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            CaffeFunction(*files)


def test_weights_in_nvidias_half_precision(tmp_path):
    blob = {"shape": {"dim": [4]}, "raw_data_type": 2, "raw_data": np.full(4, 3, "<f2").tobytes()}
    scale = {"name": "s", "type": "Scale", "bottom": ["x"], "top": ["y"], "blobs": [blob]}
    (tmp_path / "model").write_bytes(messages()["Net"](layer=[scale]).SerializeToString())
    assert_close(ours([tmp_path / "model"], X), X * 3)
