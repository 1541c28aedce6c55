"""Holds back the program's signal handlers, which a dry run would stop as unexpected code."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        number: handler
        for number in (signal.valid_signals() if is_main else ())
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    frames: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, frames.__setitem__)  # No watcher sees a call of C.
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in frames.items():
            handlers[number](number, frame)
