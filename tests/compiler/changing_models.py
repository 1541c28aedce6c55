"""Models whose sizes change on every step, and a stand-in for the cache of a decorated call."""

import copy
from collections import defaultdict

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import compiler
from staticgraph.compiler import compile_family, compile_graph
from staticgraph.ir.families import Unsupported, generalize, numbers_of
from tests.compiler.random_graphs import structure_of


class Families:
    """Takes the place of `compile_graph`. `causes` says why each family was compiled."""

    def __init__(self):
        self.examples, self.compiled, self.causes = defaultdict(list), {}, []

    def __call__(self, graph, inputs=()):
        key, numbers = structure_of(graph), numbers_of(graph)
        family, code = self.compiled.get(key, (None, None))
        if family is None or family.match(numbers) is None:
            self.causes.append(family.mismatch(numbers) if family else "it is new")
            self.examples[key].append(numbers)
            if len(self.examples[key]) == 1:
                return compile_graph(graph, inputs)
            try:
                family = generalize(graph, self.examples[key][:-1])
            except Unsupported as refusal:
                self.causes[-1] = f"refused: {refusal}"
                del self.examples[key][:-1]
                return compile_graph(graph, inputs)
            self.compiled[key] = family, (code := compile_family(family, inputs))
        return code.bind(family.match(numbers))


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def labels(rng, count, *shape):
    return rng.integers(count, size=shape).astype(np.int32)


class Perceptron(sg.Chain):
    def __init__(self, width=40):
        super().__init__(first=L.Linear(50, width), last=L.Linear(width, 10))

    def forward(self, x, t):
        return F.softmax_cross_entropy(self.last(F.dropout(F.relu(self.first(x)), 0.1)), t)

    @staticmethod
    def batch(rng):
        count = rng.integers(2, 70)
        return floats(rng, count, 50), labels(rng, 10, count)


class MessagePassing(sg.Chain):
    def __init__(self, width=24):
        super().__init__(first=L.Linear(9, width), last=L.Linear(width, 3))
        with self.init_scope():
            self.message = L.Linear(2 * width, width)

    def forward(self, x, sources, targets, t):
        h = F.tanh(self.first(x))
        for _ in range(2):
            messages = F.tanh(self.message(F.concat([h[sources], h[targets]])))
            h = F.scatter_add(h, targets, messages * 0.2)
        return F.softmax_cross_entropy(self.last(h), t)

    @staticmethod
    def batch(rng):
        nodes, edges = rng.integers(2, 60), rng.integers(2, 200)
        return floats(rng, nodes, 9), *labels(rng, nodes, 2, edges), labels(rng, 3, nodes)


class Transformer(sg.Chain):
    def __init__(self, width=32, heads=2):
        super().__init__(embed=L.EmbedID(30, width), places=L.EmbedID(80, width))
        self.heads = heads
        with self.init_scope():
            self.norm, self.mix = L.LayerNormalization(width), L.Linear(width, 3 * width)
            self.up, self.down = L.Linear(width, 4 * width), L.Linear(4 * width, width)
            self.last = L.Linear(width, 30)

    def forward(self, words, t):
        count, length = words.shape
        h = F.reshape(self.embed(words) + self.places.W[:length], (count * length, -1))
        mixed = F.reshape(self.mix(self.norm(h)), (count, length, 3, self.heads, -1))
        q, k, v = F.separate(F.transpose(mixed, (2, 0, 3, 1, 4)))
        attended = F.scaled_dot_product_attention(q, k, v, causal=True)
        h += F.reshape(F.transpose(attended, (0, 2, 1, 3)), h.shape)
        h += self.down(F.tanh(self.up(h)))
        return F.softmax_cross_entropy(self.last(h), t)

    @staticmethod
    def batch(rng):
        count, length = rng.integers(2, 9), rng.integers(2, 70)
        return labels(rng, 30, count, length), labels(rng, 30, count * length)


