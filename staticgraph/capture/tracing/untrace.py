"""Finds the tracers in the user's objects, and puts arrays there. None of the user's code runs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import (
    AsyncGeneratorType,
    CellType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.origins import (
    Origin,
    nested,
    origin_of_class,
    origin_of_file,
    origin_of_module,
)
from staticgraph.capture.tracing.call_recorder import is_record, rebuilt
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.support.patches import MODULE_TYPES

MAX_OBJECTS = 5000
MAX_ITEMS = 256
"""Of each container, counted from the end, which is where a call adds to a history."""

Place = tuple[Any, Callable[[Any, Any, Any], None], Any, Any]
"""A value, and the function, holder and key with which to replace it."""
_LEAVES = frozenset({type(None), bool, int, float, str, set})
_FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_SEALED = (slice, MethodType, reversed, operator.itemgetter, BaseException)
"""These hold any value, and cannot be given another. So do the classes of `itertools`."""


class Sweep:
    """A search outwards from the values that it is shown, until `is_done`.

    `originals` has, by id, the tuples that were rebuilt to hold tracers, each with its original.
    """

    def __init__(
        self,
        replacement: Callable[[Tracer], Any],
        originals: dict[int, tuple[Any, Any]],
        skipped: tuple[type, ...] = (),
        is_done: Callable[[], bool] = bool,
    ) -> None:
        self._replacement, self._skipped, self._is_done = replacement, skipped, is_done
        # One that is held twice must stay one. Holding the old ones would keep their tracers alive.
        self._tuples = {key: original for key, (_, original) in originals.items()}
        self._queue: deque[Any] = deque()

    def add(self, *holders: Any) -> None:
        self._queue.extend(holders)

    def replaced(self, value: Any) -> Any:
        """Return what should stand in place of a value. What it holds is searched later."""
        kind = type(value)
        if kind is Tracer:
            return self._replacement(value)
        if issubclass(kind, tuple) and is_record(value):
            new = rebuilt(value, list(map(self.replaced, value)))
            if kind.__dictoffset__:
                self._queue.append(vars(value))
            return value if new is value else self._tuples.setdefault(id(value), new)
        if kind is MethodType and type(value.__self__) is Tracer:
            return getattr(self._replacement(value.__self__), value.__name__, None)
        if kind is frozenset and Tracer in map(type, value):
            return self._tuples.setdefault(id(value), frozenset(map(self.replaced, value)))
        if kind is np.ndarray and value.dtype.kind != "O":
            return value
        if kind not in _LEAVES and not issubclass(kind, self._skipped):
            self._queue.append(value)
        return value

    def through_containers(self) -> None:
        """Search all of the lists, tuples and dictionaries that lead from what was shown."""
        self._queue.extend(self._search(lambda holder: _items(holder, None), None))

    def through_objects(self) -> None:
        self._search(lambda holder: _places(holder, self._queue), MAX_OBJECTS)

    def through_referrers(self, recorder: Callable[[], Any]) -> None:
        """Ask the cycle collector what holds a recording's tracers. It scans the whole heap."""
        held = tuple([x for x in gc.get_referrers(recorder()) if type(x) is Tracer])
        for holder in gc.get_referrers(*held) if held else ():
            if issubclass(type(holder), tuple) and holder is not held:
                items = enumerate(tuple.__iter__(holder))
                self._mend((x, cpython.replace_item, holder, index) for index, x in items)
            elif type(holder) is not Tracer:
                self._mend(_places(holder, deque(), limit=None))
                self._rekey(holder)
            if issubclass(type(holder), _SEALED) or type(holder).__module__ == "itertools":
                tracers = [x for x in gc.get_referents(holder) if type(x) is Tracer]
                self._mend((x, cpython.replace_field, holder, x) for x in tracers)

    def _rekey(self, holder: Any) -> None:
        """The tracer of a scalar can be a key, and hashes as the scalar does."""
        base: Any = next((b for b in (OrderedDict, dict, set) if issubclass(type(holder), b)), None)
        if base is None or Tracer not in map(type, base.__iter__(holder)):
            return
        keys = [self.replaced(x) if type(x) is Tracer else x for x in base.__iter__(holder)]
        pairs = [] if base is set else list(zip(keys, base.values(holder), strict=True))
        base.clear(holder)
        for key, value in pairs:
            base.__setitem__(holder, key, value)
        if base is set:
            set.update(holder, keys)

    def _search(self, places: Callable[[Any], Iterator[Place]], limit: int | None) -> list[Any]:
        seen: dict[int, Any] = {}
        while self._queue and len(seen) != limit and not self._is_done():
            holder = self._queue.popleft()
            if id(holder) not in seen:
                seen[id(holder)] = holder
                self._mend(places(holder))
        return list(seen.values())

    def _mend(self, places: Iterator[Place]) -> None:
        # Another thread may resize a container meanwhile.
        with contextlib.suppress(RuntimeError, LookupError):
            for value, store, owner, key in places:
                if type(value) not in _LEAVES and (new := self.replaced(value)) is not value:
                    store(owner, key, new)


def _set_local(frame: Any, old: Any, new: Any) -> None:
    cpython.replace_locals(frame, lambda value: new if value is old else value)


def _places(holder: Any, queue: deque[Any], limit: int | None = MAX_ITEMS) -> Iterator[Place]:
    """Yield what an object holds. None of the user's code runs."""
    kind = type(holder)
    if kind is tuple:
        queue.extend([item for item in holder[:MAX_ITEMS] if type(item) is not Tracer])
    elif kind is MethodType:
        queue.extend((holder.__self__, holder.__func__))
    elif kind is FunctionType:
        yield from _places_of_function(holder, queue)
    elif kind in _FRAMES and (frame := getattr(holder, _FRAMES[kind])) is not None:
        yield from ((x, _set_local, frame, x) for x in list(frame.f_locals.values()))
    elif kind is CellType:
        with contextlib.suppress(ValueError):
            yield holder.cell_contents, setattr, holder, "cell_contents"
    elif issubclass(kind, type):
        if origin_of_class(holder) is Origin.USER:
            queue.extend(holder.__bases__)
            yield from ((x, type.__setattr__, holder, key) for key, x in vars(holder).items())
    elif kind not in MODULE_TYPES or origin_of_module(vars(holder).get("__name__")) is Origin.USER:
        yield from _items(holder, limit)
        yield from _attributes(holder, queue)


def _places_of_function(function: FunctionType, queue: deque[Any]) -> Iterator[Place]:
    queue.extend((*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__))
    if origin_of_file(function.__code__.co_filename) is Origin.USER:
        namespace = function.__globals__
        names = {name for code in nested(function.__code__) for name in code.co_names}
        for name in names & namespace.keys():
            yield namespace[name], dict.__setitem__, namespace, name


def _items(holder: Any, limit: int | None = MAX_ITEMS) -> Iterator[Place]:
    if type(holder) is np.ndarray and holder.dtype.kind == "O" and holder.flags.writeable:
        for index in itertools.islice(np.ndindex(holder.shape), limit):
            yield holder[index], np.ndarray.__setitem__, holder, index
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
