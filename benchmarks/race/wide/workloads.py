"""Sizes, initial weights and data, shared by every engine.

Everything comes from RandomState, whose stream is stable across NumPy versions.
"""

import itertools
import math
import zlib
from collections.abc import Iterator

import numpy as np

from benchmarks.race import workload

Batch = tuple[np.ndarray, ...]

N_BATCHES = 8
ADAM_LR = 1e-3
GAN_LR, GAN_BETA1, LEAKY_SLOPE = 2e-4, 0.5, 0.2
MOMENTUM_LR, MOMENTUM = 0.01, 0.9
SGD_LR, TABLE_LR = 0.1, 100.0  # At the lower rate, the losses would not show the tables' updates.
EPS = 1e-5  # Of every normalization.

# fmt: off
_PUBLIC = {
    # A stage is (expansion, channels, blocks, stride).
    "mobilenet": dict(batch=16, side=64, stem=32, last=384, classes=100,
                      stages=[[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 3, 2], [6, 64, 2, 2],
                              [6, 96, 1, 1]]),
    "unet": dict(batch=8, side=32, widths=[32, 64, 64], groups=8, time=64),
    "dcgan": dict(batch=64, side=32, latent=100, width=32),
    "long_attention": dict(batch=2, length=1024, layers=2, width=128, heads=4, inner=512,
                           vocab=256),
    "decode": dict(length=128, layers=6, width=384, heads=6, inner=1536, vocab=8000),
    # `batch` and `length` are (least, most).
    "ragged_text": dict(steps=150, batch=[12, 16], length=[8, 96], layers=2, width=128, heads=4,
                        inner=512, vocab=2000, classes=4),
    "gnn": dict(nodes=5000, edges=40000, features=32, width=64, layers=3, classes=8),
    "recsys": dict(batch=512, tables=4, rows=200000, depth=32, features=16, hidden=[256, 128]),
    "neural_ode": dict(batch=64, steps=100, width=64),
    "long_gru": dict(batch=8, length=400, features=32, width=128, classes=10),
    "bert_infer": dict(batch=1, length=128, layers=6, width=384, heads=12, inner=1536,
                       vocab=30522),
    "resnet50_infer": dict(batch=1, side=224, width=64, depths=[3, 4, 6, 3], classes=1000),
    "gpt_bf16": dict(batch=8, length=128, layers=4, width=256, heads=4, inner=1024, vocab=1024),
}
_ODD = {
    "mobilenet": dict(batch=15, side=60, stem=30, last=370, classes=93,
                      stages=[[1, 18, 1, 1], [6, 22, 2, 2], [6, 34, 3, 2], [6, 62, 2, 2],
                              [6, 90, 1, 1]]),
    "unet": dict(batch=7, side=28, widths=[35, 63, 70], groups=7, time=60),
    "dcgan": dict(batch=59, side=40, latent=93, width=27),
    "long_attention": dict(length=1001, width=123, heads=3, inner=500, vocab=251),
    "decode": dict(length=121, width=370, heads=5, inner=1490, vocab=7919),
    "ragged_text": dict(batch=[11, 17], length=[7, 91], width=123, heads=3, inner=500, vocab=1987),
    "gnn": dict(nodes=4801, edges=39119, features=29, width=59, classes=7),
    "recsys": dict(batch=499, rows=190001, depth=29, features=13, hidden=[250, 123]),
    "neural_ode": dict(batch=59, steps=97, width=61),
    "long_gru": dict(batch=7, length=389, features=29, width=123, classes=11),
    "bert_infer": dict(length=121, width=374, heads=11, inner=1490),
    "resnet50_infer": dict(side=218, width=62, classes=997),
    "gpt_bf16": dict(batch=7, length=121, width=250, heads=5, inner=1001, vocab=1009),
}
# fmt: on
NAMES = tuple(_PUBLIC)

# Where there is more to try than "plain".
_VARIANTS = {
    "torch-eager": {"gpt_bf16": ["plain", "bf16"]},
    "torch-compile": {"gpt_bf16": ["plain", "bf16"]},
    "jax-jit": {
        "long_attention": ["plain", "matmul"],
        "ragged_text": ["pad1+matmul", "pad2+matmul", "pad4+matmul", "pad12+matmul"],
        "bert_infer": ["plain", "matmul"],
        "gpt_bf16": ["matmul"],
    },
    "onnxruntime": {"bert_infer": ["torch", "staticgraph"], "resnet50_infer": ["torch"]},
    "staticgraph-eager": {},
    "staticgraph-step": {
        "gpt_bf16": ["plain", "bf16"],
        "bert_infer": ["plain", "frozen"],
        "resnet50_infer": ["plain", "frozen"],
    },
}
# Chains of small kernels, on which one thread may beat two.
_SERIAL = ("neural_ode", "long_gru", "recsys", "ragged_text")


