import numpy as np

import staticgraph.functions as F
from tests.functions.table import Case, normal


def with_bias(y, b):
    return y if b is None else y + b.reshape(-1, *[1] * (y.ndim - 2))


def meetings(size, positions, window, stride, pad, dilate):
    """Yield each position, tap and pixel that meet, by the definition."""
    for position in np.ndindex(*positions):
        for tap in np.ndindex(*window):
            pixel = np.multiply(position, stride) + np.multiply(tap, dilate) - pad
            if (pixel >= 0).all() and (pixel < size).all():
                yield (..., *position), (..., *tap), (..., *pixel)


def ungrouped(W, groups):
    full = np.zeros((len(W), W.shape[1] * groups, *W.shape[2:]))
    for index, weights in enumerate(W):
        first = index // (len(W) // groups) * len(weights)
        full[index, first : first + len(weights)] = weights
    return full


def convolve(x, W, b=None, stride=1, pad=0, cover_all=False, dilate=1, groups=1):
    slack = np.add(x.shape[2:], np.multiply(pad, 2)) - (np.array(W.shape[2:]) - 1) * dilate - 1
    positions = (np.ceil if cover_all else np.floor)(slack / stride).astype(int) + 1
    y, W = np.zeros((len(x), len(W), *positions)), ungrouped(W, groups)
    for position, tap, pixel in meetings(x.shape[2:], positions, W.shape[2:], stride, pad, dilate):
        y[position] += x[pixel] @ W[tap].T
    return with_bias(y, b)


def deconvolve(y, W, b=None, stride=1, pad=0, outsize=None, dilate=1, groups=1):
    reach = (np.array(y.shape[2:]) - 1) * stride + (np.array(W.shape[2:]) - 1) * dilate + 1
    size, W = outsize or reach - np.multiply(pad, 2), ungrouped(W, groups)
    x = np.zeros((len(y), W.shape[1], *size))
    for position, tap, pixel in meetings(size, y.shape[2:], W.shape[2:], stride, pad, dilate):
        x[pixel] += y[position] @ W[tap]
    return with_bias(x, b)


def depthwise(x, W, b=None, **settings):
    parts = [convolve(x[:, [c]], W[:, [c]], **settings) for c in range(x.shape[1])]
    return with_bias(np.concatenate(parts, 1), b)


def local(x, W, b, stride):
    y = np.zeros((len(x), *W.shape[:3]))
    for position, tap, pixel in meetings(x.shape[2:], W.shape[1:3], W.shape[4:], stride, 0, 1):
        y[position] += x[pixel] @ W[:, position[1], position[2]][tap].T
    return y + b


def columns(x, ksize, **settings):
    count = x.shape[1] * ksize**2
    return convolve(x, np.eye(count).reshape(count, -1, ksize, ksize), **settings)


IMAGES, FILTERS = normal(2, 4, 7, 6), normal(6, 4, 3, 3)
SMALL, SPREADS = normal(2, 4, 3, 4), normal(4, 3, 3, 3)

CASES = [
    Case(F.convolution_2d, IMAGES, FILTERS, normal(6), pad=1, expect=convolve),
    Case(F.convolution_2d, IMAGES, FILTERS, stride=2, pad=1, expect=convolve),
    Case(F.convolution_2d, IMAGES, normal(19, 4, 1, 1), stride=2, expect=convolve),
    Case(F.convolution_2d, IMAGES, FILTERS, stride=(3, 2), cover_all=True, expect=convolve),
    Case(F.convolution_2d, IMAGES, normal(6, 2, 2, 3), normal(6), groups=2, expect=convolve),
    Case(F.convolution_2d, IMAGES, normal(4, 1, 3, 3), stride=2, groups=4, expect=convolve),
    Case(F.convolution_2d, IMAGES, FILTERS, stride=(2, 3), pad=(3, 1), dilate=2, expect=convolve),
    Case(
        F.convolution_2d, normal(1, 2, 1, 1), normal(3, 2, 1, 1), stride=2, pad=1, expect=convolve
    ),
    Case(F.convolution_1d, normal(2, 3, 11), normal(4, 3, 4), normal(4), 3, 2, expect=convolve),
    Case(
        F.convolution_3d,
        normal(1, 2, 4, 3, 5),
        normal(3, 2, 2, 2, 3),
        stride=(1, 1, 2),
        expect=convolve,
    ),
    Case(
        F.convolution_nd,
        normal(2, 4, 13),
        normal(2, 2, 3),
        stride=4,
        dilate=2,
        groups=2,
        expect=convolve,
    ),
    Case(F.dilated_convolution_2d, IMAGES, FILTERS, pad=2, dilate=2, expect=convolve),
    Case(F.deconvolution_2d, SMALL, SPREADS, normal(3), expect=deconvolve),
    Case(F.deconvolution_2d, SMALL, normal(4, 3, 4, 4), stride=2, pad=1, expect=deconvolve),
    Case(F.deconvolution_2d, SMALL, SPREADS, stride=2, pad=1, outsize=(6, 8), expect=deconvolve),
    Case(F.deconvolution_2d, SMALL, SPREADS, stride=2, outsize=(6, 8), expect=deconvolve),
    Case(F.deconvolution_2d, SMALL, SPREADS, normal(6), 3, dilate=2, groups=2, expect=deconvolve),
    Case(F.deconvolution_1d, normal(2, 3, 5), normal(3, 2, 2), normal(2), 3, expect=deconvolve),
    Case(
        F.deconvolution_3d,
        normal(1, 2, 2, 3, 2),
        normal(2, 3, 2, 2, 3),
        stride=(1, 1, 2),
        expect=deconvolve,
    ),
    Case(F.deconvolution_nd, normal(2, 4, 5), normal(4, 1, 3), pad=2, groups=4, expect=deconvolve),
    Case(
        F.depthwise_convolution_2d, IMAGES, normal(2, 4, 3, 3), normal(8), pad=1, expect=depthwise
    ),
    Case(
        F.local_convolution_2d, IMAGES, normal(3, 3, 2, 4, 3, 3), normal(3, 3, 2), 2, expect=local
    ),
    Case(F.im2col, IMAGES, 2, stride=2, pad=1, cover_all=True, expect=columns),
    Case(F.im2col, IMAGES, 2, dilate=2, expect=columns),
]
