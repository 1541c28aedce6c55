"""Carries a call into the processes that `multiprocessing` starts without forking this one."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any, NamedTuple


class _Call(NamedTuple):
    """Unpickling it makes the call."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


_CALLS: set[_Call] = set()


def call_at_start(function: Callable[..., None], *arguments: Any) -> None:
    """Have each new worker call `function` before it imports the main script again.

    A worker's first act is to unpickle its preparation data, so the call travels in those.
    """
    if not _CALLS:
        earlier = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: {**earlier(name), __name__: list(_CALLS)}
        if "forkserver" in multiprocessing.get_all_start_methods():
            from multiprocessing.forkserver import _forkserver

            # The server gets no preparation data, so only its workers may import the main script.
            preload = _forkserver._preload_modules  # type: ignore[attr-defined]
            names = ["staticgraph" if name == "__main__" else name for name in preload]
            multiprocessing.set_forkserver_preload(names)
    _CALLS.add(_Call(function, arguments))
