"""`CaffeFunction`: a caffemodel as a chain."""

from __future__ import annotations

import os
import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any

from staticgraph.core.link import Chain, Link
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.errors import explained
from staticgraph.export.caffe.layers import BUILDERS, blob_array
from staticgraph.export.caffe.schema import OLD_TYPES, messages, protobuf


class CaffeFunction(Chain):
    """The network in a `.caffemodel` file. Layers with weights become children of their names.

    A layer of a type that is not supported is left out, with a warning.
    """

    def __init__(self, model_path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.layers: list[tuple[str, list[str], list[str]]] = []  # Name, inputs and outputs.
        self.forwards: dict[str, Any] = {}  # The layers that have no weights.
        net = messages()["Net"]()
        try:
            with open(model_path, "rb") as file:
                net.ParseFromString(file.read())
            for layer in [*net.layer, *net.layers]:
                self._add_layer(layer)
            if not self.layers:
                raise ValueError("it has no layer that can be run")
        except (protobuf("message").DecodeError, ValueError, IndexError, TypeError) as error:
            fix = "give a whole binary .caffemodel file, not a .prototxt."
            raise ValueError(explained(f"cannot read {model_path}.", f"{error}.", fix)) from error

    def _add_layer(self, layer: Any) -> None:
        name, kind = layer.name, OLD_TYPES.get(layer.type, layer.type)
        if not layer.bottom or not layer.top:
            return  # It feeds data in, which `forward`'s caller does, or drops it.
        if kind not in BUILDERS:
            message = f"layer {name} is left out: its type, {kind}, is not supported"
            return warnings.warn(message, stacklevel=3)
        try:
            function = BUILDERS[kind](layer, list(map(blob_array, layer.blobs)))
        except NotImplementedError as error:
            raise RuntimeError(f"layer {name} is not supported: {error}") from None
        if name in self.forwards or name in self._children:
            raise ValueError(f"two layers are named {name}")
        if isinstance(function, Link):
            self.add_link(name, function)
        else:
            self.forwards[name] = function
        self.layers.append((name, list(layer.bottom), list(layer.top)))

    def forward(
        self,
        inputs: Mapping[str, VariableLike],
        outputs: Iterable[str],
        disable: Container[str] = (),
    ) -> tuple[Variable, ...]:
        """Return the blobs named in `outputs`, from those given in `inputs`.

        Every layer whose inputs are at hand runs, unless its name is in `disable`.
        """
        blobs = dict(inputs)
        for name, sources, results in self.layers:
            if name not in disable and all(source in blobs for source in sources):
                function = self.forwards[name] if name in self.forwards else self[name]
                ys = function(*[blobs[source] for source in sources])
                blobs.update(zip(results, ys if isinstance(ys, tuple) else (ys,), strict=True))
        try:
            return tuple([blobs[name] for name in outputs])
        except KeyError as error:
            raise KeyError(
                f"the blob {error} was not computed; these were: {list(blobs)}"
            ) from None
