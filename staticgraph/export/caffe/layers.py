"""What each of Caffe's layers becomes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.variable import Variable
from staticgraph.ir import Array
from staticgraph.links.convolution import Convolution2D, Deconvolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.elementwise import Scale
from staticgraph.links.normalization import BatchNormalization

Blobs = list[Array]


def blob_array(blob: Any) -> Array:
    old_sizes = filter(blob.HasField, ("num", "channels", "height", "width"))
    shape = list(blob.shape.dim) or [getattr(blob, size) for size in old_sizes]
    values = np.array(blob.data, np.float32) if blob.data else np.array(blob.double_data)
    return values.reshape(shape or -1)


def _given(settings: Any, name: str, otherwise: int) -> int:
    return getattr(settings, name) if settings.HasField(name) else otherwise


def _pair(settings: Any, name: str, shared: list[int]) -> tuple[int, int]:
    """Read a size that has a field for each axis, or else is `shared`: for both, or in order."""
    height, width = (shared * 2)[:2]
    return _given(settings, f"{name}_h", height), _given(settings, f"{name}_w", width)


def _bias(blobs: Blobs) -> dict[str, Any]:
    return {"initial_bias": blobs[1].ravel()} if len(blobs) > 1 else {"nobias": True}


def _convolution(layer: Any, blobs: Blobs, link: Any = Convolution2D) -> Any:
    W, settings = blobs[0], layer.convolution_param
    channels = (W.shape[1] * settings.group, len(W))[:: 1 if link is Convolution2D else -1]
    stride = _pair(settings, "stride", list(settings.stride) or [1])
    pad = _pair(settings, "pad", list(settings.pad) or [0])
    options = {"dilate": ((list(settings.dilation) or [1]) * 2)[:2], "groups": settings.group}
    return link(*channels, W.shape[2:], stride, pad, initialW=W, **options, **_bias(blobs))


def _inner_product(layer: Any, blobs: Blobs) -> Any:
    if layer.inner_product_param.axis != 1 or layer.inner_product_param.transpose:
        raise NotImplementedError("it is transposed, or starts at another axis than 1")
    W = blobs[0].reshape(blobs[0].shape[-2:])
    return Linear(W.shape[1], len(W), initialW=W, **_bias(blobs))


def _pooling(layer: Any, blobs: Blobs) -> Any:
    settings = layer.pooling_param
    if settings.pool == settings.STOCHASTIC:
        raise NotImplementedError("it pools stochastically")
    pool = F.average_pooling_2d if settings.pool == settings.AVE else F.max_pooling_2d
    if settings.global_pooling:
        return partial(_pool_globally, pool)
    ksize = _pair(settings, "kernel", [settings.kernel_size])
    stride = _pair(settings, "stride", [settings.stride])
    return partial(pool, ksize=ksize, stride=stride, pad=_pair(settings, "pad", [settings.pad]))


def _pool_globally(pool: Any, x: Variable) -> Variable:
    return pool(x, x.shape[2:])


def _local_response(layer: Any, blobs: Blobs) -> Any:
    settings = layer.lrn_param
    if settings.norm_region == settings.WITHIN_CHANNEL:
        raise NotImplementedError("it normalizes within channels")
    n, k, beta = settings.local_size, settings.k, settings.beta
    return partial(F.local_response_normalization, n=n, k=k, alpha=settings.alpha / n, beta=beta)


def _batch_norm(layer: Any, blobs: Blobs) -> Any:
    # Caffe stores sums, and in a third blob how many batches they are worth.
    count = blobs[2].item() if len(blobs) > 2 else 1
    mean, var = (blob.ravel() / (count or float("inf")) for blob in blobs[:2])
    numbers = len(mean), layer.batch_norm_param.moving_average_fraction, layer.batch_norm_param.eps
    return BatchNormalization(
        *numbers, None, False, False, initial_avg_mean=mean, initial_avg_var=var
    )


def _scale(layer: Any, blobs: Blobs) -> Any:
    axis, has_bias = layer.scale_param.axis, layer.scale_param.bias_term
    W, b = blobs[0] if len(blobs) > has_bias else None, blobs[-1] if has_bias else None
    link: Any = Scale(axis, getattr(W, "shape", None), has_bias, getattr(b, "shape", None))
    if W is not None:
        link.W.array[...] = W
    if b is not None:
        link.bias.b.array[...] = b
    return link


def _eltwise(layer: Any, blobs: Blobs) -> Any:
    combine = (operator.mul, operator.add, F.maximum)[layer.eltwise_param.operation]
    return partial(_combined, combine, list(layer.eltwise_param.coeff))


def _combined(combine: Any, weights: list[float], *xs: Variable) -> Variable:
    terms = [x * weight for x, weight in zip(xs, weights, strict=True)] if weights else xs
    return functools.reduce(combine, terms)


def _concat(layer: Any, blobs: Blobs) -> Any:
    return partial(_joined, _given(layer.concat_param, "axis", layer.concat_param.concat_dim))


def _joined(axis: int, *xs: Variable) -> Variable:
    return F.concat(xs, axis)


def _slice(layer: Any, blobs: Blobs) -> Any:
    points = list(layer.slice_param.slice_point) or len(layer.top)
    axis = _given(layer.slice_param, "axis", layer.slice_param.slice_dim)
    return partial(F.split_axis, indices_or_sections=points, axis=axis)


def _reshape(layer: Any, blobs: Blobs) -> Any:
    if layer.reshape_param.axis or layer.reshape_param.num_axes != -1:
        raise NotImplementedError("it reshapes only some of the axes")
    return partial(_reshape_keeping_zeros, list(layer.reshape_param.shape.dim))


def _reshape_keeping_zeros(shape: list[int], x: Variable) -> Variable:
    return F.reshape(x, [size or x.shape[axis] for axis, size in enumerate(shape)])


def _repeated(count: int, x: Variable) -> tuple[Variable, ...]:
    return (x,) * count


def _relu(layer: Any, blobs: Blobs) -> Any:
    slope = layer.relu_param.negative_slope
    return partial(F.leaky_relu, slope=slope) if slope else F.relu


def _softmax_loss(layer: Any, blobs: Blobs) -> Any:
    if layer.softmax_param.axis != 1:
        raise NotImplementedError("its classes lie on another axis than 1")
    return F.softmax_cross_entropy


BUILDERS: dict[str, Callable[[Any, Blobs], Any]] = {
    "BatchNorm": _batch_norm,
    "Concat": _concat,
    "Convolution": _convolution,
    "Deconvolution": partial(_convolution, link=Deconvolution2D),
    "Dropout": lambda layer, _: partial(F.dropout, ratio=layer.dropout_param.dropout_ratio),
    "Eltwise": _eltwise,
    "InnerProduct": _inner_product,
    "LRN": _local_response,
    "Pooling": _pooling,
    "ReLU": _relu,
    "Reshape": _reshape,
    "Scale": _scale,
    "Sigmoid": lambda *_: F.sigmoid,
    "Slice": _slice,
    "Softmax": lambda layer, _: partial(F.softmax, axis=layer.softmax_param.axis),
    "SoftmaxWithLoss": _softmax_loss,
    "Split": lambda layer, _: partial(_repeated, len(layer.top)),
    "TanH": lambda *_: F.tanh,
}
"""For each type, what makes a link or a function, which can be pickled, of a layer's message."""
