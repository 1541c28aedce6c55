"""The entries of a checkpoint file, which are read and verified when they are first needed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from staticgraph.errors import explained
from staticgraph.serializers.mistakes import mistaken_for
from staticgraph.support.arrays import Array

MAX_KEYS = 1_000_000
_MAX_EXPANSION = 2048  # Deflate reaches 1032.
_ALWAYS_ALLOWED_BYTES = 2**26


class Unread(NamedTuple):
    """An entry that was left in the file, with the reason."""

    reason: str


class Misplaced(ValueError):
    """A sound file needs another that is not where it should be. It takes a cause and a fix."""


@contextlib.contextmanager
def reading(name: str, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Turn a library's complaints about a file's contents into one that names the file.

    By default any exception is one, since decoders raise all kinds on damaged bytes.
    """
    damage = damage or (Exception,)
    try:
        yield
    except MemoryError:
        raise
    except Misplaced as error:
        raise ValueError(explained(f"{name} is not complete.", *error.args)) from None
    except damage as error:
        cause, fix = mistaken_for(kind, name) or (
            f"{str(error).rstrip('.') or type(error).__name__}.",
            "copy the file again, or load an earlier one. Nothing was changed.",
        )
        summary = f"{name} is truncated, damaged, or not {kind} file."
        raise ValueError(explained(summary, cause, fix)) from error


def require_few_keys(count: int) -> None:
    if count > MAX_KEYS:
        raise ValueError(f"it has more than {MAX_KEYS:,} keys")


def require_plausible(key: str, nbytes: int, file_bytes: int) -> None:
    """Keep a small file from filling the memory."""
    if nbytes > max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION * file_bytes):
        raise ValueError(f"{key} declares {nbytes:,} bytes, in a file of {file_bytes:,}")


class Entries(Mapping[str, Array]):
    """The table of an open file, from a function for each key that reads its value."""

    def __init__(self, name: str, kind: str, readers: Mapping[str, Callable[[], Array]]) -> None:
        self._name, self._kind, self._readers = name, kind, readers
        self._values: dict[str, Array] = {}

    def __getitem__(self, key: str) -> Array:
        if key not in self._values:
            read = self._readers[key]
            with reading(self._name, self._kind):
                self._values[key] = read()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
