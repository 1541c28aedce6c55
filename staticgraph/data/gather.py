"""Batches taken from array-backed datasets in one step."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from staticgraph.support.arrays import Array


def gather_rows(column: Any, indices: Array) -> Array:
    """Return a new array with the given rows, or None if `column` is no plain NumPy array."""
    if type(column) is not np.ndarray:
        return gather_rows(np.asarray(column), indices) if type(column) is np.memmap else None
    if column.dtype.kind not in "biufc":
        return None
    if column.flags.c_contiguous:
        return column.take(indices, 0)
    return np.ascontiguousarray(column[indices])  # `take` would first copy the whole column.


def gather(dataset: Any, indices: Array) -> Any:
    """Return what `concat_examples` makes of these examples, or None if that takes a loop."""
    # Not inherited, since a subclass may change what an example is.
    method = type(dataset).__dict__.get("_gather")
    return gather_rows(dataset, indices) if method is None else method(dataset, indices)


class Batch(list[Any]):
    """A list of examples that knows where they came from."""

    def __init__(self, dataset: Any, indices: Array) -> None:
        super().__init__([dataset[i] for i in indices.tolist()])
        self._source = dataset, indices
        self._examples = tuple(self)

    def gathered(self) -> Any:
        """Return the stacked examples, or None if they must be stacked one by one."""
        same = len(self) == len(self._examples) and all(map(operator.is_, self, self._examples))
        # A dictionary can be edited without the list showing it.
        arrays = gather(*self._source) if same and not isinstance(self[0], dict) else None
        # A row is a view of the dataset, but a number was copied out and may have changed there.
        if type(arrays) is not tuple:
            return arrays if getattr(arrays, "ndim", 0) > 1 else None
        if any([type(array) is not np.ndarray for array in arrays]):
            return None
        return tuple(
            [
                array if array.ndim > 1 else np.array([example[i] for example in self], array.dtype)
                for i, array in enumerate(arrays)
            ]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
