"""Arithmetic on shapes with Python's own integers, which a replay can redo for other sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from staticgraph.importing.graph import Node
from staticgraph.ir import Array
from staticgraph.ir.spec import BOOL, INDEX
from staticgraph.ir.traced_sizes import computed

SMALL = 16
"""A known array up to this size is taken for a shape or a number. Larger ones are data."""


class Sizes(NamedTuple):
    """A known number or short vector, of int64 or of booleans. Its items may be traced sizes."""

    items: list[Any]
    ndim: int
    dtype: np.dtype[Any] = INDEX

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.items),) * self.ndim

    @property
    def size(self) -> int:
        return len(self.items)

    def tolist(self) -> Any:
        return self.items if self.ndim else self.items[0]

    def array(self) -> Array:
        return np.array(self.tolist(), self.dtype)


def _as_sizes(x: Any) -> Sizes | None:
    if type(x) is np.ndarray and x.ndim < 2 and x.size <= SMALL and x.dtype in (INDEX, BOOL):
        return Sizes(x.ravel().tolist(), x.ndim, x.dtype)
    return x if type(x) is Sizes else None


def _each(function: Callable[..., Any], dtype: Any = None) -> Callable[..., Sizes | None]:
    def rule(*operands: Sizes) -> Sizes | None:
        if len(lengths := {x.size for x in operands} - {1}) > 1:
            return None
        count = max(lengths, default=1)
        columns = [x.items * count if x.size == 1 else x.items for x in operands]
        ndim = max([x.ndim for x in operands])
        return Sizes(list(map(function, *columns)), ndim, dtype or operands[-1].dtype)

    return rule


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _wrapping(function: Callable[..., Any]) -> Callable[..., Sizes | None]:
    """Python's integers do not overflow, and those of an array do."""
    return _each(lambda *items: computed(_as_int64, function(*items)))


def _divide(a: Sizes, b: Sizes) -> Sizes | None:
    towards_zero = _each(lambda n, by: n // by if n >= 0 else -(-n // by))
    return towards_zero(a, b) if all([n > 0 for n in b.items]) else None


def _modulo(a: Sizes, b: Sizes, fmod: int = 0) -> Sizes | None:
    return _each(operator.mod)(a, b) if not fmod and all([n > 0 for n in b.items]) else None


def _gather(x: Sizes, indices: Sizes, axis: int = 0) -> Sizes | None:
    return Sizes([x.items[i] for i in indices.items], indices.ndim, x.dtype) if x.ndim else None


def _slice(x: Sizes, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = None) -> Any:
    if not x.ndim or starts.size != 1 or (steps and steps.items != [1]):
        return None
    return x._replace(items=x.items[starts.items[0] : ends.items[0]])


def _concat(*parts: Sizes, axis: int) -> Sizes | None:
    items = [n for part in parts for n in part.items]
    return parts[0]._replace(items=items) if parts[0].ndim and len(items) <= SMALL else None


def _reshape(x: Sizes, shape: Sizes, allowzero: int = 0) -> Sizes | None:
    fits = shape.items in ([-1], [x.size]) or (not shape.items and x.size == 1)
    return x._replace(ndim=shape.size) if fits else None


def _squeeze(x: Sizes, axes: Any = None) -> Sizes | None:
    listed = axes.items if type(axes) is Sizes else axes
    return x._replace(ndim=0) if x.shape == (1,) and listed in (None, [0], [-1]) else None


def _unsqueeze(x: Sizes, axes: Any) -> Sizes | None:
    count = axes.size if type(axes) is Sizes else len(axes)
    return x._replace(ndim=1) if (x.ndim, count) == (0, 1) else None


def _ones(shape: Sizes, value: Any = None) -> Sizes | None:
    if value is None or value.dtype != INDEX or shape.size != 1 or not 0 <= shape.items[0] <= SMALL:
        return None
    return Sizes([value.item()] * shape.items[0], 1)


def _product(x: Sizes, keepdims: int = 1, **others: Any) -> Sizes | None:
    product = computed(_as_int64, math.prod(x.items))
    return None if others else Sizes([product], x.ndim if keepdims else 0)


_RULES: dict[str, Callable[..., Sizes | None]] = {
    "Add": _wrapping(operator.add),
    "Sub": _wrapping(operator.sub),
    "Mul": _wrapping(operator.mul),
    "Neg": _wrapping(operator.neg),
    "Div": _divide,
    "Mod": _modulo,
    "Max": _each(lambda *items: max(items)),
    "Min": _each(lambda *items: min(items)),
    "Equal": _each(operator.eq, BOOL),
    "Less": _each(operator.lt, BOOL),
    "LessOrEqual": _each(operator.le, BOOL),
    "Greater": _each(operator.gt, BOOL),
    "GreaterOrEqual": _each(operator.ge, BOOL),
    "Where": _each(lambda holds, a, b: a if holds else b),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "ConstantOfShape": _ones,
    "ReduceProd": lambda x, axes=None, **how: None if axes else _product(x, **how),
    "Cast": lambda x, to, **how: x if to == 7 and x.dtype == INDEX else None,
}


def on_sizes(node: Node, given: list[Any]) -> Sizes | None:
    """Return a node's result, or None if that takes arrays. The table then gives the same."""
    if node.kind == "Shape":
        axes = slice(node.attributes.get("start"), node.attributes.get("end"))
        return Sizes(list(given[0].shape[axes]), 1)
    if node.kind == "Size":
        return Sizes([given[0].size], 0)
    if node.kind not in _RULES:
        return None
    operands = []
    for x in given:
        operands.append(sizes := _as_sizes(x))
        if sizes is None:
            return None
    return _RULES[node.kind](*operands, **node.attributes)
