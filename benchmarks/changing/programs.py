"""The programs, as one would write them with no compiler in mind.

Each takes a random generator and a count of steps, and makes all its data before it is timed.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.wide.in_staticgraph import Block, ConvBN, Transformer

WORDS, CLASSES = 200, 5


class Program(NamedTuple):
    model: sg.Link
    step: Callable  # The function to decorate.
    run: Callable[[Callable], Iterator]  # Given that function, yields an array for each call.


def training(model, batches, rate):
    """Momentum keeps a gradient's scale, so a wrong one shows in the weights. Adam hides it."""
    optimizer = sg.optimizers.MomentumSGD(rate).setup(model)

    def step(*batch):
        model.cleargrads()
        loss = model(*batch)
        loss.backward()
        optimizer.update()
        return loss

    return Program(model, step, lambda step: (step(*batch).array for batch in batches))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def integers(rng, limit, *shape):
    return rng.integers(limit, size=shape, dtype=np.int32)


class GraphNetwork(sg.Chain):
    """It uses tanh: ReLU's kinks grow rounding into a gap of 2% between two eager runs' weights."""

    def __init__(self):
        send, keep = (sg.ChainList(*(L.Linear(64, 64) for _ in range(3))) for _ in range(2))
        super().__init__(stem=L.Linear(32, 64), send=send, keep=keep, head=L.Linear(64, CLASSES))

    def forward(self, x, senders, receivers, inverse_degree, labels):
        x = self.stem(x)
        for send, keep in zip(self.send, self.keep, strict=True):
            messages = F.tanh(send(x)[senders] - x[receivers])
            inbox = F.scatter_add(np.zeros(x.shape, np.float32), receivers, messages)
            x = F.tanh(keep(x) + inbox * inverse_degree)
        return F.softmax_cross_entropy(self.head(x), labels)


def graphs(rng, steps):
    """Message passing on a new graph of 100 to 600 nodes, with 2 to 6 edges a node."""

    def graph():
        nodes = rng.integers(100, 601)
        x = normal(rng, nodes, 32)
        senders, receivers = integers(rng, nodes, 2, rng.integers(2 * nodes, 6 * nodes))
        degree = np.bincount(receivers, minlength=nodes).clip(1).astype(np.float32)
        return x, senders, receivers, 1 / degree[:, None], x[:, :CLASSES].argmax(1).astype("i4")

    return training(GraphNetwork(), [graph() for _ in range(steps)], 0.003)


class ImageClassifier(sg.Chain):
    def __init__(self):
        layers = ConvBN(3, 16, 3), ConvBN(16, 32, 3, 2), ConvBN(32, 32, 3, 2)
        super().__init__(layers=sg.ChainList(*layers), head=L.Linear(32, CLASSES))

    def forward(self, x, labels):
        for layer in self.layers:
            x = F.relu(layer(x))
        return F.softmax_cross_entropy(self.head(F.mean(x, axis=(2, 3))), labels)


def images(rng, steps):
    """A CNN with batch normalization, on 8 images whose height and width are each 16 to 64."""
    colours = normal(rng, CLASSES, 3, 1, 1)

    def batch():
        labels = integers(rng, CLASSES, 8)
        return colours[labels] + normal(rng, 8, 3, *rng.integers(16, 65, 2)), labels

    return training(ImageClassifier(), [batch() for _ in range(steps)], 0.003)


