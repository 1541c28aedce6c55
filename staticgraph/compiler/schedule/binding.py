"""Gives values to a schedule's symbolic sizes, and places its buffers for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from staticgraph.compiler.schedule.bounds import Bounds
from staticgraph.compiler.schedule.memory import Arena, Plan
from staticgraph.compiler.schedule.steps import Buffer, Layout, ReferenceCall
from staticgraph.ir.families import Unsupported, resolve
from staticgraph.ir.sizes import Size, evaluator, is_symbolic, substitute
from staticgraph.support.arrays import Shape


class Binder:
    """Evaluates `wanted` at a stroke, having checked the bounds."""

    def __init__(
        self, symbols: Sequence[Size], wanted: Iterable[Any], bounds: Bounds, arena: Arena
    ) -> None:
        self.symbols, self._bounds, self._arena = symbols, bounds, arena
        numbers = [*wanted, *arena.open_sizes, *bounds.margins]
        self.places = {number: i for i, number in enumerate(numbers) if is_symbolic(number)}
        self._evaluate = evaluator(symbols, numbers)
        self._margins = len(numbers) - len(bounds.margins)
        self._sizes = self._margins - len(arena.open_sizes)

    def __call__(self, sizes: Sequence[int]) -> Binding:
        if len(sizes) != len(self.symbols) or min(sizes, default=0) < 0:
            raise ValueError(f"{sizes} are not {len(self.symbols)} sizes")
        try:
            values = self._evaluate(*sizes)
        except ArithmeticError as error:
            raise Unsupported(f"a constant cannot be computed at these sizes: {error}") from error
        binding = Binding(self, sizes, values)
        self._bounds.check(values[self._margins :], binding.value)
        binding.plan = self._arena.plan_for(values[self._sizes : self._margins])
        return binding


class Binding:
    plan: Plan

    def __init__(self, binder: Binder, sizes: Sequence[int], values: list[int]) -> None:
        self._places, self.values = binder.places, values
        self.symbols = dict(zip(binder.symbols, sizes, strict=True))

    def value(self, number: Any) -> Any:
        if type(number) is int:
            return number
        place = self._places.get(number)
        return substitute(number, self.symbols) if place is None else self.values[place]

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.value, shape))

    def offset(self, buffer: Buffer) -> int:
        return self.plan.offsets[self.plan.places[buffer]]

    def layout(self, layout: Layout) -> Layout:
        shape, strides = self.shape(layout.shape), self.shape(layout.strides)
        return Layout(layout.buffer, shape, strides, self.value(layout.offset))

    def reference(self, call: ReferenceCall) -> ReferenceCall:
        inputs = tuple(map(self.layout, call.inputs))
        return ReferenceCall(resolve(call.op, self.value), inputs, self.layout(call.output))
