"""Keeps a child process from waiting for a thread that it lacks, or a parent that is gone."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import Any

from staticgraph_kernels import system

compiling = threading.RLock()
"""Held for each compile. A fork waits for it, since half of one leaves LLVM and imports locked."""


class RenewedLock:
    """A reentrant lock, which a forked child finds free if another thread held it.

    Enter `current` itself: an interrupt cannot come between its `with` and its release.
    """

    def __init__(self) -> None:
        self.current = threading.RLock()
        _renewed.add(self)

    def renew(self) -> None:
        if self.current.acquire(blocking=False):
            self.current.release()
        else:
            self.current = threading.RLock()


def end_with_parent() -> None:
    """In a child of `multiprocessing`: end as soon as the parent has, even in the midst of work."""
    import multiprocessing

    parent: Any = multiprocessing.parent_process()
    forker = os.getppid()

    def watch() -> None:
        # A later fork of the parent holds its pipe open, and so can make it seem alive.
        while parent.is_alive() and os.getppid() == forker:
            parent.join(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


_renewed: weakref.WeakSet[RenewedLock] = weakref.WeakSet()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    compiling.acquire()
    _held_for_fork.append(compiling)
    # Any thread that drops a schedule enters LLVM, which llvmlite allows one at a time.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        library._lock.__enter__()
        _held_for_fork.append(library._lock)


def _after_fork() -> None:
    for _ in range(len(_held_for_fork)):
        _held_for_fork.pop().__exit__(None, None, None)


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in _renewed:
        lock.renew()


system.at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
