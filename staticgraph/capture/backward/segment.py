"""Segments: the steps that one decorated call put on the tape, as one creator."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from staticgraph.capture.backward.derivative import Extension, Pass
from staticgraph.capture.backward.tape_template import Store, Stored, TapeTemplate
from staticgraph.capture.cache import Cache, Request, whereabouts
from staticgraph.capture.cpython import numpy_may_raise
from staticgraph.capture.runners import Runner
from staticgraph.capture.tracing.trace import Entry, Scalars, scalar_array
from staticgraph.capture.tracing.tracer import view_of
from staticgraph.core.row_gradients import FEWEST_ROWS, RowGradient
from staticgraph.core.tape import Creator, VariableNode
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir.indexed import Take
from staticgraph.ir.interpreter import interpret
from staticgraph.ir.spec import Value
from staticgraph.support.arrays import Array
from staticgraph.support.recent import Recent

MAX_BACKWARDS = 16

Run = Callable[[Sequence[Array]], list[Array]]


class Case(NamedTuple):
    """Which of a template's backward passes is meant."""

    given: tuple[bool | None, ...]  # Each output gradient's `requires_grad`, or None.
    wanted: tuple[int, ...]
    live: tuple[bool, ...] | None  # For double backprop: the outputs that somebody holds.
    tables: tuple[int, ...] = ()  # The inputs whose gradients may be rows.
    strides: tuple[Any, ...] = ()  # For double backprop: they decide which reshapes are copies.


class Tape:
    """One template, and the backward passes that have been compiled for it."""

    def __init__(
        self, template: TapeTemplate, scalars: Sequence[Any], cache: Cache, inherited: int = 0
    ) -> None:
        self.template, self.cache = template, cache
        self.inherited = inherited  # The number of steps that a derived tape shares.
        self.scalars = Scalars(scalars)
        self.backwards: dict[tuple[Any, ...], tuple[Run, list[Array], Any]] = {}
        ranks = [0] * len(template.places)
        for _, result, operands in template.steps:
            ranks[result] = 1 + max([ranks[operand] for operand in operands if operand >= 0])
        self.depths = [ranks[place] for place in template.outputs]
        self.users_steps = [
            (signature.op, [template.places[operand].spec for operand in operands])
            for signature, _, operands in template.steps
            if signature is not None and signature.op.runs_users_code
        ]
        self.saved_count = len(template.stored(Store.SAVED))
        self.read_inputs = template.stored(Store.INPUT)
        takes = [x for step, _, x in template.steps if step is not None and type(step.op) is Take]
        large = {x[0] for x in takes if template.places[x[0]].spec.shape[0] >= FEWEST_ROWS}
        self.tables = [i for i, place in enumerate(template.inputs) if place in large]
        entries: list[Entry] = [(signature, *operands) for signature, _, operands in template.steps]
        entries += [value for value in template.values if type(value) is not Stored]
        self.scalar_dtypes = {~i: x[0].scalar_dtype for x in entries for i in x[1:] if i < 0}

    def backward(
        self, arrays: list[Array], varying: tuple[int, ...], case: Case
    ) -> tuple[Run, list[Array], Any]:
        """Return a compiled pass and its tables, with the inputs that it reaches or, if its results
        have a tape too, with its description and that tape."""
        key = (varying, case, whereabouts(arrays))
        if (compiled := self.backwards.get(key)) is None:
            if len(self.backwards) >= MAX_BACKWARDS:
                self.backwards.clear()
            compiled = self._compile(arrays, varying, case)
            if isinstance(compiled[0], Runner):  # Otherwise it may be worth compiling next time.
                self.backwards[key] = compiled
        return compiled

    def _compile(
        self, arrays: list[Array], varying: tuple[int, ...], case: Case
    ) -> tuple[Run, list[Array], Any]:
        given, wanted, live, as_rows, _ = case
        scalars, taped = self.scalars.first, live is not None
        recorded = Pass(self.template, scalars, varying, arrays, given, wanted, taped, as_rows)
        if live is None:
            arrays_of = [_arrays_of(gradient) for gradient in recorded.gradients]
            outputs = [array for each in arrays_of for array in each]
            outcome: Any = list(map(len, arrays_of))
        else:
            derivative, outputs = Extension(recorded).finish(live)
            tape = Tape(derivative.template, derivative.scalars, self.cache, derivative.inherited)
            outcome = (derivative, tape)
        trace, numbers, tables = recorded.finish(outputs)
        runner = self.cache.runner_for(Request(trace, numbers, self.as_run(arrays) + tables))
        if runner is None:
            return partial(interpret, trace.graph(numbers)), tables, outcome
        return runner, tables + runner.scalars.arrays(numbers), outcome

    def as_run(self, arrays: list[Array]) -> list[Array]:
        return arrays[: self.saved_count] + list(map(_dense, arrays[self.saved_count :]))

    @cached_property
    def behind(self) -> list[set[int]]:
        """For each output, the places that it depends on, itself included."""
        found = [{place} for place in self.template.outputs]
        for _, result, operands in reversed(self.template.steps):
            for places in found:
                if result in places:
                    places.update(operands)
        return found