class Branching(sg.Chain):
    def __init__(self):
        super().__init__(a=L.Linear(32, 128), b=L.Linear(128, 128), head=L.Linear(128, CLASSES))

    def forward(self, x, labels):
        h = F.tanh(self.a(x))
        if len(x) % 7 == 0:
            h = h + F.tanh(self.b(h))
        if len(x) > 1:
            h = h - F.mean(h[: len(x) // 2], axis=0)
        losses = F.softmax_cross_entropy(self.head(h[:200]), labels[:200], reduce="no")
        return F.sum(losses) / max(len(x), 1)


def lengths(rng, steps):
    """A step that branches on, and slices by, `len(x)`: up to 400, and now and then 0 or 1."""
    rows = np.where(
        rng.random(steps) < 0.04, rng.integers(2, size=steps), rng.integers(2, 401, steps)
    )
    xs = [normal(rng, count, 32) for count in rows]
    return training(Branching(), [(x, x[:, :CLASSES].argmax(1).astype("i4")) for x in xs], 0.01)


class Recursive(sg.Chain):
    def __init__(self):
        super().__init__(
            embed=L.EmbedID(WORDS, 32), join=L.Linear(64, 32), head=L.Linear(32, CLASSES)
        )

    def encode(self, tree):
        if isinstance(tree, tuple):
            return F.tanh(self.join(F.concat([self.encode(branch) for branch in tree])))
        return self.embed(tree)

    def forward(self, tree, label):
        return F.softmax_cross_entropy(self.head(self.encode(tree)), label)


def trees(rng, steps):
    """A recursive network on a new binary tree of 4 to 20 words."""

    def tree(words):
        if len(words) == 1:
            return words
        cut = rng.integers(1, len(words))
        return tree(words[:cut]), tree(words[cut:])

    sentences = [integers(rng, WORDS, rng.integers(4, 21)) for _ in range(steps)]
    return training(Recursive(), [(tree(s), s[:1] % CLASSES) for s in sentences], 0.001)


class Tagger(sg.Chain):
    def __init__(self):
        super().__init__(
            embed=L.EmbedID(WORDS, 32),
            lstm=L.NStepBiLSTM(1, 32, 64, 0.0),
            head=L.Linear(128, CLASSES),
        )

    def forward(self, sentences, tags):
        _, _, states = self.lstm(None, None, [self.embed(words) for words in sentences])
        return F.softmax_cross_entropy(self.head(F.concat(states, axis=0)), tags)


def tagger(rng, steps):
    """A BiLSTM tagger on lists of 16 sentences of 3 to 25 words."""

    def batch():
        sentences = [integers(rng, WORDS, length) for length in rng.integers(3, 26, 16)]
        return sentences, np.concatenate(sentences) % CLASSES

    return training(Tagger(), [batch() for _ in range(steps)], 0.03)


class GrowingBlock(Block):
    def forward(self, x, cache):
        q, k, v = self.split_heads(self.norm1(x), 1)
        if cache is not None:
            k, v = F.concat([cache[0], k], axis=2), F.concat([cache[1], v], axis=2)
        x = x + self.proj(F.reshape(F.scaled_dot_product_attention(q, k, v), x.shape))
        return x + self.down(F.relu(self.up(self.norm2(x)))), (k, v)


def decoding(rng, steps):
    """Greedy decoding of texts of 150 tokens, with a cache that grows by `F.concat`."""
    w = SimpleNamespace(name="", length=150, layers=2, width=128, heads=4, inner=512, vocab=1000)
    model, prompts = Transformer(w, GrowingBlock, w.vocab), integers(rng, w.vocab, steps, 1)

    def step(token, position, caches):
        x, grown = model.embed_token(token) + model.embed_position(position), []
        for block, cache in zip(model.blocks, caches, strict=True):
            x, cache = block(x, cache)
            grown.append(cache)
        return model.head(model.norm(x)), grown

    def run(step):
        with sg.using_config("train", False), sg.no_backprop_mode():
            for index, prompt in enumerate(prompts):
                if index % w.length == 0:
                    token, caches = prompt, [None] * w.layers
                scores, caches = step(token, np.int32([index % w.length]), caches)
                token = scores.array.argmax(1).astype(np.int32)
                yield scores.array

    return Program(model, step, run)


STEPS = {graphs: 300, images: 300, lengths: 300, trees: 1500, tagger: 300, decoding: 300}
PROGRAMS = {program.__name__: program for program in STEPS}
