"""Reading the settings of a layer's message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.export.caffe.schema import protobuf

_FIRST_SETTINGS_NUMBER = 101


def given(settings: Any, name: str, otherwise: Any) -> Any:
    return getattr(settings, name) if settings.HasField(name) else otherwise


def pair(settings: Any, name: str, shared: Sequence[int]) -> tuple[int, int]:
    """Read a size that has a field for each axis, or else is `shared`: for both, or in order."""
    height, width = [*shared, *shared][:2]
    return given(settings, f"{name}_h", height), given(settings, f"{name}_w", width)


def unknown_fields(message: Any) -> list[Any]:
    return list(protobuf("unknown_fields").UnknownFieldSet(message))


def fork_settings(layer: Any, name: str) -> Any:
    """Return the settings of a layer that SSD's Caffe added. Other forks number them otherwise."""
    others = [x for x in unknown_fields(layer) if x.field_number >= _FIRST_SETTINGS_NUMBER]
    if not layer.HasField(name) and any(isinstance(field.data, bytes) for field in others):
        raise NotImplementedError("its settings have the number of an unknown fork of Caffe")
    return getattr(layer, name)