class Tapes:
    """One function's recent tapes, and the code of their backward passes."""

    def __init__(self, cache: Cache, limit: int) -> None:
        self.cache, self._recent = cache, Recent[Tape](limit)

    def of(self, template: TapeTemplate, scalars: Sequence[Any]) -> Tape:
        return self._recent.get(template, lambda: Tape(template, scalars, self.cache))


def _arrays_of(gradient: Any) -> Sequence[Array]:
    return () if gradient is None else gradient[1:] if type(gradient) is RowGradient else [gradient]


def _dense(array: Array) -> Array:
    """Gradients are often broadcasts, for which a schedule would take its slow way in."""
    if not array.shape:
        return array[...]
    return array if array.flags.c_contiguous else array.copy()


class Segment(Creator):
    """The creator of a decorated call's results. Its backward pass is compiled."""

    __slots__ = (
        "__weakref__", "children", "inputs", "opaque", "outputs", "parent", "rank", "saved",
        "scalars", "shapes", "tape", "varying",
    )  # fmt: skip
    bundled = True

    def __init__(
        self,
        tape: Tape,
        inputs: tuple[VariableNode, ...],
        outputs: Sequence[VariableNode],
        saved: Sequence[Array],
        scalars: Sequence[Any],
        varying: tuple[int, ...],
    ) -> None:
        self.tape, self.inputs, self.saved = tape, inputs, saved
        self.shapes = [array.shape for array in saved]
        self.scalars, self.varying, self.opaque = scalars, varying, False
        # Double backprop makes segments that share steps with this one.
        self.parent: Segment | None = None
        self.children: tuple[weakref.ref[Segment], ...] = ()
        self.outputs = tuple([weakref.ref(node) for node in outputs])
        self.rank = rank = max([node.rank for node in inputs], default=0)
        # Each output keeps the rank that it will have if the segment is expanded.
        for node, depth in zip(outputs, tape.depths, strict=True):
            node.creator_node, node.rank = self, rank + depth

    @property
    def label(self) -> str:
        return "static_graph"

    @property
    def tapes_gradients(self) -> bool:  # type: ignore[override]
        return not self.varying

    @property
    def hides_errors(self) -> bool:  # type: ignore[override]
        rules = self.tape.users_steps
        return numpy_may_raise() or not all([op.vjp_repeats(*specs) for op, specs in rules])

    @property
    def looked_up_inputs(self) -> Sequence[int]:
        return self.tape.tables

    def input_rows(self, wanted: list[int], gys: list[Any], tables: list[int]) -> Sequence[Any]:
        return self.input_gradients(wanted, gys, False, tuple(tables))

    def input_gradients(
        self, wanted: list[int], gys: list[Value], taped: bool, as_rows: tuple[int, ...] = ()
    ) -> list[Value | None]:
        tape = self.tape
        arrays = [*self._as_saved(), *[self.inputs[i].data for i in tape.read_inputs]]
        if taped:
            return self._taped_gradients(wanted, gys, arrays)
        arrays = tape.as_run(arrays + [gy for gy in gys if gy is not None])
        arrays += [scalar_array(self.scalars[i], tape.scalar_dtypes[i]) for i in self.varying]
        given = tuple([None if gy is None else False for gy in gys])
        case = Case(given, tuple(wanted), None, as_rows)
        schedule, tables, counts = tape.backward(arrays, self.varying, case)
        results = iter(schedule(arrays + tables))
        if not as_rows:
            return [next(results) if count else None for count in counts]
        found: list[Value | None] = []
        for index, count in zip(wanted, counts, strict=True):
            if count == 2:
                found.append(RowGradient(self.inputs[index].shape[0], next(results), next(results)))
            else:
                found.append(next(results) if count else None)
        return found

    def _taped_gradients(
        self, wanted: list[int], gys: list[Variable | None], arrays: list[Array]
    ) -> list[Variable | None]:
        seeds, live = [gy for gy in gys if gy is not None], self._live_outputs()
        arrays += [gy.stored_array for gy in seeds]
        places = self.tape.template.outputs
        case = Case(
            tuple([None if gy is None else gy.requires_grad for gy in gys]),
            tuple(wanted),
            tuple([place in live for place in places]),
            strides=tuple([array.strides for array in arrays]),
        )
        schedule, tables, (derivative, tape) = self.tape.backward(arrays, (), case)
        computed = schedule(self.tape.as_run(arrays) + tables)
        bases, made = [*[gy.stored_array for gy in seeds], *computed], []
        for base, views, requires_grad in derivative.results:
            array = bases[base]
            for view in views:
                array = view_of(view, array)
            made.append(wrap(array, requires_grad))
        if derivative.outputs:
            joined = [live[places[position]] for position in derivative.joined]
            inputs = (*self.inputs, *[gy.node for gy in seeds], *joined)
            for position in tape.read_inputs[len(self.tape.read_inputs) :]:
                inputs[position].data = seeds[position - len(self.inputs)].stored_array
            outputs = [made[number].node for number in derivative.outputs]
            saved = arrays[: len(self.saved)] + [computed[index] for index in derivative.saved]
            child = Segment(tape, inputs, outputs, saved, derivative.scalars, ())
            child.parent = self
            self.children = (*[x for x in self.children if x() is not None], weakref.ref(child))
        variables = seeds + made
        return [None if number is None else variables[number] for number in derivative.gradients]

    def _as_saved(self) -> list[Array]:
        """Eager mode holds views, which keep their elements if the base is assigned a `shape`."""
        pairs = zip(self.saved, self.shapes, strict=True)
        return [x if x.shape == shape else x.reshape(shape) for x, shape in pairs]

    def _live_outputs(self) -> dict[int, VariableNode]:
        nodes = zip(
            self.tape.template.outputs, [reference() for reference in self.outputs], strict=True
        )
        return {place: node for place, node in nodes if node and node.creator_node is self}

    def _shares_steps(self) -> bool:
        return self.parent is not None or any([child() for child in self.children])

    def expand(self) -> None:
        """Expand the segments that share steps with this one too, so that all see a later cut."""
        root = self
        while root.parent is not None:
            root = root.parent
        root._expand({})

    def _expand(self, shared: dict[int, VariableNode]) -> None:
        saved = self._as_saved()

        def find(value: Stored) -> Array:
            store, position = value
            return saved[position] if store is Store.SAVED else self.inputs[position].data

        template, children = self.tape.template, [child() for child in self.children]
        known = shared | dict(zip(template.inputs, self.inputs, strict=True)) | self._live_outputs()
        values = template.evaluate(find, self.scalars)
        nodes = template.rebuild(known, values, self.scalars, self.rank, self.tape.inherited)
        self.parent, self.children = None, ()
        for child in filter(None, children):
            child._expand(nodes)

    def unchain(self) -> None:
        if self._shares_steps():
            outputs = self._live_outputs()
            self.expand()
            for node in outputs.values():
                node.creator_node = None
        super().unchain()

    def cut_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        template, outputs = self.tape.template, self._live_outputs()
        place = next(place for place, output in outputs.items() if output is node)
        behind = self.tape.behind[template.outputs.index(place)]
        if not behind.issuperset(outputs) or self._shares_steps():
            self.expand()
            assert node.creator_node is not None
            return node.creator_node.cut_behind(node)
        pairs = zip(template.inputs, self.inputs, strict=True)
        sources = [source for place, source in pairs if place in behind]
        self.unchain()
        return sources
