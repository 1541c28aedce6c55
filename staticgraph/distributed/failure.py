"""Ending the whole job when one rank fails, since the others would wait for it for ever."""

from __future__ import annotations

import atexit
import builtins
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_SECONDS_FOR_OUTPUT = 0.2


@functools.cache
def end_job_on_failure() -> None:
    """Make an uncaught exception, or an exit with a failing status, stop every rank."""
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    print_traceback, process = sys.excepthook, os.getpid()
    notice = f"Rank {MPI.COMM_WORLD.rank} failed, so all ranks are being stopped."

    def on_exception(*exception: Any) -> None:
        try:
            print(notice, file=sys.stderr)
            print_traceback(*exception)
            _let_output_through()
        finally:
            MPI.COMM_WORLD.Abort(1)

    class Exit(SystemExit):
        """Python has no hook for exits, but to carry one out it reads `code` with no frame left."""

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name == "code" and sys._getframe().f_back is None and _is_failure(value):
                print(notice, file=sys.stderr)
                atexit.register(_let_output_through)
                set_abort_status(value)  # It takes effect after Python's usual clean-up.
            return value

    def watched(exit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(exit)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            try:
                exit(*args, **kwargs)
            except SystemExit as request:
                # Another thread's exit, or a forked loader's, does not end the rank.
                in_main = threading.current_thread() is threading.main_thread()
                if in_main and os.getpid() == process and _is_failure(request.code):
                    raise Exit(*request.args) from None
                raise

        return wrapper

    sys.excepthook = on_exception
    for module, name in (sys, "exit"), (builtins, "exit"), (builtins, "quit"):
        if hasattr(module, name):
            setattr(module, name, watched(getattr(module, name)))


def _is_failure(status: Any) -> bool:
    return bool(status) if isinstance(status, int) else status is not None


def _let_output_through() -> None:
    sys.stderr.flush()
    sys.stdout.flush()
    time.sleep(_SECONDS_FOR_OUTPUT)  # The launcher drops what it has not yet forwarded.
