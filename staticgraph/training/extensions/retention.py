"""Which snapshots a folder holds, in what order, and which of them a run may delete.

A pattern matches the names of one series. Its groups are numbers, and the named ones say how far
training had come.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from staticgraph.support.files import PathLike, is_protected
from staticgraph_kernels import system


def progress_in(match: re.Match[str]) -> tuple[float, ...]:
    return tuple(map(float, match.groupdict().values()))


def find_snapshots(folder: PathLike, pattern: str) -> list[re.Match[str]]:
    """Return the match of each file's name, oldest first: by progress, and then by time."""
    found = {}
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        with contextlib.suppress(FileNotFoundError):  # Another process has just pruned it.
            if (match := re.fullmatch(pattern, entry.name)) and entry.is_file():
                numbers = list(map(float, match.groups()))
                found[match] = progress_in(match), entry.stat().st_mtime_ns, numbers
    return sorted(found, key=found.__getitem__)


@dataclass
class Ownership:
    """The names in a series that are one run's, oldest first, and those that are other runs'.

    Another run's file is set aside for as long as this run needs its name.
    """

    own: dict[str, int] = field(default_factory=dict)
    """With each name, the number of the file that was set aside for it, or 0."""
    others: list[str] = field(default_factory=list)
    is_resumed: bool = False
    """If so, a file that neither names is one that this run wrote after its last snapshot."""

    @classmethod
    def resumed(cls, folder: PathLike, own: Mapping[str, int], others: Iterable[str]) -> Ownership:
        """Take over from an earlier process, which may have given a name back since it said so."""
        kept = {
            name: number
            for name, number in own.items()
            if not number or os.path.exists(_aside(os.path.join(folder, name), number))
        }
        return cls(kept, list(others), is_resumed=True)

    def claim(self, folder: PathLike, name: str) -> None:
        """Make way for a file of this run."""
        path, number = os.path.join(folder, name), self.own.pop(name, None)
        if number is None and os.path.isfile(path) and (name in self.others or not self.is_resumed):
            number = next(n for n in itertools.count(1) if not os.path.exists(_aside(path, n)))
            system.replace(path, _aside(path, number))
            self.others += [] if name in self.others else [name]
        self.own[name] = number or 0

    def prune(self, folder: PathLike, keep: int) -> None:
        """Delete all but the `keep` newest of this run's. One that is being written is none yet."""
        newest_first = [x for x in reversed(self.own) if os.path.isfile(os.path.join(folder, x))]
        for name in newest_first[keep:]:
            if is_protected(path := os.path.join(folder, name)):
                del self.own[name]
            else:
                os.remove(path)
                self._give_back(folder, name)

    def release_unwritten(self, folder: PathLike) -> None:
        """Give back the names that failed writes had claimed."""
        for name in [name for name in self.own if not os.path.exists(os.path.join(folder, name))]:
            self._give_back(folder, name)

    def _give_back(self, folder: PathLike, name: str) -> None:
        if number := self.own.pop(name):
            with contextlib.suppress(FileNotFoundError):  # The user has deleted it.
                system.replace(_aside(path := os.path.join(folder, name), number), path)


def _aside(path: str, number: int) -> str:
    return f"{path}.earlier{number:d}"
