"""A checkpoint as a table from slash-separated keys to arrays, whatever its file format."""

from __future__ import annotations

import contextlib
import copy
import difflib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from staticgraph.core.serializer import Deserializer, Serializer
from staticgraph.core.variable import as_array
from staticgraph.devices.device import CPU, overwrite
from staticgraph.errors import MissingKey, explained
from staticgraph.support.arrays import Array, is_array

Table = Mapping[str, Array]
"""Keys and NumPy arrays. None stands for a value that did not exist yet."""


class Unread(NamedTuple):
    """An entry that was left in the file, with the reason."""

    reason: str


def as_prefix(path: str) -> str:
    return f"{path.strip('/')}/".lstrip("/")


@contextlib.contextmanager
def reading(name: str, kind: str, *damage: type[BaseException]) -> Iterator[None]:
    """Turn a library's complaints about a file's contents into one that names the file."""
    try:
        yield
    except damage as error:
        raise ValueError(
            explained(
                f"{name} is truncated, damaged, or not {kind} file.",
                cause=f"{str(error).rstrip('.') or type(error).__name__}.",
                fix="copy the file again, or load an earlier one. Nothing was changed.",
            )
        ) from error


def to_stored(key: str, value: Any) -> Array:
    """Return `value` as a NumPy array that needs no pickle, or None."""
    value = as_array(value)
    if value is None:
        return None
    array = np.asarray(CPU.send(value) if is_array(value) else value)
    if array.dtype.hasobject:
        raise TypeError(
            explained(
                f"{key} cannot be saved.",
                cause=f"it is a {type(value).__name__} that only a pickle could hold.",
                fix="store numbers, arrays or strings; json.dumps makes a string of most data.",
            )
        )
    return array


class _Group:
    """A serializer whose subgroups are copies of it with a longer key prefix."""

    path: str

    def __getitem__(self, key: str) -> Self:
        group = copy.copy(self)
        group.path = self.path + as_prefix(key)
        return group


class DictionarySerializer(_Group, Serializer):
    """Collects values in the dictionary `target`. Arrays are not copied."""

    def __init__(self, target: dict[str, Array] | None = None, path: str = "") -> None:
        self.target = {} if target is None else target
        self.path = path

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        stored = to_stored(key, value)
        self.target[key] = np.asarray(None) if stored is None else stored
        return value


def collect(obj: Any) -> dict[str, Array]:
    """Return the table of an object with a `serialize` method, or of a dictionary of arrays."""
    if not isinstance(obj, Mapping):
        serializer = DictionarySerializer()
        serializer.save(obj)
        obj = serializer.target
    return {key: None if _is_none(value) else to_stored(key, value) for key, value in obj.items()}


def _is_none(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape == () and value[()] is None


class TableDeserializer(_Group, Deserializer):
    """Loads from a table. `load` checks keys, shapes and dtypes before it changes anything."""

    def __init__(
        self, table: Table, path: str = "", strict: bool = True, ignore_names: Any = None
    ) -> None:
        self.table = table
        self.path = self._root = as_prefix(path)
        self.strict = strict
        if not isinstance(ignore_names, list | tuple | set):
            ignore_names = [] if ignore_names is None else [ignore_names]
        self.ignore_names = ignore_names
        self.source = "the checkpoint"

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        if self.skips(key):
            return value
        stored = self.checked(key, value)
        if stored is None:
            return None
        if is_array(value):
            overwrite(value, stored)
            return value
        return stored.copy() if value is None else type(value)(stored)

    def skips(self, key: str) -> bool:
        if not self.strict and key not in self.table:
            return True
        return any(name(key) if callable(name) else name == key for name in self.ignore_names)

    def checked(self, key: str, value: Any) -> Array:
        """Return the entry for `key`, after making sure that it can replace `value`."""
        if key not in self.table:
            raise self._missing(key)
        stored = self.table[key]
        if stored is None or _is_none(stored):
            return None
        if isinstance(stored, Unread):
            cause, fix = stored.reason, "save it as an array, or skip it with ignore_names."
            raise ValueError(explained(f"{key} in {self.source} cannot be loaded.", cause, fix))
        if is_array(value):
            fits = stored.shape == value.shape and np.can_cast(
                stored.dtype, value.dtype, "same_kind"
            )
        elif isinstance(value, int | float | np.number):
            fits = stored.shape == () and stored.dtype.kind in "biuf"
        else:
            fits = True
        if not fits:
            raise ValueError(
                explained(
                    f"{key} in {self.source} does not fit.",
                    cause=f"the file has {_describe(stored)}, the object {_describe(value)}.",
                    fix="build the object with the sizes that it was saved with, "
                    f"or pass ignore_names={key!r}.",
                )
            )
        return stored

    def _missing(self, key: str) -> MissingKey:
        own = key.removeprefix(self._root)
        paths = [name.removesuffix(own) for name in self.table if f"/{name}".endswith(f"/{own}")]
        paths = sorted(paths, key=len)[:3]
        if paths:
            cause = f"that key lies under {paths[0]!r}."
            fix = f"pass {' or '.join(f'path={path!r}' for path in paths)}."
        else:
            similar = difflib.get_close_matches(key, list(self.table), cutoff=0)
            cause = f"its nearest keys are {', '.join(similar)}." if similar else "it is empty."
            fix = "load into the kind of object that was saved, or skip absent keys: strict=False."
        return MissingKey(explained(f"{self.source} has no {key}.", cause, fix))

    def load(self, obj: Any) -> None:
        rehearsal = _Rehearsal(self)
        rehearsal.save(obj)
        try:
            obj.serialize(self)
        except BaseException:
            # What an object asks for only while it loads was not rehearsed.
            obj.serialize(TableDeserializer(rehearsal.backup, self.path, strict=False))
            raise


class _Rehearsal(_Group, Serializer):
    """Walks an object as if to save it, raising what loading it would, and keeps a backup."""

    def __init__(self, loader: TableDeserializer) -> None:
        self.path = loader.path
        self.backup: dict[str, Array] = {}
        self._loader = loader
        self._changing: list[str] = []

    @property
    def rehearsed(self) -> TableDeserializer:
        """The real deserializer of this group, for an object to try on a copy of itself."""
        return self._loader[self.path.removeprefix(self._loader.path)]

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        self.backup[key] = copy.copy(to_stored(key, value))
        if not (self._loader.skips(key) or key.startswith(tuple(self._changing))):
            stored = self._loader.checked(key, value)
            # A string can list the keys that follow it, as a DictSummary's names do.
            if isinstance(value, str) and value != str(stored):
                self._changing.append(self.path)
        return value


def _describe(value: Any) -> str:
    return f"{value.dtype} {value.shape}" if is_array(value) else "a single number"


def load_table(
    table: Table, source: str, obj: Any, path: str, strict: bool, ignore_names: Any
) -> None:
    """Load `obj` from a table, which errors call `source`."""
    deserializer = TableDeserializer(table, path, strict, ignore_names)
    deserializer.source = source
    deserializer.load(obj)
