"""Pooling to a given size, whatever the size of the input."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.arguments import as_float, require
from staticgraph.functions.array.lookup import take_along_axis
from staticgraph.ir import ops

__all__ = ["adaptive_average_pooling_2d", "adaptive_max_pooling_2d"]

OutSize = int | Sequence[int | None]
Reduction = Callable[[Variable, int], Variable]


def adaptive_average_pooling_2d(x: VariableLike, outsize: OutSize) -> Variable:
    """Average over windows that are chosen to give `outsize`, as PyTorch chooses them.

    Args:
        x: Images, (batch, channels, height, width).
        outsize: The result's height and width, or one number for both. None keeps a size. Along
            an axis of `n`, output `i` covers `floor(i * n / size)` to `ceil((i + 1) * n / size)`.

    Returns:
        A Variable of shape (batch, channels, *outsize).

    >>> adaptive_average_pooling_2d(np.float32([[[[1, 2, 6]]]]), (1, 2)).array
    array([[[[1.5, 4. ]]]], dtype=float32)
    """
    x, sizes = _checked("adaptive_average_pooling_2d", x, outsize)
    if sizes == [1, 1]:
        return ops.mean(x, (2, 3), keepdims=True)
    return _pooled(x, sizes, lambda part, axis: ops.mean(part, axis, keepdims=True))


def adaptive_max_pooling_2d(x: VariableLike, outsize: OutSize) -> Variable:
    """Take the largest of each window of `adaptive_average_pooling_2d`, with the same arguments.

    In a tie, the gradient goes to the window's first element that has that value.

    >>> adaptive_max_pooling_2d(np.float32([[[[1, 2, 6]]]]), (1, 2)).array
    array([[[[2., 6.]]]], dtype=float32)
    """
    return _pooled(*_checked("adaptive_max_pooling_2d", x, outsize), _first_largest)


def _first_largest(x: Variable, axis: int) -> Variable:
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return take_along_axis(x, ops.reshape(ops.argmax(x, axis), kept), axis)


def _checked(function: str, x: VariableLike, outsize: OutSize) -> tuple[Variable, list[int]]:
    x = as_float(function, x)
    summary = f"{function} takes images of (batch, channels, height, width), with some pixels."
    require(x.ndim == 4 and 0 not in x.shape[2:], summary, "add the axes that are missing.", x=x)
    given = list(outsize) if isinstance(outsize, Sequence) else [outsize] * 2
    if len(given) != 2 or any([n is not None and operator.index(n) < 1 for n in given]):
        raise ValueError(f"outsize is a positive number or a pair of them, and not {outsize}")
    return x, [full if n is None else int(n) for n, full in zip(given, x.shape[2:], strict=True)]


def _pooled(x: Variable, sizes: list[int], reduce: Reduction) -> Variable:
    for axis, size in (3, sizes[1]), (2, sizes[0]):
        before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = reduce(x, axis)
        elif n % size == 0:
            windows = ops.reshape(x, (*before, size, n // size, *after))
            x = ops.reshape(reduce(windows, axis + 1), (*before, size, *after))
        else:
            spans = [(i * n // size, ((i + 1) * n + size - 1) // size) for i in range(size)]
            x = ops.concat([reduce(ops.slice_axis(x, axis, *span), axis) for span in spans], axis)
    return x
