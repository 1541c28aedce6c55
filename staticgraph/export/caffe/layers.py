"""What each of Caffe's layers becomes. Numbers are those of the fields in `caffe.proto`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from staticgraph import functions as F
from staticgraph.core.variable import Variable
from staticgraph.export.caffe.wire import Message
from staticgraph.ir import Array
from staticgraph.links.convolution import Convolution2D, Deconvolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.elementwise import Scale
from staticgraph.links.normalization import BatchNormalization

Blobs = list[Array]


def blob_array(blob: Message) -> Array:
    shape = blob.message(7).integers(1) or [
        n for field in (1, 2, 3, 4) for n in blob.integers(field)
    ]
    values = blob.reals(5) if blob.reals(5).size else blob.reals(8, "<f8")
    return values.reshape(shape or -1)


def _pair(settings: Message, both: int, height: int, default: int) -> tuple[int, ...]:
    """Read a size that is given for both axes at once, or in a field for each."""
    shared = (settings.integers(both) or [default]) * 2
    return settings.integer(height, shared[0]), settings.integer(height + 1, shared[1])


def _bias(blobs: Blobs) -> dict[str, Any]:
    return {"initial_bias": blobs[1].ravel()} if len(blobs) > 1 else {"nobias": True}


def _convolution(settings: Message, blobs: Blobs, link: Any = Convolution2D) -> Any:
    W, groups = blobs[0], settings.integer(5, 1)
    channels = (W.shape[1] * groups, len(W))[:: 1 if link is Convolution2D else -1]
    geometry = W.shape[2:], _pair(settings, 6, 13, 1), _pair(settings, 3, 9, 0)
    dilate = ((settings.integers(18) or [1]) * 2)[:2]
    return link(*channels, *geometry, initialW=W, dilate=dilate, groups=groups, **_bias(blobs))


def _inner_product(settings: Message, blobs: Blobs) -> Any:
    if settings.integer(5, 1) != 1 or settings.integer(6):
        raise NotImplementedError("it is transposed, or starts at another axis than 1")
    W = blobs[0].reshape(blobs[0].shape[-2:])
    return Linear(W.shape[1], len(W), initialW=W, **_bias(blobs))


def _pooling(settings: Message, blobs: Blobs) -> Any:
    if settings.integer(1) not in (0, 1):
        raise NotImplementedError("it pools stochastically")
    pool = F.average_pooling_2d if settings.integer(1) else F.max_pooling_2d
    if settings.integer(12):
        return partial(_pool_globally, pool)
    geometry = {"ksize": (2, 5, 0), "stride": (3, 7, 1), "pad": (4, 9, 0)}
    return partial(pool, **{key: _pair(settings, *fields) for key, fields in geometry.items()})


def _pool_globally(pool: Any, x: Variable) -> Variable:
    return pool(x, x.shape[2:])


def _local_response(settings: Message, blobs: Blobs) -> Any:
    if settings.integer(4):
        raise NotImplementedError("it normalizes within channels")
    n = settings.integer(1, 5)
    numbers = {
        "k": settings.real(5, 1),
        "alpha": settings.real(2, 1) / n,
        "beta": settings.real(3, 0.75),
    }
    return partial(F.local_response_normalization, n=n, **numbers)


def _batch_norm(settings: Message, blobs: Blobs) -> Any:
    # Caffe stores sums, and in a third blob how many batches they are worth.
    count = blobs[2].item() if len(blobs) > 2 else 1
    mean, var = (blob.ravel() / (count or float("inf")) for blob in blobs[:2])
    numbers = len(mean), settings.real(2, 0.999), settings.real(3, 1e-5)
    return BatchNormalization(
        *numbers, None, False, False, initial_avg_mean=mean, initial_avg_var=var
    )


def _scale(settings: Message, blobs: Blobs) -> Any:
    has_bias = bool(settings.integer(4))
    W, b = blobs[0] if len(blobs) > has_bias else None, blobs[-1] if has_bias else None
    link: Any = Scale(
        settings.integer(1, 1), getattr(W, "shape", None), has_bias, getattr(b, "shape", None)
    )
    if W is not None:
        link.W.array[...] = W
    if b is not None:
        link.bias.b.array[...] = b
    return link


def _combine(operation: int, weights: list[float], *xs: Variable) -> Variable:
    terms = [x * weight for x, weight in zip(xs, weights, strict=True)] if weights else xs
    combiners: list[Any] = [operator.mul, operator.add, F.maximum]
    return functools.reduce(combiners[operation], terms)


def _concat(axis: int, *xs: Variable) -> Variable:
    return F.concat(xs, axis)


def _slice(points: list[int], axis: int, x: Variable, count: int) -> Any:
    return F.split_axis(x, points or count, axis)


def _reshape(settings: Message, blobs: Blobs) -> Any:
    if settings.integer(2) or settings.integer(3, -1) != -1:
        raise NotImplementedError("it reshapes only some of the axes")
    return partial(_reshape_keeping_zeros, settings.message(1).integers(1))


def _reshape_keeping_zeros(shape: list[int], x: Variable) -> Variable:
    return F.reshape(x, [size or x.shape[axis] for axis, size in enumerate(shape)])


def _repeat(x: Variable, count: int) -> tuple[Variable, ...]:
    return (x,) * count


def _relu(settings: Message, blobs: Blobs) -> Any:
    slope = settings.real(1, 0)
    return partial(F.leaky_relu, slope=slope) if slope else F.relu


def _softmax_loss(settings: Message, blobs: Blobs) -> Any:
    if settings.integer(2, 1) != 1:
        raise NotImplementedError("its classes lie on another axis than 1")
    return F.softmax_cross_entropy


class LayerType(NamedTuple):
    """How to build a layer from its settings and weights, and where the two formats put it."""

    build: Callable[[Message, Blobs], Any]
    settings: int = 0
    old_type: int | None = None
    old_settings: int = 0
    counts_outputs: bool = False


LAYER_TYPES = {
    "BatchNorm": LayerType(_batch_norm, 139),
    "Concat": LayerType(lambda s, _: partial(_concat, s.integer(2, s.integer(1, 1))), 104, 3, 9),
    "Convolution": LayerType(_convolution, 106, 4, 10),
    "Deconvolution": LayerType(partial(_convolution, link=Deconvolution2D), 106, 39, 10),
    "Dropout": LayerType(lambda s, _: partial(F.dropout, ratio=s.real(1, 0.5)), 108, 6, 12),
    "Eltwise": LayerType(
        lambda s, _: partial(_combine, s.integer(1, 1), s.reals(2).tolist()), 110, 25, 24
    ),
    "InnerProduct": LayerType(_inner_product, 117, 14, 17),
    "LRN": LayerType(_local_response, 118, 15, 18),
    "Pooling": LayerType(_pooling, 121, 17, 19),
    "ReLU": LayerType(_relu, 123, 18, 30),
    "Reshape": LayerType(_reshape, 133),
    "Scale": LayerType(_scale, 142),
    "Sigmoid": LayerType(lambda *_: F.sigmoid, old_type=19),
    "Slice": LayerType(
        lambda s, _: partial(_slice, s.integers(2), s.integer(3, s.integer(1, 1))),
        126,
        33,
        31,
        True,
    ),
    "Softmax": LayerType(lambda s, _: partial(F.softmax, axis=s.integer(2, 1)), 125, 20, 39),
    "SoftmaxWithLoss": LayerType(_softmax_loss, 125, 21, 39),
    "Split": LayerType(lambda *_: _repeat, old_type=22, counts_outputs=True),
    "TanH": LayerType(lambda *_: F.tanh, old_type=23),
}
