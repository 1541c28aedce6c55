"""HDF5 files, with one group for each link."""

from __future__ import annotations

import functools
import io
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from staticgraph.core.serializer import Serializer
from staticgraph.serializers.entries import (
    Entries,
    Unread,
    reading,
    require_few_keys,
    require_plausible,
)
from staticgraph.serializers.table import TableDeserializer, collect, load_table, to_stored
from staticgraph.support.arrays import Array
from staticgraph.support.extras import require
from staticgraph.support.files import PathLike, atomic_write

__all__ = ["HDF5Deserializer", "HDF5Serializer", "load_hdf5", "save_hdf5"]

_KIND = "an HDF5"
_VERSION = "v110"  # The first with checksums on all of its own structures.
_CHECKSUM = "staticgraph.crc32"


def save_hdf5(filename: PathLike, obj: Any, compression: Any = 4) -> None:
    """Save `obj` atomically. `compression` is a gzip level, or None."""
    h5py = require("h5py", "hdf5")
    # Built in memory, because the HDF5 library does not recover from a failed write.
    with h5py.File(image := io.BytesIO(), "w", libver=(_VERSION, _VERSION)) as file:
        serializer = HDF5Serializer(file, compression)
        if isinstance(obj, Mapping):
            for key, array in collect(obj).items():
                serializer(key, array)
        else:
            serializer.save(obj)
    with atomic_write(filename) as draft, open(draft, "wb") as output:
        output.write(image.getbuffer())


def load_hdf5(
    filename: PathLike, obj: Any, path: str = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load `obj` from an HDF5 file. The options and guarantees are those of `load_npz`."""
    h5py, name = require("h5py", "hdf5"), os.fspath(filename)
    with open(filename, "rb") as source:
        with reading(name, _KIND):
            file = h5py.File(source, "r")
        with file:
            loader = HDF5Deserializer(file, strict, path=path, ignore_names=ignore_names, name=name)
            load_table(loader, name, obj)


class HDF5Serializer(Serializer):
    """Saves into an open `h5py.Group`."""

    def __init__(self, group: Any, compression: Any = 4) -> None:
        self.group = group
        self.compression = compression

    def __getitem__(self, key: str) -> HDF5Serializer:
        name = key.strip("/")
        return HDF5Serializer(
            self.group.require_group(name) if name else self.group, self.compression
        )

    def __call__(self, key: str, value: Any) -> Any:
        h5py, key = require("h5py", "hdf5"), key.lstrip("/")
        array = to_stored(f"{self.group.name}/{key}".lstrip("/"), value)
        if key in self.group:  # As in a dictionary, the later value wins.
            del self.group[key]
        if array is None:
            self.group.create_dataset(key, data=h5py.Empty("f"))
            return value
        if array.dtype.kind == "U":
            # Strings of variable length would lie in a heap that has no checksum.
            array = np.asarray(np.strings.encode(array, "utf-8"))
            array = array.astype(h5py.string_dtype("utf-8", max(array.itemsize, 1)))
        if array.size > 1:
            self.group.create_dataset(
                key, data=array, compression=self.compression, fletcher32=True
            )
        else:  # HDF5 keeps checksums only for chunks, which a scalar does not have.
            self.group.create_dataset(key, data=array).attrs[_CHECKSUM] = _checksum(array)
        return value


class HDF5Deserializer(TableDeserializer):
    """Loads from an open `h5py.Group`."""

    def __init__(
        self,
        group: Any,
        strict: bool = True,
        *,
        path: str = "",
        ignore_names: Any = None,
        name: str = "",
    ) -> None:
        super().__init__(_entries(group, name or group.file.filename), path, strict, ignore_names)
        self._top = group

    @property
    def group(self) -> Any:
        """The group that this reads, or None if the file lacks it."""
        return self._top.get(self.path) if self.path else self._top


def _checksum(array: Array) -> np.uint32:
    return np.uint32(zlib.crc32(array.tobytes()))


def _entries(group: Any, name: str) -> Entries:
    readers: dict[str, Any] = {}
    with reading(name, _KIND):
        file_bytes = group.file.id.get_filesize()
        for count, (key, parent, member) in enumerate(_members(group, "", {}, ()), 1):
            require_few_keys(count)
            if parent is not None:
                readers[key] = functools.partial(_read, parent, member, file_bytes)
    return Entries(name, _KIND, readers)


def _members(
    group: Any, prefix: str, listings: dict[Any, Any], above: tuple[Any, ...]
) -> Iterator[tuple[str, Any, str]]:
    """Yield each path under `group` with its parent and name. A group has None for a parent.

    The library's own walks meet a dataset or a group once, however many names it has.
    """
    if group.id not in listings:
        listings[group.id] = [(name, _subgroup(group, name)) for name in group]
    above = (*above, group.id)
    for name, subgroup in listings[group.id]:
        yield prefix + name, group if subgroup is None else None, name
        if subgroup is not None and subgroup.id not in above:
            yield from _members(subgroup, f"{prefix}{name}/", listings, above)


def _subgroup(group: Any, name: str) -> Any:
    item = _item(group, name)
    return item if isinstance(item, require("h5py", "hdf5").Group) else None


def _item(group: Any, name: str) -> Any:
    """Return a member, or None for a link that leads nowhere or to another file."""
    h5py, link = require("h5py", "hdf5"), group.get(name, getlink=True)
    if isinstance(link, h5py.SoftLink):
        item = group.get(name)
        return item if item is not None and item.id.fileno == group.id.fileno else None
    return None if isinstance(link, h5py.ExternalLink) else group[name]


def _read(group: Any, name: str, file_bytes: int) -> Array:
    h5py, item = require("h5py", "hdf5"), _item(group, name)
    if not isinstance(item, h5py.Dataset) or item.external or item.is_virtual:
        return Unread("its contents are not in this file.")
    if item.shape is None:
        return None
    require_plausible(item.name, item.nbytes, file_bytes)
    array = np.asarray(item[...])
    if _CHECKSUM in item.attrs and item.attrs[_CHECKSUM] != _checksum(array):
        raise ValueError(f"{item.name} does not match its attribute {_CHECKSUM}")
    if h5py.check_string_dtype(item.dtype):
        return np.asarray(item.asstr("utf-8")[()], str)
    return Unread("it is not an array of numbers.") if array.dtype.hasobject else array
