"""Reads an ONNX file and its tensors, none of which can be larger than its bytes on disk."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from staticgraph.importing.graph import MAX_FILE_BYTES
from staticgraph.importing.operators.table import DTYPES
from staticgraph.ir import Array
from staticgraph.serializers.entries import Misplaced

_MAX_REREADS = 4  # Tensors may share external bytes, but not so as to fill the memory.


def read_model(path: Path) -> onnx.ModelProto:
    if path.stat().st_size >= MAX_FILE_BYTES:
        raise ValueError("it has 2 GiB or more, which only external data may")
    model = onnx.load_model_from_string(path.read_bytes())
    if not model.HasField("graph"):
        raise ValueError("it holds no graph")
    return model


def graphs_in(holder: Any) -> Iterator[Any]:
    """Yield a graph or a function, and all its subgraphs."""
    yield holder
    for node in holder.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def tensors_in(holder: Any) -> Iterator[onnx.TensorProto]:
    for graph in graphs_in(holder):
        yield from getattr(graph, "initializer", ())
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for attribute in (*attributes, *getattr(graph, "attribute_proto", ())):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


class TensorReader:
    """Reads the tensors of one model. `path` is None for a model that came from no file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._bytes_read: Counter[tuple[int, int]] = Counter()

    def read(self, tensor: onnx.TensorProto) -> Array:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has a negative size")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._read_external(tensor)
        try:
            return np.array(onnx.numpy_helper.to_array(tensor))
        except ValueError as error:
            raise ValueError(
                f"the tensor {tensor.name!r} does not fit its shape: {error}"
            ) from None

    def _read_external(self, tensor: onnx.TensorProto) -> Array:
        where = {entry.key: entry.value for entry in tensor.external_data}
        file, dtype = self._locate(where.get("location", "")), DTYPES[tensor.data_type]
        count, offset, status = math.prod(tensor.dims), int(where.get("offset", 0)), file.stat()
        size = count * dtype.itemsize
        if int(where.get("length", size)) != size or not 0 <= offset <= status.st_size - size:
            found = f"{file.name!r} has {status.st_size:,} bytes"
            raise ValueError(f"the tensor {tensor.name!r} needs {size:,} from {offset:,}; {found}")
        self._bytes_read[status.st_dev, status.st_ino] += size
        if self._bytes_read[status.st_dev, status.st_ino] > _MAX_REREADS * status.st_size:
            raise ValueError(f"its tensors read {file.name!r} more than {_MAX_REREADS} times over")
        stored = np.fromfile(file, dtype.newbyteorder("<"), count, offset=offset)
        return stored.astype(dtype, copy=False).reshape(tuple(tensor.dims))

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise Misplaced(
                "it has external data.", "that is found only if it is loaded by its path."
            )
        file = Path(os.path.realpath(self._path.parent / location))
        # A hub's cache has links for both the model and its data, which lead to one folder.
        is_inside = file.is_relative_to(self._path.parent.resolve())
        is_inside = is_inside or file.parent == self._path.resolve().parent
        if os.path.isabs(location) or ".." in Path(location).parts or not is_inside:
            raise ValueError(f"its external data {location!r} lies outside the model's folder")
        if not file.is_file():
            cause = f"its external data {location!r} is missing, or no ordinary file."
            raise Misplaced(cause, f"put it into {self._path.parent}, under that name.")
        return file
