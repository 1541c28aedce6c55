"""Stand-ins, during a dry run, for functions that would ask a traced size for its number."""

from __future__ import annotations

import functools
import math
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from staticgraph.capture import cpython
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.variable import Variable
from staticgraph.ir.traced_sizes import TracedSize, computed

Undo = list[Callable[[], Any]]

_OF_MATH = ("exp", "log", "log2", "pow", "sqrt")
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


def shadow(namespace: dict[str, Any], name: str, value: Any, undo: Undo) -> None:
    if name in namespace:
        undo.append(functools.partial(namespace.update, {name: namespace[name]}))
    else:
        undo.append(functools.partial(namespace.pop, name, None))
    namespace[name] = value


def has_workers() -> bool:
    """Tell whether a pool's thread or a timer could run other code of the user's at any moment.

    It may need more of a global than the call's own lines do, as a dataset's reader might.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # As a cycle, it would keep the state looking shared.
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame and "staticgraph" not in thread.name:
            modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
            if isinstance(thread, threading.Timer) or any([x in _POOLS for x in modules]):
                return True
    return False


def shadow_functions(coverage: Coverage, undo: Undo) -> None:
    for name in _OF_MATH:
        shadow(vars(math), name, _taking_a_size(getattr(math, name)), undo)
    stand_ins = {"len": _Len(), "float": _taking_a_size(float), "int": _taking_a_size(int)}
    for name, stand_in in stand_ins.items():
        if name != "len" and has_workers():
            continue
        users = [ran for ran in coverage.functions.values() if name in ran.code.co_names]
        # No function passes for a class, as in `isinstance(x, int)`.
        doubters = [x for x in users if name != "len" and not cpython.only_calls(x.code, name)]
        barred = {id(ran.globals) for ran in doubters}
        for ran in users:
            if name not in ran.globals and id(ran.globals) not in barred:
                shadow(ran.globals, name, stand_in, undo)


def _taking_a_size(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        kinds = list(map(type, args))
        if kinds[:1] == [TracedSize] and {int, float}.issuperset(kinds[1:]) and not kwargs:
            return computed(function, *args)
        return function(*args, **kwargs)

    return stand_in


class _Len:
    """Passes for `len`, which itself would insist on an int."""

    __slots__ = ()
    __class__ = property(lambda self: type(len))  # type: ignore[assignment]

    def __call__(self, value: Any, /) -> Any:
        is_ours = type(value) is Tracer or getattr(type(value), "__len__", None) is Variable.__len__
        array = value.stored_array if is_ours and type(value) is not Tracer else value
        return array.shape[0] if type(array) is Tracer and array.shape else len(value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is len

    def __hash__(self) -> int:
        return hash(len)

    def __repr__(self) -> str:
        return repr(len)

    def __getattr__(self, name: str) -> Any:
        return getattr(len, name)
