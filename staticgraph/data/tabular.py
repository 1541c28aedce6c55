"""Datasets with named columns, which can be sliced, joined and transformed without copying."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from staticgraph.data.base import DatasetMixin, by_position
from staticgraph.data.convert import call_with, stack_values
from staticgraph.support.arrays import is_array, working_on

__all__ = ["DelegateDataset", "TabularDataset", "from_data"]

Columns = tuple[Any, ...]
Indices = Sequence[int]


class TabularDataset(DatasetMixin):
    """Subclasses define `__len__`, `keys`, `mode` and `get_examples`."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the columns."""
        raise NotImplementedError

    @property
    def mode(self) -> Any:
        """How an example looks: `tuple`, `dict`, or None for the bare value of one column."""
        raise NotImplementedError

    def get_examples(self, indices: Any, key_indices: Any) -> Columns:
        """Return columns for a list or slice of rows and a tuple of columns. None means all."""
        raise NotImplementedError

    def get_example(self, i: int) -> Any:
        columns = self.get_examples([_position(i, len(self))], None)
        return _packed(self, [by_position(column)[0] for column in columns])

    def fetch(self) -> Any:
        """Return all columns, arranged as `mode` says."""
        return _packed(self, self.get_examples(None, None))

    def convert(self, data: Any) -> Any:
        """Turn what `fetch` returned into arrays."""
        if isinstance(data, tuple):
            return tuple(map(_as_array, data))
        if isinstance(data, dict):
            return {key: _as_array(column) for key, column in data.items()}
        return _as_array(data)

    @property
    def slice(self) -> _Slicer:
        """`dataset.slice[rows]` and `dataset.slice[rows, keys]` are views."""
        return _Slicer(self)

    def astuple(self) -> TabularDataset:
        return _view(self, mode=tuple)

    def asdict(self) -> TabularDataset:
        return _view(self, mode=dict)

    def with_converter(self, converter: Callable[..., Any]) -> TabularDataset:
        """Return a view whose `convert` calls `converter` with the columns as arguments."""
        return _view(self, convert=partial(call_with, converter))

    def concat(self, *datasets: TabularDataset) -> TabularDataset:
        """Append the rows of datasets that have the same keys."""
        parts = (self, *datasets)
        if any(part.keys != self.keys for part in parts):
            raise ValueError(f"to concat, every dataset needs the keys {self.keys}")
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        return _view(self, read=partial(_read_in_turn, parts, starts), size=starts[-1])

    def join(self, *datasets: TabularDataset) -> TabularDataset:
        """Append the columns of datasets that have the same length."""
        parts = (self, *datasets)
        keys = tuple(key for part in parts for key in part.keys)
        if len(set(keys)) < len(keys) or any(len(part) != len(self) for part in parts):
            raise ValueError("to join, datasets need equal lengths and no key in common")
        mode = next((part.mode for part in parts if part.mode), tuple)
        return _view(self, read=partial(_read_side_by_side, parts, keys), keys=keys, mode=mode)

    def transform(self, keys: Any, transform: Callable[..., Any]) -> TabularDataset:
        """Return the dataset whose examples are `transform` of this one's, with new `keys`."""
        return _RowTransform(self, keys, transform).view()

    def transform_batch(self, keys: Any, transform_batch: Callable[..., Any]) -> TabularDataset:
        """Like `transform`, with a function that takes and returns whole columns."""
        return _BatchTransform(self, keys, transform_batch).view()


class _View(TabularDataset):
    """A table whose cells come from `read(rows, columns)`.

    Worker processes and other ranks get it as a pickle, so its functions are never closures.
    """

    def __init__(
        self, read: Callable[..., Columns], size: int, keys: Any, mode: Any, convert: Any = None
    ) -> None:
        self._read, self._size, self._keys, self._mode = read, size, keys, mode
        self._convert = convert

    def __len__(self) -> int:
        return self._size

    @property
    def keys(self) -> tuple[str, ...]:
        return self._keys

    @property
    def mode(self) -> Any:
        if self._mode not in (tuple, dict, None):
            self._mode = self._mode()  # Finding it out may run a transform, so it waits until now.
        return self._mode

    def get_examples(self, indices: Any, key_indices: Any) -> Columns:
        columns = range(len(self._keys)) if key_indices is None else key_indices
        return self._read(_rows(indices, self._size), columns)

    def convert(self, data: Any) -> Any:
        return (self._convert or super().convert)(data)