class Workload(workload.Workload):
    suite, PUBLIC, ODD = "wide", _PUBLIC, _ODD
    checked = 0, 1, 0  # The first batch comes again, so that a missing update shows.

    def __init__(self, name, size):
        super().__init__(name, size)
        self.is_stream = name == "ragged_text"
        self.tolerance = 2e-2 if name == "gpt_bf16" else 2e-3

    def variants(self, engine):
        if engine not in _VARIANTS:
            return []
        return _VARIANTS[engine].get(self.name, [] if engine == "onnxruntime" else ["plain"])

    def thread_counts(self):
        return (2, 1) if self.name in _SERIAL else (2,)

    def batches(self):
        rng = np.random.RandomState(0)
        if self.is_stream:
            ranges = (range(least, most + 1) for least, most in (self.batch, self.length))
            shapes = list(itertools.product(*ranges))
            chosen = rng.choice(len(shapes), self.steps, replace=False)
            made = [_labelled_text(self, rng, *shapes[i]) for i in chosen]
        else:
            made = [_MAKERS[self.name](self, rng) for _ in range(N_BATCHES)]
        narrow = {"f": np.float32, "i": np.int32}
        return [tuple(np.ascontiguousarray(a, narrow[a.dtype.kind]) for a in b) for b in made]


def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return the initial value of an array that has PyTorch's name and layout."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    leaf = name.rpartition(".")[2]
    if "embed" in name:
        mean, deviation = 0.0, 0.5
    elif len(shape) > 1:
        mean, deviation = 0.0, math.prod(shape[1:]) ** -0.5
    else:
        mean, deviation = float(leaf in ("weight", "running_var")), 0.05
    return rng.normal(mean, deviation, shape).astype(np.float32)


# ---- the shapes of the networks


def inverted_residuals(w: Workload) -> Iterator[tuple[int, int, int, int]]:
    """Yield the input, expanded and output channels and the stride of MobileNet's blocks."""
    below = w.stem
    for expansion, channels, blocks, stride in w.stages:
        for i in range(blocks):
            yield below, below * expansion, channels, 1 if i else stride
            below = channels


def bottlenecks(w: Workload) -> Iterator[tuple[int, int, int]]:
    """Yield the input and inner channels and the stride of ResNet's blocks."""
    below = w.width
    for stage, blocks in enumerate(w.depths):
        for i in range(blocks):
            yield below, w.width << stage, 2 if stage and not i else 1
            below = 4 * w.width << stage


def longest(w: Workload) -> int:
    return w.length[1] if w.name == "ragged_text" else w.length


def padded(w: Workload, buckets: int, text: np.ndarray, labels: np.ndarray) -> Batch:
    """Pad a ragged batch to one of a few shapes. Return text, labels and the real positions."""
    rows, length = text.shape
    grain = math.ceil(longest(w) / buckets)
    room = min(math.ceil(length / grain) * grain, longest(w))
    text = np.pad(text, ((0, w.batch[1] - rows), (0, room - length)))
    labels = np.pad(labels, (0, w.batch[1] - rows), constant_values=-1)
    return text, labels, np.arange(room) < length


# ---- data


def _images(w, rng):
    return (rng.randn(w.batch, 3, 1, 1) + rng.randn(w.batch, 3, w.side, w.side),)


def _labelled_images(w, rng):
    return *_images(w, rng), rng.randint(0, w.classes, w.batch)


def _noised_images(w, rng):
    clean, time = np.tanh(*_images(w, rng)), rng.rand(w.batch, 1)
    noise, share = rng.randn(*clean.shape), time[..., None, None]
    angles = 1000 * time * np.geomspace(1, 1e-4, w.time)
    features = np.sin(angles + np.arange(w.time) % 2 * np.pi / 2)
    return np.sqrt(1 - share) * clean + np.sqrt(share) * noise, features, noise


def _images_and_latents(w, rng):
    return np.tanh(*_images(w, rng)), rng.randn(w.batch, w.latent, 1, 1)


def _text_and_successors(w, rng):
    text = rng.randint(1, 4, (w.batch, w.length + 1)).cumsum(1) + rng.randint(w.vocab)
    return text[:, :-1] % w.vocab, text[:, 1:].ravel() % w.vocab


def _labelled_text(w, rng, rows, length):
    text, labels = rng.randint(0, w.vocab, (rows, length)), rng.randint(0, w.classes, rows)
    return np.where(rng.rand(rows, length) < 0.1, labels[:, None], text), labels


def _graph(w, rng):
    x = rng.randn(w.nodes, w.features)
    senders, receivers = rng.randint(0, w.nodes, (2, w.edges))
    inverse_degree = 1 / np.bincount(receivers, minlength=w.nodes).clip(1)[:, None]
    return x, senders, receivers, inverse_degree, x[:, : w.classes].argmax(1)


def _clicks(w, rng):
    ids = (w.rows * rng.rand(w.tables, w.batch) ** 3).astype(int)  # Popular rows repeat.
    x = rng.randn(w.batch, w.features)
    return ids, x, (x[:, 0] + rng.randn(w.batch) > 0).astype(int)


def _starts_and_ends(w, rng):
    start = rng.randn(w.batch, 2)
    return start, start @ np.array([[0.4, 0.7], [-0.7, 0.4]])


def _signals(w, rng):
    x = rng.randn(w.batch, w.length, w.features)
    return x, (x + np.roll(x, 1, axis=1))[..., : w.classes].argmax(2).ravel()


_MAKERS = {
    "mobilenet": _labelled_images,
    "unet": _noised_images,
    "dcgan": _images_and_latents,
    "long_attention": _text_and_successors,
    "decode": lambda w, rng: (rng.randint(0, w.vocab, 1),),
    "gnn": _graph,
    "recsys": _clicks,
    "neural_ode": _starts_and_ends,
    "long_gru": _signals,
    "bert_infer": lambda w, rng: (rng.randint(0, w.vocab, (w.batch, w.length)),),
    "resnet50_infer": _images,
    "gpt_bf16": _text_and_successors,
}
