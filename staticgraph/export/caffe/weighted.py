"""The links that Caffe's layers with weights become."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.export.caffe.settings import fork_settings, pair
from staticgraph.ir import Array
from staticgraph.links.convolution import Convolution2D
from staticgraph.links.dense import Linear
from staticgraph.links.elementwise import Bias, PReLU, Scale
from staticgraph.links.normalization import BatchNormalization
from staticgraph.support.configuration import config, using_config

Blobs = list[Array]


def _require_count(blobs: Blobs, *counts: int) -> None:
    if len(blobs) not in counts:
        raise ValueError(f"it has {len(blobs)} arrays, not {' or '.join(map(str, counts))}")


def _bias(settings: Any, blobs: Blobs) -> dict[str, Any]:
    _require_count(blobs, *[1 + settings.bias_term] if settings.HasField("bias_term") else (1, 2))
    return {"initial_bias": blobs[1].ravel()} if len(blobs) > 1 else {"nobias": True}


def _require_outputs(settings: Any, count: int) -> None:
    if settings.num_output not in (0, count):
        raise ValueError(f"its weights have {count} outputs, not {settings.num_output}")


def convolution(layer: Any, blobs: Blobs, link: Any = Convolution2D) -> Link:
    settings = layer.convolution_param
    bias, W = _bias(settings, blobs), blobs[0]
    if W.ndim != 4 or settings.axis != 1:
        raise NotImplementedError("it does not have channels and then two spatial axes")
    channels = (W.shape[1] * settings.group, len(W))[:: 1 if link is Convolution2D else -1]
    _require_outputs(settings, channels[1])
    if (ksize := pair(settings, "kernel", list(settings.kernel_size) or W.shape[2:])) != W.shape[
        2:
    ]:
        raise ValueError(f"its weights have a kernel of {W.shape[2:]}, not {ksize}")
    stride = pair(settings, "stride", list(settings.stride) or [1])
    pad = pair(settings, "pad", list(settings.pad) or [0])
    options = {"dilate": ((list(settings.dilation) or [1]) * 2)[:2], "groups": settings.group}
    return link(*channels, ksize, stride, pad, initialW=W, **options, **bias)


class _InnerProduct(Linear):
    axis = 1

    def forward(self, x: Any) -> Variable:
        return super().forward(x, n_batch_axes=self.axis % x.ndim)


def inner_product(layer: Any, blobs: Blobs) -> Link:
    settings = layer.inner_product_param
    bias, W = _bias(settings, blobs), blobs[0].reshape(blobs[0].shape[-2:])
    W = W.T if settings.transpose else W
    _require_outputs(settings, len(W))
    if settings.axis == 1:
        return Linear(W.shape[1], len(W), initialW=W, **bias)
    link = _InnerProduct(W.shape[1], len(W), initialW=W, **bias)
    link.axis = settings.axis
    return link


class _BatchNorm(BatchNormalization):
    """Batch normalization whose file may choose the statistics, whatever `config.train` is."""

    uses_batch: bool | None = None

    def forward(self, x: VariableLike, *, finetune: bool = False) -> Variable:
        with using_config("train", config.train if self.uses_batch is None else self.uses_batch):
            return super().forward(x, finetune=finetune)


def batch_norm(layer: Any, blobs: Blobs) -> Link:
    settings, blobs = layer.batch_norm_param, [blob.ravel() for blob in blobs]
    _require_count(blobs, *[5] if settings.scale_bias else (2, 3, 5))
    gamma, beta, eps = None, None, settings.eps
    if len(blobs) == 5:  # NVIDIA's Caffe stores means. Its first order ends with a single number.
        is_first_order = blobs[4].size < blobs[2].size
        mean, var, gamma, beta = [
            blobs[i] for i in ((2, 3, 0, 1) if is_first_order else (0, 1, 3, 4))
        ]
        eps = max(eps, 1e-5)
    else:  # Caffe stores sums, and in a third blob how many batches they are worth.
        count = blobs[2].item() if len(blobs) > 2 else 1
        mean, var = (blob / (count or float("inf")) for blob in blobs[:2])
    uses = gamma is not None, beta is not None
    link = _BatchNorm(
        len(mean), settings.moving_average_fraction, eps, None, *uses, gamma, beta, None, mean, var
    )
    if settings.use_global_stats:
        link.uses_batch = False
    elif settings.HasField("use_global_stats") and layer.phase == layer.TEST and gamma is None:
        link.uses_batch = True  # In a snapshot of training, "false" only says that it was training.
    return link


def scale(layer: Any, blobs: Blobs) -> Link:
    settings, own = layer.scale_param, int(len(layer.bottom) == 1)
    has_settings = layer.HasField("scale_param")
    _require_count(blobs, *[own + settings.bias_term] if has_settings else (own, own + 1))
    W, b = blobs[0] if own else None, blobs[own] if len(blobs) > own else None
    shapes = getattr(W, "shape", None), getattr(b, "shape", None)
    link: Any = Scale(settings.axis, shapes[0], b is not None, shapes[1])
    if W is not None:
        link.W.array[...] = W
    if b is not None:
        link.bias.b.array[...] = b
    return link


def bias(layer: Any, blobs: Blobs) -> Link:
    _require_count(blobs, int(len(layer.bottom) == 1))
    link = Bias(layer.bias_param.axis, blobs[0].shape if blobs else None)
    if blobs:
        link.b.array[...] = blobs[0]
    return link


def _for_each_channel(blobs: Blobs) -> Array:
    """Return a number for each channel, or one for all."""
    _require_count(blobs, 1)
    return blobs[0].reshape(() if blobs[0].size == 1 else -1)


def prelu(layer: Any, blobs: Blobs) -> Link:
    slopes = _for_each_channel(blobs)
    return PReLU(slopes.shape, slopes)


class Normalize(Link):
    """Divides by the L2 norm of each position's channels, or of each sample, and then scales."""

    def __init__(self, layer: Any, blobs: Blobs) -> None:
        super().__init__()
        if not blobs:
            raise NotImplementedError("it has no scale, so it is not the layer of SSD's Caffe")
        settings, W = fork_settings(layer, "norm_param"), _for_each_channel(blobs)
        self.across_spatial, self.eps = settings.across_spatial, settings.eps
        with self.init_scope():
            self.W = Parameter(W, W.shape)

    def forward(self, x: Variable) -> Variable:
        axes = tuple(range(1, x.ndim)) if self.across_spatial else 1
        return F.scale(x / F.sqrt(F.sum(x * x, axes, keepdims=True) + self.eps), self.W)
