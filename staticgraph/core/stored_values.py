"""Numbers, strings, arrays, Variables and containers of them, as JSON with the arrays apart."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer, optional
from staticgraph.core.variable import Variable
from staticgraph.devices.device import CPU, Device
from staticgraph.support.arrays import Array, is_gpu_array

_PLAIN = (type(None), bool, int, float, str)
_MOST_ITEMS, _DEEPEST = 10_000, 8


class Opaque(Exception):
    """Only a pickle could hold a value."""


def encoded(value: Any, store: Callable[[Array], Any], depth: int = 0) -> Any:
    """Return what JSON can hold of `value`, with `store(array)` in the place of each array."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, np.generic) and _is_exact_in_json(value):
        return ["number", value.dtype.name, value.item()]
    if kind is np.ndarray or is_gpu_array(value):
        if value.dtype.kind not in "biufc":
            raise Opaque
        return ["array", store(value), kind is not np.ndarray]
    if kind is Variable:
        return ["variable", encoded(value.stored_array, store), value.requires_grad]
    if kind not in (list, tuple, dict) or len(value) > _MOST_ITEMS or depth == _DEEPEST:
        raise Opaque
    if kind is not dict:
        return [kind.__name__, [encoded(item, store, depth + 1) for item in value]]
    if any(type(key) is not str for key in value):  # Such keys may be addresses.
        raise Opaque
    return ["dict", {key: encoded(item, store, depth + 1) for key, item in value.items()}]


def decoded(data: Any, load: Callable[[Any], Array], device: Device) -> Any:
    """Undo `encoded`. Arrays that were on a GPU go to `device`."""
    match data:
        case ["number", dtype, number]:
            return np.dtype(dtype).type(number)
        case ["array", stored, was_on_gpu]:
            return device.send(load(stored)) if was_on_gpu else load(stored)
        case ["variable", array, requires_grad]:
            return Variable(decoded(array, load, device), requires_grad=requires_grad)
        case [("list" | "tuple") as kind, items]:
            values = [decoded(item, load, device) for item in items]
            return values if kind == "list" else tuple(values)
        case ["dict", items]:
            return {key: decoded(item, load, device) for key, item in items.items()}
    return data


class ArrayStore:
    """The `store` and `load` for a group of a checkpoint. A scalar stays in the JSON."""

    def __init__(self, serializer: Any) -> None:
        self._serializer = serializer
        self.arrays: dict[str, Array] = {}

    def store(self, array: Array) -> Any:
        if array.ndim == 0 and _is_exact_in_json(array):
            return [None, array.dtype.name, array.item()]
        self.arrays[key := f"array{len(self.arrays)}"] = array
        return [key, array.dtype.name, array.shape]

    def save(self, record: Any) -> None:
        """Save the JSON, and the arrays that it names."""
        with contextlib.suppress(KeyError):  # A load is being rehearsed, from an older file.
            self._serializer("record", json.dumps(record))
            for key, array in self.arrays.items():
                self._serializer(key, array)

    def load(self, stored: Any) -> Array:
        key, dtype, contents = stored
        if key is None:
            return np.array(contents, dtype)
        # Not an existing array, so that a file cannot ask for more memory than it fills.
        return self._serializer(key, None)


def serialize_values(serializer: Any, values: Mapping[str, Any]) -> dict[str, Any] | None:
    """Save those of `values` that need no pickle, or return the loaded ones, on the CPU.

    It returns None when it saves, and when the checkpoint has no such group.
    """
    store, record = ArrayStore(serializer), {}
    if isinstance(serializer, Deserializer):
        if not (text := optional(serializer, "record", "")):
            return None
        return {name: decoded(data, store.load, CPU) for name, data in json.loads(text).items()}
    for name, value in values.items():
        with contextlib.suppress(Opaque):
            record[name] = encoded(value, store.store)
    store.save(record)
    return None


def _is_exact_in_json(value: Any) -> bool:
    return value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
