"""Files that are written whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from typing import TypeAlias

from staticgraph.support.drafts import new_draft, remove_draft, sweep
from staticgraph_kernels import system

PathLike: TypeAlias = str | os.PathLike[str]

_drafts: set[str] = set()


@contextlib.contextmanager
def atomic_write(path: PathLike, sync: bool = True) -> Iterator[str]:
    """Yield the name of a draft, which replaces `path` if the block ends without an error.

    The draft lies in the same folder and has the same suffix. A killed process or a full disk
    leaves the previous file whole; with `sync`, which waits for the disk, so does a power cut.
    A file keeps its permissions, and one that is write-protected is not replaced.
    """
    target = os.path.realpath(path)  # A symbolic link stays one.
    if target in _drafts or (os.path.exists(target) and not os.path.isfile(target)):
        yield target  # A draft needs no draft, and a device or a pipe must not be replaced.
        return
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: there is no folder {folder}")
    if is_protected(target):
        code = system.refusal_in(folder)
        raise OSError(code, os.strerror(code), os.fspath(path))
    sweep(folder)
    draft = new_draft(target)
    _drafts.add(draft)
    try:
        if os.path.exists(target):
            _create_like(target, draft)
        yield draft
        if sync:
            system.wait_for_disk(draft)
        with contextlib.suppress(OSError):  # The writer may have made the draft anew.
            shutil.copymode(target, draft)
        system.replace(draft, target)
    finally:
        _drafts.remove(draft)
        with contextlib.suppress(OSError):
            remove_draft(draft)


def is_protected(path: PathLike) -> bool:
    """Tell whether a file exists that we may not write. Its folder might let us replace it."""
    return os.path.exists(path) and not system.is_writable(path)


def _create_like(target: str, draft: str) -> None:
    """Make an empty draft, which nobody can read who cannot read the target."""
    status = os.stat(target)
    os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o777))
    system.copy_owner(status, draft)
    with contextlib.suppress(OSError):
        shutil.copystat(target, draft)  # With its access control list.
    with contextlib.suppress(OSError):
        os.utime(draft)


def keep_earlier(path: PathLike) -> None:
    """Copy a file that is about to be replaced into `earlier1` beside it, or the next with room.

    The file stays in place, in case the write fails. A name with a suffix would match the
    patterns by which scripts find their snapshots.
    """
    if not os.path.isfile(path) or is_protected(path):
        return
    folder, name = os.path.split(path)
    for number in itertools.count(1):
        copy = os.path.join(folder, f"earlier{number}", name)
        with contextlib.suppress(FileExistsError):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            _create_like(os.fspath(path), copy)
            break
    try:
        shutil.copyfile(path, copy)
    except BaseException:
        os.remove(copy)
        raise


def write_text(path: PathLike, text: str) -> None:
    """Replace a file with UTF-8 text, without waiting for the disk."""
    with atomic_write(path, sync=False) as draft, open(draft, "wb") as file:
        file.write(text.encode())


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
