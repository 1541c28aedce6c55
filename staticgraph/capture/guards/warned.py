"""Notices the user's lines on which a library warns, which a replay would not do.

Python skips its filters for a warning that it has shown once, so such a line is remembered.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from staticgraph.capture import cpython
from staticgraph.capture.origins import Origin, origin_of_file

_FLOATING_POINT = " encountered in "  # Compiled code gives none of these anyway.

lines_that_warn: WeakKeyDictionary[CodeType, set[int]] = WeakKeyDictionary()


class WarningSpy:
    """The message pattern of a filter that matches nothing, and so changes nothing."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify: Callable[[], None] | None = notify
        self._thread, self._filters = threading.get_ident(), cpython.warning_filters()

    def start(self) -> None:
        self._filters.insert(0, ("ignore", self, Warning, None, 0))

    def stop(self) -> None:
        """It may be called again, and before `start`."""
        self._notify = None  # `catch_warnings` may have copied the filter.
        for filters in (self._filters, cpython.warning_filters()):
            filters[:] = [each for each in filters if each[1] is not self]

    def match(self, message: Any) -> None:
        if self._notify is None or threading.get_ident() != self._thread:
            return
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.LIBRARY:
            frame = frame.f_back
        is_users = frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.USER
        if frame is not None and is_users and _FLOATING_POINT not in str(message):
            lines_that_warn.setdefault(frame.f_code, set()).add(frame.f_lineno)
            self._notify()
