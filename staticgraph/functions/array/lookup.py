"""Functions of positions along one axis, which Chainer does not have."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_labels, checked_labels, require
from staticgraph.ir import ops
from staticgraph.ir.traced_sizes import as_index
from staticgraph.support.configuration import get_dtype

__all__ = ["one_hot", "take_along_axis"]


def take_along_axis(x: VariableLike, indices: VariableLike, axis: int = -1) -> Variable:
    """Pick elements along one axis, as `numpy.take_along_axis` and `torch.gather` do.

    Args:
        x: Any shape.
        indices: Integers with as many axes as `x`. The two broadcast along all but `axis`.
            A negative index counts from the end, and one outside raises `IndexError`.
        axis: The axis that the indices count along.

    Returns:
        A Variable with the size of `indices` along `axis`.

    >>> take_along_axis(np.array([[10, 30], [60, 40]]), np.array([[1], [0]])).array
    array([[30],
           [60]])
    """
    x, indices = as_variable(x), as_labels("take_along_axis", indices)
    axis = ops.normalize_axis(axis, x)
    pairs = [pair for i, pair in enumerate(zip(x.shape, indices.shape, strict=False)) if i != axis]
    require(
        x.ndim == indices.ndim and all([n == m or 1 in (n, m) for n, m in pairs]),
        f"take_along_axis takes arrays whose shapes differ only along axis {axis}.",
        "give the indices an axis for each of x, as in indices[:, None].",
        x=x,
        indices=indices,
    )
    places = ops.wrap_indices(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other in range(x.ndim):
        if other != axis:
            places = places + ops.iota(x, other) * math.prod(x.shape[other + 1 :])
    return ops.take(ops.reshape(x, (x.size,)), places)


def one_hot(
    t: VariableLike, n_classes: int, dtype: Any = None, *, ignore_label: int | None = None
) -> Variable:
    """Return 1 at each label's place along a new last axis, and 0 elsewhere.

    Args:
        t: Integer labels of any shape. One outside the classes raises `IndexError`.
        n_classes: The size of the new axis.
        dtype: That of the result, `config.dtype` by default.
        ignore_label: A label that gives a row of zeros.

    Returns:
        A Variable of shape (*t.shape, n_classes), with no gradient.

    >>> one_hot(np.array([2, 0]), 3).array
    array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    t = as_labels("one_hot", t)
    if (n_classes := as_index(n_classes)) < 1:
        raise ValueError(f"one_hot needs the number of classes, and {n_classes} is not one")
    labels = checked_labels(t, n_classes, ignore_label)
    if ignore_label is not None:
        labels = ops.where(ops.equal(t, int(ignore_label)), -1, labels)
    labels = ops.broadcast_to(ops.reshape(labels, (*t.shape, 1)), (*t.shape, n_classes))
    return ops.cast(ops.equal(labels, ops.iota(labels, -1, t.dtype)), np.dtype(get_dtype(dtype)))
