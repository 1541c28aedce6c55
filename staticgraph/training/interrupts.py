"""Ctrl-C, put off until training is between two iterations."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any, Self


class DeferredInterrupt:
    """Within this block a first Ctrl-C only sets `is_pending`, and a second one raises at once.

    A handler of the program's own stays in force.
    """

    is_pending = False

    def __enter__(self) -> Self:
        self._process = os.getpid()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.is_pending or os.getpid() != self._process:  # A forked worker has no iterations.
            raise KeyboardInterrupt
        self.is_pending = True

    def __exit__(self, kind: Any, *exception: object) -> None:
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and kind is None:
            raise KeyboardInterrupt
