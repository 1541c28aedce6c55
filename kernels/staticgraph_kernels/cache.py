"""Compiled code on disk. Whatever goes wrong here costs a recompile and nothing else."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path

from staticgraph_kernels import system

MAX_BYTES = 256 << 20
_MAX_ENTRY_BYTES = 16 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32
_WRITES_BETWEEN_TRIMS = 256


@functools.cache
def _generator_digest() -> bytes:
    """Identify the code generator by its source, so that no edit can meet a stale entry."""
    import llvmlite

    digest = hashlib.sha256(llvmlite.__version__.encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.digest()


def key_for(*facts: object) -> str:
    """Return the name of the entry for everything that determines a piece of code."""
    return hashlib.sha256(_generator_digest() + repr(facts).encode()).hexdigest()[:40]


class DiskCache:
    """Entries are machine code, so a folder that another user can write to is not used."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        with contextlib.suppress(OSError, RuntimeError):
            shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            folder = Path(os.environ.get("STATICGRAPH_CACHE_DIR") or Path(shared, "staticgraph"))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if system.is_private(folder, folder.stat()):
                self.folder = folder
            else:
                warnings.warn(
                    f"the kernel cache {folder} is not used, because another user can write to "
                    "it; run `chmod go-w` on it, or set STATICGRAPH_CACHE_DIR to your own folder "
                    "(on Windows, one in your profile)",
                    stacklevel=2,
                )

    def read(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            with open(path := self.folder / (key + _SUFFIX), "rb") as file:
                if not system.is_private(path, os.fstat(file.fileno())):
                    return None
                seal, content = file.read(_DIGEST_BYTES), file.read(_MAX_ENTRY_BYTES)
        except OSError:
            return None
        return content if seal == _seal(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        if self.folder is None:
            return
        with contextlib.suppress(OSError):
            descriptor, temporary = tempfile.mkstemp(_SUFFIX, "partial-", self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_seal(key, content) + content)
                system.replace(temporary, self.folder / (key + _SUFFIX))
            except BaseException:
                os.unlink(temporary)
                raise
            # Keys are uniformly spread, so this needs no count that processes would share.
            if int(key[:8], 16) % _WRITES_BETWEEN_TRIMS == 0:
                self.trim()

    def trim(self) -> None:
        """Delete the oldest entries until the rest fit in `MAX_BYTES`."""
        assert self.folder is not None
        entries = [(file.stat(), file) for file in self.folder.glob("*" + _SUFFIX)]
        total = 0
        for status, file in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_BYTES:
                file.unlink(missing_ok=True)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
