"""Which snapshots a folder holds, in what order, and which of them are deleted.

A pattern matches the names of one series. Its groups are numbers, and the named ones say how far
training had come.
"""

from __future__ import annotations

import os
import re

from staticgraph.support.files import PathLike


def _progress(match: re.Match[str]) -> list[float]:
    return [float(number) for number in match.groupdict().values()]


def find_snapshots(folder: PathLike, pattern: str) -> list[re.Match[str]]:
    """Return the match of each file's name, oldest first: by progress, and then by time."""
    found = {
        match: (_progress(match), entry.stat().st_mtime_ns, list(map(float, match.groups())))
        for entry in (os.scandir(folder) if os.path.isdir(folder) else ())
        if entry.is_file() and (match := re.fullmatch(pattern, entry.name))
    }
    return sorted(found, key=found.__getitem__)


def prune_snapshots(folder: PathLike, pattern: str, latest: str, keep: int) -> None:
    """Delete all but the `keep` newest. One that is ahead of the file `latest` is another run's."""
    if now := re.fullmatch(pattern, latest):
        found = find_snapshots(folder, pattern)
        for match in [each for each in found if _progress(each) <= _progress(now)][:-keep]:
            os.remove(os.path.join(folder, match.string))
