"""Images read on demand, as arrays of channels, height and width."""

from __future__ import annotations

import functools
import io
import os
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.data.base import DatasetMixin
from staticgraph.data.combining import ConcatenatedDataset
from staticgraph.data.readers.files import SharedFile, numbered_lines
from staticgraph.errors import explained
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike

__all__ = [
    "ImageDataset", "LabeledImageDataset", "LabeledZippedImageDataset", "MultiZippedImageDataset",
    "ZippedImageDataset",
]  # fmt: skip


def _read_image(source: Any, dtype: Any) -> Array:
    with require("PIL.Image", "images").open(source) as image:
        pixels = np.array(image, dtype)
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def _read_pairs(path: PathLike) -> list[tuple[str, int]]:
    pairs = []
    for number, line in numbered_lines(path):
        try:
            name, label = line.rsplit(None, 1)
            pairs.append((name, int(label)))
        except ValueError:
            raise ValueError(
                explained(
                    f"line {number} of {os.fspath(path)} is not a path and a label.",
                    cause=f"it reads {line!r}.",
                    fix="end each line with a space or a tab and then a whole number.",
                )
            ) from None
    return pairs


class ImageDataset(DatasetMixin):
    """Images under `root`. `paths` is a list of them, or a file with one on each line."""

    def __init__(self, paths: Any, root: PathLike = ".", dtype: Any = None) -> None:
        require("PIL.Image", "images")
        if isinstance(paths, str | os.PathLike):
            paths = [line for _, line in numbered_lines(paths)]
        self._paths, self._root, self._dtype = paths, root, get_dtype(dtype)

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> Array:
        return _read_image(os.path.join(self._root, self._paths[i]), self._dtype)


class LabeledImageDataset(DatasetMixin):
    """Images with labels. `pairs` is a list, or a file with a path and a label on each line."""

    def __init__(
        self, pairs: Any, root: PathLike = ".", dtype: Any = None, label_dtype: Any = np.int32
    ) -> None:
        require("PIL.Image", "images")
        self._pairs = _read_pairs(pairs) if isinstance(pairs, str | os.PathLike) else pairs
        self._root, self._dtype, self._label_dtype = root, get_dtype(dtype), label_dtype

    def __len__(self) -> int:
        return len(self._pairs)

    def get_example(self, i: int) -> tuple[Array, Array]:
        name, label = self._pairs[i]
        return self._image(name), np.array(label, self._label_dtype)

    def _image(self, name: str) -> Array:
        return _read_image(os.path.join(self._root, name), self._dtype)


class ZippedImageDataset(DatasetMixin):
    """Every file in a zip archive, by position or by name."""

    def __init__(self, zipfilename: PathLike, dtype: Any = None) -> None:
        self._archive = SharedFile(functools.partial(zipfile.ZipFile, os.path.abspath(zipfilename)))
        self._dtype = get_dtype(dtype)
        with self._archive.turn() as archive:
            self._paths = [name for name in archive.namelist() if not name.endswith("/")]

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int | str) -> Array:
        with self._archive.turn() as archive:
            contents = archive.read(i if isinstance(i, str) else self._paths[i])
        return _read_image(io.BytesIO(contents), self._dtype)


class MultiZippedImageDataset(ConcatenatedDataset):
    """The images of several zip archives in turn."""

    def __init__(self, zipfilenames: Sequence[PathLike], dtype: Any = None) -> None:
        super().__init__(*[ZippedImageDataset(name, dtype) for name in zipfilenames])


class LabeledZippedImageDataset(LabeledImageDataset):
    """Images in a zip archive, which a file lists with their labels."""

    def __init__(
        self,
        zipfilename: PathLike,
        labelfilename: PathLike,
        dtype: Any = None,
        label_dtype: Any = np.int32,
    ) -> None:
        super().__init__(labelfilename, dtype=dtype, label_dtype=label_dtype)
        self._images = ZippedImageDataset(zipfilename, dtype)

    def _image(self, name: str) -> Array:
        return self._images.get_example(name)
