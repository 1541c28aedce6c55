"""The state of random number generators, as part of a checkpoint."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np

from staticgraph.core.random import generator, start_from_numpy
from staticgraph.core.serializer import optional


def _serialize_json(serializer: Any, key: str, value: Any) -> Any:
    """Return the stored value if it differs from `value`, otherwise None."""
    text = json.dumps(value, default=np.ndarray.tolist)
    stored = optional(serializer, key, text)
    return None if stored == text else json.loads(stored)


def serialize_numpy_state(serializer: Any, key: str, source: Any) -> None:
    """Save or load `numpy.random` itself, a `RandomState` or a `Generator`."""
    if isinstance(source, np.random.Generator):
        if state := _serialize_json(serializer, key, source.bit_generator.state):
            source.bit_generator.state = state
    elif state := _serialize_json(serializer, key, source.get_state(legacy=False)):
        source.set_state(state)


def serialize_global_state(serializer: Any) -> None:
    """Save or load our generator, NumPy's and Python's. Absent ones stay as they are."""
    counter = generator.state
    serialize_numpy_state(serializer, "numpy", np.random)  # First, since it restarts ours.
    generator.state = optional(serializer, "counter", counter)
    if not optional(serializer, "started", True):  # Release 0.1 started at the first draw.
        start_from_numpy()
    if state := _serialize_json(serializer, "python", random.getstate()):
        random.setstate((state[0], tuple(state[1]), state[2]))
