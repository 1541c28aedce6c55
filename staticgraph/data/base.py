"""The base of datasets that produce one example at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np


class DatasetMixin:
    """Define `__len__` and `get_example`, and get indexing by slices and lists as well."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(*index.indices(len(self)))
        elif not isinstance(index, list | np.ndarray):
            return self.get_example(index)
        return [self.get_example(i) for i in index]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        raise NotImplementedError

    def get_example(self, i: int) -> Any:
        raise NotImplementedError
