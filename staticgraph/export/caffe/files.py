"""The layers that a caffemodel holds, or that a prototxt describes."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

import numpy as np

from staticgraph.export.caffe.schema import MAX_BYTES, UNUSED, messages, protobuf
from staticgraph.export.caffe.settings import unknown_fields
from staticgraph.ir import Array
from staticgraph.support.files import PathLike

_MAX_PROTOTXT_BYTES = 2**24
_RAW_DTYPES = "<f8", "<f4", "<f2"
_TOKEN = re.compile(r"""\#.*|"(?:\\.|[^"\\])*"|'[^']*'|\b(\w+)\s*(?::?\s*([{<])|:)|([}>])""")


class Stored(NamedTuple):
    """A layer's message, its weights, and the settings in it whose meaning is not known."""

    layer: Any
    blobs: list[Array]
    unknown: list[str]


def _contents(path: PathLike, limit: int) -> bytes:
    if (size := os.path.getsize(path)) > limit:
        raise ValueError(f"it has {size:,} bytes, and the limit is {limit:,}")
    with open(path, "rb") as file:
        return file.read()


def _array(blob: Any) -> Array:
    old_sizes = filter(blob.HasField, ("num", "channels", "height", "width"))
    shape = list(blob.shape.dim) or [getattr(blob, size) for size in old_sizes]
    if blob.raw_data:
        values = np.frombuffer(blob.raw_data, _RAW_DTYPES[blob.raw_data_type]).copy()
    else:
        values = np.array(blob.data, np.float32) if blob.data else np.array(blob.double_data)
    return values.reshape(shape or (() if values.size == 1 else -1))


def read_caffemodel(path: PathLike) -> list[Stored]:
    net = messages()["Net"].FromString(_contents(path, MAX_BYTES))
    return [
        Stored(layer, list(map(_array, layer.blobs)), _unknown_numbers(layer))
        for layer in [*net.layer, *net.layers]
    ]


def _unknown_numbers(layer: Any) -> list[str]:
    return [
        f"number {unknown.field_number} of {field.name}"
        for field, settings in layer.ListFields()
        if field.name.endswith("_param")
        for unknown in unknown_fields(settings)
        if unknown.field_number not in UNUSED[field.message_type.name].values()
    ]


def read_prototxt(path: PathLike, trained: list[Stored]) -> list[Stored]:
    """Return the layers of the test phase, each with the weights of its namesake in `trained`."""
    text = _contents(path, _MAX_PROTOTXT_BYTES).decode("utf-8-sig")
    net = protobuf("text_format").Parse(text, messages()["Net"](), allow_unknown_field=True)
    weights, layers = {each.layer.name: each.blobs for each in trained}, []
    for layer, unknown in zip([*net.layer, *net.layers], _unknown_names(text), strict=True):
        is_included = not layer.include or any(map(_holds_in_test, layer.include))
        if is_included and not any(map(_holds_in_test, layer.exclude)):
            if hasattr(layer, "phase"):
                layer.phase = layer.TEST
            layers.append(Stored(layer, weights.get(layer.name, []), unknown))
    return layers


def _holds_in_test(rule: Any) -> bool:
    """Apply a rule to the test phase at level 0, with no stages."""
    return rule.phase == rule.TEST and not rule.stage and rule.min_level <= 0 <= rule.max_level


def _unknown_names(text: str) -> list[list[str]]:
    """Return, for each layer, the settings that protobuf's parser passed over without a trace."""
    groups = messages()["Layer"].DESCRIPTOR.fields_by_name
    found: dict[str, list[list[str]]] = {"layer": [], "layers": []}
    path: list[str] = []
    for name, opens, closes in _TOKEN.findall(text):
        if closes:
            path.pop()
        elif not path and name in found:
            found[name].append([])
        elif name and len(path) == 2 and path[0] in found and path[1] in groups:
            settings = groups[path[1]].message_type
            is_known = name in settings.fields_by_name or name in UNUSED[settings.name]
            if path[1].endswith("_param") and not is_known:
                found[path[0]][-1].append(f"{name} of {path[1]}")
        if opens:
            path.append(name)
    return found["layer"] + found["layers"]
