"""Protobuf's binary form, read by field number. Caffe needs too little of it for a dependency."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from staticgraph.ir import Array

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return the signed number at `start`, and where the next item begins."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return (number + 2**63) % 2**64 - 2**63, start + count + 1
    raise ValueError("a number is cut short")


class Message:
    """One message. A repeated field may be packed or not."""

    def __init__(self, data: Any) -> None:
        data, position = memoryview(data), 0
        self._fields: dict[int, list[Any]] = defaultdict(list)
        while position < len(data):
            tag, position = _varint(data, position)
            number, kind = divmod(tag, 8)
            value: Any
            if kind == _VARINT:
                value, position = _varint(data, position)
            else:
                size = _FIXED_SIZES.get(kind, -1)
                if kind == _DELIMITED:
                    size, position = _varint(data, position)
                if not 0 <= size <= len(data) - position:
                    raise ValueError("a field is cut short or of an unknown kind")
                value, position = data[position : position + size], position + size
            self._fields[number].append(value)

    def _chunks(self, number: int) -> list[memoryview]:
        if any(isinstance(value, int) for value in self._fields[number]):
            raise ValueError(f"field {number} is of the wrong kind")
        return self._fields[number]

    def messages(self, number: int) -> list[Message]:
        return list(map(Message, self._chunks(number)))

    def message(self, number: int) -> Message:
        return Message(b"".join(self._chunks(number)))

    def texts(self, number: int) -> list[str]:
        return [str(chunk, "utf-8") for chunk in self._chunks(number)]

    def text(self, number: int) -> str:
        return ["", *self.texts(number)][-1]

    def reals(self, number: int, dtype: str = "<f4") -> Array:
        return np.frombuffer(b"".join(self._chunks(number)), dtype)

    def real(self, number: int, default: float) -> float:
        return [default, *self.reals(number).tolist()][-1]

    def integers(self, number: int) -> list[int]:
        found = []
        for value in self._fields[number]:
            if isinstance(value, int):
                found.append(value)
                continue
            position = 0
            while position < len(value):
                item, position = _varint(value, position)
                found.append(item)
        return found

    def integer(self, number: int, default: int = 0) -> int:
        return [default, *self.integers(number)][-1]
