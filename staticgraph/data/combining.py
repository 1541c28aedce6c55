"""Datasets made by combining others."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from staticgraph.data.base import DatasetMixin, by_position
from staticgraph.data.gather import gather_rows
from staticgraph.support.arrays import Array

__all__ = ["ConcatenatedDataset", "DictDataset", "TransformDataset", "TupleDataset"]


def _common_length(datasets: Collection[Any]) -> int:
    lengths = [len(dataset) for dataset in datasets]
    if len(set(lengths)) != 1:
        raise ValueError(f"give one or more datasets of one length; their lengths are {lengths}")
    return lengths[0]


def _gather_each(columns: Collection[Any], indices: Array) -> tuple[Array, ...] | None:
    arrays = []
    for column in columns:
        if (array := gather_rows(column, indices)) is None:
            return None
        arrays.append(array)
    return tuple(arrays)


class TupleDataset:
    """Example `i` is the tuple of each given dataset's example `i`."""

    def __init__(self, *datasets: Any) -> None:
        self._datasets = tuple(map(by_position, datasets))
        self._length = _common_length(datasets)

    def __getitem__(self, index: Any) -> Any:
        fields = [dataset[index] for dataset in self._datasets]
        return list(zip(*fields, strict=True)) if isinstance(index, slice) else tuple(fields)

    def __len__(self) -> int:
        return self._length

    def _gather(self, indices: Array) -> Any:
        return _gather_each(self._datasets, indices)


class DictDataset:
    """Example `i` is the dictionary of each given dataset's example `i`."""

    def __init__(self, **datasets: Any) -> None:
        self._datasets = {key: by_position(dataset) for key, dataset in datasets.items()}
        self._length = _common_length(datasets.values())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self._length)[index]]
        return {key: dataset[index] for key, dataset in self._datasets.items()}

    def __len__(self) -> int:
        return self._length

    def _gather(self, indices: Array) -> Any:
        arrays = _gather_each(self._datasets.values(), indices)
        return arrays and dict(zip(self._datasets, arrays, strict=True))


class TransformDataset(DatasetMixin):
    """Applies `transform` to an example each time that it is read."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self._dataset = by_position(dataset)
        self._transform = transform

    def __len__(self) -> int:
        return len(self._dataset)

    def get_example(self, i: int) -> Any:
        return self._transform(self._dataset[i])


class ConcatenatedDataset(DatasetMixin):
    """The examples of each given dataset in turn."""

    def __init__(self, *datasets: Any) -> None:
        self._datasets = tuple(map(by_position, datasets))

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def get_example(self, i: int) -> Any:
        rest = i
        for dataset in self._datasets:
            if 0 <= rest < len(dataset):
                return dataset[rest]
            rest -= len(dataset)
        raise IndexError(f"index {i} is out of range for {len(self)} examples")
