"""The protocol behind every `serialize` method, which both saves and loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class AbstractSerializer:
    """`serializer[name]` is a subgroup; `serializer(key, value)` returns the value to keep."""

    def __getitem__(self, key: str) -> AbstractSerializer:
        raise NotImplementedError

    def __call__(self, key: str, value: Any) -> Any:
        raise NotImplementedError


class Serializer(AbstractSerializer):
    """Stores each value, and returns it unchanged."""

    def save(self, obj: Any) -> None:
        obj.serialize(self)


class Deserializer(AbstractSerializer):
    """Fills arrays in place, and returns the stored value for anything else."""

    def load(self, obj: Any) -> None:
        obj.serialize(self)


class Checker:
    """A serializer that is part of a load which is either right or undone."""

    def require_dtype(self, key: str, dtype: Any) -> None:
        """Raise unless an array of `dtype`, which does not exist yet, can hold the stored value."""

    def require_same_numbering(self) -> None:
        """Raise unless the stored subgroups have the numbers of those that were just walked."""

    def on_failure(self, undo: Callable[[], Any]) -> None:
        """Note how to take back a change that loading the earlier values would leave."""


def optional(serializer: Any, key: str, value: Any) -> Any:
    """Save or load a value that some checkpoints lack, in which case it stays as it is."""
    try:
        return serializer(key, value)
    except KeyError:
        return value


def serialize_amount(serializer: Any, key: str, value: float) -> float:
    """Save or load a float. A whole one is saved as an integer, since Chainer may ask for one."""
    is_whole = isinstance(serializer, Serializer) and value.is_integer() and abs(value) < 2**53
    loader = getattr(serializer, "rehearsed", None)
    return float(serializer(key, int(value) if is_whole and loader is None else value))


def serialize_if_able(obj: Any, serializer: Any, name: str) -> None:
    """Save or load `obj` under `name`, unless it is a plain function or has no state."""
    if hasattr(obj, "serialize"):
        obj.serialize(serializer[name])
