"""Writes a replay whose sizes follow from those of its arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.codegen import Source
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.guards.replay import Run, Writer
from staticgraph.capture.resizing.binding import Binder, Resolve
from staticgraph.capture.resizing.dry_run import DryRun
from staticgraph.capture.tracing.inputs import TraceInput
from staticgraph.capture.tracing.tracer import root_of, view_of
from staticgraph.ir.numbering import map_op
from staticgraph.ir.op import Op
from staticgraph.ir.traced_sizes import TracedSize, example_of

_STRIDES = "it depends on the strides of an array of changing size"


class ResizingWriter(Writer):
    """`run` is that of the real call, with the dry run's inputs and outputs."""

    recording: DryRun

    def __init__(
        self,
        walk: Walk,
        dry: DryRun,
        run: Run,
        segment: Segment | None,
        binder: Binder,
        make_tape: Any,
    ) -> None:
        super().__init__(walk, dry, run, segment)
        self.binder, self._make_tape = binder, make_tape
        if not dry.resized.keys() <= walk.state.keys() - walk.compared.keys():
            raise Impure("it can reach an array of changing size other than as an argument")

    def _patience(self) -> list[float]:
        return [math.inf]

    def _guard_layout(self, array: Any, name: Source) -> None:
        if id(array) not in self.recording.resized:
            super()._guard_layout(array, name)
        elif array.flags.c_contiguous:
            self.code.miss_if(f"not {name}.flags.c_contiguous")
        else:
            raise Impure(_STRIDES)

    def _inputs(self) -> list[Source]:
        walk, code, shapes = self.walk, self.code, []
        for key in self.recording.resized:
            array, name = walk.reached[key]
            walk.unchecked.pop(key, None)
            code.require_identity(f"type({name})", type(array))
            code.require_value(f"{name}.dtype", array.dtype)
            shapes.append(f"{name}.shape")
        inputs = super()._inputs()
        self._hold_tables()
        code.lines.append(f"binding = {code.constant(self.binder)}({', '.join(shapes)})")
        code.miss_if("binding is None")
        code.lines.append("schedule, run, scalars, extras = binding")
        return [*inputs, Source("*scalars")]

    def _hold_tables(self) -> None:
        """Copies leave the user's arrays free to be resized, replaced or dropped.

        But a later backward pass sees later writes to an array, if it has saved a view of that.
        """
        sized, saved = self.recording.sized, self.segment.saved if self.segment else ()
        if any([id(root_of(tracer)._real) in sized.lines for tracer in saved]):
            for table in sized.tables:
                self.code.require_identity(self.walk.name_of(table), table)
        else:
            sized.tables[:] = [table.copy("K") for table in sized.tables]
        self.binder.tables = set(map(id, sized.tables))

    def _made_input(self, used: TraceInput) -> Source:
        array = used.tracer._real
        if id(array) not in self.recording.sized.lines:
            return super()._made_input(used)
        return Source(self._build(array, is_private=True))

    def _build(self, value: Any, is_private: bool) -> str:
        if (line := self.recording.sized.lines.get(id(value))) is None:
            return super()._build(value, is_private)
        if not is_private:
            raise Impure("it hands out an array that NumPy made from its sizes")
        if id(value) in self.recording.reshaped and not value.flags.c_contiguous:
            raise Impure(_STRIDES)
        return self._for_each_size(lambda resolve: resolve(line))

    def _for_each_size(self, make: Callable[[Resolve], Any]) -> str:
        self.binder.makers.append(make)
        return f"extras[{len(self.binder.makers) - 1}]"

    def _tape(self, segment: Segment) -> list[Source]:
        return self.code.unpack(self._for_each_size(self._make_tape), 3)

    def _view(self, op: Op, is_on_gpu: bool) -> str:
        return self._for_each_size(lambda resolve: functools.partial(view_of, map_op(op, resolve)))

    def value(self, value: Any, is_private: bool = False) -> str:
        if type(value) is not TracedSize:
            return super().value(value, is_private)
        self.constants.append(example_of(value))
        return self._for_each_size(lambda resolve: resolve(value))
