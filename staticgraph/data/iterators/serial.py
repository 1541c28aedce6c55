"""The plain iterator."""

from __future__ import annotations

from typing import Any

from staticgraph.data.convert import Collated, call_converter, concat_examples, to_device
from staticgraph.data.gather import Batch, gather
from staticgraph.data.iterators.cursor import CursorIterator
from staticgraph.devices.device import Device


class SerialIterator(CursorIterator):
    """Reads each batch when it is asked for.

    A repeating iterator fills an epoch's last batch from the next epoch. Otherwise that batch is
    short, and the last.
    """

    def __next__(self) -> list[Any]:
        return Batch(self.dataset, self._next_indices())


def next_converted(iterator: Any, converter: Any, device: Device | None) -> Any:
    """Return the next batch as arrays, without a list of examples where nobody would see one."""
    return next_counted(iterator, converter, device)[0]


def next_counted(iterator: Any, converter: Any, device: Device | None) -> tuple[Any, int]:
    """Return what `next_converted` does, and the number of examples."""
    if type(iterator) is not SerialIterator or converter is not concat_examples:
        batch = iterator.next() if hasattr(iterator, "next") else next(iterator)
        count = len(batch) if isinstance(batch, list | tuple | Collated) else 1
        return call_converter(converter, batch, device), count
    indices = iterator._next_indices()
    arrays = gather(iterator.dataset, indices)
    if arrays is None:
        examples = [iterator.dataset[i] for i in indices.tolist()]
        return concat_examples(examples, device), len(indices)
    return to_device(device, arrays), len(indices)
