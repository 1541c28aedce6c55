"""The dataset cache, which has Chainer's place and layout."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from typing import Any

from staticgraph.errors import explained
from staticgraph.support import settings
from staticgraph.support.files import PathLike, atomic_write

_REQUEST = {"timeout": 10, "headers": {"Accept-Encoding": "identity"}}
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


def md5_of(path: str) -> str:
    import pooch

    return pooch.file_hash(path, "md5")


def download(url: str, path: str, md5: str | None = None) -> None:
    """Fetch `url` to `path`, which appears only once it is complete and has the checksum."""
    from urllib.request import urlretrieve

    import pooch
    from tqdm.auto import tqdm

    name = url.rpartition("/")[2]
    try:
        # Not `pooch.retrieve`, whose files only their owner can read: a cache may be shared.
        with (
            atomic_write(path) as draft,
            tqdm(desc=name, total=1, unit="B", unit_scale=True, disable=None) as bar,
        ):
            if url.lower().startswith(("http:", "https:")):
                pooch.HTTPDownloader(bar, 1 << 16, **_REQUEST)(url, draft, None)
            else:
                urlretrieve(url, draft)
            if md5 is not None and (found := md5_of(draft)) != md5:
                raise OSError(f"what arrived has the MD5 {found}, not {md5}")
    except OSError as error:
        fix = f"try again, or fetch it another way and put it at {path}"
        raise OSError(explained(f"could not download {url}.", f"{error}.", fix)) from error
