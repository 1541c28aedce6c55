"""CIFAR-10 and CIFAR-100: colour images of 32 by 32 pixels."""

from __future__ import annotations

import pickle
import posixpath
import tarfile
import zlib
from typing import Any

import numpy as np

from staticgraph.data.public.origin import Origin, Source, image_dataset
from staticgraph.support.arrays import Array
from staticgraph.support.files import PathLike

__all__ = ["get_cifar10", "get_cifar100"]

CIFAR = Source(
    "cifar",
    ["https://cave.cs.toronto.edu/kriz/", "https://www.cs.toronto.edu/~kriz/"],
    {
        "cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a",
        "cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85",
    },
)


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR is published as pickles. This reader can build arrays, and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        rebuild = np.empty(0).__reduce__()[0]
        allowed = {"_reconstruct": rebuild, "ndarray": np.ndarray, "dtype": np.dtype}
        if module.partition(".")[0] != "numpy" or name not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return allowed[name]


def _read_cifar(origin: Origin, classes: int) -> dict[str, Array]:
    path = origin.file(*[f"cifar-{classes}-python.{suffix}" for suffix in ("tar.gz", "tar")])
    if classes == 10:
        parts = {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]}
    else:
        parts = {"train": ["train"], "test": ["test"]}
    label_key = "labels" if classes == 10 else "fine_labels"
    batches, arrays = {}, {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = posixpath.basename(member.name)
                if member.isfile() and name in parts["train"] + parts["test"]:
                    file: Any = archive.extractfile(member)
                    batches[name] = _ArrayUnpickler(file, encoding="latin1").load()
        for part, names in parts.items():
            arrays[f"{part}_x"] = np.concatenate([batches[name]["data"] for name in names])
            labels = np.concatenate([batches[name][label_key] for name in names])
            arrays[f"{part}_y"] = labels.astype(np.uint8)
    except (tarfile.TarError, pickle.UnpicklingError, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{path} is truncated or is not CIFAR-{classes}: {error}") from error
    return arrays


def _getter(classes: int) -> Any:
    def get(
        withlabel: bool = True,
        ndim: int = 3,
        scale: float = 1.0,
        dtype: Any = None,
        *,
        folder: PathLike | None = None,
    ) -> tuple[Any, ...]:
        if ndim not in (1, 3):
            raise ValueError(f"ndim must be 1 or 3, not {ndim}")
        origin, shape = Origin(CIFAR, folder), (-1, 3072) if ndim == 1 else (-1, 3, 32, 32)
        keys = "train_x train_y test_x test_y"
        raw = origin.arrays(f"cifar-{classes}.npz", keys, lambda: _read_cifar(origin, classes))
        return tuple(
            image_dataset(raw[x].reshape(shape), raw[y], withlabel, scale, dtype, np.int32)
            for x, y in (("train_x", "train_y"), ("test_x", "test_y"))
        )

    get.__name__ = get.__qualname__ = f"get_cifar{classes}"
    get.__doc__ = f"""Return the training and test sets, which have {classes} classes.

    With `folder`, `cifar-{classes}-python.tar.gz` is read from there, and nothing is downloaded.
    """
    return get


get_cifar10, get_cifar100 = _getter(10), _getter(100)
