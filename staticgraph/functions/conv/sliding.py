"""Windows that slide over an image: what convolution and pooling have in common."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Any, Self, TypeAlias, TypeVar

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import ShapeError
from staticgraph.functions.arguments import without_negative_zero
from staticgraph.ir import Array, Saves, Shape, Spec, Value, describe, ops
from staticgraph.ir.composite import Windowed
from staticgraph.ir.movement import Window
from staticgraph.ir.op import operation
from staticgraph.ir.sizes import is_symbolic, larger
from staticgraph.ir.traced_sizes import as_index
from staticgraph.support.arrays import array_module
from staticgraph.utils.conv import get_conv_outsize, get_deconv_outsize

__all__ = [
    "im2col",
]  # fmt: skip

Sizes: TypeAlias = int | Sequence[int]
"""One size for every spatial axis, or a size for each."""
Other = TypeVar("Other", bound="Sliding")


def per_axis(value: Any, rank: int, what: str, least: int = 1) -> Shape:
    """Return one integer for each of `rank` spatial axes."""
    is_one = isinstance(value, int) or not hasattr(value, "__len__")
    sizes = tuple(map(as_index, (value,) * rank if is_one else value))
    if len(sizes) != rank or min(sizes) < least:
        raise ShapeError(
            f"{what} is invalid.",
            cause=f"it is {value}, and the input has {rank} spatial axes.",
            fix=f"give one integer of at least {least}, or {rank} of them.",
        )
    return sizes


def as_images(x: VariableLike, name: str, rank: int | None = None) -> Variable:
    """Return `x`, checked to be (batch, channels, *spatial axes) and floating-point."""
    x = as_variable(x)
    if x.dtype.kind != "f" or (x.ndim < 3 if rank is None else x.ndim != rank + 2):
        raise ShapeError(
            f"{name} takes floats shaped (batch, channels, {rank or 'one or more'} spatial axes).",
            cause=f"it received {describe(x)}.",
            fix="add missing axes with F.reshape, and convert with array.astype(numpy.float32).",
        )
    return x


def with_rank(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Return the variant of an `_nd` function that insists on `rank` spatial axes."""
    name = function.__name__.replace("_nd", f"_{rank}d")

    @functools.wraps(function)
    def variant(x: VariableLike, *args: Any, **kwargs: Any) -> Any:
        return function(as_images(x, name, rank), *args, **kwargs)

    variant.__name__ = variant.__qualname__ = name
    return variant


def _pads(size: int, k: int, s: int, p: int, d: int, count: int) -> tuple[int, int]:
    """Return the padding before and after an axis that gives a window `count` places."""
    return p, larger(p, (count - 1) * s + (k - 1) * d + 1 - size - p)


def smallest_size(
    positions: Shape,
    ksize: Sizes,
    stride: Sizes | None,
    pad: Sizes,
    cover_all: bool,
    dilate: Sizes = 1,
) -> Shape:
    """Return the size of the smallest image in which a window takes so many places."""
    rank = len(positions)
    axes = zip(
        positions,
        per_axis(ksize, rank, "ksize"),
        per_axis(ksize if stride is None else stride, rank, "stride"),
        per_axis(pad, rank, "pad", least=0),
        per_axis(dilate, rank, "dilate"),
        strict=True,
    )
    return tuple([get_deconv_outsize(n, k, s, p, cover_all, d) for n, k, s, p, d in axes])


