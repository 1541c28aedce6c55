"""Means of observations, for the triggers and extensions that act on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from staticgraph.core.serializer import serialize_if_able
from staticgraph.core.summary import DictSummary
from staticgraph.training.intervals import get_trigger


class Averaging:
    """A mixin that averages observations over the windows that a trigger marks off."""

    def _average_over(self, trigger: Any, keys: Iterable[str] | None = None) -> None:
        self._trigger = get_trigger(trigger)
        self._keys = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        self._init_summary()

    def _init_summary(self) -> None:
        self._summary = DictSummary()

    def _observe(self, trainer: Any, values: Mapping[str, Any]) -> dict[str, float] | None:
        """Add `values`, and return the means if this ends a window."""
        keys = self._keys
        self._summary.add(values if keys is None else {k: values[k] for k in keys if k in values})
        return self._close_window() if self._trigger(trainer) else None

    def _close_window(self) -> dict[str, float]:
        means = self._summary.float_means()
        self._init_summary()
        return means

    def _serialize_window(
        self, serializer: Any, trigger: str = "_trigger", summary: str = "_summary"
    ) -> None:
        serialize_if_able(self._trigger, serializer, trigger)
        self._summary.serialize(serializer[summary])
