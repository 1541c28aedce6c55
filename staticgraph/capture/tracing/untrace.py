"""Finds the tracers that a finished call left in the user's objects, and puts arrays there."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from staticgraph.capture.origins import (
    Origin,
    nested,
    origin_of_class,
    origin_of_file,
    origin_of_module,
)
from staticgraph.capture.tracing.call_recorder import is_record, rebuilt
from staticgraph.capture.tracing.tracer import State, Tracer, real_of, root_of, state_of

MAX_OBJECTS = 5000
MAX_ITEMS = 256
"""Of each container, counted from the end, which is where a call adds to a history."""

Place = tuple[Any, Callable[[Any, Any, Any], None], Any, Any]
"""A value, and the function, holder and key with which to replace it."""
_LEAVES = frozenset({type(None), bool, int, float, str, set, np.ndarray})


def sweep(roots: list[Any], recorder: Callable[[], Any], whole: bool = False) -> None:
    """Search outwards from `roots`, until the weakly referenced `recorder` has no tracer left.

    With `whole`, the search is not limited, and goes only through lists, tuples and dictionaries.
    """
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and (whole or len(seen) < MAX_OBJECTS) and recorder() is not None:
        holder = queue.popleft()
        if id(holder) not in seen:
            seen[id(holder)] = holder
            # Another thread may resize a container meanwhile.
            with contextlib.suppress(RuntimeError, LookupError):
                places = _items(holder, None) if whole else _places(holder, queue)
                for value, store, owner, key in places:
                    if type(value) not in _LEAVES and (real := _real(value, queue)) is not value:
                        store(owner, key, real)


def _real(value: Any, queue: deque[Any]) -> Any:
    kind = type(value)
    if kind is Tracer:
        has_value = state_of(root_of(value)) is not State.PENDING
        return real_of(value) if value._recorder.closed and has_value else value
    if issubclass(kind, tuple) and is_record(value):
        return rebuilt(value, [_real(item, queue) for item in value])
    queue.append(value)
    return value


def _places(holder: Any, queue: deque[Any]) -> Iterator[Place]:
    """Yield what an object holds. None of the user's code runs."""
    kind = type(holder)
    if kind is tuple:
        queue.extend([item for item in holder[:MAX_ITEMS] if type(item) is not Tracer])
    elif kind is MethodType:
        queue.extend((holder.__self__, holder.__func__))
    elif kind is FunctionType:
        yield from _places_of_function(holder, queue)
    elif kind is CellType:
        with contextlib.suppress(ValueError):
            yield holder.cell_contents, setattr, holder, "cell_contents"
    elif issubclass(kind, type):
        if origin_of_class(holder) is Origin.USER:
            queue.extend(holder.__bases__)
            yield from ((x, type.__setattr__, holder, key) for key, x in vars(holder).items())
    elif kind is not ModuleType or origin_of_module(vars(holder).get("__name__")) is Origin.USER:
        yield from _items(holder)
        yield from _attributes(holder, queue)


def _places_of_function(function: FunctionType, queue: deque[Any]) -> Iterator[Place]:
    queue.extend((*(function.__closure__ or ()), function.__defaults__))
    if origin_of_file(function.__code__.co_filename) is Origin.USER:
        namespace = function.__globals__
        names = {name for code in nested(function.__code__) for name in code.co_names}
        for name in names & namespace.keys():
            yield namespace[name], dict.__setitem__, namespace, name


def _items(holder: Any, limit: int | None = MAX_ITEMS) -> Iterator[Place]:
    base: Any = next((b for b in (dict, list, deque) if issubclass(type(holder), b)), None)
    if base is not None:
        keys = dict.keys(holder) if base is dict else range(base.__len__(holder))
        for key in itertools.islice(reversed(keys), limit):
            yield base.__getitem__(holder, key), base.__setitem__, holder, key


def _attributes(holder: Any, queue: deque[Any]) -> Iterator[Place]:
    kind = type(holder)
    if issubclass(kind, BaseException):
        yield holder.args, object.__setattr__, holder, "args"
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError, TypeError):
            yield from _items(object.__getattribute__(holder, "__dict__"))
    if origin_of_class(kind) is Origin.USER:
        queue.append(kind)
    for base in kind.__mro__:
        if "__slots__" in vars(base) and origin_of_class(base) is not Origin.LIBRARY:
            for member in vars(base).values():
                if type(member) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield member.__get__(holder), MemberDescriptorType.__set__, member, holder
