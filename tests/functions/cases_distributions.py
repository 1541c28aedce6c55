"""A row builds two distributions of a family, and asks for everything that Chainer's can give."""

import numpy as np
from scipy import special, stats

import staticgraph as sg
import staticgraph.distributions as D
from tests.functions.table import Case, Input, constant, fixed, integers, normal, positive, uniform

MOMENTS = ["mean", "variance", "entropy"]
INVERTIBLE = [*MOMENTS, "cdf", "icdf"]
TAILS = ["log_cdf", "survival_function", "log_survival_function"]
IN_SCIPY = {
    "variance": "var", "stddev": "std", "icdf": "ppf", "log_cdf": "logcdf",
    "survival_function": "sf", "log_survival_function": "logsf",
}  # fmt: skip
OF_A_VALUE = ["log_prob", "cdf", "icdf", *TAILS]
FAMILIES = []


def family(name, build, twin, parameters, x, asked, compares=True):
    """Return a family's rows. `twin` builds the same distribution in SciPy."""

    def describe(x, *values):
        distribution = build(*values)
        answers = [getattr(distribution, member) for member in ["log_prob", *asked]]
        return [answer(x) if callable(answer) else answer for answer in answers]

    def expect(x, *values):
        distribution = twin(*values)
        density = "logpmf" if hasattr(distribution, "logpmf") else "logpdf"
        names = {**IN_SCIPY, "log_prob": density}
        return [
            getattr(distribution, names.get(member, member))(*[x] * (member in OF_A_VALUE))
            for member in ["log_prob", *asked]
        ]

    def kl_divergence(ours, theirs):
        return sg.kl_divergence(build(*ours), build(*theirs))

    def sample(*values):
        return build(*values).sample((2, 1))

    FAMILIES.append((name, build, parameters, compares))
    rows = [
        Case(describe, x, *parameters, expect=twin and expect, label=name),
        Case(sample, *parameters, expect=None, chainer=False, gradients=0, label=name),
    ]
    if compares:
        rows.append(Case(kl_divergence, parameters, parameters, expect=None, label=name))
    return rows


def simplex(*shape):
    return Input(shape, lambda rng, shape: rng.dirichlet([5] * shape[-1], shape[:-1]))


def on_simplex(build):
    """Finite differences leave the simplex, so probabilities are normalised first."""
    return lambda p: build(p / sg.functions.sum(p, -1, keepdims=True))


def multivariate_normal(loc, scale):
    return D.MultivariateNormal(loc, scale_tril=scale * np.tri(3) + 2 * np.eye(3))


LOC, SCALE, UNIT = normal(3), positive(3), uniform(0.1, 0.9, 3)
BITS = constant(fixed([[0.0, 1.0, 1.0], [1.0, 0.0, 1.0]]))
SHARES = fixed([0.25, 0.125, 0.625])
COUNTS = integers(1, 5, 3)

CASES = [
    *family("Normal", D.Normal, stats.norm, [LOC, SCALE], UNIT, [*INVERTIBLE, *TAILS, "stddev"]),
    *family(
        "Normal-log_scale", lambda m, s: D.Normal(m, log_scale=s),
        lambda m, s: stats.norm(m, np.exp(s)), [LOC, LOC], normal(2, 3), MOMENTS,
    ),
    *family("Cauchy", D.Cauchy, stats.cauchy, [LOC, SCALE], UNIT, INVERTIBLE[2:], compares=False),
    *family("Laplace", D.Laplace, stats.laplace, [LOC, SCALE], UNIT, [*INVERTIBLE, "stddev"]),
    *family("Gumbel", D.Gumbel, stats.gumbel_r, [LOC, SCALE], UNIT, MOMENTS),
    *family(
        "Uniform", lambda a, b: D.Uniform(low=a, high=b), lambda a, b: stats.uniform(a, b - a),
        [uniform(-1, 0, 3), uniform(1, 2, 3)], UNIT, INVERTIBLE, compares=False,
    ),
    *family(
        "Exponential", D.Exponential, lambda lam: stats.expon(0, 1 / lam), [SCALE], UNIT, INVERTIBLE
    ),
    *family(
        "LogNormal", D.LogNormal, lambda m, s: stats.lognorm(s, 0, np.exp(m)),
        [LOC, uniform(0.2, 0.6, 3)], SCALE, MOMENTS,
    ),
    *family(
        "Pareto", D.Pareto, lambda scale, alpha: stats.pareto(alpha, 0, scale),
        [constant(fixed([0.5, 1.0, 2.0])), uniform(7, 9, 3)], uniform(2, 4, 3), MOMENTS,
    ),
    *family("Gamma", D.Gamma, lambda k, t: stats.gamma(k, 0, t), [SCALE, SCALE], SCALE, MOMENTS),
    *family("Chisquare", D.Chisquare, stats.chi2, [SCALE], SCALE, MOMENTS, compares=False),
    *family("Beta", D.Beta, stats.beta, [SCALE, SCALE], UNIT, MOMENTS),
    *family("Dirichlet", D.Dirichlet, stats.dirichlet, [SCALE], SHARES, MOMENTS),
    *family("Bernoulli", D.Bernoulli, stats.bernoulli, [UNIT], BITS, MOMENTS),
    *family(
        "Bernoulli-logit", lambda y: D.Bernoulli(logit=y),
        lambda y: stats.bernoulli(special.expit(y)), [LOC], BITS, MOMENTS,
    ),
    *family("Geometric", D.Geometric, stats.geom, [UNIT], COUNTS, MOMENTS[:2]),
    *family("Poisson", D.Poisson, stats.poisson, [SCALE], COUNTS, MOMENTS[:2]),
    *family(
        "Categorical", on_simplex(D.Categorical),
        lambda p: stats.rv_discrete(values=(range(3), p / p.sum())), [simplex(3)],
        integers(0, 3, 4), ["entropy"],
    ),
    *family(
        "Categorical-logit", lambda y: D.Categorical(logit=y), None, [normal(2, 3)],
        integers(0, 3, 4, 2), ["entropy"],
    ),
    *family(
        "OneHotCategorical", on_simplex(D.OneHotCategorical), None, [simplex(3)],
        constant(fixed(np.eye(3))), MOMENTS[:2],
    ),
    *family(
        "MultivariateNormal", multivariate_normal, None, [normal(2, 3), uniform(-1, 1, 2, 3, 3)],
        normal(2, 3), ["mean", "covariance", "entropy"],
    ),
    *family(
        "Independent", lambda m, s: D.Independent(D.Normal(m, s)), None,
        [normal(2, 3), positive(2, 3)], normal(4, 2, 3), [*MOMENTS, "cdf", *TAILS],
    ),
]  # fmt: skip
