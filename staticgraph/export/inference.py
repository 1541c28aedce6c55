"""Frozen models: compiled once, with weights of their own."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from staticgraph.compiler import Executable, Interpreted, Rejected, compile_frozen
from staticgraph.core.function_node import on_real_arrays
from staticgraph.core.variable import VariableLike, as_array, wrap
from staticgraph.devices.device import CPU
from staticgraph.errors import explained
from staticgraph.export.dynamic.axes import with_dynamic_axes
from staticgraph.export.freezing import Example
from staticgraph.export.frozen import Frozen
from staticgraph.export.saved.fields import Malformed
from staticgraph.export.saved.limits import Limits
from staticgraph.ir import Array, Graph, Node, interpret
from staticgraph.ir.graph import ancestry
from staticgraph.ir.op import slot
from staticgraph.support.aligned import allocator
from staticgraph.support.tree import leaves, map_leaves

_STORAGES = ("float32", "float16", "int8")
_BOUND_SIZES = 64
_BYTES_KEPT_FOR_ERRORS = _BYTES_WORTH_COLLECTING = 1 << 20


def freeze_model(
    model: Any,
    args: Any,
    input_shapes: Any = None,
    size_ranges: Mapping[str, tuple[int, int]] | None = None,
    weights: str = "float32",
) -> FrozenModel:
    """Compile what `model` does in test mode for the CPU, with a copy of its weights.

    Batch normalization is folded and weights are packed once, so later edits of the model do not
    show. The other arguments are those of `serializers.save_schedule`.

    Args:
        model: A link, a function or a loaded schedule.
        args: One example input, a list or tuple of arguments, or a dictionary of them.
        input_shapes: A shape for each input, in which a string names a dynamic axis.
        size_ranges: The least and greatest size of such a name.
        weights: With "float16" or "int8", the large float32 weights of products are rounded to
            that type and stored in it. Arithmetic stays float32.
    """
    if not isinstance(weights, str) or weights not in _STORAGES:
        summary, fix = "freeze_model cannot store weights so.", 'give "float16" or "int8", or none.'
        raise ValueError(explained(summary, f"weights is {weights!r}.", fix))
    example = Example(model, args, keeps_state=True)
    frozen = FrozenModel(
        with_dynamic_axes(example, example.checked_record(), input_shapes, size_ranges), weights
    )
    if frozen.nbytes > _BYTES_WORTH_COLLECTING:
        gc.collect()  # The compile leaves cycles that hold the model's own weights.
    return frozen


class FrozenModel:
    """Takes the example's arrays in order, and returns Variables nested as the model's results."""

    def __init__(self, frozen: Frozen, storage: str) -> None:
        arguments, graph = frozen.arguments, frozen.graph
        ordered = replace(graph, inputs=(*arguments, *frozen.weights))
        bind, self._weights = compile_frozen(ordered, frozen.symbols, frozen.weights, storage)
        self._checks, self._results = _checks_of(frozen), frozen.results
        limits = Limits(frozen, math.inf) if frozen.axes else None
        self._bound = functools.lru_cache(_BOUND_SIZES)(functools.partial(_bound, bind, limits))
        self._count = len(arguments)
        self._example = tuple([axis.example for axis in frozen.axes])
        self._latest = self._bound(self._example)

    @property
    def nbytes(self) -> int:
        """The size of its weights and state."""
        return sum(array.nbytes for array in self._weights)

    def __call__(self, *args: VariableLike) -> Any:
        executable, allocators = self._latest
        outputs = [allocate() for allocate in allocators]
        try:  # The native call checks its arguments, and changes nothing if it refuses them.
            if (
                slot.recorder is not None
                or len(args) != self._count
                or type(executable) is Interpreted
            ):
                raise Rejected
            executable.run(*args, *self._weights, *outputs)
        except Rejected:
            outputs = self._run_anyhow(args)
        if self._results == 0:
            return wrap(outputs[0], False)
        results = [wrap(output, False) for output in outputs]
        return map_leaves(lambda index: None if index is None else results[index], self._results)

    def _run_anyhow(self, args: Sequence[VariableLike]) -> list[Array]:
        checks = self._checks
        with on_real_arrays("a frozen model", map(as_array, leaves(args))) as (given,):
            sizes = checks.sizes_of(given)
            try:
                executable, _ = self._latest = self._bound(sizes)
            except Malformed as error:
                raise checks.wrong_arguments(given, f", and {error}") from None
            arrays = [np.asarray(CPU.send(x)) for x in given]
            try:
                return executable([*arrays, *self._weights])
            except Rejected as refusal:
                reason = str(refusal)
            interpret(
                checks.at(sizes).graph, checks.inputs(arrays)
            )  # It raises as eager mode does.
            raise IndexError(reason)

    def __str__(self) -> str:
        return str(self._bound(self._example)[0])


def _bound(
    bind: Callable[[Sequence[int]], Executable], limits: Limits | None, sizes: Sequence[int]
) -> tuple[Executable, list[Callable[[], Array]]]:
    if limits is not None:
        limits.check(sizes)
    executable = bind(sizes)
    return executable, [allocator(*spec) for spec in executable.outputs]


def _checks_of(frozen: Frozen) -> Frozen:
    """Return a model that returns its arguments, after those checks that need few weights."""
    graph, effects, kept = frozen.graph, [], dict[Node, Array]()
    state = {target for target, _ in graph.writes}
    for effect in graph.effects:
        needed = {x: frozen.weights[x] for x in ancestry([effect]) if x in frozen.weights}
        size = sum(array.nbytes for array in (kept | needed).values())
        if size <= _BYTES_KEPT_FOR_ERRORS and state.isdisjoint(needed):
            effects.append(effect)
            kept |= needed
    arguments = tuple(frozen.arguments)
    checks = Graph((*arguments, *kept), arguments, effects=tuple(effects))
    return replace(frozen, graph=checks, weights={x: array.copy() for x, array in kept.items()})
