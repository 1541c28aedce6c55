"""Caffe's layers in protobuf's text and binary forms, with the few fields that are written."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Message = dict[str, Any]
"""A value is a number, a string, a `Choice`, a message, or a list for a repeated field."""


class Choice(NamedTuple):
    """A member of an enumeration."""

    name: str
    number: int


_SLIDING = {
    "num_output": 1, "bias_term": 2, "group": 5, "pad_h": 9, "pad_w": 10, "kernel_h": 11,
    "kernel_w": 12, "stride_h": 13, "stride_w": 14, "dilation": 18,
}  # fmt: skip
_NUMBERS: dict[str, dict[str, int]] = {
    "net": {"name": 1, "layer": 100},
    "layer": {
        "name": 1, "type": 2, "bottom": 3, "top": 4, "blobs": 7, "concat_param": 104,
        "convolution_param": 106, "eltwise_param": 110, "inner_product_param": 117,
        "lrn_param": 118, "pooling_param": 121, "relu_param": 123, "softmax_param": 125,
        "slice_param": 126, "reshape_param": 133, "batch_norm_param": 139, "scale_param": 142,
        "input_param": 143,
    },
    "blobs": {"data": 5, "shape": 7},
    "shape": {"dim": 1},
    "batch_norm_param": {"use_global_stats": 1, "eps": 3},
    "concat_param": {"axis": 2},
    "convolution_param": _SLIDING,
    "eltwise_param": {"operation": 1},
    "inner_product_param": {"num_output": 1, "bias_term": 2, "axis": 5},
    "input_param": {"shape": 1},
    "lrn_param": {"local_size": 1, "alpha": 2, "beta": 3, "k": 5},
    "pooling_param": {
        "pool": 1, "kernel_h": 5, "kernel_w": 6, "stride_h": 7, "stride_w": 8, "pad_h": 9,
        "pad_w": 10, "global_pooling": 12,
    },
    "relu_param": {"negative_slope": 1},
    "reshape_param": {"shape": 1},
    "scale_param": {"axis": 1, "bias_term": 4},
    "slice_param": {"slice_point": 2, "axis": 3},
    "softmax_param": {"axis": 2},
}  # fmt: skip
_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5


def _fields(message: Message) -> Iterator[tuple[str, Any]]:
    for key, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            yield key, value


def as_text(message: Message, indent: str = "") -> str:
    """Return a prototxt, which leaves the weights out."""
    lines = []
    for key, value in _fields(message):
        if not isinstance(value, dict):
            lines.append(f"{indent}{key}: {_literal(value)}\n")
        elif key != "blobs":
            lines.append(f"{indent}{key} {{\n{as_text(value, indent + '  ')}{indent}}}\n")
    return "".join(lines)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        plain = set(range(32, 127)) - set(b'"\\')
        return '"' + "".join(chr(c) if c in plain else f"\\{c:03o}" for c in value.encode()) + '"'
    return value.name if isinstance(value, Choice) else str(value).lower()


def _varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def as_binary(message: Message, kind: str = "net") -> bytes:
    parts = []
    for key, value in _fields(message):
        tag = _NUMBERS[kind][key] << 3
        if isinstance(value, float):
            parts += [_varint(tag | _FIXED32), struct.pack("<f", value)]
        elif isinstance(value, int | Choice):
            number = value.number if isinstance(value, Choice) else value
            parts += [_varint(tag | _VARINT), _varint(number)]
        else:
            if isinstance(value, np.ndarray):
                value = value.astype("<f4").tobytes()
            else:
                value = value.encode() if isinstance(value, str) else as_binary(value, key)
            parts += [_varint(tag | _DELIMITED), _varint(len(value)), value]
    return b"".join(parts)
