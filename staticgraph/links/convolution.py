"""Convolution and deconvolution layers."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any, Never, Self

from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike, as_array
from staticgraph.functions.conv import convolution
from staticgraph.functions.conv.sliding import Sizes, as_images, per_axis
from staticgraph.initializers import as_initializer
from staticgraph.ir import Shape
from staticgraph.support.spellings import refuse_keywords

__all__ = [
    "Convolution1D", "Convolution2D", "Convolution3D", "ConvolutionND", "Deconvolution1D",
    "Deconvolution2D", "Deconvolution3D", "DeconvolutionND", "DilatedConvolution2D",
]  # fmt: skip


class _Filters(Link):
    """Weights `W`, sized on first use if `in_channels` is None, and an optional bias `b`."""

    # For links that Chainer pickled, some kinds of which lack these.
    in_channels: int | None = None
    cover_all, groups = False, 1

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: Any,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        cover_all: bool = False,
        dilate: Sizes = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        if ksize is None:  # Only two sizes were given.
            in_channels, out_channels, ksize = None, in_channels, out_channels
        self.in_channels, self.out_channels, self.ksize = in_channels, out_channels, ksize
        self.stride = per_axis(stride, ndim, "stride")
        self.pad = per_axis(pad, ndim, "pad", least=0)
        self.dilate = per_axis(dilate, ndim, "dilate")
        self.groups, self.cover_all = int(groups), cover_all
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW))
            bias = as_initializer(0 if initial_bias is None else initial_bias)
            self.b = None if nobias else Parameter(bias)
        if self.in_channels is not None:
            self._initialize_params(self.in_channels)
        if self.b is not None:
            self.b.initialize(self.out_channels)

    def _initialize_params(self, in_channels: int) -> None:
        if self.groups < 1 or in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{self.groups} groups must divide both the {in_channels} input channels "
                f"and the {self.out_channels} output channels"
            )
        window = per_axis(self.ksize, len(self.stride), "ksize")
        self.W.initialize(self._channel_axes(in_channels) + window)

    def _channel_axes(self, in_channels: int) -> Shape:
        return self.out_channels, in_channels // self.groups

    def _accept(self, x: VariableLike) -> Variable:
        x = as_images(x, type(self).__name__, len(self.stride))
        if not self.W.is_initialized:
            self._initialize_params(x.shape[1])
        return x

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        for name in ("in_channels", "out_channels", "ksize", "stride", "pad"):
            yield name, getattr(self, name)
        yield from [("nobias", self.b is None), ("dilate", self.dilate), ("groups", self.groups)]


class ConvolutionND(_Filters):
    """A convolution over `ndim` spatial axes. `W` is (out, in / groups, *ksize).

    Args:
        ndim: The number of spatial axes.
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.
        cover_all: Whether to pad the end further, so that no pixel is left out.
        dilate: The step between a window's taps, in the same form.
        groups: The number of equal groups of channels, each with filters of its own.

    Shapes:
        (batch, in_channels, *sizes) to (batch, out_channels, *new), where each new size is `(size +
        2 * pad - dilate * (ksize - 1) - 1) // stride + 1`.

    >>> L.ConvolutionND(2, 3, 5, 3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 5, 6, 6)
    """

    @classmethod
    def from_params(
        cls,
        W: VariableLike,
        b: VariableLike | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        nobias: bool = False,
        **settings: Any,
    ) -> Self:
        """Return a layer that starts from copies of the given weights."""
        out_channels, per_group, *ksize = W.shape
        sizes = per_group * settings.get("groups", 1), out_channels, tuple(ksize)
        settings |= {"nobias": nobias, "initialW": as_array(W), "initial_bias": as_array(b)}
        if "ndim" in inspect.signature(cls).parameters:
            return cls(len(ksize), *sizes, stride, pad, **settings)
        return cls(*sizes, stride, pad, **settings)  # type: ignore[arg-type]

    def forward(self, x: VariableLike) -> Variable:
        settings = self.stride, self.pad, self.cover_all, self.dilate, self.groups
        return convolution.convolution_nd(self._accept(x), self.W, self.b, *settings)


class DeconvolutionND(_Filters):
    """A transposed convolution over `ndim` spatial axes. `W` is (in, out / groups, *ksize).

    Args:
        ndim: The number of spatial axes.
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The pixels to cut off each side, in the same form.
        nobias: Whether to leave out the bias `b`.
        outsize: The result's spatial sizes, where the stride allows several. By default the
            smallest.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.
        dilate: The step between a window's taps, in the same form.
        groups: The number of equal groups of channels, each with filters of its own.

    Shapes:
        (batch, in_channels, *sizes) to (batch, out_channels, *new), where each new size is `(size -
        1) * stride + dilate * (ksize - 1) + 1 - 2 * pad`.

    >>> L.DeconvolutionND(2, 3, 5, 3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 5, 10, 10)
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int | None,
        out_channels: Any,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        nobias: bool = False,
        outsize: Sizes | None = None,
        initialW: Any = None,
        initial_bias: Any = None,
        dilate: Sizes = 1,
        groups: int = 1,
    ) -> None:
        settings = stride, pad, nobias, initialW, initial_bias, False, dilate, groups
        super().__init__(ndim, in_channels, out_channels, ksize, *settings)
        self.outsize = outsize

    def _channel_axes(self, in_channels: int) -> Shape:
        return in_channels, self.out_channels // self.groups

    def forward(self, x: VariableLike) -> Variable:
        settings = self.stride, self.pad, self.outsize, self.dilate, self.groups
        return convolution.deconvolution_nd(self._accept(x), self.W, self.b, *settings)


