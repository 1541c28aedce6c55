"""Ending the whole job when one rank fails, since the others would wait for it for ever."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import os
import sys
import threading
import time
from types import ModuleType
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

    status_of = vars(SystemExit)["code"]

    def read_status(request: SystemExit) -> Any:
        """Python has no hook for exits, but to carry one out it reads `code` with no frame left."""
        status = status_of.__get__(request)
        # Another thread's exit, or a forked loader's, does not end the rank.
        is_main = threading.current_thread() is threading.main_thread() and os.getpid() == process
        if is_main and sys._getframe().f_back is None and _is_failure(status):
            print(notice, file=sys.stderr)
            atexit.register(_let_output_through)
            set_abort_status(status)  # It takes effect after Python's usual clean-up.
        return status

    sys.excepthook = on_exception
    # `raise SystemExit` calls nothing that could be wrapped, so the class itself has to tell.
    (members,) = gc.get_referents(vars(SystemExit))
    members["code"] = property(read_status, status_of.__set__, status_of.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _have_exit_make_an_instance()


def _have_exit_make_an_instance() -> None:
    """Python 3.11's `sys.exit` makes no exception object unless something handles it."""
    original = sys.exit

    @functools.wraps(original)
    def exit(status: Any = None, /) -> None:
        raise SystemExit(status)

    for module in list(sys.modules.values()):  # With those that have imported it by name.
        names = vars(module) if type(module) is ModuleType else {}
        names.update({name: exit for name, value in list(names.items()) if value is original})


def _is_failure(status: Any) -> bool:
    return bool(status) if isinstance(status, int) else status is not None


def _let_output_through() -> None:
    sys.stderr.flush()
    sys.stdout.flush()
    time.sleep(_SECONDS_FOR_OUTPUT)  # The launcher drops what it has not yet forwarded.
