"""A position in a sequence of epochs, and the base of the iterators that advance one."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer, optional, serialize_if_able
from staticgraph.data.base import Iterator, by_position
from staticgraph.data.iterators.order_samplers import ShuffleOrderSampler
from staticgraph.data.splitting import unseeded_orders
from staticgraph.support.arrays import Array


@dataclass(slots=True)
class Cursor:
    """Which indices come next. It knows nothing of the data."""

    order: Array  # None takes the examples as they lie.
    position: int = 0
    epoch: int = 0
    is_new_epoch: bool = False
    upcoming: tuple[Array, ...] = ()  # Later epochs' orders, which prefetching drew early.

    def advance(
        self, count: int, size: int, repeat: bool, draw: Callable[[Array, int], Array]
    ) -> Array:
        """Return the next `count` indices of an epoch of `size`, and move past them."""
        start = self.position
        if start + count < size:
            self.position, self.is_new_epoch = start + count, False
            return self._span(start, start + count)
        parts = [self._span(start, size)]
        missing = start + count - size if repeat else 0
        laps, self.position = divmod(missing, size)  # A batch may be longer than the dataset.
        for lap in range(laps + 1):
            self.epoch += 1
            if self.order is not None:
                self.order = self.upcoming[0] if self.upcoming else draw(self.order, start)
                self.upcoming = self.upcoming[1:]
            parts.append(self._span(0, size if lap < laps else self.position))
        self.is_new_epoch = True
        return np.concatenate(parts)

    def _span(self, start: int, stop: int) -> Array:
        return np.arange(start, stop) if self.order is None else self.order[start:stop]


def _cursor_field(name: str) -> Any:
    return property(
        operator.attrgetter(f"_cursor.{name}"),
        lambda self, value: setattr(self._cursor, name, value),
    )


class CursorIterator(Iterator):
    """Epochs, shuffling and checkpoints; subclasses fetch the examples."""

    current_position = _cursor_field("position")
    epoch = _cursor_field("epoch")
    is_new_epoch = _cursor_field("is_new_epoch")

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Any = None,
    ) -> None:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if shuffle is not None and order_sampler is not None:
            raise ValueError("shuffle and order_sampler both decide the order; give only one")
        if order_sampler is None and (shuffle is None or shuffle):
            order_sampler = ShuffleOrderSampler()
        self.dataset = by_position(dataset)
        self.batch_size = batch_size
        self.order_sampler = order_sampler
        self._repeat = repeat
        self.reset()

    @property
    def repeat(self) -> bool:
        return self._repeat

    @property
    def epoch_detail(self) -> float:
        """The number of epochs done, with its fraction."""
        return self._cursor.epoch + self._cursor.position / (self._epoch_size() or 1)

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the last batch, or None before the first."""
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    def reset(self) -> None:
        """Go back to the start of the first epoch, in a new order."""
        order = None
        if self.order_sampler is not None:
            order = self._as_order(self.order_sampler(np.arange(len(self.dataset)), 0))
        self._cursor = Cursor(order)
        self._previous_epoch_detail = -1.0

    def _epoch_size(self) -> int:
        order = self._cursor.order
        return len(self.dataset if order is None else order)

    @staticmethod
    def _as_order(indices: Any) -> Array:
        # A copy, since a sampler may shuffle its own array again while a batch still views it.
        return np.array(indices, np.int64)

    def _draw(self, order: Array, position: int) -> Array:
        drawn = self._as_order(self.order_sampler(order.copy(), position))
        if len(drawn) != len(order):
            raise ValueError(f"order_sampler gave {len(order)} indices, and then {len(drawn)}")
        return drawn

    def _next_indices(self) -> Array:
        cursor, size = self._cursor, self._epoch_size()
        if size == 0 and self._repeat:
            raise ValueError("the dataset is empty, so there is no batch to repeat")
        self._previous_epoch_detail = cursor.epoch + cursor.position / (size or 1)
        if not self._repeat and (cursor.epoch > 0 or size == 0):
            raise StopIteration
        return cursor.advance(self.batch_size, size, self._repeat, self._draw)

    def __getstate__(self) -> dict[str, Any]:
        """A copy moves on its own."""
        return dict(vars(self), _cursor=copy.copy(self._cursor))

    def serialize(self, serializer: Any) -> None:
        cursor = self._cursor
        cursor.position = serializer("current_position", cursor.position)
        cursor.epoch = serializer("epoch", cursor.epoch)
        cursor.is_new_epoch = serializer("is_new_epoch", cursor.is_new_epoch)
        if cursor.order is not None:
            try:
                cursor.order = serializer("order", cursor.order.copy())
            except KeyError:
                cursor.order = serializer("_order", cursor.order.copy())  # Older files' name.
        try:
            self._previous_epoch_detail = serializer(
                "previous_epoch_detail", self._previous_epoch_detail
            )
        except KeyError:  # An older file: one batch before where it stands.
            previous = max(self.epoch_detail - self.batch_size / (self._epoch_size() or 1), 0.0)
            if isinstance(serializer, Deserializer):
                self._previous_epoch_detail = previous if self.epoch_detail else -1.0
        self._serialize_upcoming(serializer["upcoming"])
        self.serialize_randomness(serializer)

    def serialize_randomness(self, serializer: Any) -> None:
        """Save or load what chance has decided or will, and `reset` does not undo."""
        serialize_if_able(self.order_sampler, serializer, "order_sampler")
        for number, order in enumerate(unseeded_orders(self.dataset)):
            optional(serializer, f"split{number}", order)  # In place: the other parts share it.

    def _serialize_upcoming(self, serializer: Any) -> None:
        orders = {str(i): order for i, order in enumerate(self._cursor.upcoming)}
        if isinstance(serializer, Deserializer):
            orders = {}
        names = optional(serializer, "names", " ".join(orders)).split()
        self._cursor.upcoming = tuple([serializer(name, orders.get(name)) for name in names])
