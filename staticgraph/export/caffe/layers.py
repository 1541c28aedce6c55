"""What each of Caffe's layers becomes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.variable import Variable
from staticgraph.export.caffe import losses, weighted
from staticgraph.export.caffe.detection import DetectionOutput, PriorBox
from staticgraph.export.caffe.settings import fork_settings, given, pair
from staticgraph.export.caffe.weighted import Blobs
from staticgraph.links.convolution import Deconvolution2D

Pair = tuple[int, int]


def _pooling(layer: Any, blobs: Blobs) -> Any:
    settings = layer.pooling_param
    if settings.pool == settings.STOCHASTIC:
        raise NotImplementedError("it pools stochastically")
    is_average = settings.pool == settings.AVE
    if settings.global_pooling:
        return partial(_pool_globally, F.average_pooling_2d if is_average else F.max_pooling_2d)
    ksize = pair(settings, "kernel", [settings.kernel_size])
    stride, pad = pair(settings, "stride", [settings.stride]), pair(settings, "pad", [settings.pad])
    if 0 in (*ksize, *stride):
        raise ValueError("its kernel or its stride is 0")
    if settings.HasField("rounding") and stride != (1, 1):
        raise NotImplementedError(
            "it sets round_mode or ceil_mode, which share a number and mean the opposite; "
            "only the prototxt tells which"
        )
    rounds_up = settings.ceil_mode and not settings.round_mode
    return partial(_average_pool if is_average else _max_pool, ksize, stride, pad, rounds_up)


def _pool_globally(pool: Any, x: Variable) -> Variable:
    return pool(x, x.shape[2:])


def _windows(x: Variable, ksize: Pair, stride: Pair, pad: Pair, rounds_up: bool) -> list[int]:
    """Count the windows along each axis. With padding, the last one starts inside the image."""
    counts = []
    for n, k, s, p in zip(x.shape[2:], ksize, stride, pad, strict=True):
        last = (n + 2 * p - k + (s - 1) * rounds_up) // s
        counts.append(last if any(pad) and last * s >= n + p else last + 1)
    return counts


def _max_pool(ksize: Pair, stride: Pair, pad: Pair, rounds_up: bool, x: Variable) -> Variable:
    height, width = _windows(x, ksize, stride, pad, rounds_up)
    y = F.max_pooling_2d(x, ksize, stride, pad, cover_all=rounds_up)
    return y if y.shape[2:] == (height, width) else y[:, :, :height, :width]


def _average_pool(ksize: Pair, stride: Pair, pad: Pair, rounds_up: bool, x: Variable) -> Variable:
    """The padding counts towards a window's size, but what overhangs the padding does not."""
    counts, widths, factors = _windows(x, ksize, stride, pad, rounds_up), [(0, 0)] * 2, []
    for n, k, s, p, count in zip(x.shape[2:], ksize, stride, pad, counts, strict=True):
        widths.append((0, max((count - 1) * s + k - n - 2 * p, 0)))
        factors.append([k / min(max(n + 2 * p - i * s, 1), k) for i in range(count)])
    overhangs = widths != [(0, 0)] * 4
    y = F.average_pooling_2d(F.pad(x, widths, "constant") if overhangs else x, ksize, stride, pad)
    y = y if list(y.shape[2:]) == counts else y[:, :, : counts[0], : counts[1]]
    return y * x.device.send(np.outer(factors[0], factors[1]).astype(x.dtype)) if overhangs else y


def _local_response(layer: Any, blobs: Blobs) -> Any:
    settings = layer.lrn_param
    n, k, beta = settings.local_size, settings.k, settings.beta
    if n % 2 == 0:
        raise ValueError("its local_size is even")
    if settings.norm_region == settings.WITHIN_CHANNEL:
        return partial(_normalized_within_channels, n, settings.alpha, beta)
    return partial(F.local_response_normalization, n=n, k=k, alpha=settings.alpha / n, beta=beta)


