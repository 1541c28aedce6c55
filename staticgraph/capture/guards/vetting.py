"""Keeps tracers from code that could tell them from arrays.

Before a function that no proof covers runs, its whole code is vetted. If it is in any doubt, the
call is *exposed*: from then on the user's code has real arrays, and only Variables are traced.
"""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.guards.bytecode import Coverage, Mentions, Ran
from staticgraph.capture.guards.kinds import PARTS
from staticgraph.capture.guards.purity import PROBES, Impure, is_converter, is_plain, is_pure
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.origins import Origin, is_constant, origin_of_class, origin_of_file
from staticgraph.capture.tracing import array_recorder, numpy_rules
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer, read, tells_tracer
from staticgraph.capture.tracing.untrace import Sweep
from staticgraph.core.variable import Variable
from staticgraph.ir.obstacles import Obstacle
from staticgraph.support.arrays import is_array
from staticgraph.support.patches import MODULE_TYPES
from staticgraph.support.tree import leaves

MAX_VALUES = 2000
_ITEMS = 32  # Of a container. Of the rest, only those that could lead to code are vetted.
_DATA = frozenset({type(None), bool, int, float, str, np.ndarray, Tracer, Variable})
_CONTAINERS = (dict, list, tuple)
_VETTINGS = 8  # Of one function in one call.
_RECORDING_FILES = {module.__file__ for module in (numpy_rules, array_recorder)}
_ROOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "transaction.py")
_HARMLESS = {"print", "type", *PROBES}  # The watcher sees to the uses of all but `print`.
_THREAD_PACKAGES = {"asyncio", "concurrent", "multiprocessing", "queue", "_queue", "threading"}


class Vetter:
    """Vets the functions of one call."""

    def __init__(self, recording: CallRecording) -> None:
        self.recording = recording
        self.sees_probes = False  # Whether the watcher answers for `hasattr` and its kin.
        self._counts: dict[CodeType, int] = {}

    def vet(self, frame: FrameType, *found_by_name: Any) -> None:
        """Vet a function that is running, with any values that it has got from `getattr`."""
        recording, code = self.recording, frame.f_code
        count = self._counts[code] = self._counts.get(code, 0) + 1
        # Once exposed, only threads are of concern, and installed libraries have their own.
        skips = recording.exposed and (recording.plain or "-packages" in code.co_filename)
        skips = skips or (count > _VETTINGS and all(map(is_constant, found_by_name)))
        found = set() if skips else set(self._doubts(frame, found_by_name))
        if Obstacle.THREADS in found and not interrupts_recording():
            self.expose(frame, Obstacle.THREADS)
            recording.stop_tracing(Obstacle.THREADS)
        elif recording.exposed:  # The framework may have passed one on.
            cpython.replace_locals(frame, lambda x: read(x) if type(x) is Tracer else x)
            if not recording.began_exposed:
                self._untrace([frame]).through_containers()
        elif found:
            self.expose(frame, Obstacle.SEES_TRACERS)

    def check_operands(self, frame: FrameType, chains: list[tuple[str, ...]]) -> None:
        """Expose the call if a line is about to take a tracer's type, or to assign its shape."""
        if self.recording.exposed and not self.recording.began_exposed:
            self._untrace([frame]).through_containers()
        for root, *names in chains:
            value = frame.f_locals.get(root, Tracer)
            for name in names:
                value = inspect.getattr_static(value, name, Tracer)
                value = Tracer if inspect.isdatadescriptor(value) else value
            if issubclass(type(value), Tracer | type):  # The type of a class is `type` itself.
                self.expose(frame, Obstacle.SEES_TRACERS)

    def expose(self, frame: FrameType, obstacle: Obstacle) -> None:
        recording = self.recording
        if recording.exposed or interrupts_recording():
            return
        recording.keep_python(obstacle)
        recording.exposed = True
        recording.distrust()
        sweep = self._untrace(frames_of_call(frame))
        sweep.through_containers()
        sweep.through_objects()

    def _untrace(self, frames: Iterable[FrameType]) -> Sweep:
        """Put arrays in the user's variables, and return the sweep that can go on from them.

        A tracer on a frame's stack is out of reach, so it is caught when it gets to be a variable.
        """
        sweep = Sweep(self.recording.exposure, self.recording.originals, skipped=(Variable,))
        for frame in () if interrupts_recording() else frames:
            if origin_of_file(frame.f_code.co_filename) is Origin.USER:
                cpython.replace_locals(frame, sweep.replaced)
        return sweep

    def _doubts(self, frame: FrameType, more: tuple[Any, ...]) -> Iterator[Obstacle]:
        mentions, is_doubtful = _mentions_of(frame.f_code)
        if is_doubtful or (mentions.has_while and has_onlookers()):  # That may look at a tracer.
            yield Obstacle.SEES_TRACERS
        names, values = set(mentions.attributes), [*frame.f_locals.values(), *more]
        for _, (name, *rest), _ in mentions.references:
            if name not in _HARMLESS:
                value = frame.f_globals.get(name, frame.f_builtins.get(name))
                while rest and isinstance(value, ModuleType):
                    value = vars(value).get(rest.pop(0), _UNKNOWN)
                names.update(rest)
                values.append(value)
        # `xp` may have come from anywhere.
        values += [vars(np).get(name, _UNKNOWN) for name in names & {"random", "lib", "ma"}]
        seen: set[int] = set()
        for value in values:  # It grows meanwhile.
            if len(seen) > MAX_VALUES:
                yield Obstacle.SEES_TRACERS
                return
            if id(value) not in seen and not is_constant(value):
                seen.add(id(value))
                self.recording.meets_real_arrays |= type(value) is np.ndarray and value.ndim > 1
                if mentions.searches and is_converter(value):  # The array is not its tracer.
                    yield Obstacle.SEES_TRACERS
                if _works_with_threads(value):
                    yield Obstacle.THREADS
                elif _is_iterator(value):
                    values += [] if type(value) is GeneratorType else gc.get_referents(value)
                elif _is_foreign(value):
                    yield Obstacle.SEES_TRACERS
                elif isinstance(value, type) or not (callable(value) and is_pure(value)):
                    values += (parts := _parts(value, names))
                    # A container finds an item by identity, and so an array but not its tracer.
                    searches = mentions.compares_objects and issubclass(type(value), _CONTAINERS)
                    if searches and np.ndarray in map(type, parts):
                        yield Obstacle.SEES_TRACERS
        if not self.sees_probes and not set(PROBES).isdisjoint(frame.f_code.co_names):
            texts = leaves([frame.f_code.co_consts, *filter(is_constant, values)])
            names_one = any(type(x) is str and _is_tracers_own(x) for x in texts)
            if names_one or mentions.probes_any_name:
                yield Obstacle.SEES_TRACERS
        if self.recording.has_index_arguments and self.recording.meets_real_arrays:
            yield Obstacle.SEES_TRACERS


