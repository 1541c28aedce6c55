"""Lets CuPy's functions take tracers while a call is recorded.

NumPy asks its arguments to dispatch. In CuPy only ufuncs and conversions ask for the array behind
an argument, and functions such as `stack` insist on the class. So they are shadowed meanwhile.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.capture.tracing import numpy_rules
from staticgraph.capture.tracing.gpus import are_on_gpus
from staticgraph.capture.tracing.tracer import Tracer, dispatch
from staticgraph.support.arrays import loaded_cupy

_CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "matmul")
_COMPARISONS = "__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"
_METHODS = """
    __matmul__ __setitem__ all any argmax argmin choose clip compress cumprod cumsum dot fill max
    mean min prod ptp put repeat round searchsorted std sum take trace var
"""
_NEED_NO_VALUES = (*numpy_rules.NEED_NO_VALUES, np.result_type, np.can_cast)

_lock = threading.Lock()
_shadowed: list[tuple[Any, str, Any, Any]] = []  # An owner, a name, its own value and the shadow.
_recordings: set[object] = set()


def _holds_tracer(value: Any) -> bool:
    return any(map(_holds_tracer, value)) if type(value) in (list, tuple) else type(value) is Tracer


@functools.cache
def _shadow(function: Callable[..., Any], rule: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def taking_tracers(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if not _holds_tracer(given):
            return function(*args, **kwargs)
        return dispatch(rule if are_on_gpus(given) else None, function, args, kwargs)

    return taking_tracers


@functools.cache
def _places(cupy: Any) -> list[tuple[Any, str, Any]]:
    """Return the owner, the name and the rule of each function that may refuse a tracer."""
    places: list[tuple[Any, str, Any]] = [(cupy, "size", np.size)]
    places += [(cupy.ndarray, name, None) for name in _METHODS.split()]
    for name, ufunc in zip(_COMPARISONS, numpy_rules.COMPARISONS, strict=True):
        places.append((cupy.ndarray, name, numpy_rules.OPERATORS[ufunc]))
    for ours, theirs in ((cupy, np), (cupy.linalg, np.linalg), (cupy.fft, np.fft)):
        for name, twin in vars(theirs).items():
            takes_arrays = type(twin) is type(np.stack) or name in _CONVERSIONS
            if takes_arrays and twin not in _NEED_NO_VALUES and name in vars(ours):
                places.append((ours, name, numpy_rules.FUNCTIONS.get(twin)))
    return places


def _cast_shadows() -> None:
    for owner, name, rule in _places(loaded_cupy()):
        shadow = _shadow(getattr(owner, name), rule)
        _shadowed.append((owner, name, vars(owner).get(name), shadow))
        setattr(owner, name, shadow)


def _lift_shadows() -> None:
    while _shadowed:
        owner, name, own, shadow = _shadowed[-1]
        if vars(owner).get(name) is shadow:
            delattr(owner, name) if own is None else setattr(owner, name, own)
        _shadowed.pop()


def _release(token: object) -> None:
    with _lock:
        _recordings.discard(token)
        if not _recordings:
            _lift_shadows()


def take_tracers(undo: list[Callable[[], Any]]) -> None:
    """Make CuPy, if it is in use, take tracers until the function that this appends is called."""
    if hasattr(loaded_cupy(), "linalg"):
        token = object()
        undo.append(lambda: _release(token))
        with _lock:
            _recordings.add(token)
            if len(_recordings) == 1:
                _cast_shadows()
