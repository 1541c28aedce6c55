import functools

import numpy as np

import staticgraph.functions as F
from tests.functions.cases_convolution import deconvolve
from tests.functions.table import Case, fixed, integers, normal


def pool(reduce, x, ksize, stride=None, pad=0, cover_all=False):
    window = np.broadcast_to(ksize, x.ndim - 2)
    stride = window if stride is None else stride
    slack = np.add(x.shape[2:], np.multiply(pad, 2)) - window
    positions = (np.ceil if cover_all else np.floor)(slack / stride).astype(int) + 1
    y = np.zeros((*x.shape[:2], *positions))
    for position in np.ndindex(*positions):
        start = np.multiply(position, stride) - pad
        inside = x[(..., *map(slice, np.maximum(start, 0), start + window))]
        y[(..., *position)] = reduce(inside.reshape(*x.shape[:2], -1), axis=2)
    return y


maximum = functools.partial(pool, np.max, cover_all=True)


def average(x, ksize, pad_value=0, **settings):
    if pad_value is None:
        return pool(np.mean, x, ksize, **settings)
    return pool(np.sum, x, ksize, **settings) / np.broadcast_to(ksize, x.ndim - 2).prod()


def unpool(y, ksize, stride=None, pad=0, outsize=None, cover_all=True):
    stride = stride or ksize
    size = (np.array(y.shape[2:]) - 1) * stride + ksize - 2 * pad - (stride - 1) * cover_all
    ones = np.ones((y.shape[1], 1, *[ksize] * len(size)))
    return deconvolve(y, ones, None, stride, pad, outsize or tuple(size), groups=y.shape[1])


def pyramid(x, pyramid_height, pooling):
    levels = [maximum(x, np.array(x.shape[2:]) >> level) for level in range(pyramid_height)]
    return np.concatenate([level.reshape(len(x), -1, 1, 1) for level in levels], 1)


IMAGES, SMALL, VOLUMES = normal(2, 3, 7, 6), normal(2, 3, 3, 4), normal(1, 2, 4, 3, 5)
TIES = fixed(np.arange(25.0).reshape(1, 1, 5, 5) // 3 % 2)

CASES = [
    Case(F.max_pooling_2d, IMAGES, 2, expect=maximum),
    Case(F.max_pooling_2d, IMAGES, 3, 2, 1, cover_all=False, expect=maximum),
    Case(F.max_pooling_2d, IMAGES, (7, 6), expect=maximum),
    Case(F.max_pooling_2d, IMAGES, (2, 3), stride=(3, 1), expect=maximum),
    Case(F.max_pooling_2d, TIES, 3, 1, expect=maximum, smooth=False),
    Case(F.max_pooling_2d, IMAGES, 3, 2, return_indices=True, expect=None),
    Case(F.max_pooling_1d, normal(2, 3, 8), 3, 2, expect=maximum),
    Case(F.max_pooling_3d, VOLUMES, 2, expect=maximum),
    Case(F.max_pooling_nd, IMAGES, 5, 1, cover_all=False, expect=maximum),
    Case(F.average_pooling_2d, IMAGES, 2, expect=average),
    Case(F.average_pooling_2d, IMAGES, 3, stride=2, pad=1, expect=average),
    Case(F.average_pooling_2d, IMAGES, (7, 6), expect=average),
    Case(F.average_pooling_1d, normal(2, 3, 8), 3, stride=1, expect=average),
    Case(F.average_pooling_3d, VOLUMES, 2, pad=1, expect=average),
    Case(F.average_pooling_nd, IMAGES, 3, stride=2, pad=1, pad_value=None, expect=average),
    Case(F.unpooling_2d, SMALL, 2, expect=unpool),
    Case(F.unpooling_2d, SMALL, 2, cover_all=False, expect=unpool),
    Case(F.unpooling_2d, SMALL, 3, 2, 1, outsize=(5, 6), expect=unpool),
    Case(F.unpooling_1d, normal(2, 3, 4), 2, 3, cover_all=False, expect=unpool),
    Case(F.unpooling_3d, normal(1, 2, 2, 3, 2), 2, expect=unpool),
    Case(F.unpooling_nd, SMALL, 2, 1, expect=unpool),
    Case(F.upsampling_2d, SMALL, integers(0, 4, 2, 3, 3, 4), 2, outsize=(6, 8), expect=None),
    Case(F.upsampling_2d, SMALL, integers(0, 9, 2, 3, 3, 4), 3, 2, 1, expect=None),
    Case(F.spatial_pyramid_pooling_2d, normal(2, 3, 4, 8), 3, "max", expect=pyramid),
    Case(F.spatial_pyramid_pooling_2d, normal(2, 2, 9, 7), 3, "max", expect=None),
]
