"""Parts of a dataset, for validation splits."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from staticgraph.data.base import DatasetMixin, by_position
from staticgraph.data.gather import gather
from staticgraph.support.arrays import Array

__all__ = [
    "SubDataset", "get_cross_validation_datasets", "get_cross_validation_datasets_random",
    "split_dataset", "split_dataset_n", "split_dataset_n_random", "split_dataset_random",
]  # fmt: skip

_MOST_PARTS = 1000


class SubDataset(DatasetMixin):
    """The examples from `start` to before `finish`, of the dataset permuted by `order`."""

    def __init__(self, dataset: Any, start: int, finish: int, order: Any = None) -> None:
        if not 0 <= operator.index(start) <= operator.index(finish) <= len(dataset):
            raise ValueError(f"{start}:{finish} is not a part of {len(dataset)} examples")
        if order is not None and len(order) != len(dataset):
            raise ValueError(f"order has {len(order)} indices for {len(dataset)} examples")
        self._dataset = by_position(dataset)
        self._start, self._finish, self._size = start, finish, finish - start
        self._order = None if order is None else np.asanyarray(order)

    def __len__(self) -> int:
        return self._size

    def get_example(self, i: int) -> Any:
        index = range(self._start, self._finish)[i]
        return self._dataset[index if self._order is None else self._order[index]]

    def _gather(self, indices: Array) -> Any:
        if self._order is not None:
            return gather(
                self._dataset, np.asarray(self._order)[self._start : self._finish][indices]
            )
        if indices.min() < 0 or indices.max() >= self._size:
            return None
        return gather(self._dataset, indices + self._start)


class UnseededOrder(np.ndarray):
    """An order that another run may draw differently, so that a snapshot must hold it."""


def _shuffled(dataset: Any, seed: int | None) -> Array:
    if seed is None:
        return np.random.permutation(len(dataset)).view(UnseededOrder)
    return np.random.RandomState(seed).permutation(len(dataset))


def unseeded_orders(dataset: Any) -> list[Array]:
    """Return the orders of the random splits without a seed that `dataset` is made from."""
    orders, seen, waiting = {}, set(), [dataset]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen.add(id(each))
            if isinstance(each, SubDataset) and isinstance(each._order, UnseededOrder):
                orders[id(each._order)] = np.asarray(each._order)
            waiting += _datasets_in(each)
    return list(orders.values())


def _datasets_in(dataset: Any) -> list[Any]:
    """Return what a dataset holds that can be indexed: in an attribute, or among a few in one."""
    held = []
    for value in getattr(dataset, "__dict__", {}).values():
        if type(value) not in (list, tuple, dict):
            held.append(value)
        elif len(value) <= _MOST_PARTS:
            held += value.values() if isinstance(value, dict) else value
    return [each for each in held if hasattr(type(each), "__getitem__")]


def split_dataset(dataset: Any, split_at: int, order: Any = None) -> tuple[SubDataset, SubDataset]:
    """Return the first `split_at` examples and the rest."""
    first = SubDataset(dataset, 0, split_at, order)
    return first, SubDataset(dataset, split_at, len(dataset), order)


def split_dataset_random(
    dataset: Any, first_size: int, seed: int | None = None
) -> tuple[SubDataset, SubDataset]:
    """Split in two at random. Without `seed`, it draws from `numpy.random`."""
    return split_dataset(dataset, first_size, _shuffled(dataset, seed))


def split_dataset_n(dataset: Any, n: int, order: Any = None) -> list[SubDataset]:
    """Return `n` parts of equal size, leaving out the remainder."""
    size = len(dataset) // n
    return [SubDataset(dataset, i * size, (i + 1) * size, order) for i in range(n)]


def split_dataset_n_random(dataset: Any, n: int, seed: int | None = None) -> list[SubDataset]:
    """`split_dataset_n` in a random order, which `seed` makes repeatable."""
    return split_dataset_n(dataset, n, _shuffled(dataset, seed))


def get_cross_validation_datasets(
    dataset: Any, n_folds: int | None = None, order: Any = None
) -> list[tuple[SubDataset, SubDataset]]:
    """Return `n_folds` pairs of training and validation data; the last examples go first."""
    if n_folds is None or n_folds < 1:
        raise ValueError(f"n_folds must be at least 1, not {n_folds}")
    size = len(dataset)
    order = np.arange(size) if order is None else np.asanyarray(order)
    edges = [size * fold // n_folds for fold in range(n_folds + 1)]
    return [
        split_dataset(dataset, size - (stop - start), np.roll(order, -stop))
        for start, stop in reversed(list(itertools.pairwise(edges)))
    ]


def get_cross_validation_datasets_random(
    dataset: Any, n_folds: int, seed: int | None = None
) -> list[tuple[SubDataset, SubDataset]]:
    """`get_cross_validation_datasets` in a random order, which `seed` makes repeatable."""
    return get_cross_validation_datasets(dataset, n_folds, _shuffled(dataset, seed))
