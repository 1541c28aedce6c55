"""Functions that extend arrays at their edges, and that batch sequences of unequal length."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from staticgraph.core.function_node import FunctionNode
from staticgraph.core.variable import Variable, VariableLike, as_variable, distinct
from staticgraph.functions.arguments import (
    as_variables,
    require,
    require_choice,
    without_negative_zero,
)
from staticgraph.functions.array.joining import separate
from staticgraph.ir import ops
from staticgraph.ir.movement import Assemble
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, array_module
from staticgraph.support.tree import leaves

__all__ = ["pad", "pad_sequence", "transpose_sequence"]

_STATISTICS = {"maximum": ops.max, "mean": ops.mean, "minimum": ops.min}
_COMPOSED = ("constant", "edge", "reflect", "symmetric", "wrap", *_STATISTICS)


class _ConstantBorder(FunctionNode):
    """NumPy's own padding, whose border counts as a constant."""

    def __init__(self, widths: list[Any], mode: Any, keywords: dict[str, Any]) -> None:
        self.widths, self.mode, self.keywords = widths, mode, keywords

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        return (array_module(*inputs).pad(inputs[0], self.widths, self.mode, **self.keywords),)

    def backward(self, indexes: Any, grad_outputs: Any) -> tuple[Variable]:
        return (ops.pad(grad_outputs[0], [(-before, -after) for before, after in self.widths]),)


def pad(x: VariableLike, pad_width: Any, mode: str, **keywords: Any) -> Variable:
    """Pad as `numpy.pad` does.

    Modes "constant" (with `constant_values`), "edge", "reflect", "symmetric", "wrap", "maximum",
    "mean" and "minimum" compile, and pass on the padding's gradient. NumPy runs "median",
    "linear_ramp" and any other keyword, and the gradient is then that of the interior alone.

    Args:
        x: Any shape and dtype.
        pad_width: A number, a pair for before and after, or a pair for each axis.
        mode: What fills the padding.
        keywords: Those of `numpy.pad`.

    Shape of the result:
        That of `x`, with the widths added.

    >>> F.pad(np.float32([-1, 0, 2]), (1, 2), 'edge').array.round(2)
    array([-1., -1.,  0.,  2.,  2.,  2.], dtype=float32)
    """
    require_choice("mode", mode, *_COMPOSED, "linear_ramp", "median")
    x = original = as_variable(x)
    widths = _pairs("pad_width", pad_width, x)
    if not all(isinstance(width, int) and width >= 0 for pair in widths for width in pair):
        raise ValueError(f"pad_width must hold integers from 0 up, not {pad_width}")
    if mode not in _COMPOSED or set(keywords) - (
        {"constant_values"} if mode == "constant" else set()
    ):
        return _ConstantBorder(widths, mode, keywords).apply((x,))[0]
    values = _pairs("constant_values", keywords.get("constant_values", 0), x)
    if mode == "constant" and len(fills := {value for pair in values for value in pair}) == 1:
        return distinct(ops.pad(x, widths, float(fills.pop())), x)
    for axis, (width, value) in enumerate(zip(widths, values, strict=True)):
        if any(width):
            x = ops.concat(_padded_parts(x, axis, width, mode, value), axis)
    return distinct(x, original)


def _pairs(name: str, setting: Any, x: Variable) -> list[Any]:
    """Return a setting's value before and after each axis."""
    rows = setting if isinstance(setting, list | tuple) else ()
    pairs = [list(row) for row in rows if isinstance(row, list | tuple) and len(row) == 2]
    if len(pairs) == len(rows) == x.ndim > 0 and all(isinstance(n, int) for n in leaves(pairs)):
        return pairs  # NumPy would refuse a traced size.
    try:
        return np.broadcast_to(setting, (x.ndim, 2)).tolist()
    except ValueError:
        raise ValueError(f"{name} is a number, a pair or {x.ndim} pairs, not {setting}") from None


def _padded_parts(x: Variable, axis: int, width: Any, mode: Any, values: Any) -> list[Variable]:
    def stretched(edge: Variable, size: int) -> Variable:
        return ops.broadcast_to(edge, (*x.shape[:axis], size, *x.shape[axis + 1 :]))

    if mode == "constant":
        edges = [ops.full((), value, x) for value in values]
    elif mode in _STATISTICS:
        edges = [without_negative_zero(_STATISTICS[mode](x, axis, keepdims=True))] * 2
    elif mode == "edge":
        edges = [ops.slice_axis(x, axis, 0, 1), ops.slice_axis(x, axis, -1, None)]
    else:
        runs = _runs(unpatched.pad(np.arange(x.shape[axis]), width, mode).tolist())
        return [ops.slice_axis(x, axis, *run) for run in runs]
    return [stretched(edges[0], width[0]), x, stretched(edges[1], width[1])]


def _runs(positions: list[int]) -> list[tuple[int, int | None, int]]:
    """Cut a list of positions into slices that step by 1 or -1, which cost no lookup."""
    runs: list[range] = []
    for position in positions:
        step = position - runs[-1][-1] if runs else 0
        if abs(step) == 1 and (len(runs[-1]) == 1 or runs[-1].step == step):
            runs[-1] = range(runs[-1].start, position + step, step)
        else:
            runs.append(range(position, position + 1))
    return [(run.start, None if run.stop < 0 else run.stop, run.step) for run in runs]


def _as_sequences(function: str, xs: Iterable[VariableLike]) -> list[Variable]:
    sequences = as_variables(function, xs)
    for x in sequences:
        require(
            x.ndim > 0 and x.shape[1:] == sequences[0].shape[1:],
            f"{function} takes sequences that differ only in their first axis.",
            "give each the shape (length, ...).",
            first=sequences[0],
            another=x,
        )
    return sequences


def pad_sequence(
    xs: Iterable[VariableLike], length: int | None = None, padding: float = 0
) -> Variable:
    """Stack sequences, each extended with `padding` to `length` or to that of the longest."""
    sequences = _as_sequences("pad_sequence", xs)
    longest = max(sequences, key=len)
    length = len(longest) if length is None else int(length)
    summary = f"a sequence is longer than the length to pad to, {length}."
    require(len(longest) <= length, summary, "cut it first, or raise the length.", it=longest)
    item = longest.shape[1:]
    boxes = [(range(i, i + 1), *map(range, x.shape)) for i, x in enumerate(sequences)]
    place = Assemble((len(sequences), length, *item), tuple(boxes), float(padding))
    return place(*[ops.reshape(x, (1, *x.shape)) for x in sequences])


def transpose_sequence(xs: Iterable[VariableLike]) -> tuple[Variable, ...]:
    """Turn sequences, longest first, into one batch for each time step, or the other way round."""
    xs = list(xs)
    if not xs:
        return ()
    sequences = _as_sequences("transpose_sequence", xs)
    for x, following in itertools.pairwise(sequences):
        summary = "transpose_sequence takes the longest sequence first."
        require(len(x) >= len(following), summary, "sort them by length.", one=x, next=following)
    steps = separate(pad_sequence(sequences), 1)
    running = (sum(len(x) > time for x in sequences) for time in itertools.count())
    return tuple(step[:count] for step, count in zip(steps, running, strict=False))
