"""A checkpoint as a table from slash-separated keys to arrays, whatever its file format."""

from __future__ import annotations

import bisect
import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from staticgraph.core.serializer import Checker, Deserializer, Serializer
from staticgraph.core.variable import as_array
from staticgraph.devices.device import CPU, overwrite
from staticgraph.errors import MissingKey, explained, user_site
from staticgraph.serializers.entries import Unread
from staticgraph.serializers.fitting import converted, loss_in, misfit
from staticgraph.support.arrays import Array, is_array

Table = Mapping[str, Array]
"""Keys and NumPy arrays. None stands for a value that did not exist yet."""


def as_prefix(path: str) -> str:
    return f"{path.strip('/')}/".lstrip("/")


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


@dataclass
class _Progress:
    """What one load has done so far, in all of its groups."""

    found: dict[str, bool] = field(default_factory=dict)
    """Whether the table has each key that was asked for."""
    last_asked: dict[str, int] = field(default_factory=dict)
    last_stored: dict[str, int] | None = None
    """The highest number among the subgroups of each group."""
    undo: list[Callable[[], Any]] = field(default_factory=list)


def _note_numbers(highest: dict[str, int], key: str) -> None:
    group = ""
    for name in key.split("/")[:-1]:
        if name.isdecimal() and len(name) < 10:
            highest[group] = max(highest.get(group, 0), int(name))
        group += f"{name}/"


class TableDeserializer(_Group, Deserializer, Checker):
    """Loads from a table. `load` checks keys, shapes and values before it changes anything."""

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
        self._ignored_keys = {name for name in ignore_names if not callable(name)}
        self._ignoring = list(filter(callable, ignore_names))
        self._progress = _Progress()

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
        return converted(stored, value)

    def _ignores(self, key: str) -> bool:
        return key in self._ignored_keys or any(test(key) for test in self._ignoring)

    def skips(self, key: str) -> bool:
        """Note that the object asks for `key`, and tell whether its value stays as it is."""
        if self._ignores(key):
            return True
        self._progress.found[key] = key in self.table
        _note_numbers(self._progress.last_asked, key)
        return not (self.strict or key in self.table)

    def checked(self, key: str, value: Any) -> Array:
        """Return the entry for `key`, after making sure that it can replace `value`."""
        if key not in self.table:
            raise MissingKey(_Absence(self, key, f"{self.source} has no {key}."))
        stored = self.table[key]
        if stored is None or _is_none(stored):
            return None
        if isinstance(stored, Unread):
            cause, fix = stored.reason, "save it as an array, or skip it with ignore_names."
            raise ValueError(explained(f"{key} in {self.source} cannot be loaded.", cause, fix))
        stored = stored if is_array(stored) else np.asarray(stored)
        self._refuse_if(key, misfit(stored, value))
        return stored

    def _refuse_if(self, key: str, cause: str | None) -> None:
        if cause is not None:
            fix = "build the object with the sizes and dtype that it was saved with, or pass "
            summary = f"{key} in {self.source} does not fit."
            raise ValueError(explained(summary, cause, f"{fix}ignore_names={key!r}."))

    def require_dtype(self, key: str, dtype: Any) -> None:
        key = self.path + key
        if key in self.table and not self._ignores(key):
            stored = self.checked(key, None)
            self._refuse_if(key, None if stored is None else loss_in(stored, dtype))

    def require_same_numbering(self) -> None:
        progress = self._progress
        if progress.last_stored is None:
            progress.last_stored = {}
            for key in self.table:
                if key.startswith(self._root) and not self._ignores(key):
                    _note_numbers(progress.last_stored, key)
        theirs, ours = progress.last_stored.get(self.path), progress.last_asked.get(self.path)
        if theirs is None or ours in (None, theirs):
            return
        if not self.strict and max(theirs, ours or 0) < 2:  # Up to two links are in order.
            return
        raise ValueError(
            explained(
                f"{self.source} holds a Sequential of another length at {self.path or '/'!r}.",
                cause=f"its links go up to /{theirs} and the object's to /{ours}. A link's number "
                "depends on how many there are, so weights would go to other layers.",
                fix="load a Sequential like the saved one, and then add or remove layers.",
            )
        )

    def on_failure(self, undo: Callable[[], Any]) -> None:
        self._progress.undo.append(undo)

    def load(self, obj: Any) -> None:
        self._progress = _Progress()
        try:
            self._load(obj)
        except MissingKey as error:
            error.args = (str(error),)
            raise

    def _load(self, obj: Any) -> None:
        rehearsal = _Rehearsal(self)
        rehearsal.save(obj)
        self._progress = progress = _Progress(last_stored=self._progress.last_stored)
        try:
            obj.serialize(self)
            if progress.found and not any(progress.found.values()):
                key = next(iter(progress.found))
                summary = f"{self.source} has none of the object's keys, such as {key}."
                raise MissingKey(_Absence(self, key, summary))
        except BaseException:
            # What an object asks for only while it loads was not rehearsed.
            for undo in reversed(progress.undo):
                undo()
            obj.serialize(_Restorer(rehearsal.backup, self.path, strict=False))
            raise

    def advice_on(self, key: str) -> tuple[str, str]:
        """Return the likely cause of a key's absence, and the fix."""
        own = key.removeprefix(self._root)
        paths = [name.removesuffix(own) for name in self.table if f"/{name}".endswith(f"/{own}")]
        if paths := sorted(paths, key=len)[:3]:
            options = " or ".join(f"path={path!r}" for path in paths)
            return f"that key lies under {paths[0]!r}.", f"pass {options}."
        similar = _nearest(key, self.table)
        cause = f"its nearest keys are {', '.join(similar)}." if similar else "it is empty."
        skipping = ", or skip absent keys: strict=False" if self.strict else ""
        return cause, f"load into the kind of object that was saved{skipping}."


