"""The names of drafts, which say who writes them, so that abandoned ones can be deleted."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
import zlib

from staticgraph_kernels import system

_NAME = re.compile(r"\.draft-[0-9a-f]{8}-(?:(?P<host>[0-9a-f]{8})\.(?P<process>\d{1,9})-)?")
_SECONDS_UNTIL_ABANDONED = 24 * 3600
_ENTRIES_READ_FOR_A_WRITE = 256

_writes_until_sweep: dict[str, int] = {}


def _host() -> str:
    return f"{zlib.crc32(system.process_space().encode()):08x}"


def new_draft(target: str) -> str:
    """Return an unused path in the folder of `target`, with the same suffix."""
    folder, name = os.path.split(target)
    return os.path.join(
        folder, f".draft-{os.urandom(4).hex()}-{_host()}.{os.getpid()}-{name[-48:]}"
    )


def remove_draft(path: str) -> None:
    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def sweep(folder: str) -> None:
    """Delete the drafts of killed processes. The larger a folder, the more seldom it is read."""
    if (left := _writes_until_sweep.pop(folder, 0)) == 0:
        with contextlib.suppress(OSError):  # One may be allowed to write where one cannot list.
            names = os.listdir(folder)
            left = 1 + len(names) // _ENTRIES_READ_FOR_A_WRITE
            for match in filter(None, map(_NAME.match, names)):
                with contextlib.suppress(OSError):  # It is another user's, or has just gone.
                    if _is_abandoned(path := os.path.join(folder, match.string), match):
                        remove_draft(path)
    if left > 1:
        _writes_until_sweep[folder] = left - 1


def _is_abandoned(path: str, name: re.Match[str]) -> bool:
    if name["host"] != _host():  # Whether its writer lives cannot be asked from here.
        return time.time() - os.stat(path).st_mtime > _SECONDS_UNTIL_ABANDONED
    return system.has_ended(int(name["process"]))
