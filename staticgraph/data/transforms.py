"""The usual changes to an image of (channels, height, width), for `ImageFolder` and the like.

The random ones draw from `numpy.random`, which a snapshot saves and each worker seeds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from staticgraph.errors import explained
from staticgraph.support.arrays import Array
from staticgraph.support.extras import require

__all__ = [
    "CenterCrop", "Normalize", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop", "Resize",
]  # fmt: skip

Size = int | tuple[int, int]


def _pair(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, Sequence) else (size, size)
    if min(height, width) < 1:
        raise ValueError(f"an image's size must be positive, and is {size}")
    return height, width


def _sides(image: Array) -> tuple[int, int]:
    if getattr(image, "ndim", None) != 3:
        cause = f"it received a {type(image).__name__} of shape {getattr(image, 'shape', None)}."
        fix = "apply it to the image alone, as ImageFolder does."
        raise ValueError(explained("a transform takes (channels, height, width).", cause, fix))
    return image.shape[1:]


def _resized(image: Array, height: int, width: int) -> Array:
    """Interpolate linearly, averaging over the pixels that shrink into one."""
    pillow = require("PIL.Image", "images")
    planes = [pillow.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in image]
    result = np.stack([x.resize((width, height), pillow.Resampling.BILINEAR) for x in planes])
    return (result if image.dtype.kind == "f" else result.round()).astype(image.dtype)


def _room(image: Array, size: Size) -> tuple[int, int, int, int]:
    """Return a crop's height and width, and by how much the image exceeds them."""
    (height, width), (full_height, full_width) = _pair(size), _sides(image)
    if height > full_height or width > full_width:
        cause, fix = f"the image is {full_height} by {full_width}.", "put a Resize before it."
        raise ValueError(explained(f"cannot crop {height} by {width} pixels.", cause, fix))
    return height, width, full_height - height, full_width - width


@dataclass
class Resize:
    """Scales to `(height, width)`, or keeps the proportions and gives the shorter side `size`."""

    size: Size

    def __call__(self, image: Array) -> Array:
        sides, size = _sides(image), _pair(self.size)
        if isinstance(self.size, Sequence):
            return _resized(image, *size)
        return _resized(image, *[side * size[0] // min(sides) for side in sides])


@dataclass
class CenterCrop:
    """Cuts out the middle `size` pixels: a side, or `(height, width)`."""

    size: Size

    def __call__(self, image: Array) -> Array:
        height, width, *spare = _room(image, self.size)
        top, left = (round(n / 2) for n in spare)
        return image[:, top : top + height, left : left + width]


@dataclass
class RandomCrop:
    """Cuts out `size` pixels anywhere, after adding `pad` zeros on every side."""

    size: Size
    pad: int = 0

    def __call__(self, image: Array) -> Array:
        _sides(image)
        image = np.pad(image, [(0, 0), (self.pad, self.pad), (self.pad, self.pad)])
        height, width, *spare = _room(image, self.size)
        top, left = (np.random.randint(n + 1) for n in spare)
        return image[:, top : top + height, left : left + width]


@dataclass
class RandomResizedCrop:
    """Cuts out a share of the area within `scale`, and resizes it to `size`.

    Its width over its height lies within `ratio`.
    """

    size: Size
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __call__(self, image: Array) -> Array:
        height, width = _sides(image)
        for _ in range(10):
            area = height * width * np.random.uniform(*self.scale)
            ratio = math.exp(np.random.uniform(*np.log(self.ratio)))
            box = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < box[0] <= height and 0 < box[1] <= width:
                return _resized(RandomCrop(box)(image), *_pair(self.size))
        ratio = min(max(width / height, self.ratio[0]), self.ratio[1])
        box = min(height, math.ceil(width / ratio)), min(width, math.ceil(height * ratio))
        return _resized(CenterCrop(box)(image), *_pair(self.size))


@dataclass
class RandomHorizontalFlip:
    """Mirrors left and right, with this probability."""

    probability: float = 0.5

    def __call__(self, image: Array) -> Array:
        _sides(image)
        return image[:, :, ::-1] if np.random.rand() < self.probability else image


@dataclass
class Normalize:
    """Gives `(image - mean) / std`. The defaults are ImageNet's, for RGB values from 0 to 1."""

    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __call__(self, image: Array) -> Array:
        _sides(image)
        dtype = image.dtype if image.dtype.kind == "f" else np.float32
        mean, std = (np.asarray(x, dtype).reshape(-1, 1, 1) for x in (self.mean, self.std))
        return (image.astype(dtype, copy=False) - mean) / std
