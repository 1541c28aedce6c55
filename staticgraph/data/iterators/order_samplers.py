"""What decides the order of an epoch's examples."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.serializers.random_state import serialize_numpy_state
from staticgraph.support.arrays import Array


class OrderSampler:
    """Called at the start and at each epoch's end; returns the next epoch's indices."""

    def __call__(self, current_order: Array, current_position: int) -> Array:
        raise NotImplementedError


class ShuffleOrderSampler(OrderSampler):
    """A new permutation each epoch, from `random_state` or else NumPy's global generator."""

    def __init__(self, random_state: Any = None) -> None:
        self._random_state = random_state

    def __call__(self, current_order: Array, current_position: int) -> Array:
        return (self._random_state or np.random).permutation(len(current_order))

    def serialize(self, serializer: Any) -> None:
        if self._random_state not in (None, np.random):
            serialize_numpy_state(serializer, "random_state", self._random_state)
