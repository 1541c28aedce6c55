"""MNIST and the datasets in its format."""

from __future__ import annotations

import functools
import gzip
import math
import pathlib
import zlib
from typing import Any

import numpy as np

from staticgraph.data.public.origin import Origin, Source, image_dataset
from staticgraph.support.arrays import Array
from staticgraph.support.files import PathLike

__all__ = [
    "get_fashion_mnist", "get_fashion_mnist_labels", "get_kuzushiji_mnist",
    "get_kuzushiji_mnist_labels", "get_mnist",
]  # fmt: skip

_SHAPES = {1: (784,), 2: (28, 28), 3: (1, 28, 28)}


def _source(name: str, mirrors: list[str], *checksums: str) -> Source:
    kinds = "images-idx3", "labels-idx1"
    files = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds]
    return Source(name, mirrors, dict(zip(files, checksums, strict=True)))


MNIST = _source(
    "mnist",
    [
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ],
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
FASHION = _source(
    "fashion-mnist",
    [
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    ],
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
KUZUSHIJI = _source(
    "kuzushiji_mnist",
    [f"{scheme}://codh.rois.ac.jp/kmnist/dataset/kmnist/" for scheme in ("https", "http")],
    "bdb82020997e1d708af4cf47b453dcf7",
    "e144d726b3acfaa3e44228e80efcd344",
    "5c965bf0a639b31b8f53240b1b52f4d7",
    "7320c461ea6c1c855c0b718fb2a4b134",
)


def _read_idx(origin: Origin, stem: str, ndim: int) -> Array:
    name = f"{stem}-idx{ndim}-ubyte"
    path = origin.file(f"{name}.gz", name, f"{stem}.idx{ndim}-ubyte")
    data = pathlib.Path(path).read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    start = 4 + 4 * ndim
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, ndim]) or len(data) != start + math.prod(shape):
        raise ValueError(f"{path} is truncated, or is not an IDX file of bytes with {ndim} axes")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_part(origin: Origin, part: str) -> dict[str, Array]:
    images, labels = _read_idx(origin, f"{part}-images", 3), _read_idx(origin, f"{part}-labels", 1)
    if images.shape != (len(labels), 28, 28):
        raise ValueError(
            f"{origin.folder} has {part} images of shape {images.shape} for {len(labels)} labels; "
            "each label needs one image of 28 by 28"
        )
    return {"x": images.reshape(-1, 784), "y": labels}


def _getter(name: str, source: Source, contents: str) -> Any:
    def get(
        withlabel: bool = True,
        ndim: int = 1,
        scale: float = 1.0,
        dtype: Any = None,
        label_dtype: Any = np.int32,
        rgb_format: bool = False,
        *,
        folder: PathLike | None = None,
    ) -> tuple[Any, ...]:
        if ndim not in _SHAPES:
            raise ValueError(f"ndim must be 1, 2 or 3, not {ndim}")
        origin, datasets = Origin(source, folder), []
        for cached, part in ("train.npz", "train"), ("test.npz", "t10k"):
            raw = origin.arrays(cached, "x y", functools.partial(_read_part, origin, part))
            pixels = raw["x"].reshape(-1, *_SHAPES[ndim])
            pixels = pixels.repeat(3, axis=1) if rgb_format and ndim == 3 else pixels
            datasets.append(image_dataset(pixels, raw["y"], withlabel, scale, dtype, label_dtype))
        return tuple(datasets)

    get.__name__ = get.__qualname__ = name
    get.__doc__ = f"""Return the training and test sets of {contents}.

    An image has `ndim` axes and values from 0 to `scale`. With `folder`, the four IDX files are
    read from there, gzipped or not, and nothing is downloaded.
    """
    return get


get_mnist = _getter("get_mnist", MNIST, "MNIST's handwritten digits")
get_fashion_mnist = _getter("get_fashion_mnist", FASHION, "Fashion-MNIST's clothes")
get_kuzushiji_mnist = _getter("get_kuzushiji_mnist", KUZUSHIJI, "Kuzushiji-MNIST's kana")


def get_fashion_mnist_labels() -> list[str]:
    """Return each class's name."""
    return [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
        "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip


def get_kuzushiji_mnist_labels() -> list[tuple[str, str]]:
    """Return each class's reading and its hiragana."""
    readings = "o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"
    return list(zip(readings, "おきすつなはまやれを", strict=True))
