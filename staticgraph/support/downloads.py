"""The dataset cache, which has Chainer's place and layout."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.errors import explained
from staticgraph.support import settings
from staticgraph.support.files import PathLike, atomic_write

_root: str | None = None


def get_dataset_root() -> str:
    """Return the cache's folder: `CHAINER_DATASET_ROOT`, or else `~/.chainer/dataset`."""
    return _root or settings.default_dataset_root()


def set_dataset_root(path: PathLike) -> None:
    """Keep the cache in another folder from now on."""
    global _root
    _root = os.fspath(path)


def get_dataset_directory(dataset_name: str, create_directory: bool = True) -> str:
    """Return a dataset's folder in the cache."""
    path = os.path.join(get_dataset_root(), dataset_name)
    if create_directory:
        os.makedirs(path, exist_ok=True)
    return path


def cached_download(url: str) -> str:
    """Return the path of a local copy of `url`, downloading it the first time."""
    name = hashlib.md5(url.encode(), usedforsecurity=False).hexdigest()
    path = os.path.join(get_dataset_directory("_dl_cache"), name)
    if not os.path.exists(path):
        download([url], path)
    return path


def cache_or_load_file(
    path: PathLike, creator: Callable[[str], Any], loader: Callable[[Any], Any]
) -> Any:
    """Return `loader(path)` if that exists, or else have `creator` make the file or folder."""
    if os.path.exists(path):
        return loader(path)
    if os.path.isfile(root := get_dataset_root()):
        summary, fix = "the dataset cache cannot be made.", "set CHAINER_DATASET_ROOT to a folder."
        raise RuntimeError(explained(summary, f"{root} is a file.", fix))
    with atomic_write(path) as draft:
        return creator(draft)


def md5_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def download(urls: Sequence[str], path: str, md5: str | None = None) -> None:
    """Fetch a file from the first of its mirrors that has it, with the checksum, to `path`.

    `path` appears only once it is complete.
    """
    from staticgraph.support.transfers import TransferError, fetch

    causes = []
    try:
        with atomic_write(path) as draft:
            for url in urls:
                try:
                    fetch(url, draft, is_verified=md5 is not None)
                    if md5 is None or (found := md5_of(draft)) == md5:
                        return
                    raise TransferError(f"what arrived has the MD5 {found}, not {md5}")
                except TransferError as error:
                    causes.append(f"{url}: {error}" if len(urls) > 1 else str(error))
            raise TransferError("; ".join(causes))
    except OSError as error:
        fix = f"try again, or fetch it another way and put it at {path}"
        if not isinstance(error, TransferError):
            fix = "make room in the cache, or set CHAINER_DATASET_ROOT to a folder you can write."
        raise OSError(explained(f"could not download {urls[0]}.", f"{error}.", fix)) from error
