"""Conversions and checks that many functions apply to their arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from staticgraph.core.coercion import promoted
from staticgraph.core.variable import (
    Variable,
    VariableLike,
    as_variable,
    as_variable_like,
)
from staticgraph.errors import ShapeError, explained
from staticgraph.ir import Value, describe, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.support.configuration import config


def require(holds: bool, summary: str, fix: str, **operands: Value) -> None:
    """Raise a `ShapeError` that describes `operands`, unless the condition holds."""
    if not holds:
        found = ", ".join(f"{name} is {describe(x)}" for name, x in operands.items())
        raise ShapeError(summary, cause=f"{found}.", fix=fix)


def require_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        fix = f"give one of {', '.join(map(repr, choices))}."
        raise ValueError(explained(f"{name} cannot be {value!r}.", "there is no such option.", fix))


def as_float(function: str, x: VariableLike) -> Variable:
    x = as_variable(x)
    common_dtype(function, (x,), "f")
    return x


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def as_operands(*operands: Any) -> list[Variable]:
    """Return Variables. Python's numbers take the dtype of the first operand that is no number."""
    if not any(map(_is_number, operands)):
        return list(map(as_variable, operands))
    like = next((as_variable(x) for x in operands if not _is_number(x)), None)
    if like is None:
        return [as_variable(x) for x in operands]  # It raises.
    return [as_variable_like(x, like) for x in operands]


def as_alike(function: str, **operands: VariableLike) -> list[Variable]:
    """Return floating-point Variables of one shape and dtype."""
    if any(map(_is_number, operands.values())):  # A number stands for an array that is full of it.
        given = dict(zip(operands, as_operands(*operands.values()), strict=True))
        shape = next(given[name].shape for name, x in operands.items() if not _is_number(x))
        operands = {
            name: ops.broadcast_to(given[name], shape) if _is_number(x) else x
            for name, x in operands.items()
        }
    variables = {name: as_variable(x) for name, x in operands.items()}
    if len({x.dtype for x in variables.values()}) > 1 and not config.type_check:
        variables = dict(zip(variables, promoted(*variables.values()), strict=True))
    common_dtype(function, list(variables.values()), "f")
    first, *others = variables.values()
    require(
        all([x.shape == first.shape for x in others]),
        f"{function} takes arrays of one shape.",
        "reshape one, or use F.broadcast_to; this function does not broadcast.",
        **variables,
    )
    return list(variables.values())


def as_variables(function: str, xs: Iterable[VariableLike]) -> list[Variable]:
    variables = [as_variable(x) for x in xs]
    if not variables:
        raise ShapeError(
            f"{function} needs at least one array.",
            cause="it received an empty sequence.",
            fix="handle the empty case before the call.",
        )
    return variables


def as_labels(function: str, t: VariableLike) -> Variable:
    """Return integers in a signed type that is wide enough for any `ignore_label`."""
    t = as_variable(t)
    if t.dtype.kind == "i" and t.dtype.itemsize >= 4:
        return t
    fix = "convert them with array.astype(numpy.int32)."
    require(t.dtype.kind in "iu", f"{function} takes integer labels.", fix, t=t)
    return ops.cast(t, np.int32 if t.dtype.itemsize < 4 else np.int64)


def checked_labels(t: Value, count: int, ignore_label: int | None, what: str = "label") -> Value:
    """Return labels that are known to lie below `count`, with 0 in place of the ignored ones."""
    if ignore_label is not None:
        t = ops.where(ops.equal(t, ignore_label), 0, t)
    return ops.check_range(t, 0, count, what)


def wrapped_indices(indices: Value, size: int, what: str = "index") -> Value:
    """Return checked indices. Negative ones count from the end, but debug mode refuses them."""
    if config.debug:
        ops.check_range(indices, 0, size, what)
    return ops.wrap_indices(indices, size, what)


def on_device_of(x: Variable, table: Any, dtype: Any = None) -> Variable:
    """Return a small table that was built from settings alone as a constant beside `x`."""
    return as_variable(x.device.send(np.asarray(table, dtype)))


def widened(x: Value) -> Value:
    """Return float16 as float32, for sums and counts that would leave its range."""
    return ops.cast(x, np.float32) if x.dtype.char == "e" else x


def without_negative_zero(x: Value) -> Value:
    """Return 0 for -0: in sums, and in extrema, where the order of search would pick the zero."""
    return x + 0 if x.dtype.kind == "f" else x


def mean_over_batch(losses: Value) -> Value:
    """Return the mean of the samples' sums, or 0 if there are none."""
    if not losses.shape[0]:
        return ops.sum(losses)
    return ops.mean(ops.sum(losses, range(1, len(losses.shape))))


def reduced(loss: Variable, reduce: str, *choices: str) -> Variable:
    """Apply a loss function's `reduce` option, which must be one of `choices`."""
    require_choice("reduce", reduce, *choices)
    if reduce == "no":
        return loss
    return ops.sum(loss) if reduce == "sum" else ops.mean(loss)
