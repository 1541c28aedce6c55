"""The step that `F.forget` puts on the tape."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from staticgraph.core import backprop
from staticgraph.core.random import generator
from staticgraph.core.recording import slot
from staticgraph.core.tape import Application, Creator, VariableNode
from staticgraph.core.variable import Variable, wrap
from staticgraph.ir import Array, lift
from staticgraph.ir.movement import Reshape, stop_gradient
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.ir.recomputing import Recomputed
from staticgraph.support.configuration import (
    config,
    force_backprop_mode,
    matmul_precision_for,
    no_backprop_mode,
    using_config,
)


class _Seen:
    """Copies of the state that a call read, in order. `outer` is that of the `forget` around it."""

    def __init__(self) -> None:
        self.outer, self.read = config.recomputation, 0
        self.copies: list[Array] = []

    def next(self, state: Array) -> Array:
        keep_python(Obstacle.UNGUARDED, "F.forget has to remember running statistics")
        if self.read == len(self.copies):
            self.copies.append(lift(state).copy() if self.outer is None else self.outer.next(state))
        self.read += 1
        return lift(self.copies[self.read - 1])


class Forget(Creator):
    """A whole call as one step of the tape, which keeps only the call's arguments."""

    def __init__(self, func: Callable[..., Any], xs: Sequence[Variable]) -> None:
        self.func, self.train, self.seen = func, config.train, _Seen()
        self.random_state, self.precision = generator.state, matmul_precision_for(np.float32)
        # The links inside need their gradients even if no argument does, so one input always does.
        self.inputs = (*(x.node for x in xs), Variable().node)
        self.rank = max(node.rank for node in self.inputs)
        for x in xs:
            x.node.data = x.stored_array
        self.stand_ins: list[Application] = []
        """For each output, a step to take this one's place once a recorded call has spent it."""

    def spend(self, node: VariableNode) -> None:
        for step in self.stand_ins:
            step.spent |= step.outputs[0]() is node

    def give_way(self) -> bool:
        """Leave the tape if backward has been through every output that is still on it."""
        pairs = [(step, step.outputs[0]()) for step in self.stand_ins]
        live = [(step, node) for step, node in pairs if node and node.creator_node is self]
        is_spent = all(step.spent for step, _ in live)
        for step, node in live if is_spent else ():
            node.creator_node = step
        return is_spent

    def call(self, xs: Sequence[Variable]) -> tuple[Variable, ...]:
        self.seen.read = 0
        with using_config("recomputation", self.seen):
            result = self.func(*xs)
        ys = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(y, Variable) for y in ys):
            raise RuntimeError("the function that forget calls must return Variables")
        return ys

    @contextlib.contextmanager
    def _as_it_first_ran(self, anew: Callable[[Array], Array]) -> Iterator[None]:
        now, generator.state = generator.state, anew(self.random_state)
        try:
            with (
                using_config("train", self.train),
                using_config("in_recomputing", True),
                using_config("matmul_precision", self.precision),
            ):
                yield
        finally:
            generator.state = now

    def input_gradients(self, wanted: list[int], gys: list[Any], taped: bool) -> list[Array]:
        if taped:
            raise RuntimeError("forget has no second derivative; call the function directly")
        first = next((gy for gy in gys if gy is not None and gy.size), None)

        def anew(array: Array) -> Array:
            return array if slot.recorder is None or first is None else Recomputed()(array, first)

        xs = [wrap(anew(node.data), node.requires_grad) for node in self.inputs[:-1]]
        with self._as_it_first_ran(anew), force_backprop_mode():
            ys = [
                Reshape(y.shape)(y) for y in self.call(xs)
            ]  # An argument may be returned as it is.
        backprop.backward(ys, gys)
        return [xs[index].grad if index < len(xs) else None for index in wanted]


def call_and_forget(func: Callable[..., Any], xs: Sequence[Variable]) -> tuple[Variable, ...]:
    step = Forget(func, xs)
    with no_backprop_mode():
        ys = tuple(wrap(y.stored_array, True) for y in step.call(xs))
    step.outputs = tuple(weakref.ref(y.node) for y in ys)
    for y in ys:
        y.creator_node = step
    if slot.recorder is not None:
        inputs = list(step.inputs)
        step.stand_ins = [Application(stop_gradient, inputs, inputs, y.node) for y in ys]
        slot.recorder.note_forgetting(step)
    return ys