_UNKNOWN = sys.intern  # For a name that a module makes on demand: any function that is not listed.


@functools.lru_cache(maxsize=2048)
def _mentions_of(code: CodeType) -> tuple[Mentions, bool]:
    """Return what a function's lines can name, and whether its code alone is a cause for doubt."""
    lines = {line for _, _, line in code.co_lines() if line is not None}
    problems: list[Impure] = []
    mentions = Mentions(Coverage({id(code): Ran(code, {}, lines)}), problems.append)
    return mentions, bool(problems) or mentions.tests_identity


def _is_tracers_own(name: str) -> bool:
    return hasattr(Tracer, name) and tells_tracer(float, name)


def _works_with_threads(value: Any) -> bool:
    cls = value if isinstance(value, type) else type(value)
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if type(value) is FunctionType:
        packages = {str(value.__module__).partition(".")[0]} - {"threading"}
    return not _THREAD_PACKAGES.isdisjoint(packages) and not issubclass(cls, threading.local)


def _is_iterator(value: Any) -> bool:
    """Tell whether this only passes on what it holds, or what code that is watched yields."""
    kind = type(value)
    if kind is GeneratorType:
        return origin_of_file(value.gi_code.co_filename) is not Origin.LIBRARY
    is_built_in = kind.__module__ in ("builtins", "itertools")
    return is_built_in and hasattr(kind, "__next__") and origin_of_class(kind) is Origin.LIBRARY


def _is_foreign(value: Any) -> bool:
    """Tell whether this may lead to code that is not watched, and not known to take tracers."""
    kind = type(value)
    if kind is Tracer or is_array(value) or kind in (*PARTS, *MODULE_TYPES, set, frozenset):
        return False
    if kind is FunctionType:
        return origin_of_file(value.__code__.co_filename) is Origin.LIBRARY and not (
            "__wrapped__" in vars(value) or is_pure(value)
        )
    if isinstance(value, type):
        return not is_plain(value) and not is_pure(value) and not issubclass(value, _INERT)
    return not (is_plain(kind) or issubclass(kind, _INERT) or (callable(value) and is_pure(value)))


_INERT = (enum.Enum, property, classmethod, staticmethod, BaseException)


def _parts(value: Any, names: set[str]) -> list[Any]:
    """Return what code with these attribute names can get from a value, running none of its own."""
    kind = type(value)
    if kind is Tracer or is_array(value) or issubclass(kind, Variable):
        return []
    found = [getattr(value, part) for part in PARTS.get(kind, ())]
    if issubclass(kind, _CONTAINERS):
        base: Any = next(x for x in _CONTAINERS if issubclass(kind, x))
        items = dict.values(value) if base is dict else base.__iter__(value)
        items = list(itertools.islice(items, MAX_VALUES))
        found += items[:_ITEMS] + [x for x in items[_ITEMS:] if type(x) not in _DATA]
        found += [_UNKNOWN] * (len(items) == MAX_VALUES)
    classes = value.__mro__ if isinstance(value, type) else kind.__mro__
    tables: list[Any] = [vars(x) for x in classes if origin_of_class(x) is Origin.USER]
    if kind.__dictoffset__ and not isinstance(value, type):
        tables.append(object.__getattribute__(value, "__dict__"))
    for table in tables:
        for name in table.keys() & {*names, "__call__", "__wrapped__"}:
            is_slot = inspect.ismemberdescriptor(table[name]) and not isinstance(value, type)
            found.append(getattr(value, name, None) if is_slot else table[name])
    return [x for x in found if not inspect.ismemberdescriptor(x)]


def frames_of_call(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers, as far as the decorated function."""
    while frame is not None and frame.f_code.co_filename != _ROOT:
        yield frame
        frame = frame.f_back


def interrupts_recording() -> bool:
    """Tell whether code was called from the recorder, as a shape rule or a finalizer can be.

    Running what is pending would then renumber the operands of a half-recorded operation.
    """
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(file in _RECORDING_FILES for file in files)
