"""Files that are written whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_drafts: set[str] = set()


@contextlib.contextmanager
def atomic_write(path: PathLike, sync: bool = True) -> Iterator[str]:
    """Yield the name of a draft, which replaces `path` if the block ends without an error.

    The draft lies in the same folder and has the same suffix. A killed process or a full disk
    leaves the previous file whole; with `sync`, which waits for the disk, so does a power cut.
    """
    target = os.path.realpath(path)  # A symbolic link stays one.
    if target in _drafts or (os.path.exists(target) and not os.path.isfile(target)):
        yield target  # A draft needs no draft, and a device or a pipe must not be replaced.
        return
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: there is no folder {folder}")
    draft = os.path.join(folder, f".draft-{os.urandom(4).hex()}-{name[-48:]}")
    _drafts.add(draft)
    try:
        yield draft
        if sync:
            with open(draft, "rb") as written:
                os.fsync(written.fileno())
        if os.path.exists(target):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        _drafts.remove(draft)
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)


def write_text(path: PathLike, text: str) -> None:
    """Replace a file with UTF-8 text. Logs are rewritten often, so this does not sync."""
    with atomic_write(path, sync=False) as draft, open(draft, "w", encoding="utf-8") as file:
        file.write(text)


@contextlib.contextmanager
def folder_for(path: PathLike) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, remove the new ones that are empty."""
    new, folder = [], os.path.abspath(path)
    while not os.path.exists(folder):
        new.append(folder)
        folder = os.path.dirname(folder)
    os.makedirs(path, exist_ok=True)
    try:
        yield
    except BaseException:
        for folder in new:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        raise
