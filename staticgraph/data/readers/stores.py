"""Folders and zip archives, whose files are found by the names that another system gave them."""

from __future__ import annotations

import functools
import io
import os
import posixpath
import re
import unicodedata
import zipfile
from collections.abc import Iterable
from typing import IO

from staticgraph.data.readers.files import SharedFile
from staticgraph.errors import MissingKey, explained
from staticgraph.serializers.entries import reading
from staticgraph.support.files import PathLike

MAX_MEMBER_BYTES = 2**30
_NO_IMAGE = re.compile(
    r"(^|/)(\.(?!\./)|__macosx/|icon\r$)"  # What is hidden, and what macOS adds.
    r"|\.(db|ini|lnk|url|txt|md|csv|tsv|json|xml|ya?ml|html?|pdf|rtf|docx?|xlsx?)$"
    r"|(^|/)(readme|licen[cs]e)$"
)
_HAS_UTF8_NAME, _IS_ENCRYPTED = 0x800, 0x1


def _folded(name: str) -> str:
    """Drop what Windows and macOS disregard: the kind of slash, case, and how accents are coded."""
    plain = unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ")
    return posixpath.normpath(plain.replace("\\", "/"))


def _by_folded_name(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    index: dict[str, set[str]] = {}
    for spelling, name in pairs:
        index.setdefault(_folded(spelling), set()).add(name)
    return index


def _only(candidates: set[str], name: str, place: str) -> str | None:
    if len(candidates) > 1:
        cause = f"it could be {' or '.join(map(repr, sorted(candidates)))}."
        raise ValueError(
            explained(f"{name!r} is ambiguous in {place}.", cause, "spell it exactly.")
        )
    return next(iter(candidates), None)


def _absent(name: str, place: str) -> str:
    return explained(
        f"there is no image {name!r} in {place}.",
        cause="no file has that path, with either kind of slash or in any letter case.",
        fix="give paths from there on, and no other column than a label that is a whole number.",
    )


class Folder:
    """The files under a folder."""

    def __init__(self, root: PathLike) -> None:
        self.name = os.fspath(root)
        self._listings: dict[str, dict[str, set[str]]] = {}

    def open(self, name: PathLike) -> IO[bytes]:
        path = os.path.join(self.name, name)
        return open(path if os.path.exists(path) else self._search(os.fspath(name)), "rb")

    def _search(self, name: str) -> str:
        path = os.sep if os.path.isabs(name) else self.name or os.curdir
        for part in re.split(r"[\\/]", name):
            if not os.path.exists(os.path.join(path, part)):
                if path not in self._listings:
                    files = os.listdir(path) if os.path.isdir(path) else []
                    as_utf8 = [(os.fsencode(file).decode(errors="replace"), file) for file in files]
                    self._listings[path] = _by_folded_name(as_utf8)
                found = _only(self._listings[path].get(_folded(part), set()), name, path)
                if found is None:
                    raise FileNotFoundError(_absent(name, os.path.abspath(self.name)))
                part = found
            path = os.path.join(path, part)
        return path


class Archive:
    """The files in a zip archive. `images` lists them, without documents and hidden files."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.path.abspath(path)
        self._file = SharedFile(functools.partial(zipfile.ZipFile, self.name))
        open(self.name, "rb").close()  # An absent file is not a damaged one.
        with reading(self.name, "a zip"), self._file.turn() as archive:
            files = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
        names = [info.filename for info in files]
        self.images = [name for name in names if not _NO_IMAGE.search(_folded(name))]
        # macOS writes names in UTF-8 without the flag that says so.
        unflagged = [info.filename for info in files if not info.flag_bits & _HAS_UTF8_NAME]
        as_utf8 = [(x.encode("cp437", "replace").decode(errors="replace"), x) for x in unflagged]
        self._index = _by_folded_name([*zip(names, names, strict=True), *as_utf8])

    def open(self, name: str) -> IO[bytes]:
        similar = self._index.get(_folded(name), set())
        found = name if name in similar else _only(similar, name, self.name)
        if found is None:
            raise MissingKey(_absent(name, self.name))
        with self._file.turn() as archive:
            info = archive.getinfo(found)
            if info.flag_bits & _IS_ENCRYPTED:
                cause = "it needs a password."
            elif info.file_size > MAX_MEMBER_BYTES:
                cause = f"it has {info.file_size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}."
            else:
                with reading(f"{found} in {self.name}", "part of a zip"):
                    return io.BytesIO(archive.read(info))
        fix = "unpack the archive, and read the folder with ImageDataset."
        raise ValueError(explained(f"cannot read {found} in {self.name}.", cause, fix))