def _view(base: TabularDataset, **changes: Any) -> TabularDataset:
    same = {
        "read": partial(_read, base),
        "size": len(base),
        "keys": base.keys,
        "mode": partial(getattr, base, "mode"),
        "convert": base.convert,
    }
    return _View(**{**same, **changes})  # type: ignore[arg-type]


def _read(base: TabularDataset, rows: Indices, columns: Indices) -> Columns:
    wanted = None if tuple(columns) == tuple(range(len(base.keys))) else tuple(columns)
    return tuple(map(by_position, base.get_examples(_as_indices(rows), wanted)))


def _read_in_turn(
    parts: Sequence[TabularDataset], starts: Indices, rows: Indices, columns: Indices
) -> Columns:
    result: Columns = tuple([None] * len(rows) for _ in columns)
    for part, start, stop in zip(parts, starts, starts[1:], strict=False):
        if mine := {at: row - start for at, row in enumerate(rows) if start <= row < stop}:
            found = _read(part, list(mine.values()), columns)
            for column, values in zip(result, found, strict=True):
                for at, value in zip(mine, values, strict=True):
                    column[at] = value
    return result


def _read_side_by_side(
    parts: Sequence[TabularDataset], keys: Sequence[str], rows: Indices, columns: Indices
) -> Columns:
    wanted = [keys[column] for column in columns]
    found: dict[str, Any] = {}
    for part in parts:
        if mine := {key: i for i, key in enumerate(part.keys) if key in wanted}:
            found.update(zip(mine, _read(part, rows, list(mine.values())), strict=True))
    return tuple(found[key] for key in wanted)


def _read_kept(
    base: TabularDataset, kept_rows: Indices, kept: Indices, rows: Indices, columns: Indices
) -> Columns:
    span = _as_indices(rows)
    rows = kept_rows[span] if isinstance(span, slice) else [kept_rows[row] for row in rows]
    return _read(base, rows, [kept[column] for column in columns])


def _mode_of_several(base: TabularDataset) -> Any:
    return base.mode or tuple


class _RowTransform:
    def __init__(self, base: TabularDataset, keys: Any, function: Callable[..., Any]) -> None:
        self.base, self.keys, self.function = base, _as_keys(keys), function

    def view(self) -> TabularDataset:
        return _view(self.base, read=self.read, keys=self.keys, mode=self.mode)

    def applied(self, rows: Indices) -> Any:
        values = [value for (value,) in self.base.get_examples(list(rows), None)]
        return _called(self.function, self.base, values)

    def mode(self) -> Any:
        first = self.applied([0])
        return next((kind for kind in (tuple, dict) if isinstance(first, kind)), None)

    def read(self, rows: Indices, columns: Indices) -> Columns:
        given = [self.applied([row]) for row in rows]
        if len({isinstance(result, dict) for result in given}) > 1:
            raise ValueError("the transform must return a dictionary for every row, or for none")
        results = [_unpacked(result, self.keys) for result in given]
        return tuple([result[column] for result in results] for column in columns)


class _BatchTransform(_RowTransform):
    def applied(self, rows: Indices) -> Any:
        return _called(self.function, self.base, self.base.get_examples(_as_indices(rows), None))

    def read(self, rows: Indices, columns: Indices) -> Columns:
        result = _unpacked(self.applied(rows), self.keys)
        if any(len(column) != len(rows) for column in result):
            raise ValueError("transform_batch must return as many rows as it is given")
        return tuple(by_position(result[column]) for column in columns)


