"""Functions that join arrays, or cut one into pieces."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Never

import numpy as np

from staticgraph.core.variable import Variable, VariableLike, as_array, as_variable
from staticgraph.functions.arguments import as_variables, require
from staticgraph.functions.array.shapes import expand_dims
from staticgraph.ir import concrete, ops
from staticgraph.ir.boxes import cut, length, spaced
from staticgraph.ir.traced_sizes import as_index
from staticgraph.support.spellings import refuse_keywords

__all__ = ["concat", "dstack", "hstack", "separate", "split_axis", "stack", "vstack"]


def concat(xs: Iterable[VariableLike], axis: int = 1, **unknown: Never) -> Variable:
    """Join arrays along an existing axis.

    Args:
        xs: Arrays of one dtype, whose shapes differ only along `axis`.
        axis: 1 by default, unlike NumPy's.

    Shape of the result:
        Their shape, with the sizes along `axis` added up.

    >>> x = np.ones((2, 4), np.float32)
    >>> F.concat([x, x]).shape
    (2, 8)
    """
    if unknown:
        refuse_keywords("concat", unknown)
    return ops.concat(as_variables("concat", xs), axis)


def stack(xs: Iterable[VariableLike], axis: int = 0, **unknown: Never) -> Variable:
    """Join arrays of one shape along a new axis.

    Args:
        xs: Arrays of one shape and dtype.
        axis: The place of the new axis.

    Shape of the result:
        Their shape, with `len(xs)` put in at `axis`.

    >>> x = np.ones((2, 4), np.float32)
    >>> F.stack([x, x, x]).shape
    (3, 2, 4)
    """
    if unknown:
        refuse_keywords("stack", unknown)
    return ops.concat([expand_dims(x, axis) for x in as_variables("stack", xs)], axis)


def hstack(xs: Iterable[VariableLike]) -> Variable:
    """Join along axis 1, or join vectors end to end."""
    parts = [x if x.shape else x.reshape(1) for x in as_variables("hstack", xs)]
    return ops.concat(parts, min(parts[0].ndim - 1, 1))


def _at_least_2d(x: Variable) -> Variable:
    return ops.reshape(x, (1,) * (2 - x.ndim) + x.shape)


def vstack(xs: Iterable[VariableLike]) -> Variable:
    """Join along axis 0. A vector counts as one row."""
    return ops.concat([_at_least_2d(x) for x in as_variables("vstack", xs)], 0)


def dstack(xs: Iterable[VariableLike]) -> Variable:
    """Join along axis 2. Vectors and matrices count as one layer."""
    parts = map(_at_least_2d, as_variables("dstack", xs))
    return ops.concat([expand_dims(x, 2) if x.ndim == 2 else x for x in parts], 2)


def split_axis(
    x: VariableLike, indices_or_sections: int | Sequence[int], axis: int, force_tuple: bool = True
) -> Any:
    """Cut `x` into a number of equal pieces, or before each of a list of positions.

    The result is a tuple, unless there is one piece and `force_tuple` is false.

    Args:
        x: Any shape and dtype.
        indices_or_sections: A number that divides the axis, or rising positions.
        axis: The axis to cut.
        force_tuple: Whether even one piece comes in a tuple.

    Shape of the result:
        That of `x` for each piece, but along `axis`.

    >>> left, right = F.split_axis(np.ones((2, 4), np.float32), [1], axis=1)
    >>> left.shape, right.shape
    ((2, 1), (2, 3))
    """
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x)
    size = x.shape[axis]
    if np.ndim(indices_or_sections) == 0:
        count = operator.index(indices_or_sections)  # type: ignore[arg-type]
        summary = f"cannot cut axis {axis} into {count} equal pieces."
        require(count > 0 and size % count == 0, summary, "list the positions to cut at.", x=x)
        cuts = [size // count * i for i in range(1, count)]
    else:
        cuts = list(map(as_index, _listed(indices_or_sections)))
    bounds = [0, *(length(cut(spaced(0, size), slice(end))) for end in cuts), size]
    if bounds != sorted(bounds):
        raise ValueError(f"the positions to cut at must not decrease, as {cuts} do")
    pieces = tuple(ops.slice_axis(x, axis, a, b) for a, b in itertools.pairwise(bounds))
    return pieces if force_tuple or len(pieces) > 1 else pieces[0]


def _listed(positions: Any) -> Any:
    if type(positions) is np.ndarray:  # As from np.cumsum of lengths: nothing pending to wait for.
        return positions.tolist()
    return concrete(as_array(positions)).tolist() if hasattr(positions, "shape") else positions


def separate(x: VariableLike, axis: int = 0) -> tuple[Variable, ...]:
    """Return the slices along `axis`, without that axis. It undoes `stack`."""
    x = as_variable(x)
    axis = ops.normalize_axis(axis, x)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return tuple(
        ops.reshape(ops.slice_axis(x, axis, i, i + 1), shape) for i in range(x.shape[axis])
    )
