"""What the recorded programs do not show: bad input, state, precision and odd geometries."""

import copy
import itertools

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.errors import ShapeError
from staticgraph.functions.conv.convolution_ops import Convolution, Deconvolution
from staticgraph.ir import Spec, trace
from staticgraph.ir.reductions import Contract
from staticgraph.links.model.vision import classifier
from staticgraph.utils import conv


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W, BOX = ones(2, 3, 5, 5), ones(4, 3, 3, 3), ones(1, 4)
ERRORS = [
    (lambda: L.Convolution2D(4, 2, 3)(X), ShapeError, "takes 4 channels but received 3"),
    (lambda: L.Convolution2D(3, 2, 3)(X[0]), ShapeError, "2 spatial axes"),
    (lambda: L.Convolution2D(3, 2, 3)(X.astype(np.float64)), ShapeError, "input's dtype"),
    (lambda: L.Convolution2D(3, 2, 3, groups=2), ValueError, "must divide"),
    (lambda: F.convolution_2d(X, W, dilate=3), ShapeError, "does not fit"),
    (lambda: F.convolution_2d(X, W, stride=0), ShapeError, "stride is invalid"),
    (lambda: F.convolution_2d(X, W, ones(3)), ShapeError, "bias of shape"),
    (lambda: F.deconvolution_2d(X, ones(3, 1, 2, 2), outsize=(9, 9)), ShapeError, "outsize"),
    (lambda: F.max_pooling_2d(X.astype(np.int32), 2), ShapeError, "takes floats"),
    (lambda: F.upsampling_2d(X, ones(*X.shape, dtype=np.int32) * 4, 2), IndexError, "index 4"),
    (lambda: L.BatchNormalization(4)(X), ShapeError, "number of channels"),
    (lambda: L.BatchNormalization(), RuntimeError, "size, or axis"),
    (lambda: L.GroupNormalization(2)(X), ValueError, "2 equal groups"),
    (lambda: F.lstm(ones(2, 3), ones(2, 8)), ShapeError, "4 inputs for each unit"),
    (lambda: L.NStepGRU(1, 2, 2, 0)(None, [ones(0, 2)]), ShapeError, "may not be empty"),
    (lambda: L.NStepGRU(1, 2, 2, 0)(ones(1, 2, 2), [ones(1, 2)]), ShapeError, r"\(1, 1, 2\)"),
    (lambda: F.roi_max_pooling_2d(X, BOX, np.array([2]), 2, 1.0), IndexError, "roi index 2"),
    (lambda: F.roi_max_align_2d(X, BOX * np.nan, np.array([0]), 2, 1.0), ValueError, "samples"),
]


@pytest.mark.parametrize(("call", "error", "words"), ERRORS, ids=[row[2] for row in ERRORS])
def test_bad_input_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_both_forms_of_the_data_gradient_agree_for_every_geometry():
    rng = np.random.default_rng(0)
    grid = itertools.product((1, 2, 7), (1, 2, 3), (1, 2, 3, 4), (0, 1, 3), (False, True), (1, 2))
    for size, ksize, stride, pad, cover_all, dilate in grid:
        if conv.get_conv_outsize(size, ksize, stride, pad, cover_all, dilate) > 0:
            op = Deconvolution.over((size,), ksize, stride, pad, cover_all, dilate, groups=1)
            y, W = rng.normal(size=(1, 2, *op.positions)), rng.normal(size=(2, 1, ksize))
            np.testing.assert_allclose(op.expand(y, W), op.reference(y, W), atol=1e-12)


def test_a_strided_data_gradient_multiplies_no_more_than_the_convolution():
    op = Convolution.over((8, 8), 3, 2, 1, groups=1)
    specs = Spec((1, 1, 4, 4), X.dtype), Spec((1, 1, 3, 3), X.dtype)
    nodes = trace(op.sibling(Deconvolution).expand, *specs).nodes
    assert sum(n.inputs[0].size for n in nodes if isinstance(n.op, Contract)) == 4 * 4 * 3 * 3


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_precisions_are_kept(dtype):
    def run(dtype):
        np.random.seed(0)
        with sg.using_config("dtype", dtype):
            model = sg.Sequential(
                L.Convolution2D(3, 4, 3), L.BatchNormalization(4), L.Deconvolution2D(4, 2, 2, 2),
                lambda h: F.resize_images(F.max_pooling_2d(h, 2), (4, 4)),
                lambda h: F.average_pooling_2d(h, 2), L.LSTM(8, 3), L.LayerNormalization(3),
            )  # fmt: skip
        x = sg.Variable(np.random.normal(size=X.shape).astype(dtype))
        y = model(x)
        F.sum(y[:, 0]).backward()
        assert {y.dtype, x.grad.dtype, *(p.dtype for p in model.params())} == {np.dtype(dtype)}
        return y.array

    np.testing.assert_allclose(run(dtype), run(np.float32), atol=0.02)


