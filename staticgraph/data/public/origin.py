"""What the public datasets share: where their files come from, and their cached arrays."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.data.combining import TupleDataset
from staticgraph.errors import explained
from staticgraph.serializers.npz import save_npz
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.downloads import download, get_dataset_directory, md5_of
from staticgraph.support.files import PathLike


@dataclass
class Source:
    """A dataset's folder in Chainer's cache, its mirrors, and the MD5 of each of its files."""

    name: str
    mirrors: Sequence[str]
    files: Mapping[str, str]


class Origin:
    """A dataset's files: those in `folder`, or else the cache's, downloaded when missing."""

    def __init__(self, source: Source, folder: PathLike | None) -> None:
        self._source = source
        self.is_cache = folder is None
        if folder is None:
            folder = get_dataset_directory(f"pfnet/chainer/{source.name}")
        self.folder = os.fspath(folder)

    def file(self, name: str, *other_names: str) -> str:
        """Return the path of one of the source's files, which may also go by `other_names`."""
        path, md5 = os.path.join(self.folder, name), self._source.files[name]
        for candidate in (os.path.join(self.folder, n) for n in (name, *other_names)):
            if os.path.isfile(candidate):
                if self.is_cache and candidate == path and md5_of(path) != md5:
                    warnings.warn(f"{path} is not the published file; using it", stacklevel=2)
                return candidate
        if not self.is_cache:
            raise FileNotFoundError(f"{self.folder} has no {' or '.join((name, *other_names))}")
        download([mirror + name for mirror in self._source.mirrors], path, md5)
        return path

    def arrays(
        self, name: str, keys: str, read: Callable[[], dict[str, Array]]
    ) -> dict[str, Array]:
        """Return the arrays that the cache keeps as `name`, reading them the first time.

        In a user's folder the published files come first, since `name` may be anything there.
        A key such as "x|words" is Chainer's, and then the one that release 0.1 wrote.
        """
        path = os.path.join(self.folder, name)
        if self.is_cache and os.path.exists(path):
            return _cached(path, keys.split())
        try:
            arrays = read()
        except FileNotFoundError:
            if not os.path.exists(path):
                raise
            return _cached(path, keys.split())  # The folder may be a copy of the cache.
        if self.is_cache:
            with contextlib.suppress(OSError):  # A cache may be read-only, or full.
                save_npz(path, arrays)
        return arrays


def _cached(path: str, keys: Sequence[str]) -> dict[str, Array]:
    with open(path, "rb") as file:
        try:
            with np.load(file) as cached:
                names = [key.split("|") for key in keys]
                arrays = {x[0]: cached[next(filter(cached.__contains__, x), x[0])] for x in names}
            if any(array.dtype.kind not in "iu" for array in arrays.values()):
                raise ValueError("its arrays do not hold integers")
        except MemoryError:
            raise
        except Exception as error:
            summary = f"{path} is damaged, or is not this dataset."
            fix = "move it away, to have the published files read."
            raise ValueError(explained(summary, f"{error}.", fix)) from error
    return arrays


def image_dataset(
    pixels: Array, labels: Array, withlabel: bool, scale: float, dtype: Any, label_dtype: Any
) -> Any:
    """Return bytes as numbers from 0 to `scale`, alone or with their labels."""
    images = pixels.astype(get_dtype(dtype), order="C")
    images *= scale / 255
    return TupleDataset(images, labels.astype(label_dtype)) if withlabel else images
