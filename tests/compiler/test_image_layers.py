"""Layers over images keep their channels in the vector lanes, and equal eager mode."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.compiler.targets.cpu import executable
from staticgraph_kernels.description import Contract, Map, Reduce
from tests.compiler.changing_models import check_training, floats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CHANNELS = 42
IMAGES = 3, 11, 13, CHANNELS


def depthwise(window=3, **settings):
    def layer(x, W):
        return F.convolution_2d(x, W, groups=CHANNELS, **settings)

    return layer, IMAGES, (CHANNELS, 1, window, window)


LAYERS = {
    "depthwise": depthwise(pad=1),
    "strided depthwise": depthwise(stride=2, pad=1),
    "dilated depthwise": depthwise(5, dilate=2, pad=3),
    "group normalization": (lambda x, p: F.group_normalization(x, 7, p, p * p), IMAGES, (42,)),
    "max pooling": (lambda x, p: F.max_pooling_2d(x * p, 2), IMAGES, (1,)),
    "overlapping pooling": (lambda x, p: F.max_pooling_2d(x * p, 3, 2, 1), IMAGES, (1,)),
    "average pooling": (lambda x, p: F.average_pooling_2d(x * p, 2, pad=1), IMAGES, (1,)),
    "unpooling": (lambda x, p: F.unpooling_2d(x * p, 2, cover_all=False), IMAGES, (1,)),
}
OTHERS = {
    "one position": (lambda x, W: F.deconvolution_2d(x, W, pad=1), (5, 1, 1, 9), (9, 6, 4, 5)),
    "one position in groups": (
        lambda x, W: F.deconvolution_2d(x, W, groups=3),
        (5, 1, 1, 9),
        (9, 2, 3, 2),
    ),
    "few positions": (lambda x, W: F.convolution_2d(x, W, None, 2, 1), (2, 5, 4, 7), (30, 7, 4, 3)),
    "multiplier": (lambda x, W: F.convolution_2d(x, W, pad=1, groups=42), IMAGES, (84, 1, 3, 3)),
    "narrow groups": (lambda x, W: F.convolution_2d(x, W, pad=1, groups=21), IMAGES, (42, 2, 3, 3)),
}


def with_gradients(layer):
    """Images come and go as NHWC, as they do between convolutions."""

    def step(x, W):
        x, W = sg.Variable(x), sg.Variable(W)
        y = F.transpose(layer(F.transpose(x * 1.5, (0, 3, 1, 2)), W), (0, 2, 3, 1))
        return F.sin(y).array, *[g.array for g in sg.grad([F.sum(F.sin(y))], [x, W])]

    return step


def assert_alike(step, *arrays):
    compiled = sg.static_graph(step)
    for got, wanted in zip(compiled(*arrays), step(*arrays), strict=True):
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=3e-5 * scale)
    assert (sg.stats(compiled).traces, sg.stats(compiled).fallbacks) == (1, 0)


def check(name):
    layer, *shapes = (LAYERS | OTHERS)[name]
    rng = np.random.default_rng(0)
    assert_alike(with_gradients(layer), *[floats(rng, *shape) for shape in shapes])


@pytest.fixture
def kernels(monkeypatch):
    found, make = [], executable.make_schedule

    def noting(*arguments):
        schedule = make(*arguments)
        found.extend(step.work for step in schedule.steps)
        return schedule

    monkeypatch.setattr(executable, "make_schedule", noting)
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cpu")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", "3")
    return found


@pytest.mark.parametrize("name", LAYERS)
def test_no_large_kernel_gathers(name, kernels):
    check(name)
    large = [k for k in kernels if isinstance(k, Map | Reduce) and np.prod(k.shape) > 2000]
    assert large
    assert {access.strides[-1] for k in large for access in k.body.accesses()} <= {0, 1}


@pytest.mark.parametrize("name", ["one position", "one position in groups"])
def test_a_deconvolution_of_one_position(name, kernels):
    check(name)


@pytest.mark.parametrize("name", ["strided depthwise", "group normalization", "max pooling"])
def test_on_the_cuda_kernels(name, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda-host")
    check(name)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_one_position_is_the_first_of_many(value, kernels):
    """Its short cut gives what the same pixels get beside a position of zeros."""
    rng = np.random.default_rng(0)
    x, W = floats(rng, 5, 9, 1, 1), floats(rng, 9, 6, 4, 4)
    W[2, 3, 1, 2] = value
    wanted = F.deconvolution_2d(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]), W).array[:, :, :4]
    for function in (F.deconvolution_2d, sg.static_graph(F.deconvolution_2d)):
        np.testing.assert_allclose(function(x, W).array, wanted, atol=1e-5)
    assert [np.prod(k.depth) for k in kernels if isinstance(k, Contract)] == [9]


@pytest.mark.parametrize("name", ["multiplier", "narrow groups"])
def test_narrow_groups_fill_the_lanes(name, kernels):
    check(name)
    assert not [k for k in kernels if isinstance(k, Contract)]


def test_a_gradient_over_few_positions_has_the_order_of_its_weights(kernels):
    check("few positions")
    assert (30, 7 * 4 * 3) in [k.shape for k in kernels if isinstance(k, Contract)]


class Separable(sg.Chain):
    def __init__(self, width=12):
        super().__init__(norm=L.GroupNormalization(3, width))
        with self.init_scope():
            self.first = L.Convolution2D(2, width, 1)
            self.depthwise = L.Convolution2D(width, width, 3, 2, 1, groups=width)

    def forward(self, x):
        h = F.tanh(self.norm(self.depthwise(F.max_pooling_2d(self.first(x), 2))))
        return F.mean(F.sin(F.unpooling_2d(h, 2, cover_all=False) + 1))

    @staticmethod
    def batch(rng):
        return (floats(rng, rng.integers(2, 6), 2, *rng.integers(7, 30, 2)),)


def test_when_sizes_change(kernels, monkeypatch):
    assert len(check_training(Separable, monkeypatch, steps=7)) <= 4
