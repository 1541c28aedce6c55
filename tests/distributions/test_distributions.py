import numpy as np
import pytest
from scipy import stats

import staticgraph as sg
import staticgraph.distributions as D
from tests.functions.cases_distributions import FAMILIES
from tests.functions.table import Case

COUNT = 20_000


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family[0])
def test_samples_agree_with_log_prob(family):
    """Entropy and KL divergence are means of `log_prob` over samples."""
    name, build, parameters, compares = family
    sg.seed(0)
    row = Case(build, *parameters, expect=None)
    p, q = (build(*row.draw(seed, np.float64)) for seed in (0, 1))
    samples = p.sample(COUNT)
    assert samples.shape == (COUNT, *p.batch_shape, *p.event_shape)
    surprise = -p.log_prob(samples)
    estimates = [(samples, p.mean)] if name in ("Geometric", "Poisson") else [(surprise, p.entropy)]
    if compares:
        estimates.append((-q.log_prob(samples) - surprise, sg.kl_divergence(p, q)))
    for terms, exact in estimates:
        error = abs(terms.array.mean(0) - exact.array)
        assert (error <= 5 * terms.array.std(0) / COUNT**0.5 + 1e-9).all(), name


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (D.Normal(f32(1), f32(2)), stats.norm(1, 2)),
        (D.Uniform(loc=f32(1), scale=f32(2)), stats.uniform(1, 2)),
        (D.Laplace(f32(1), f32(2)), stats.laplace(1, 2)),
        (D.Gamma(f32(0.3), f32(2)), stats.gamma(0.3, 0, 2)),
        (D.Beta(f32(0.5), f32(3)), stats.beta(0.5, 3)),
    ],
)
def test_float32_samples_have_the_right_distribution(ours, theirs):
    sg.seed(0)
    samples = ours.sample(COUNT).array.ravel()
    assert samples.dtype == np.float32
    assert stats.kstest(samples, theirs.cdf).pvalue > 0.001


def test_tiny_concentrations_still_give_probabilities():
    samples = D.Dirichlet(f32(1e-4, 1e-4, 1e-4)).sample(100).array
    np.testing.assert_allclose(samples.sum(1), 1, rtol=1e-6)


def test_normal_samples_are_reparameterized():
    loc, scale = sg.Variable(f32(1, 2)), sg.Variable(f32(3, 4))
    sample = D.Normal(loc, scale).sample()
    g_loc, g_scale = sg.grad([sample], [loc, scale])
    np.testing.assert_array_equal(g_loc.array, 1)
    np.testing.assert_allclose(g_scale.array, ((sample - loc) / scale).array, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_edges_of_the_support():
    certain = D.Bernoulli(f32(0, 1))
    assert certain.entropy.array.tolist() == [0, 0]
    assert certain.log_prob(f32(0, 0)).array.tolist() == [0, -np.inf]
    checked = D.Bernoulli(f32(0.5, 0.5), binary_check=True)
    assert checked.prob(f32(0.5, 1)).array.tolist() == [0, 0.5]
    assert D.Categorical(f32(0, 1)).entropy.item() == 0
    assert D.Geometric(f32(1)).sample(3).array.tolist() == [[1]] * 3
    one = f32(1)
    for positive in D.Exponential(one), D.Beta(one, one), D.Pareto(one, one), D.LogNormal(one, one):
        assert positive.log_prob(-one).item() == -np.inf
    assert D.Pareto(one, one).mean.item() == np.inf
    narrow, wide = D.Uniform(low=f32(0), high=one), D.Uniform(loc=f32(0), scale=f32(2))
    assert sg.kl_divergence(narrow, wide).item() == pytest.approx(np.log(2))
    assert sg.cross_entropy(wide, narrow).item() == np.inf


def test_independent_covariance_is_block_diagonal():
    factors = f32([[1, 0], [2, 1]], [[3, 0], [0, 1]])
    joint = D.Independent(D.MultivariateNormal(np.zeros((2, 2), "f"), scale_tril=factors), 1)
    assert (joint.batch_shape, joint.event_shape) == ((), (2, 2))
    expected = [[1, 2, 0, 0], [2, 5, 0, 0], [0, 0, 9, 0], [0, 0, 0, 1]]
    assert joint.covariance.array.tolist() == expected


def test_a_user_can_add_a_distribution():
    class Point(sg.Distribution):
        pass

    with pytest.raises(NotImplementedError, match="Point has no log_prob"):
        Point().prob(f32(0))
    normal = D.Normal(f32(0), f32(1))
    with pytest.raises(KeyError, match="register_kl"):
        sg.kl_divergence(Point(), normal)
    sg.register_kl(Point, D.Normal)(lambda p, q: q.scale)
    assert sg.kl_divergence(Point(), normal) is normal.scale