class _Restorer(TableDeserializer):
    def require_same_numbering(self) -> None:
        """The table is the object's own."""


def _nearest(key: str, keys: Iterable[str]) -> list[str]:
    ordered = sorted(keys)
    at = bisect.bisect(ordered, key)
    return difflib.get_close_matches(key, ordered[max(at - 250, 0) : at + 250], cutoff=0)


class _Absence:
    """The message for a missing key. It searches the table, so it waits until it is read.

    Many keys are optional, and a search for each would make a load quadratic.
    """

    def __init__(self, loader: TableDeserializer, key: str, summary: str) -> None:
        self._loader, self._key, self._summary, self._site = loader, key, summary, user_site()

    def __repr__(self) -> str:
        return explained(self._summary, *self._loader.advice_on(self._key), self._site)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)


class _Rehearsal(_Group, Serializer, Checker):
    """Walks an object as if to save it, raising what loading it would, and keeps a backup."""

    def __init__(self, loader: TableDeserializer) -> None:
        self.path = loader.path
        self.backup: dict[str, Array] = {}
        self._loader = loader
        self._changing: set[str] = set()
        self._site = user_site()

    @property
    def rehearsed(self) -> TableDeserializer:
        """The real deserializer of this group, for an object to try on a copy of itself."""
        return self._loader[self.path.removeprefix(self._loader.path)]

    def __call__(self, key: str, value: Any) -> Any:
        key = self.path + key.lstrip("/")
        self.backup[key] = copy.copy(to_stored(key, value))
        self._check(key, value)
        return value

    def require_fit(self, key: str, like: Array) -> None:
        """Check a value that the object does not have yet, and so must not get back on failure."""
        self._check(self.path + key, like)

    def _check(self, key: str, value: Any) -> None:
        if not (self._loader.skips(key) or self._is_changing(key)):
            stored = self._try(self._loader.checked, key, value)
            # A string can list the keys that follow it, as a DictSummary's names do.
            if isinstance(value, str) and value != str(stored):
                self._changing.add(self.path)

    def require_dtype(self, key: str, dtype: Any) -> None:
        self._try(self.rehearsed.require_dtype, key, dtype)

    def require_same_numbering(self) -> None:
        self._try(self.rehearsed.require_same_numbering)

    def _is_changing(self, key: str) -> bool:
        ends = [0, *[at + 1 for at, letter in enumerate(key) if letter == "/"]]
        return any(key[:end] in self._changing for end in ends)

    def _try(self, check: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return check(*arguments)
        except (KeyError, ValueError):
            # A `serialize` of the user's may make room for what it reads. The load itself decides.
            if user_site() == self._site:
                raise
            return None


def load_table(deserializer: TableDeserializer, source: str, obj: Any) -> None:
    """Load `obj` from a table, which errors call `source`."""
    deserializer.source = source
    deserializer.load(obj)