class ConvolutionalNetwork(sg.Chain):
    def __init__(self, width=8):
        super().__init__(last=L.Linear(2 * width, 5))
        with self.init_scope():
            self.first = L.Convolution2D(3, width, 3, pad=1, nobias=True)
            self.second = L.Convolution2D(width, 2 * width, 3, 2, 1, nobias=True)
            self.third = L.Convolution2D(2 * width, 2 * width, 3, pad=1)
            self.norms = sg.ChainList(L.BatchNormalization(width), L.BatchNormalization(2 * width))

    def forward(self, x, t):
        h = F.max_pooling_2d(F.tanh(self.norms[0](self.first(x))), 2)
        h = F.tanh(self.third(F.tanh(self.norms[1](self.second(h)))))
        return F.softmax_cross_entropy(self.last(F.average_pooling_2d(h, h.shape[2:])), t)

    @staticmethod
    def batch(rng):
        count, (height, width) = rng.integers(2, 6), rng.integers(5, 40, 2)
        return floats(rng, count, 3, height, width), labels(rng, 5, count)


class SkipConnections(sg.Chain):
    """Its two ways agree only because heights and widths are even."""

    def __init__(self, width=4):
        super().__init__(down=L.Convolution2D(2, width, 3, 2, 1))
        with self.init_scope():
            self.up = L.Deconvolution2D(width, 2, 4, 2, 1)
            self.last = L.Convolution2D(4 + width, 1, 1)

    def forward(self, x, wanted):
        h = F.tanh(self.down(x))
        joined = F.concat([x, self.up(h), F.resize_images(h, x.shape[2:])])
        return F.mean_squared_error(self.last(joined), wanted)

    @staticmethod
    def batch(rng):
        size = 2 * rng.integers(2, 15, 2)
        return floats(rng, 3, 2, *size), floats(rng, 3, 1, *size)


class Slicing(sg.Chain):
    def __init__(self, width=6):
        super().__init__(last=L.Linear(width, width))

    def forward(self, x):
        h = self.last(x)
        parts = h[:20], h[1:] - h[:-1], h[::2], h[len(h) % 7 :], h[::-1][: len(h) // 2]
        return sum(F.mean(F.cumsum(part, 0) ** 2) for part in parts) * 0.01 + F.sum(h[-1])

    @staticmethod
    def batch(rng):
        return (floats(rng, rng.integers(8, 50), 6),)


MODELS = [Perceptron, MessagePassing, Transformer, ConvolutionalNetwork, SkipConnections, Slicing]


def training_step(model):
    optimizer = sg.optimizers.MomentumSGD(0.02).setup(model)

    def step(*batch):
        model.cleargrads()
        loss = model(*batch)
        loss.backward()
        optimizer.update()
        return loss

    return step


def check_training(kind, monkeypatch, seed=0, steps=12):
    """Train on new sizes each step, beside eager mode. Return the cause of each compile."""
    monkeypatch.setattr(compiler, "compile_graph", families := Families())
    np.random.seed(seed)
    eager, rng = kind(), np.random.default_rng(seed)
    compiled = copy.deepcopy(eager)
    eager_step, step = training_step(eager), training_step(compiled)
    for number in range(steps):
        batch = kind.batch(rng)
        sg.seed(number)
        eager_step(*batch)
        sg.seed(number)
        # The first step makes the optimizer's state. Decorating anew brings each graph here.
        (sg.static_graph(step) if number else step)(*batch)
        for ours, theirs in zip(compiled.params(), eager.params(), strict=True):
            for a, b in ((ours.grad, theirs.grad), (ours.array, theirs.array)):
                np.testing.assert_allclose(a, b, 0, 2e-4 * abs(b).max() + 1e-6)
        compiled.copyparams(eager)
    assert not [cause for cause in families.causes if cause.startswith("refused")]
    assert not any("by its reference" in str(code) for _, code in families.compiled.values())
    return families.causes
