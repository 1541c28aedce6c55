"""Trading time for memory: forgetting intermediate values until backward needs them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from staticgraph.core import backprop
from staticgraph.core.random import generator
from staticgraph.core.tape import Creator
from staticgraph.core.variable import Variable, VariableLike, as_variable, wrap
from staticgraph.functions.array.shapes import identity
from staticgraph.ir import Array
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.support.configuration import (
    config,
    force_backprop_mode,
    no_backprop_mode,
    using_config,
)

__all__ = ["forget"]


class Forget(Creator):
    """A whole call as one step of the tape, which keeps only the call's arguments."""

    def __init__(self, func: Callable[..., Any], xs: Sequence[Variable]) -> None:
        self.func, self.train = func, config.train
        generator.position()  # Started later, the numbers could be others the second time.
        self.random_state = generator.state
        # The links inside need their gradients even if no argument does, so one input always does.
        self.inputs = (*(x.node for x in xs), Variable().node)
        self.rank = max(node.rank for node in self.inputs)
        for x in xs:
            x.retain_data()

    def call(self, xs: Sequence[Variable]) -> tuple[Variable, ...]:
        result = self.func(*xs)
        ys = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(y, Variable) for y in ys):
            raise RuntimeError("the function that forget calls must return Variables")
        return ys

    @contextlib.contextmanager
    def _as_it_first_ran(self) -> Iterator[None]:
        now, generator.state = generator.state, self.random_state
        try:
            with using_config("train", self.train), using_config("in_recomputing", True):
                yield
        finally:
            generator.state = now

    def input_gradients(self, wanted: list[int], gys: list[Any], taped: bool) -> list[Array]:
        if taped:
            raise RuntimeError("forget has no second derivative; call the function directly")
        keep_python(Obstacle.REAL_ARRAYS, "F.forget")
        xs = [wrap(node.data, node.requires_grad) for node in self.inputs[:-1]]
        with self._as_it_first_ran(), force_backprop_mode():
            ys = [identity(y) for y in self.call(xs)]  # An argument may be returned as it is.
        backprop.backward(ys, gys)
        return [xs[index].grad if index < len(xs) else None for index in wanted]


def forget(func: Callable[..., Any], *xs: VariableLike) -> Any:
    """Return `func(*xs)`, keeping none of its intermediate values. Backward calls it again.

    The second call draws the same random numbers, and sees `config.in_recomputing` set. Links
    inside `func` get their gradients from `backward`, but not from `grad`.
    """
    if not callable(func):
        raise TypeError(f"forget takes a function first, not a {type(func).__name__}")
    if not config.enable_backprop:
        return func(*map(as_variable, xs))
    keep_python(Obstacle.REAL_ARRAYS, "F.forget")
    variables = list(map(as_variable, xs))
    step = Forget(func, variables)
    with no_backprop_mode():
        ys = tuple(wrap(y.stored_array, True) for y in step.call(variables))
    step.outputs = tuple(weakref.ref(y.node) for y in ys)
    for y in ys:
        y.creator_node = step
    return ys[0] if len(ys) == 1 else ys
