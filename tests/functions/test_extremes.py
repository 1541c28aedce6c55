"""Arguments at the ends of each dtype's range, where a formula's parts overflow before it does."""

import numpy as np
import pytest
from scipy import special, stats

import staticgraph as sg
import staticgraph.distributions as D
import staticgraph.functions as F

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])


def check(function, x, value, slope):
    """Compare a function and its gradient with wider values, eager and compiled."""

    def both(x):
        x = sg.Variable(x)
        y = function(x)
        return y.array, sg.grad([y], [x])[0].array

    limits = np.finfo(x.dtype)
    for run in both, sg.static_graph(both):
        for got, expected in zip(run(x), (value, slope), strict=True):
            assert got.dtype == x.dtype
            expected = np.asarray(expected).astype(x.dtype).astype(np.float64)
            tolerances = 8 * float(limits.eps), 2 * float(limits.smallest_subnormal)
            np.testing.assert_allclose(got.astype(np.float64), expected, *tolerances)


def both_signs(dtype, *sizes):
    x = np.array([*sizes, *[-size for size in sizes]], dtype)
    return x, x.astype(np.float64)


def like(x, value):
    return np.full(x.shape, value, x.dtype)


@each_dtype
def test_hyperbolic_functions(dtype):
    limits = np.finfo(dtype)
    edge = np.log(float(limits.max))
    sizes = 0, limits.tiny, limits.eps, 0.3, 2, edge - 1, edge + 0.5, edge + 1, limits.max
    x, wide = both_signs(dtype, *sizes, np.inf, np.nan)
    check(F.sinh, x, np.sinh(wide), np.cosh(wide))
    check(F.cosh, x, np.cosh(wide), np.sinh(wide))


def test_float16_activations():
    x, wide = both_signs(np.float16, 3, 6.55, 12, 15)
    for sigmoid in F.sigmoid, sg.static_graph(F.sigmoid):
        assert sigmoid(x).array.tolist() == special.expit(wide).astype(np.float16).tolist()
    x, wide = both_signs(np.float16, 300, 60000)
    check(lambda x: F.gelu(x, approximate=True), x, np.maximum(wide, 0), wide > 0)


@each_dtype
def test_infinite_scores(dtype):
    x, t = np.array([np.inf, -np.inf] * 3, dtype), np.int32([0, 0, 1, 1, -1, -1])
    losses, slopes = [np.inf, 0, 0, np.inf, 0, 0], [1, 0, 0, -1, 0, 0]
    check(lambda x: F.sigmoid_cross_entropy(x, t, reduce="no"), x, losses, slopes)


@each_dtype
def test_a_product_out_of_range_has_gradients_within_it(dtype):
    big = 2.0 ** (np.finfo(dtype).maxexp * 3 // 4)
    x = np.array([[big, 2, big], [1 / big, 2, 0.25 / big], [np.inf, 2, 3], [0, 2, 3]], dtype)
    wide = x.astype(np.float64)
    slopes = np.roll(wide, 1, 1) * np.roll(wide, 2, 1)
    check(lambda x: F.prod(x, 1), x, wide.prod(1), slopes)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (5, 1, 6), (2, 7, 3)])
def test_product_gradients_over_any_axes(shape):
    x = np.random.RandomState(0).uniform(0.5, 2, shape)
    for axis in 0, (0, -1), None:
        slopes = x.prod(axis, keepdims=True) / x
        check(lambda x, axis=axis: F.prod(x, axis), x, x.prod(axis), slopes)


@each_dtype
def test_log_probabilities_far_in_the_tails(dtype):
    largest = float(np.finfo(dtype).max)
    x, wide = both_signs(dtype, 0.5, 1, 3, largest**0.5 * 1.25, largest**0.75)
    value = -2 * np.log(np.hypot(1, wide)) - np.log(np.pi)
    check(lambda x: D.Cauchy(like(x, 0), like(x, 1)).log_prob(x), x, value, -2 / (wide + 1 / wide))
    value = wide * -0.5 * wide - np.log(2 * np.pi) / 2
    check(lambda x: D.Normal(like(x, 0), like(x, 1)).log_prob(x), x, value, -wide)


@each_dtype
def test_log_probabilities_at_the_ends_of_the_support(dtype):
    limits = np.finfo(dtype)
    x = np.array([limits.tiny, 2], dtype)
    wide = x.astype(np.float64)
    value, slope = stats.gamma.logpdf(wide, 3, scale=2), 2 / wide - 0.5
    check(lambda x: D.Gamma(like(x, 3), like(x, 2)).log_prob(x), x, value, slope)
    x = np.array([limits.max], dtype)
    check(lambda x: D.Gamma(like(x, 2), like(x, 0.5)).log_prob(x), x, [-np.inf], [-2])
    x = np.array([-np.inf, -1, 3, np.inf], dtype)
    check(lambda x: D.Beta(like(x, 2), like(x, 3)).log_prob(x), x, [-np.inf] * 4, [0] * 4)
