"""Arrays that NumPy makes from sizes alone, as in `np.arange(len(x))[:, None] % 7`.

A real call computes them at once, and its graph takes them as inputs. A dry run makes them lines of
its size program, so that a replay computes them for each new size with the same calls of NumPy.
"""

from __future__ import annotations

import functools
import operator
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.origins import Origin, is_constant, origin_of_file
from staticgraph.capture.resizing.shadows import Undo, has_workers, shadow
from staticgraph.capture.tracing.aliasing import have_distinct_owners
from staticgraph.capture.tracing.array_recorder import ArrayRecording, is_liftable
from staticgraph.capture.tracing.trace import type_token
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.ir.op import slot
from staticgraph.ir.traced_sizes import SizeProgram, TracedSize, computed, example_of, examples_of
from staticgraph.support.arrays import Array

_MAKERS = "arange array asarray eye full identity linspace ones tri zeros"
"""NumPy does not hand these over to a tracer."""
_MOST_BYTES = 512 << 20  # A dry run holds all its arrays at once, in each of its examples.


class _Unfoldable(Exception):
    pass


class SizedArrays:
    def __init__(self, recording: ArrayRecording, program: SizeProgram) -> None:
        self._recording, self._program = recording, program
        self.lines: dict[int, TracedSize] = {}  # What computes each, by the id of its example.
        self._bytes = 0
        self.tables: list[Array] = []  # The captured arrays that the program reads.
        self._places: list[tuple[dict[str, Any], str, Tracer]] = []  # Of the captured arrays.

    def shadow_makers(self, undo: Undo) -> None:
        for name in _MAKERS.split():
            shadow(vars(np), name, self._shadow(getattr(np, name)), undo)

    def shadow_captured(self, walk: Walk, undo: Undo) -> None:
        """Put tracers in place of globals and attributes, so that `table[:n]` folds too."""
        if has_workers() or not have_distinct_owners(*walk.compared.values()):
            return  # One could be written to by a thread, or through another.
        if "at" in walk.mentions.users_attributes:
            return  # `ufunc.at` writes to a locked array too.
        tracers = {
            key: self._captured(array, undo)
            for key, array in walk.compared.items()
            if key not in walk.state and _is_ordinary(array) and array.base is None
        }
        tables = [ran.globals for ran in walk.mentions.coverage.functions.values()]
        for table in [*tables, *[vars(holder) for holder, _ in walk.tables]]:
            for name, value in list(table.items()):
                if id(value) in tracers:
                    shadow(table, name, tracers[id(value)], undo)
                    self._places.append((table, name, table[name]))

    def require_captured_in_place(self) -> None:
        """Putting the arrays back would hide an assignment from the replay."""
        if any([table.get(name) is not tracer for table, name, tracer in self._places]):
            self._program.refuse("it replaces an array that it has captured")

    def _captured(self, array: Array, undo: Undo) -> Tracer:
        undo.append(functools.partial(array.setflags, write=array.flags.writeable))
        tables, place, program = self.tables, len(self.tables), self._program
        tables.append(_locked(array))
        return self._tracer_of(program.call(lambda _: tables[place].view(), program.sizes[0]))

    def _shadow(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def taking_sizes(*args: Any, **kwargs: Any) -> Any:
            origin = origin_of_file(sys._getframe(1).f_code.co_filename)
            is_ours = slot.recorder is self._recording and origin in (Origin.USER, Origin.FRAMEWORK)
            tracer = self.fold(function, args, kwargs) if is_ours else None
            return function(*args, **kwargs) if tracer is None else tracer

        return taking_sizes

    def fold(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Tracer | None:
        """Return the result of a call whose operands all follow from sizes, or are constants."""
        operands: list[TracedSize] = []
        try:
            arguments = self._filler((args, kwargs), operands)
        except _Unfoldable:
            return None
        if not operands:
            return None

        def call(*values: Any) -> Array:
            return _without_warnings(function, *arguments(values))

        self._recording.check_error_state()
        with self._recording.unwatched(), np.errstate(all="ignore"):
            return self._tracer_of(self._program.call(call, *operands))

    def _filler(self, value: Any, operands: list[TracedSize]) -> Callable[[Any], Any]:
        """Return what rebuilds a value from those of its `operands`, which this collects."""
        kind = type(value)
        if kind is TracedSize or (kind is Tracer and id(value._real) in self.lines):
            place = len(operands)
            operands.append(value if kind is TracedSize else self.lines[id(value._real)])
            return lambda values: values[place]
        if kind is dict:
            named = {key: self._filler(item, operands) for key, item in value.items()}
            return lambda values: {key: fill(values) for key, fill in named.items()}
        if kind in (list, tuple, slice):
            items = (value.start, value.stop, value.step) if kind is slice else value
            parts = [self._filler(item, operands) for item in items]
            make = (lambda bounds: slice(*bounds)) if kind is slice else kind
            return lambda values: make([fill(values) for fill in parts])
        if kind is np.ndarray and is_liftable(value):
            value = _locked(value.copy("K"))
        elif kind is Tracer or not (is_constant(value) or kind is type):
            raise _Unfoldable
        return lambda _: value

    def _tracer_of(self, line: TracedSize) -> Tracer:
        array, program = example_of(line), self._program
        if not _is_ordinary(array):
            program.refuse("NumPy makes more of its sizes than an ordinary array")
        self._bytes += sum([x.nbytes for x in examples_of(line) if _is_new(x)])
        if self._bytes > _MOST_BYTES:
            program.refuse("the arrays that NumPy makes from its sizes are too large")
        _locked(array)  # A write then ends the attempt.
        program.decide(_is_like, line, _form_of(array))
        if id(array) in self.lines:  # It was an operand, and may not be so for other sizes.
            program.decide(operator.is_, line, self.lines[id(array)])
            return self._recording.lifted[id(array)]
        self.lines[id(array)] = line
        tracer = self._recording.lift(array, shared=False)
        tracer.shape = tuple([computed(np.size, line, axis) for axis in range(array.ndim)])
        tracer._type = type_token(tracer.shape, array.dtype)
        return tracer


def _without_warnings(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A warning raises, so that the call's own Python gives it: each time, and at its own line."""
    filters = cpython.warning_filters()
    filters.insert(0, _RAISING)
    try:
        return function(*args, **kwargs)
    finally:
        filters.remove(_RAISING)


class _WithinLine:
    """The message pattern of a filter that other threads share, and an interrupt may leave."""

    def match(self, message: Any) -> bool:
        frames = traceback.walk_stack(sys._getframe())
        return any([frame.f_code is _without_warnings.__code__ for frame, _ in frames])


_RAISING = "error", _WithinLine(), Warning, None, 0


def _is_new(value: Any) -> bool:
    return type(value) is np.ndarray and value.base is None


def _is_ordinary(value: Any) -> bool:
    return type(value) is np.ndarray and is_liftable(value) and bool(value.shape)


def _locked(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _form_of(array: Array) -> tuple[Any, ...]:
    return type(array), array.ndim, array.dtype, array.flags.c_contiguous


def _is_like(array: Array, form: tuple[Any, ...]) -> bool:
    return _form_of(array) == form