def _with_rank(base: Any, ndim: int) -> Any:
    """Return a subclass whose constructor is that of `base` without `ndim`."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, ndim, *args, **kwargs)

    signature = inspect.signature(base.__init__)
    first, _, *rest = signature.parameters.values()
    __init__.__signature__ = signature.replace(parameters=[first, *rest])  # type: ignore[attr-defined]
    text = re.sub(r" +ndim: .*\n", "", base.__doc__.partition(">>>")[0])
    name, indent = base.__name__.replace("ND", f"{ndim}D"), text.rpartition("\n")[2]
    doc = (
        f"{text.replace('`ndim`', str(ndim))}"
        f">>> L.{name}(3, 5, ksize=3, pad=1)(np.ones({(2, 3, *[8] * ndim)}, np.float32)).shape\n"
        f"{indent}{(2, 5, *[8] * ndim)}"
    )
    members = {"__init__": __init__, "__doc__": doc, "__module__": __name__}
    return type(name, (base,), members)


Convolution1D = _with_rank(ConvolutionND, 1)
Convolution3D = _with_rank(ConvolutionND, 3)
Deconvolution1D = _with_rank(DeconvolutionND, 1)
Deconvolution2D = _with_rank(DeconvolutionND, 2)
Deconvolution3D = _with_rank(DeconvolutionND, 3)


class Convolution2D(ConvolutionND):
    """A convolution over images. `Convolution2D(out_channels, ksize)` infers the input's.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.
        dilate: The step between a window's taps, in the same form.
        groups: The number of equal groups of channels, each with filters of its own.

    Shapes:
        (batch, in_channels, *sizes) to (batch, out_channels, *new), where each new size is `(size +
        2 * pad - dilate * (ksize - 1) - 1) // stride + 1`. `W` is (out_channels, in_channels /
        groups, *ksize).

    >>> L.Convolution2D(3, 16, ksize=3, stride=2, pad=1)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 16, 4, 4)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Sizes = 1,
        groups: int = 1,
        **unknown: Never,
    ) -> None:
        if unknown:
            refuse_keywords("Convolution2D", unknown)
        settings = stride, pad, nobias, initialW, initial_bias, False, dilate, groups
        super().__init__(2, in_channels, out_channels, ksize, *settings)


class DilatedConvolution2D(Convolution2D):
    """A convolution whose taps lie `dilate` pixels apart.

    Args:
        in_channels: The channels of the input, or None to take them from the first call.
        out_channels: The channels of the result.
        ksize: The window: a number, or one for each spatial axis.
        stride: The step between windows, in the same form.
        pad: The zeros on each side, in the same form.
        dilate: The step between a window's taps, in the same form.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, in_channels, *sizes) to (batch, out_channels, *new), where each new size is `(size +
        2 * pad - dilate * (ksize - 1) - 1) // stride + 1`.

    >>> L.DilatedConvolution2D(3, 16, ksize=3, dilate=2)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 16, 4, 4)
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Sizes | None = None,
        stride: Sizes = 1,
        pad: Sizes = 0,
        dilate: Sizes = 1,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        settings = stride, pad, nobias, initialW, initial_bias
        super().__init__(in_channels, out_channels, ksize, *settings, dilate=dilate)
