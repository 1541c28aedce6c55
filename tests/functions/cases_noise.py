import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, booleans, constant, normal, uniform

X = normal(4, 5)
RANDOM = {"expect": None, "chainer": False}


def dropconnect(x, W, b, mask):
    return (2 * W * mask @ x[..., None])[..., 0] + b


def tanh_and_argument(a, b):
    return F.tanh(a * b), b


CASES = [
    Case(
        F.forget,
        tanh_and_argument,
        X,
        X,
        expect=lambda _, a, b: (np.tanh(a * b), b),
        gradients=1,
        chainer="value",
        replays=False,
    ),
    Case(F.gumbel_softmax, X, tau=0.7, **RANDOM),
    Case(F.rrelu, X, **RANDOM),
    Case(
        F.rrelu,
        X,
        r=constant(uniform(0.1, 0.3, 4, 5)),
        expect=lambda x, r: np.where(x < 0, r * x, x),
    ),
    Case(F.simplified_dropconnect, X, normal(3, 5), use_batchwise_mask=False, **RANDOM),
    Case(
        F.simplified_dropconnect,
        X,
        normal(3, 5),
        normal(3),
        mask=booleans(4, 3, 5),
        expect=dropconnect,
    ),
    Case(F.dropout, X, 0.3, **RANDOM),
    Case(F.dropout, X, mask=constant(X), expect=lambda x, mask: x * mask),
    Case(F.gaussian, X, X, **RANDOM),
    Case(F.gaussian, X, X, eps=constant(X), expect=lambda m, v, eps: m + np.exp(v / 2) * eps),
]