@operation
class Sliding(Windowed):
    """An operation on the windows of an image, whose spatial axes come last."""

    size: Shape  # Of the image, before padding.
    window: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]
    # Already counted in `pads`. It tells an export for other image sizes how to pad those.
    cover_all: bool = field(default=False, kw_only=True)
    sized = ("size", "window", "strides", "pads")

    def derived(self, setting: str) -> Any:
        if setting != "pads" or not self.cover_all:
            return None
        pads = []
        for n, k, s, d, (p, _) in zip(
            self.size, self.window, self.strides, self.dilations, self.pads, strict=True
        ):
            if is_symbolic(s):  # Such a window usually takes the whole image.
                return None
            pads.append(_pads(n, k, s, p, d, get_conv_outsize(n, k, s, p, True, d)))
        return tuple(pads)

    @classmethod
    def over(
        cls,
        size: Shape,
        ksize: Sizes,
        stride: Sizes | None,
        pad: Sizes,
        cover_all: bool = False,
        dilate: Sizes = 1,
        positions: Shape | None = None,
        **settings: Any,
    ) -> Self:
        """Slide over an image of `size`, to `positions` places if the caller knows how many."""
        rank = len(size)
        window, dilations = per_axis(ksize, rank, "ksize"), per_axis(dilate, rank, "dilate")
        strides = window if stride is None else per_axis(stride, rank, "stride")
        padding = per_axis(pad, rank, "pad", least=0)
        pads = []
        for axis, (n, k, s, p, d) in enumerate(
            zip(size, window, strides, padding, dilations, strict=True)
        ):
            fewest, most = (get_conv_outsize(n, k, s, p, cover, d) for cover in (False, True))
            count = positions[axis] if positions else most if cover_all else fewest
            if count < 1 or n < 1 or not fewest <= count <= most:
                raise ShapeError(
                    f"a window of {window} does not fit an image of size {size}"
                    + (f" in {positions} places." if positions else "."),
                    cause=f"with stride {s}, pad {p} and dilation {d}, "
                    f"axis {axis + 2} has room for {max(fewest, 0)}.",
                    fix="correct outsize, ksize or pad."
                    if positions
                    else "pad or enlarge the input.",
                )
            pads.append(_pads(n, k, s, p, d, count))
        return cls(
            size, window, strides, dilations, tuple(pads), cover_all=bool(cover_all), **settings
        )

    @classmethod
    def reaching(
        cls,
        positions: Shape,
        outsize: Sizes | None,
        ksize: Sizes,
        stride: Sizes | None,
        pad: Sizes,
        cover_all: bool = False,
        dilate: Sizes = 1,
        **settings: Any,
    ) -> Self:
        """Slide to `positions` places, over an image of `outsize` or else the smallest one."""
        rank = len(positions)
        if outsize is None or (isinstance(outsize, tuple | list) and None in outsize):
            smallest = smallest_size(positions, ksize, stride, pad, cover_all, dilate)
            pairs = zip(outsize or [None] * rank, smallest, strict=True)
            outsize = [least if given is None else given for given, least in pairs]
        size = per_axis(outsize, rank, "the output size")
        return cls.over(size, ksize, stride, pad, cover_all, dilate, positions, **settings)

    def sibling(self, other: type[Other]) -> Other:
        """Return another operation on the same windows."""
        settings = [getattr(self, name) for name in other.__match_args__]
        return other(*settings, cover_all=self.cover_all)

    @property
    def padded_size(self) -> Shape:
        return tuple([n + sum(pad) for n, pad in zip(self.size, self.pads, strict=True)])

    @property
    def positions(self) -> Shape:
        axes = zip(self.padded_size, self.window, self.strides, self.dilations, strict=True)
        return tuple([get_conv_outsize(n, k, s, 0, d=d) for n, k, s, d in axes])

    @property
    def tiles(self) -> bool:
        """Tell whether the windows lie side by side, with no overlap and no gap."""
        axes = zip(self.positions, self.window, self.strides, self.dilations, strict=True)
        return all([d == 1 and (count == 1 or k == s) for count, k, s, d in axes])

    @property
    def covers(self) -> bool:
        axes = zip(self.size, self.positions, self.window, self.strides, self.pads, strict=True)
        margins = [
            (k - s, k - 1 - pad, (count - 1) * s + k - pads[0] - size)
            for size, count, k, s, pads in axes
            for pad in pads
        ]
        is_dense = {*self.dilations} == {1}
        return is_dense and all([not is_symbolic(n) and n >= 0 for row in margins for n in row])

    @property
    def tap_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.window), 0))

    def windows(self, x: Value, fill: float = 0.0) -> Value:
        """(..., *size) -> (..., *positions, *window), without a copy of each window."""
        return ops.windows(ops.pad(x, self.pads, fill), self.window, self.strides, self.dilations)

    def taps(self) -> Iterator[tuple[Shape, tuple[Any, ...]]]:
        """Yield each place in a window, with the index of all that it meets in the padded image."""
        reads = [
            [slice(tap * d, tap * d + (count - 1) * s + 1, s) for tap in range(k)]
            for count, k, s, d in zip(
                self.positions, self.window, self.strides, self.dilations, strict=True
            )
        ]
        places = itertools.product(*map(range, self.window))
        return zip(places, itertools.product([...], *reads), strict=True)

    def padded_array(self, x: Array, fill: float = 0.0) -> Array:
        if self.padded_size == self.size:
            return x
        shape = x.shape[: -len(self.size)] + self.padded_size
        padded = array_module(x).full(shape, fill, x.dtype)
        padded[self.interior] = x
        return padded

    @property
    def interior(self) -> tuple[Any, ...]:
        axes = zip(self.size, self.pads, strict=True)
        return (..., *[slice(before, before + n) for n, (before, _) in axes])


