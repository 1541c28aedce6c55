"""Fetching one address, over a connection that may drop or pause."""

from __future__ import annotations

import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import IO, Any

from tqdm.auto import tqdm

from staticgraph._version import __version__

PATIENCE_SECONDS = 60.0
PAUSES_SECONDS: tuple[float, ...] = (0.2, 1, 4)
"""The waits after failures in a row that got no further. One more such failure is the last."""
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_CHUNK_BYTES = 2**16


class TransferError(OSError):
    """The fault is the network's or the server's, not the disk's."""

    may_pass = False


def fetch(url: str, path: str, is_verified: bool) -> None:
    """Write what `url` holds to `path`. `is_verified` says that the caller has its checksum."""
    name = url.rpartition("/")[2]
    with open(path, "wb") as file, tqdm(desc=name, unit="B", unit_scale=True, disable=None) as bar:
        transfer, furthest, pauses = _Transfer(url, file, bar, is_verified), 0, iter(PAUSES_SECONDS)
        while True:
            try:
                return transfer.attempt()
            except TransferError as error:
                if file.tell() > furthest:
                    furthest, pauses = file.tell(), iter(PAUSES_SECONDS)
                if not error.may_pass or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)


class _Transfer:
    def __init__(self, url: str, file: IO[bytes], bar: Any, is_verified: bool) -> None:
        self._url, self._file, self._bar, self._is_verified = url, file, bar, is_verified
        self._version: str | None = None  # What the server calls the contents that have arrived.
        self._size: int | None = None

    def attempt(self) -> None:
        for start, chunk in self._chunks():
            if start != self._file.tell():
                self._file.truncate(self._file.seek(start))
            self._file.write(chunk)
            self._bar.total = self._size
            self._bar.update(self._file.tell() - self._bar.n)

    def _chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield pieces with their offsets. Errors in writing them are not raised in here."""
        try:
            with urllib.request.urlopen(self._request(), timeout=PATIENCE_SECONDS) as response:
                position = self._start_of(response)
                yield position, b""
                while chunk := response.read1(_CHUNK_BYTES):
                    yield position, chunk
                    position += len(chunk)
            if self._size not in (None, position):
                raise ConnectionError(f"it ended after {position:,} of {self._size:,} bytes")
        except (OSError, http.client.HTTPException) as error:
            raise self._failure(error) from error

    def _request(self) -> urllib.request.Request:
        headers = {"User-Agent": f"staticgraph/{__version__}"}
        # Without a version or a checksum, the rest could be that of another file.
        if self._file.tell() and (self._version or self._is_verified):
            headers["Range"] = f"bytes={self._file.tell()}-"
            headers |= {"If-Range": self._version} if self._version else {}
        return urllib.request.Request(self._url, headers=headers)

    def _start_of(self, response: Any) -> int:
        headers, tag = response.headers, response.headers.get("ETag", "W/")
        version = headers.get("Last-Modified") if tag.startswith("W/") else tag
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            length = headers.get("Content-Length", "")
            self._version, self._size = version, int(length) if length.isdecimal() else None
            return 0
        span, _, size = headers.get("Content-Range", "").partition("/")
        self._size = int(size) if size.isdecimal() else self._size
        if not span.startswith(f"bytes {self._file.tell()}-") or version not in (
            None,
            self._version,
        ):
            self._version, self._is_verified = None, False
            raise ConnectionError("the server sent another part than was asked for")
        return self._file.tell()

    def _failure(self, error: Exception) -> TransferError:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            failure = TransferError(error)
            failure.may_pass = error.code in _PASSING_STATUSES
            return failure
        reason = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(reason, TimeoutError):
            failure = TransferError(f"the server was silent for {PATIENCE_SECONDS:g} seconds")
            failure.may_pass = self._file.tell() > 0  # One that never answered has had its time.
        else:
            failure = TransferError(str(reason))
            has_dropped = isinstance(reason, ConnectionError | http.client.IncompleteRead)
            failure.may_pass = has_dropped or (self._file.tell() > 0 and self._size is not None)
        return failure
