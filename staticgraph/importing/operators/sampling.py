"""Random operators. They draw from staticgraph's generator, so none takes a seed of its own."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.core import random
from staticgraph.core.variable import as_variable
from staticgraph.importing.operators.table import DTYPES, operator, single
from staticgraph.ir import Value, ops

_FLOATS = (1, 10, 11)


@operator("Dropout", settings="ratio training_mode", most_outputs=2)
def dropout(
    x: Value, ratio: Any = None, training_mode: Any = None, *, seed: Any = None, outputs: int
) -> Any:
    """One that was exported for training follows `config.train`, as ours does."""
    ratio = (0.5 if ratio is None else single(ratio)) if single(training_mode) else 0
    if outputs == 1:
        return F.dropout(x, ratio) if ratio else x
    factors = F.dropout(ops.full(x.shape, 1, x), ratio)
    return x * factors, ops.not_equal(factors, 0)


@operator("RandomNormalLike", dtype=_FLOATS)
def normal_like(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Value:
    return as_variable(random.normal(x.shape, DTYPES.get(dtype, x.dtype), x)) * scale + mean


@operator("RandomUniformLike", dtype=_FLOATS)
def uniform_like(x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0) -> Value:
    return as_variable(random.uniform(x.shape, DTYPES.get(dtype, x.dtype), x)) * (high - low) + low


@operator("RandomNormal", dtype=_FLOATS)
def normal(
    *, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, like: Value
) -> Value:
    return normal_like(ops.full(tuple(shape), 0, like), dtype=dtype, mean=mean, scale=scale)


@operator("RandomUniform", dtype=_FLOATS)
def uniform(
    *, shape: list[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, like: Value
) -> Value:
    return uniform_like(ops.full(tuple(shape), 0, like), dtype=dtype, low=low, high=high)
