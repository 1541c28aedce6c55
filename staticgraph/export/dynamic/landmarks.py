"""The integers with which a model's Python could compare a size, or by which it could slice."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.origins import Origin, origin_of_file, origin_of_module
from staticgraph.support.patches import MODULE_TYPES

_MOST_ITEMS = 64  # A longer container holds data, and no settings.
_DEPTH = 3
_COMPARISONS = {dis.opmap["COMPARE_OP"], dis.opmap["CONTAINS_OP"]}


class Landmarks(NamedTuple):
    seen: set[int]
    compared: set[int]
    """Those of functions that compare anything."""


def landmarks_of(run: Callable[[], Any]) -> Landmarks:
    """Return the integers in the user's functions that `run` calls, and in what those name."""
    found = Landmarks(set(), set())

    def on_return(frame: FrameType, event: str, result: Any) -> Any:
        code = frame.f_code
        if event == "return":
            values = [*code.co_consts, *frame.f_locals.values()]
            values += [frame.f_globals.get(name) for name in code.co_names]
            numbers = set(_integers(values, code.co_names, _DEPTH))
            found.seen.update(numbers)
            if not _COMPARISONS.isdisjoint(code.co_code[::2]):
                found.compared.update(numbers)
        return on_return

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        # The constructors that Python generates for records have no file to tell them by.
        module = str(frame.f_globals.get("__name__"))
        origins = {origin_of_file(frame.f_code.co_filename), origin_of_module(module)}
        if origins != {Origin.USER} or module.startswith("namedtuple_"):
            return None
        frame.f_trace_lines = False
        return on_return

    outer = sys.gettrace()
    try:
        sys.settrace(on_call)
        run()
    finally:
        sys.settrace(outer)
    return found


def _integers(values: Iterable[Any], names: tuple[str, ...], depth: int) -> Iterator[int]:
    for value in values:
        kind = type(value)
        if issubclass(kind, int | np.integer) or (kind is float and value.is_integer()):
            yield abs(int(value))
        elif depth:
            yield from _integers(_parts(value, names), names, depth - 1)


def _parts(value: Any, names: tuple[str, ...]) -> list[Any]:
    """Return what code that uses `names` could read from a value, without running any of it."""
    kind = type(value)
    if kind in (slice, range):
        return [value.start, value.stop, value.step]
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)] if len(value) <= _MOST_ITEMS else []
    if issubclass(kind, tuple | list | set | frozenset):
        return list(value) if len(value) <= _MOST_ITEMS else []
    if kind in MODULE_TYPES or issubclass(kind, type):
        holders = getattr(value, "__mro__", [value]) if kind not in MODULE_TYPES else [value]
    else:
        holders = [value] * bool(kind.__dictoffset__) + list(kind.__mro__)
    return [own[name] for own in map(vars, holders) for name in names if name in own]
