"""The dataset cache, which has Chainer's place and layout."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import Any

from staticgraph.errors import explained
from staticgraph.support import settings
from staticgraph.support.files import PathLike, atomic_write

__all__ = [
    "cache_or_load_file", "cached_download", "get_dataset_directory", "get_dataset_root",
    "set_dataset_root",
]  # fmt: skip

_SECONDS_OF_SILENCE = 10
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
        download(url, path)
    return path


def cache_or_load_file(
    path: PathLike, creator: Callable[[str], Any], loader: Callable[[Any], Any]
) -> Any:
    """Return `loader(path)` if the file exists, and otherwise have `creator` write it."""
    if os.path.exists(path):
        return loader(path)
    with atomic_write(path) as draft:
        return creator(draft)


def md5_of(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def download(url: str, path: str, md5: str | None = None) -> None:
    """Fetch `url` to `path`, which appears only once it is complete and has the checksum."""
    from http.client import HTTPException

    try:
        with atomic_write(path) as draft:
            _transfer(url, draft)
            if md5 is not None and (found := md5_of(draft)) != md5:
                raise OSError(f"what arrived has the MD5 {found}, not {md5}")
    except (OSError, HTTPException) as error:
        raise OSError(
            explained(
                f"could not download {url}.",
                cause=f"{getattr(error, 'reason', error)}.",
                fix=f"try again, or fetch it another way and put it at {path}",
            )
        ) from error


def _transfer(url: str, path: str) -> None:
    from urllib.request import urlopen

    from tqdm.auto import tqdm

    with urlopen(url, timeout=_SECONDS_OF_SILENCE) as response, open(path, "wb") as file:
        length = response.headers.get("Content-Length", "")
        size = int(length) if length.isdigit() else None
        name = url.rpartition("/")[2]
        with tqdm(desc=name, total=size, unit="B", unit_scale=True, disable=None) as bar:
            while block := response.read(1 << 16):
                bar.update(file.write(block))
        if size is not None and file.tell() != size:
            raise OSError(f"the connection closed after {file.tell()} of {size} bytes")
