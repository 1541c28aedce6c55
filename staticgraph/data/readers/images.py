"""Images read on demand, as arrays of channels, height and width."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.data.base import DatasetMixin, by_position
from staticgraph.data.combining import ConcatenatedDataset
from staticgraph.data.readers.lists import read_pairs, read_paths
from staticgraph.data.readers.stores import Archive, Folder
from staticgraph.errors import explained
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike

__all__ = [
    "ImageDataset", "LabeledImageDataset", "LabeledZippedImageDataset", "MultiZippedImageDataset",
    "ZippedImageDataset",
]  # fmt: skip

_PLAIN_MODES = "L", "LA", "RGB", "RGBA", "I", "F"


def _as_it_looks(image: Any) -> Any:
    require("PIL.ImageOps", "images").exif_transpose(image, in_place=True)
    if image.mode.partition(";")[0] in _PLAIN_MODES:
        return image
    if image.mode == "1":
        return image.convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


class _Images:
    """Decodes the files of a folder or an archive."""

    def __init__(self, store: Folder | Archive, dtype: Any, as_stored: bool) -> None:
        require("PIL.Image", "images")
        self._store, self._dtype, self._as_stored = store, get_dtype(dtype), as_stored

    def _decoded(self, name: Any) -> Array:
        with self._store.open(name) as file:
            try:
                with require("PIL.Image", "images").open(file) as image:
                    return np.asarray(image if self._as_stored else _as_it_looks(image))
            except MemoryError:
                raise
            except Exception as error:  # Each format's decoder raises its own kinds.
                cause = f"{str(error).partition(' <')[0].rstrip('.')}."
                fix = "save it again as a PNG or a JPEG, or leave it out."
                raise OSError(explained(self._cannot_read(name), cause, fix)) from error

    def read(self, name: Any) -> Array:
        pixels = self._decoded(name)
        if not np.can_cast(pixels.dtype, self._dtype) and self._dtype.kind in "iuf":
            limits = np.finfo(self._dtype) if self._dtype.kind == "f" else np.iinfo(self._dtype)
            finite = pixels[np.isfinite(pixels)]
            low, high = finite.min(initial=0).item(), finite.max(initial=0).item()
            if low < float(limits.min) or high > float(limits.max):
                cause = f"its values go from {low} to {high}, which {self._dtype} cannot hold."
                raise ValueError(explained(self._cannot_read(name), cause, "give a wider dtype."))
        pixels = pixels.astype(self._dtype)
        return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)

    def _cannot_read(self, name: Any) -> str:
        return f"cannot read the image {name} in {self._store.name}."


class RgbImages(_Images):
    """Gives three channels from 0 to 1, whatever the file's mode. Transparency is dropped."""

    def __init__(self, store: Folder | Archive) -> None:
        super().__init__(store, None, as_stored=False)

    def read(self, name: Any) -> Array:
        pixels = self._decoded(name)
        # Pillow gives 16 bits as uint16 or as int32.
        white = 1 if pixels.dtype.kind == "f" else 255 if pixels.dtype == np.uint8 else 65535
        planes = np.atleast_3d(pixels).transpose(2, 0, 1)
        return (planes[:3] if len(planes) > 2 else planes[[0, 0, 0]]).astype(np.float32) / white


class ImageDataset(DatasetMixin):
    """Images under `root`. `paths` is a list of them, or a file with one on each line.

    An image is read as it looks: upright, and as grey or RGB with its alpha channel if it has one.
    `as_stored` gives the file's own numbers instead, such as the palette indices of a label mask.
    """

    def __init__(
        self, paths: Any, root: PathLike = ".", dtype: Any = None, *, as_stored: bool = False
    ) -> None:
        self._images = _Images(Folder(root), dtype, as_stored)
        is_file = isinstance(paths, str | os.PathLike)
        self._paths = read_paths(paths) if is_file else by_position(paths)

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> Array:
        return self._images.read(self._paths[i])


class LabeledImageDataset(DatasetMixin):
    """Images with labels. `pairs` is a list, or a file with a path and a label on each line."""

    def __init__(
        self,
        pairs: Any,
        root: PathLike = ".",
        dtype: Any = None,
        label_dtype: Any = np.int32,
        *,
        as_stored: bool = False,
    ) -> None:
        self._images, self._label_dtype = _Images(Folder(root), dtype, as_stored), label_dtype
        is_file = isinstance(pairs, str | os.PathLike)
        self._pairs = read_pairs(pairs) if is_file else by_position(pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def get_example(self, i: int) -> tuple[Array, Array]:
        name, label = self._pairs[i]
        return self._images.read(name), np.array(label, self._label_dtype)


class ZippedImageDataset(DatasetMixin):
    """The images in a zip archive, by position or by name."""

    def __init__(
        self, zipfilename: PathLike, dtype: Any = None, *, as_stored: bool = False
    ) -> None:
        archive = Archive(zipfilename)
        self._images, self._paths = _Images(archive, dtype, as_stored), archive.images

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int | str) -> Array:
        return self._images.read(i if isinstance(i, str) else self._paths[i])


class MultiZippedImageDataset(ConcatenatedDataset):
    """The images of several zip archives in turn."""

    def __init__(
        self, zipfilenames: Sequence[PathLike], dtype: Any = None, *, as_stored: bool = False
    ) -> None:
        parts = [ZippedImageDataset(name, dtype, as_stored=as_stored) for name in zipfilenames]
        super().__init__(*parts)


class LabeledZippedImageDataset(LabeledImageDataset):
    """Images in a zip archive, which a file lists with their labels."""

    def __init__(
        self,
        zipfilename: PathLike,
        labelfilename: PathLike,
        dtype: Any = None,
        label_dtype: Any = np.int32,
        *,
        as_stored: bool = False,
    ) -> None:
        super().__init__(labelfilename, label_dtype=label_dtype)
        self._images = _Images(Archive(zipfilename), dtype, as_stored)
