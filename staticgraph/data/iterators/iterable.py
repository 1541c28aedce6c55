"""Epochs over any iterable of batches, such as a list or PyTorch's `DataLoader`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer
from staticgraph.core.variable import Variable
from staticgraph.data.base import Iterator
from staticgraph.data.convert import Collated
from staticgraph.errors import explained
from staticgraph.support.arrays import is_array
from staticgraph.support.tree import map_leaves


def _is_foreign(value: Any) -> bool:
    return hasattr(value, "__array__") and not (is_array(value) or isinstance(value, Variable))


def collated(batch: Any) -> Any:
    """Mark a batch that is already arrays, and return a list of examples as it is.

    A list of NumPy arrays is a list of examples. One of tensors is what a `DataLoader` gives.
    """
    if isinstance(batch, Mapping):
        batch = dict(batch)
    elif isinstance(batch, list | tuple):
        is_fields = isinstance(batch, tuple) or any([_is_foreign(x) for x in batch[:2]])
        if not is_fields or not any([getattr(x, "shape", ()) for x in batch]):
            return batch
        batch = tuple(batch)
    return Collated(map_leaves(lambda x: np.asarray(x) if _is_foreign(x) else x, batch))


class IterableIterator(Iterator):
    """Goes through `batches` again and again, and counts each pass as an epoch.

    A batch is a tuple or a dictionary of arrays or tensors, one array, or a list of examples.
    With `as_given`, it is passed on untouched, for a converter of your own.

    A load takes a new pass as far as the saved one had come. That gives the same batches only if
    every pass has the same order: no snapshot holds another library's random numbers.
    """

    def __init__(self, batches: Iterable[Any], as_given: bool = False) -> None:
        self.batches, self._as_given = batches, as_given
        self.epoch = self.current_position = 0
        self.is_new_epoch = False
        self._previous_epoch_detail = -1.0
        try:
            self._length = len(batches)  # type: ignore[arg-type]
        except TypeError:
            self._length = 0
        self._pass: Any = None
        self._ahead: list[Any] = []

    @property
    def epoch_detail(self) -> float:
        """The number of epochs done, with its fraction if the iterable has a length."""
        position = self.current_position
        return self.epoch + (position / max(self._length, position + 1) if self._length else 0.0)

    @property
    def previous_epoch_detail(self) -> float | None:
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    def __next__(self) -> Any:
        self._previous_epoch_detail = self.epoch_detail
        self.is_new_epoch = False
        if not self._has_more() and self.current_position:  # It was shorter than its length.
            self._length = self.current_position
            self._end_epoch()
        if not self._has_more():
            raise ValueError(
                explained(
                    f"there is no batch for epoch {self.epoch + 1}.",
                    cause=f"the {type(self.batches).__name__} is empty, or can be read only once.",
                    fix="give an iterable whose __iter__ starts afresh, or stop training sooner.",
                )
            )
        batch = self._ahead.pop()
        batch = batch if self._as_given else collated(batch)
        self.current_position += 1
        if self.current_position >= self._length:
            if type(batch) is Collated:  # A generator may fill the same arrays again.
                batch = Collated(map_leaves(copy.copy, batch.arrays))
            if not self._has_more():
                self._end_epoch()
        return batch

    def _has_more(self) -> bool:
        if self._pass is None:
            self._pass = itertools.islice(self.batches, self.current_position, None)
        self._ahead = self._ahead or list(itertools.islice(self._pass, 1))
        return bool(self._ahead)

    def _end_epoch(self) -> None:
        self.epoch, self.current_position, self.is_new_epoch = self.epoch + 1, 0, True
        self._pass = None

    def finalize(self) -> None:
        """Drop the pass, and with it a loader's workers. A generator cannot be taken up again."""
        if not hasattr(self.batches, "__next__"):
            self._pass, self._ahead = None, []

    def serialize(self, serializer: Any) -> None:
        for name in ("epoch", "current_position", "is_new_epoch", "_previous_epoch_detail"):
            setattr(self, name, serializer(name.lstrip("_"), getattr(self, name)))
        if isinstance(serializer, Deserializer):
            self.finalize()
            if self._pass is None and self.current_position:
                # Now, since the skipped batches may draw numbers that the load has yet to restore.
                self._pass = iter(self.batches)
                for _ in itertools.islice(self._pass, self.current_position):
                    pass


def is_plain_iterable(batches: Any) -> bool:
    """Tell whether this yields batches, and knows nothing of epochs as an `Iterator` does."""
    marks = "next", "epoch_detail", "is_new_epoch", "reset"
    is_iterator = any([hasattr(type(batches), x) or x in _own(batches) for x in marks])
    is_dataset = is_array(batches) or type(batches).__module__.startswith("staticgraph.")
    is_proxy = hasattr(type(batches), "__getattr__")
    return isinstance(batches, Iterable) and not (is_iterator or is_dataset or is_proxy)


def _own(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})