@operation
class Unfold(Sliding):
    """The windows of the zero-padded image: (..., *size) -> (..., *positions, *window)."""

    saves = Saves.NOTHING

    def expand(self, x: Any) -> Value:
        return self.windows(x)

    def reference(self, x: Any) -> Array:
        return self.windows(x).copy()  # Without padding they are a view, and a kernel's are not.

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return self.sibling(Fold)(gy)


@operation
class Fold(Sliding):
    """The sum of windows, each laid at its place: (..., *positions, *window) -> (..., *size)."""

    saves = Saves.NOTHING

    def infer(self, windows: Any) -> Spec:
        return Spec(windows.shape[: -2 * len(self.size)] + self.size, windows.dtype)

    def expand(self, windows: Any) -> Value:
        padded = Spec(windows.shape[: -2 * len(self.size)] + self.padded_size, windows.dtype)
        windows = without_negative_zero(windows)
        total = Window(self.window, self.strides, self.dilations).vjp(0, windows, windows, padded)
        return ops.pad(total, [(-before, -after) for before, after in self.pads])

    def reference(self, windows: Any) -> Array:
        is_one_window = math.prod(self.positions) == 1 and max(self.dilations) == 1
        return self.expand(windows) if is_one_window else self.accumulate(windows)

    def accumulate(self, windows: Array) -> Array:
        """Compute the result in an array of its own."""
        shape = windows.shape[: -2 * len(self.size)] + self.padded_size
        total = array_module(windows).zeros(shape, windows.dtype)
        for tap, met in self.taps():
            total[met] += windows[(..., *tap)]
        return total[self.interior]

    def vjp(self, wrt: int, gy: Any, y: Any, windows: Any) -> Value:
        return self.sibling(Unfold)(gy)


def im2col(
    x: VariableLike,
    ksize: Sizes,
    stride: Sizes = 1,
    pad: Sizes = 0,
    cover_all: bool = False,
    dilate: Sizes = 1,
) -> Variable:
    """Return every window of the images as channels: (n, c * kh * kw, out_h, out_w)."""
    x = as_images(x, "im2col", 2)
    unfold = Unfold.over(x.shape[2:], ksize, stride, pad, cover_all, dilate)
    channels = x.shape[1] * math.prod(unfold.window)
    columns = ops.transpose(unfold(x), (0, 1, 4, 5, 2, 3))
    return ops.reshape(columns, (len(x), channels, *unfold.positions))
