"""The base of iterators over batches."""

from __future__ import annotations

from typing import Any, Self


class Iterator:
    """Yields lists of examples. A Trainer also reads `epoch`, `epoch_detail` and `is_new_epoch`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def next(self) -> Any:
        return self.__next__()

    def finalize(self) -> None:
        """Release workers and other resources. It may be called more than once."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the position."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()