def _normalized_within_channels(n: int, alpha: float, beta: float, x: Variable) -> Variable:
    return x * (1 + alpha * F.average_pooling_2d(x * x, n, 1, n // 2)) ** -beta


def _dropout(layer: Any, blobs: Blobs) -> Any:
    settings = layer.dropout_param
    return partial(
        F.dropout if settings.scale_train else _unscaled_dropout, ratio=settings.dropout_ratio
    )


def _unscaled_dropout(x: Variable, ratio: float) -> Variable:
    return F.dropout(x, ratio) * (1 - ratio)


def _eltwise(layer: Any, blobs: Blobs) -> Any:
    combine = (operator.mul, operator.add, F.maximum)[layer.eltwise_param.operation]
    return partial(_combined, combine, list(layer.eltwise_param.coeff))


def _combined(combine: Any, weights: list[float], *xs: Variable) -> Variable:
    terms = [x * weight for x, weight in zip(xs, weights, strict=True)] if weights else xs
    return functools.reduce(combine, terms)


def _concat(layer: Any, blobs: Blobs) -> Any:
    return partial(_joined, given(layer.concat_param, "axis", layer.concat_param.concat_dim))


def _joined(axis: int, *xs: Variable) -> Variable:
    return F.concat(xs, axis)


def _slice(layer: Any, blobs: Blobs) -> Any:
    points = list(layer.slice_param.slice_point) or len(layer.top)
    axis = given(layer.slice_param, "axis", layer.slice_param.slice_dim)
    return partial(F.split_axis, indices_or_sections=points, axis=axis)


def _reshape(layer: Any, blobs: Blobs) -> Any:
    settings = layer.reshape_param
    return partial(_reshaped, list(settings.shape.dim), settings.axis, settings.num_axes)


def _reshaped(shape: list[int], axis: int, count: int, x: Variable) -> Variable:
    """Replace `count` axes from `axis` on. A size of 0 is copied."""
    start = axis if axis >= 0 else x.ndim + axis + 1
    stop = x.ndim if count == -1 else start + count
    sizes = [size or x.shape[start + i] for i, size in enumerate(shape)]
    return F.reshape(x, [*x.shape[:start], *sizes, *x.shape[stop:]])


def _flatten(layer: Any, blobs: Blobs) -> Any:
    return partial(_flattened, layer.flatten_param.axis, layer.flatten_param.end_axis)


def _flattened(first: int, last: int, x: Variable) -> Variable:
    start, stop = range(x.ndim)[first], range(x.ndim)[last] + 1
    return F.reshape(x, [*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


def _permute(layer: Any, blobs: Blobs) -> Any:
    return partial(_permuted, list(fork_settings(layer, "permute_param").order))


def _permuted(order: list[int], x: Variable) -> Variable:
    return F.transpose(x, order + [axis for axis in range(x.ndim) if axis not in order])


def _crop(layer: Any, blobs: Blobs) -> Any:
    return partial(_cropped, layer.crop_param.axis, list(layer.crop_param.offset) or [0])


def _cropped(axis: int, offsets: list[int], x: Variable, like: Variable) -> Variable:
    sizes = like.shape[axis:]
    starts = offsets * len(sizes) if len(offsets) == 1 else offsets
    y = x[(..., *[slice(at, at + size) for at, size in zip(starts, sizes, strict=True)])]
    if y.shape[axis:] != sizes:
        raise ValueError(f"{x.shape} has no part of {sizes} at {starts} for a Crop layer")
    return y


def _power(layer: Any, blobs: Blobs) -> Any:
    settings = layer.power_param
    return partial(_raised, settings.power, settings.scale, settings.shift)


def _raised(power: float, scale: float, shift: float, x: Variable) -> Variable:
    return (x * scale + shift) ** power


def _repeated(count: int, x: Variable) -> tuple[Variable, ...]:
    return (x,) * count


def _relu(layer: Any, blobs: Blobs) -> Any:
    slope = layer.relu_param.negative_slope
    return partial(F.leaky_relu, slope=slope) if slope else F.relu


BUILDERS: dict[str, Callable[[Any, Blobs], Any]] = {
    "AbsVal": lambda *_: F.absolute,
    "Accuracy": losses.accuracy,
    "BatchNorm": weighted.batch_norm,
    "Bias": weighted.bias,
    "Concat": _concat,
    "Convolution": weighted.convolution,
    "Crop": _crop,
    "Deconvolution": partial(weighted.convolution, link=Deconvolution2D),
    "DetectionOutput": lambda layer, _: DetectionOutput(
        fork_settings(layer, "detection_output_param")
    ),
    "Dropout": _dropout,
    "ELU": lambda layer, _: partial(F.elu, alpha=layer.elu_param.alpha),
    "Eltwise": _eltwise,
    "EuclideanLoss": lambda *_: losses.euclidean_loss,
    "Flatten": _flatten,
    "InnerProduct": weighted.inner_product,
    "LRN": _local_response,
    "Normalize": weighted.Normalize,
    "PReLU": weighted.prelu,
    "Permute": _permute,
    "Pooling": _pooling,
    "Power": _power,
    "PriorBox": lambda layer, _: PriorBox(fork_settings(layer, "prior_box_param")),
    "ReLU": _relu,
    "Reshape": _reshape,
    "Scale": weighted.scale,
    "Sigmoid": lambda *_: F.sigmoid,
    "Slice": _slice,
    "Softmax": lambda layer, _: partial(F.softmax, axis=layer.softmax_param.axis),
    "SoftmaxWithLoss": losses.softmax_loss,
    "Split": lambda layer, _: partial(_repeated, len(layer.top)),
    "TanH": lambda *_: F.tanh,
}
"""For each type, what makes a link or a function, which can be pickled, of a layer's message."""
