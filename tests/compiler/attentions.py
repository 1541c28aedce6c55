"""What the tests of each backend's attention kernels share."""

import functools
import io
import re

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.functions.attention import AttentionProducts, AttentionWeights
from staticgraph.ir import autodiff, ops, trace
from tests.cuda.backends import to_host

attention = F.scaled_dot_product_attention
rng = np.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return rng.standard_normal(shape).astype(dtype)


def operands(batch=(2,), queries=37, keys=45, depth=6, features=11, dtype="f4", shared=None):
    rows = (
        (batch, queries, depth),
        (shared or batch, keys, depth),
        (shared or batch, keys, features),
    )
    return [normal(*b, *x, dtype=dtype) for b, *x in (*rows, (batch, queries, features))]


def with_gradients(function, wanted=(0, 1, 2)):
    def step(q, k, v, gy, *rest):
        xs = [sg.Variable(x) for x in (q, k, v)]
        y = function(*xs, *rest)
        gradients = sg.grad([y], [xs[i] for i in wanted], [sg.Variable(gy)]) if wanted else []
        return [x.array for x in (y, *gradients)]

    return step


def attention_kernels(decorated):
    sg.explain(decorated, file=(text := io.StringIO()))
    assert not sg.stats(decorated).fallbacks and "interpreted" not in text.getvalue()
    return len(re.findall(r"attention (gradient )?\S+ over", text.getvalue()))


class Both:
    """A function, and its compiled form, which is checked to hold so many attention kernels."""

    def __init__(self, function, kernels=2, tolerance=2e-5, send=np.asarray):
        self.eager, self.compiled = function, sg.static_graph(function)
        self.kernels, self.tolerance, self.send = kernels, tolerance, send

    def check(self, *arrays):
        with np.errstate(all="ignore"):
            sg.seed(1)
            expected = self.eager(*arrays)
            sg.seed(1)
            got = list(map(to_host, self.compiled(*map(self.send, arrays))))
        assert attention_kernels(self.compiled) == self.kernels
        for ours, theirs in zip(got, expected, strict=True):
            assert ours.dtype == theirs.dtype
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=self.tolerance * scale)
        return got


def window(queries, keys):
    distance = np.arange(queries)[:, None] - np.arange(keys)
    return (distance >= 2) & (distance < 9)  # The first rows are left with no key.


def by_hand(q, k, v, bias):
    return F.matmul(F.softmax(F.matmul(q, k, transb=True) * 0.4 + bias, axis=2), v)


def filled_by_hand(q, k, v, is_hidden):
    scores = q @ F.swapaxes(k, 1, 2) / 3
    scores = F.where(np.broadcast_to(is_hidden, scores.shape), -1e4, scores)
    return F.dropout(F.softmax(scores, axis=2), 0.25) @ v


causal = functools.partial(attention, causal=True)
PADDING = np.arange(45) < np.array([20, 0])[:, None, None]
MASKED = {
    "causal": (causal,),
    "window": (attention, window(37, 45)),
    "causal and padded": (causal, PADDING),
    "added": (causal, np.where(window(37, 45), normal(2, 37, 45), -np.inf)),
    "dropout": (functools.partial(causal, dropout_ratio=0.3),),
    "by hand": (by_hand, np.where(window(37, 45), 0, -np.inf).astype("f4")),
    "filled by hand": (filled_by_hand, ~window(37, 45)),
}


def graph_of(arrays):
    def forward(q, k, v, gy, allowed):
        products = AttentionProducts("float32")(q, k)
        return ops.matmul(AttentionWeights(True)(products, 0.5, allowed), v)

    graph = trace(forward, *arrays)
    xs, (y,) = graph.inputs[:3], graph.outputs
    found = autodiff.gradients(graph, autodiff.needing_gradients(graph, xs), {0: graph.inputs[3]})
    return type(graph)(graph.inputs, (y, *[found[x] for x in xs]))


def random_attention(dice):
    def thinned(shape):
        return tuple(size if dice.random() < 0.7 else 1 for size in shape)

    batch, dtype = tuple(dice.integers(1, 4, dice.integers(3)).tolist()), dice.choice(["f4", "f8"])
    queries, keys, depth, features = dice.integers(2, [150, 150, 20, 90]).tolist()
    arrays = operands(batch, queries, keys, depth, features, dtype, thinned(batch))
    arrays[0] *= dice.choice([1, 30])  # Then many weights round to 0.
    noise = normal(*thinned((*batch, queries, keys)))
    mask = [[], [noise > -0.5], [np.where(noise > -0.5, noise, -np.inf)]][dice.integers(3)]
    options = {"causal": dice.random() < 0.5, "dropout_ratio": dice.choice([0, 0.2])}
    return functools.partial(attention, **options), [*arrays, *mask]
