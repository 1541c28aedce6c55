"""Attention, which a GPU computes as the products and the softmax that it is made of."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from tests.cuda.backends import to_host


def options(name, queries, keys):
    rng = np.random.default_rng(keys)
    allowed = rng.random((queries, keys)) < 0.6
    allowed[0] = False  # A query with no key gives zeros.
    return {
        "causal": ((), {"causal": True}),
        "masked": ((allowed,), {}),
        "biased": ((np.where(allowed, rng.random(allowed.shape), -np.inf).astype("f"),), {}),
    }[name]


@pytest.mark.parametrize("name", ["causal", "masked", "biased"])
def test_attention_and_its_gradients_are_the_cpus(backend, name):
    keywords = options(name, 1, 1)[1]

    def step(q, k, v, gy, *mask):
        xs = [sg.Variable(x) for x in (q, k, v)]
        y = F.scaled_dot_product_attention(*xs, *mask, **keywords)
        return [x.array for x in (y, *sg.grad([y], xs, [gy]))]

    decorated, rng = sg.static_graph(step), np.random.default_rng(0)
    for length in 37, 37, 37, 21, 50, 9:
        arrays = [rng.standard_normal((2, 3, length, n), "f") for n in (8, 8, 5, 5)]
        arrays += options(name, length, length)[0]
        for found, wanted in zip(decorated(*map(backend.send, arrays)), step(*arrays), strict=True):
            np.testing.assert_allclose(to_host(found), wanted, 1e-4, 1e-5)
    stats = sg.stats(decorated)
    assert stats.fallbacks == 0 and stats.replays > stats.followed
