"""Winograd's transform is used where it cannot show, and nowhere else."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.compiler.targets.cpu import winograd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EDGES = [1e9, 3e38, np.inf, np.nan]


@pytest.fixture
def transformed(monkeypatch):
    """The results' shapes of the convolutions that the pass has rewritten."""
    shapes, transform = [], winograd._transformed

    def noting(node, *others):
        result = transform(node, *others)
        shapes.extend([] if result is None else [node.shape])
        return result

    monkeypatch.setattr(winograd, "_transformed", noting)
    return shapes


def arrays(size=(12, 9)):
    rng = np.random.default_rng(0)
    shapes = (7, *size, 33), (40, 33, 3, 3), (7, *size, 40)
    return [rng.normal(size=shape).astype("f") for shape in shapes]


def layer(finish):
    def step(x, W, gy, ones):
        x, W, statistics = sg.Variable(x), sg.Variable(W), (ones * 0, ones * 0)
        y = finish(F.convolution_2d(F.transpose(x * 1.0, (0, 3, 1, 2)), W, pad=1), *statistics)
        gx, gW = sg.grad(
            [F.sum(y * ((gy * 1.0 + 1).transpose(0, 3, 1, 2) if y.ndim == 4 else 1.0))], [x, W]
        )
        return y.array, gx.array, gW.array, *statistics

    return step


def normalized(y, mean, var):
    gamma, beta = mean + 1, mean * 0
    return F.batch_normalization(y, gamma, beta, running_mean=mean, running_var=var)


def assert_alike(step, *arrays):
    compiled, arrays = sg.static_graph(step), (*arrays, np.ones(40, "f"))
    results = compiled(*arrays)
    assert (sg.stats(compiled).traces, sg.stats(compiled).fallbacks) == (1, 0)
    for got, wanted in zip(results, step(*arrays), strict=True):
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * scale)


@pytest.mark.parametrize(("size", "threads"), [((12, 9), 1), ((15, 7), 3)])
def test_a_normalized_convolution_and_its_gradients(size, threads, transformed, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    assert_alike(layer(normalized), *arrays(size))
    assert len(transformed) == 3


@pytest.mark.parametrize("value", EDGES)
@pytest.mark.parametrize("operand", range(3))
def test_an_extreme_value_is_mixed_as_in_eager_mode(operand, value, transformed):
    given = arrays()
    given[1] = abs(given[1]) / 200  # An infinity then has one sign, and nothing finite overflows.
    given[operand][2, 5, 1, 1] = 1e30 if operand and value == 3e38 else value
    assert_alike(layer(normalized), *given)
    assert len(transformed) == 3


@pytest.mark.parametrize(("pad", "height"), [(1, 12), (1, 15), (0, 14), (0, 16)])
def test_an_outlier_at_an_edge_that_meets_only_zeros_has_no_effect(pad, height, transformed):
    def step(x, W, ones):
        y = F.convolution_2d(F.transpose(x * 1.0, (0, 3, 1, 2)), W, pad=(pad, 1))
        return [normalized(y, ones * 0, ones * 0).array]

    for rows, hiding in [(slice(2 - pad), slice(2)), (slice(pad - 2, None), slice(1, 3))]:
        x, W, _ = arrays((height, 9))
        x[:, rows], W[:, :, hiding] = 1e9, 0
        assert_alike(step, x, W)
    assert len(transformed) == 2


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, *_: y,
        lambda y, *_: F.sum(y, axis=(1, 3)),
        lambda y, *_: F.mean(y[:, :, :5], axis=(2, 3)),
        lambda y, *_: F.mean(F.tanh(y), axis=(2, 3)),
        lambda y, *statistics: normalized(y[:, :, :5], *statistics)[:, :, 0, 0],
        lambda y, *statistics: normalized(y, *statistics) + y,
        lambda y, *statistics: normalized(F.relu(y), *statistics),
    ],
)
def test_a_convolution_that_is_seen_unmixed_stays_direct(finish, transformed):
    x, W, gy = arrays()
    x[:, 7] = np.nan
    assert_alike(layer(finish), x, W, gy)
    assert not transformed


def grouped(y, zeros, _):
    ones = F.tile(zeros + 1, y.shape[1] // 40)
    return F.group_normalization(y, 8, ones, ones * 0)


def convolved(y, zeros, window, stride):
    W = (zeros[:, None, None, None] + 1) * np.cos(np.arange(40 * window**2, dtype="f")).reshape(
        40, window, window
    )
    return F.convolution_2d(y, W * 0.05, stride=stride, pad=window // 2)


def along_a_stream(y, zeros, _):
    """Every pixel reaches the normalization, by two ways."""
    shifted = y + zeros[:, None, None].reshape(1, 40, 1, 1)
    joined = F.concat([y, convolved(shifted, zeros, 1, 1)])
    return F.split_axis(grouped(joined, zeros, _), 2, 1)[1]


@pytest.mark.parametrize("finish", [grouped, along_a_stream])
@pytest.mark.parametrize(
    ("operand", "value"), [(0, 1.0), (0, 1e9), (0, np.inf), (1, np.inf), (2, np.inf), (2, np.nan)]
)
def test_group_normalization_mixes_each_example(finish, operand, value, transformed):
    given = arrays((12, 10))
    given[1] = abs(given[1]) / 200
    given[operand][2, 5, 1, 1] = value
    assert_alike(layer(finish), *given)
    assert len(transformed) == 3


@pytest.mark.parametrize(
    "between",
    [
        lambda y, zeros: convolved(y, zeros, 1, 2),
        lambda y, zeros: convolved(y, zeros, 5, 2),
        lambda y, zeros: F.average_pooling_2d(y, 5),
        lambda y, zeros: F.max_pooling_2d(y, 2),
    ],
)
def test_a_way_that_loses_pixels_hides_nothing(between, transformed):
    x, W, gy = arrays((12, 10))
    x[:, 11] = -np.inf
    assert_alike(layer(lambda y, *s: grouped(between(y, s[0]), *s)[:, :, 0, 0]), x, abs(W), gy)
    assert not transformed


@pytest.mark.parametrize(
    ("function", "window", "options", "unread"),
    [
        (F.convolution_2d, 6, {"stride": 2}, -1),
        (F.deconvolution_2d, 3, {"pad": 3}, 0),
    ],
)
def test_a_row_that_no_window_reads_stays_out_of_the_gradients(function, window, options, unread):
    def step(x, W, ones):
        x, W = sg.Variable(x), sg.Variable(W)
        y = grouped(function(F.transpose(x * 1.0, (0, 3, 1, 2)), W, **options), ones * 0, None)
        return [g.array for g in sg.grad([F.sum(F.sin(y))], [x, W])]

    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 23, 24, 40)).astype("f")
    W = rng.normal(size=(40, 40, window, window)).astype("f")
    x[:, unread] = 1e9
    assert_alike(step, x, W)
    assert not sg.static_graph(step)(x, W, np.ones(40, "f"))[0][:, unread].any()
