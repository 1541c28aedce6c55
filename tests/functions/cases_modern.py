"""What Chainer lacks. `tests/pytorch` compares the same functions with PyTorch."""

import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, booleans, fixed, integers, normal, uniform


def row(function, *args, **options):
    return Case(function, *args, chainer=False, **options)


def pooled(reduce):
    def expect(x, outsize):
        for axis, size in zip((2, 3), np.broadcast_to(outsize, 2), strict=True):
            edges = np.arange(size + 1) * x.shape[axis] / size
            spans = map(np.arange, np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int))
            x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
        return x

    return expect


def rotated(x, positions=None, interleaved=False):
    half = x.shape[-1] // 2
    positions = np.arange(x.shape[-2]) if positions is None else positions
    first = np.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    angles = positions[..., None] * 1e4 ** -(np.arange(half) / half)
    z, y = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), np.empty_like(x)
    y[..., first], y[..., second] = z.real, z.imag
    return y


def smoothed(x, t, label_smoothing):
    surprise = np.log(np.exp(x).sum(1, keepdims=True)) - x
    target = np.eye(x.shape[1])[t] * (1 - label_smoothing) + label_smoothing / x.shape[1]
    return (target * surprise).sum(1)[t >= 0].mean()


def standard(x, gamma, beta):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gamma + beta


def reductions(x):
    return [x.sum(0), x.prod(1), x.mean(), x.max(1), x.min(), x.var(0), x.std(1, ddof=1)]


def comparisons(x, y):
    masks = [(x > y) & (x <= 1), ~(x < 0) | (y >= 0), (x == x) ^ (x != y), (x > 0).any(0)]
    return [x * mask for mask in masks] + [(x > -9).all() * x, (1 - (x > 0)).sum(0) > 1.5]


def rearranged(x):
    return x.squeeze(1).swapaxes(0, 2).clip(-0.5, 0.5).ravel()


CASES = [
    row(F.take_along_axis, normal(2, 3, 4), integers(-3, 3, 2, 5, 1), 1, expect=np.take_along_axis),
    row(F.take_along_axis, normal(3, 4), integers(0, 4, 3, 2), -1, expect=np.take_along_axis),
    row(F.one_hot, integers(0, 4, 2, 3), 4, expect=lambda t, n: np.eye(n)[t], gradients=0),
    row(
        F.one_hot, fixed([1, -1]), 3, ignore_label=-1, gradients=0,
        expect=lambda t, n, ignore_label: np.eye(n)[t] * (t != -1)[:, None],
    ),
    row(F.adaptive_average_pooling_2d, normal(2, 2, 4, 5), 1, expect=pooled(np.mean)),
    row(F.adaptive_average_pooling_2d, normal(2, 2, 4, 5), (2, 3), expect=pooled(np.mean)),
    row(F.adaptive_max_pooling_2d, normal(2, 2, 4, 5), (2, 3), expect=pooled(np.max)),
    row(F.rotary_embedding, normal(2, 3, 4), expect=rotated),
    row(F.rotary_embedding, normal(2, 3, 4), integers(0, 9, 3), interleaved=True, expect=rotated),
    row(
        F.softmax_cross_entropy, normal(3, 4), fixed([3, -1, 0]), label_smoothing=0.1,
        expect=smoothed,
    ),
    row(F.layer_normalization, normal(2, 3, 4), normal(4), normal(4), expect=standard),
    row(F.where, booleans(2, 3), normal(2, 3), -2.5, expect=np.where),
    row(F.where, booleans(2, 3), 1, 0.5, expect=np.where, gradients=0),
    row(F.maximum, 0, normal(2, 3), expect=np.maximum),
    row(F.arctan2, normal(2, 3), 2.0, expect=np.arctan2),
    row(F.squared_difference, normal(2, 3), 1, expect=lambda x, y: (x - y) ** 2),
    row(F.fmod, uniform(1.1, 1.9, 2, 3), 1, expect=np.fmod),
    row(F.linear_interpolate, 0.25, normal(3), normal(3), expect=lambda p, x, y: y + p * (x - y)),
    row(reductions, normal(3, 4), expect=reductions),
    row(comparisons, normal(3, 4), normal(4), expect=comparisons, gradients=0),
    row(rearranged, normal(2, 1, 3, 4), expect=rearranged),
]  # fmt: skip
