"""Carries a call into the processes that `multiprocessing` starts without forking this one."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any


class _Call:
    def __init__(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def call_at_start(function: Callable[..., None], *arguments: Any) -> None:
    """Have each new worker call `function` before it imports the main script again.

    A worker's first act is to unpickle its preparation data, so the call travels in those.
    """
    earlier = spawn.get_preparation_data

    def with_call(name: str) -> dict[str, Any]:
        return {**earlier(name), (function.__name__, *arguments): _Call(function, arguments)}  # type: ignore[dict-item]

    spawn.get_preparation_data = with_call
    if "forkserver" in multiprocessing.get_all_start_methods():
        # By default the server imports the main script, and it gets no preparation data.
        multiprocessing.set_forkserver_preload(["staticgraph"])