class _Slicer:
    def __init__(self, dataset: TabularDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, where: Any) -> TabularDataset:
        base = self._dataset
        indices, keys = where if isinstance(where, tuple) else (where, base.keys)
        kept_rows = _rows(indices, len(base))
        kept = [self._column(key) for key in _as_keys(keys)]
        changes: dict[str, Any] = {"keys": tuple(base.keys[column] for column in kept)}
        if isinstance(where, tuple):
            changes["mode"] = partial(_mode_of_several, base) if isinstance(keys, tuple) else None
        read = partial(_read_kept, base, kept_rows, kept)
        return _view(base, read=read, size=len(kept_rows), **changes)

    def _column(self, key: Any) -> int:
        keys = self._dataset.keys
        if isinstance(key, int | np.integer):
            return _position(key, len(keys))
        if key not in keys:
            raise KeyError(f"there is no column {key!r}; the keys are {keys}")
        return keys.index(key)


class DelegateDataset(_View):
    """A base class for a dataset that is defined as an expression over others."""

    def __init__(self, dataset: TabularDataset) -> None:
        self.dataset = dataset
        vars(self).update(vars(_view(dataset)))


def from_data(data: Any, *, size: int | None = None) -> TabularDataset:
    """Make a table from a column, a `(key, column)` pair, or a tuple or dictionary of those.

    A column is an array, a list, or a function of the row number, which needs a key or a tuple
    of keys. `size` is needed if all columns are functions. A pandas DataFrame is a dictionary.
    """
    if isinstance(data, dict) or hasattr(type(data), "itertuples"):
        mode: Any = dict
        pairs = list(data.items())
    else:
        mode = tuple if isinstance(data, tuple) and not _is_pair(data) else None
        items = enumerate(data if mode else [data])
        pairs = [item if _is_pair(item) else (f"_{id(item)}_{i}", item) for i, item in items]
    if callable(data):
        raise ValueError("a function needs a key, as in from_data(('name', function), size=size)")
    if size is None:
        size = next((len(column) for _, column in pairs if not callable(column)), None)
    if size is None or not pairs:
        raise ValueError("from_data needs an array or a list, or else functions and size=")
    tables = [
        _listed("row", range(size)).transform(key, column)
        if callable(column)
        else _listed(key, column)
        for key, column in pairs
    ]
    return tables[0] if mode is None else _view(tables[0].join(*tables[1:]), mode=mode)


def _listed(key: str, column: Any) -> TabularDataset:
    return _View(partial(_read_column, by_position(column)), len(column), (key,), None)


def _read_column(column: Any, rows: Indices, columns: Indices) -> Columns:
    with working_on(column):
        values = column[_as_indices(rows)] if is_array(column) else [column[row] for row in rows]
    return (values,) * len(columns)


def _is_pair(item: Any) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) == 2
        and all(isinstance(key, str) for key in _as_keys(item[0]))
    )


def _as_keys(keys: Any) -> tuple[Any, ...]:
    return keys if isinstance(keys, tuple) else (keys,)


def _position(index: Any, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for a size of {size}")
    return operator.index(index) % size


def _rows(indices: Any, size: int) -> Indices:
    if indices is None or isinstance(indices, slice):
        return range(size)[indices or slice(None)]
    if len(indices) and all(isinstance(index, bool | np.bool_) for index in indices):
        if len(indices) != size:
            raise ValueError(f"a mask of {len(indices)} rows cannot select from {size}")
        return np.flatnonzero(indices).tolist()
    return [_position(index, size) for index in indices]


def _as_indices(rows: Indices) -> Any:
    if not isinstance(rows, range):
        return list(rows)
    return (
        slice(rows.start, None if rows.stop < 0 else rows.stop, rows.step) if rows else slice(0, 0)
    )


def _packed(dataset: TabularDataset, values: Sequence[Any]) -> Any:
    if dataset.mode is dict:
        return dict(zip(dataset.keys, values, strict=True))
    return tuple(values) if dataset.mode is tuple else values[0]


def _unpacked(value: Any, keys: Sequence[str]) -> Columns:
    values = tuple(value[key] for key in keys) if isinstance(value, dict) else _as_keys(value)
    if len(values) != len(keys):
        raise ValueError(f"the transform returned {len(values)} values for the keys {keys}")
    return values


def _called(function: Callable[..., Any], dataset: TabularDataset, values: Sequence[Any]) -> Any:
    return function(**_packed(dataset, values)) if dataset.mode is dict else function(*values)


def _as_array(column: Any) -> Any:
    column = by_position(column)
    return column if is_array(column) else stack_values(column, None)
