"""A cache of bounded size."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from staticgraph.support.forking import RenewedLock

T = TypeVar("T")


class Recent(Generic[T]):
    """A mapping that forgets its least recently used entries."""

    def __init__(self, limit: int, release: Callable[[T], None] = lambda value: None) -> None:
        self._limit, self._release = limit, release
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = RenewedLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        hashed = _Hashed(key)
        with self._lock.current:
            value = self._entries.get(hashed)
            if value is not None:
                self._entries.move_to_end(hashed)
                return value
            value = self._entries[hashed] = make()
            if len(self._entries) > self._limit:
                self._release(self._entries.popitem(last=False)[1])
            return value

    def values(self) -> list[T]:
        """Return the values, least recently used first."""
        with self._lock.current:
            return list(self._entries.values())


class _Hashed:
    """A large key that is hashed once."""

    __slots__ = ("hash", "key")

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return self.key == other.key
