"""The classes from which users derive their own datasets and iterators."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, Self

import numpy as np


def by_position(dataset: Any) -> Any:
    """Return a pandas Series or DataFrame as an array, since its own `[]` looks up labels."""
    return dataset.to_numpy() if hasattr(type(dataset), "iloc") else dataset


class DatasetMixin:
    """Define `__len__` and `get_example`, and get indexing by slices and lists as well."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(*index.indices(len(self)))
        elif not isinstance(index, list | np.ndarray):
            return self.get_example(index)
        return [self.get_example(i) for i in index]

    def __iter__(self) -> Generator[Any, None, None]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        raise NotImplementedError

    def get_example(self, i: int) -> Any:
        raise NotImplementedError


class Iterator:
    """Yields lists of examples. A Trainer also reads `epoch`, `epoch_detail` and `is_new_epoch`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def next(self) -> Any:
        return self.__next__()

    def finalize(self) -> None:
        """Release workers and other resources. It may be called more than once."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the position."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()
