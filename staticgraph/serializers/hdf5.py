"""HDF5 files, with one group for each link."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from staticgraph.core.serializer import Serializer
from staticgraph.serializers.table import (
    TableDeserializer,
    Unread,
    collect,
    load_table,
    reading,
    to_stored,
)
from staticgraph.support.arrays import Array
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike, atomic_write

__all__ = ["HDF5Deserializer", "HDF5Serializer", "load_hdf5", "save_hdf5"]


def save_hdf5(filename: PathLike, obj: Any, compression: Any = 4) -> None:
    """Save `obj` atomically. `compression` is a gzip level, or None."""
    h5py, table = require("h5py", "hdf5"), collect(obj)
    # Built in memory, because the HDF5 library does not recover from a failed write.
    with h5py.File.in_memory() as file:
        serializer = HDF5Serializer(file, compression)
        for key, array in table.items():
            serializer(key, array)
        file.flush()
        image = file.id.get_file_image()
    with atomic_write(filename) as draft, open(draft, "wb") as output:
        output.write(image)


def load_hdf5(
    filename: PathLike, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load `obj` from an HDF5 file. The options and guarantees are those of `load_npz`."""
    h5py, name = require("h5py", "hdf5"), os.fspath(filename)
    with (
        open(filename, "rb") as source,
        reading(name, "an HDF5", OSError, RuntimeError, KeyError),
        h5py.File(source, "r") as file,
    ):
        table = _read(file)
    load_table(table, name, obj, path, strict, ignore_names)


class HDF5Serializer(Serializer):
    """Saves into an open `h5py.Group`."""

    def __init__(self, group: Any, compression: Any = 4) -> None:
        self.group = group
        self.compression = compression

    def __getitem__(self, key: str) -> HDF5Serializer:
        return HDF5Serializer(self.group.require_group(key.strip("/")), self.compression)

    def __call__(self, key: str, value: Any) -> Any:
        h5py, key = require("h5py", "hdf5"), key.lstrip("/")
        array = to_stored(key, value)
        if array is None:
            self.group.create_dataset(key, data=h5py.Empty("f"))
        elif array.dtype.kind == "U":
            self.group.create_dataset(key, data=array.astype(object), dtype=h5py.string_dtype())
        else:
            compression = self.compression if array.size > 1 else None
            self.group.create_dataset(key, data=array, compression=compression)
        return value


class HDF5Deserializer(TableDeserializer):
    """Loads from an open `h5py.Group`."""

    def __init__(self, group: Any, strict: bool = True) -> None:
        super().__init__(_read(group), strict=strict)
        self.group = group


def _read(group: Any) -> dict[str, Array]:
    h5py = require("h5py", "hdf5")
    table: dict[str, Array] = {}

    def visit(key: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            table[key] = Unread("its contents lie in another file.")
        elif item.shape is None:
            table[key] = None
        elif h5py.check_string_dtype(item.dtype):
            table[key] = np.asarray(item.asstr("utf-8")[()], str)
        else:
            table[key] = np.asarray(item[()])

    group.visititems(visit)
    return table