def test_the_gradient_of_max_pooling_goes_to_the_first_nan():
    x = sg.Variable(np.array([[[1, np.nan, np.nan, 0, 2, 2]]], np.float32))
    y = F.max_pooling_1d(x, 3)
    y.grad = np.array([[[np.inf, 1]]], np.float32)
    y.backward()
    assert x.grad.ravel().tolist() == [0, np.inf, 0, 0, 1, 0]


def test_a_smaller_batch_advances_only_the_leading_rows():
    lstm = L.LSTM(2, 3)
    lstm(ones(3, 2))
    whole, before = copy.deepcopy(lstm), (lstm.c.array, lstm.h.array)
    whole(ones(3, 2))
    assert lstm(ones(2, 2)).shape == (2, 3)
    for state, advanced, old in zip((lstm.c, lstm.h), (whole.c, whole.h), before, strict=True):
        np.testing.assert_allclose(state.array, [*advanced.array[:2], old[2]], atol=1e-6)
    with pytest.raises(TypeError, match="reset_state"):
        lstm(ones(4, 2))


def test_n_step_dropout_acts_between_layers_while_training():
    def varies(layers):
        link = L.NStepRNNTanh(layers, 2, 9, 0.5)
        first, second = (link(None, [ones(2, 2)])[0].array for _ in range(2))
        return (first != second).any()

    assert varies(2)
    assert not varies(1)
    with sg.using_config("train", False):
        assert not varies(2)


def test_a_copy_of_an_n_step_link_trains_its_own_parameters():
    original = L.NStepGRU(1, 2, 2, 0)
    clone = original.copy()
    F.sum(clone(None, [ones(2, 2)])[0]).backward()
    assert clone[0].w0.grad is not None
    assert original[0].w0.grad is None


def test_im2col_helpers_are_the_function_and_its_gradient():
    x = sg.Variable(np.random.default_rng(0).normal(size=(2, 3, 6, 7)))
    y = F.im2col(x, (2, 3), (3, 2), 1, cover_all=True, dilate=(2, 1))
    columns = conv.im2col_cpu(x.array, 2, 3, 3, 2, 1, 1, cover_all=True, dy=2)
    np.testing.assert_array_equal(columns.reshape(y.shape), y.array)
    y.grad = y.array
    y.backward()
    np.testing.assert_allclose(conv.col2im_cpu(columns, 3, 2, 1, 1, 6, 7, dy=2), x.grad)


class Corner(classifier.ImageClassifier):
    """Its 'probabilities' are the top left pixel of each crop."""

    _prepare = classifier.preparation((1, 2, 3))
    functions = {"prob": [lambda x: x[:, :, 0, 0]]}


def test_prediction_averages_ten_crops():
    picture = np.random.default_rng(0).integers(256, size=(256, 256, 3))
    centred = picture[..., ::-1] - (1, 2, 3)
    seen = centred[[0, 0, 32, 32, 16] * 2, [0, 32, 0, 32, 16, 223, 255, 223, 255, 239]]
    np.testing.assert_allclose(Corner().predict([picture]).array, [seen.mean(0)], rtol=1e-6)
    np.testing.assert_allclose(Corner().predict([picture], False).array, [seen[4]])


def test_pretrained_weights_come_from_chainers_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINER_DATASET_ROOT", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="bvlc_googlenet.npz"):
        L.GoogLeNet()
    saved, folder = L.GoogLeNet(None), tmp_path / "pfnet/chainer/models"
    folder.mkdir(parents=True)
    sg.serializers.save_npz(folder / "bvlc_googlenet.npz", saved, compression=False)
    np.testing.assert_array_equal(L.GoogLeNet().conv2.W.array, saved.conv2.W.array)


def test_mixed16_keeps_normalization_in_single_precision():
    with sg.using_config("dtype", sg.mixed16):
        model = sg.Sequential(L.Linear(3, 4), L.BatchNormalization(4), L.GroupNormalization(2))
        y = model(np.eye(3, dtype=sg.get_dtype()))
    F.sum(y * y).backward()
    assert y.dtype == model[0].W.grad.dtype == np.float16
    assert model[1].avg_var.dtype == model[1].gamma.dtype == model[2].gamma.dtype == np.float32
