"""The passes over datasets that a Session has under way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.core.stored_values import serialize_values
from staticgraph.data.iterators.serial import SerialIterator
from staticgraph.serializers import NpzDeserializer
from staticgraph.serializers.table import collect


class Passes:
    """After a load, the next pass that is like a saved one goes on where that one was."""

    def __init__(self) -> None:
        self._open: dict[SerialIterator, Any] = {}
        self._loaded: list[tuple[Any, dict[str, Any]]] = []

    @property
    def are_loaded(self) -> bool:
        return bool(self._loaded)

    def forget_loaded(self) -> None:
        self._loaded = []

    @contextlib.contextmanager
    def over(self, dataset: Any, batch_size: int, shuffle: bool) -> Iterator[SerialIterator]:
        kind = len(dataset), bool(shuffle)
        at = next((i for i, (saved, _) in enumerate(self._loaded) if saved == kind), None)
        numbers = None if at is None else np.random.get_state(legacy=False)
        iterator = SerialIterator(dataset, batch_size, repeat=False, shuffle=shuffle)
        if at is not None and numbers is not None:
            np.random.set_state(numbers)  # The saved run had drawn this order already.
            table = {key: np.asarray(value) for key, value in self._loaded.pop(at)[1].items()}
            NpzDeserializer(table).load(iterator)
        self._open[iterator] = kind
        try:
            yield iterator
        finally:
            del self._open[iterator]

    def serialize(self, serializer: Any) -> None:
        passes = self._loaded + [(kind, _state_of(each)) for each, kind in self._open.items()]
        if (stored := serialize_values(serializer, {"passes": passes})) is not None:
            self._loaded = stored["passes"]


def _state_of(iterator: SerialIterator) -> dict[str, Any]:
    return {key: x if x.ndim else x.item() for key, x in collect(iterator).items()}
