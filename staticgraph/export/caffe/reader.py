"""`CaffeFunction`: a caffemodel as a chain."""

from __future__ import annotations

import os
import warnings
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any

from staticgraph.core.link import Chain, Link
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.errors import explained
from staticgraph.export.caffe.layers import LAYER_TYPES, LayerType, blob_array
from staticgraph.export.caffe.wire import Message

_OLD_TYPES = {kind.old_type: name for name, kind in LAYER_TYPES.items()}


class CaffeFunction(Chain):
    """The network in a `.caffemodel` file. Layers with weights become children of their names.

    A layer of a type that is not supported is left out, with a warning.
    """

    def __init__(self, model_path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.layers: list[tuple[str, list[str], list[str]]] = []  # Name, inputs and outputs.
        self.forwards: dict[str, Any] = {}  # The layers that have no weights.
        with open(model_path, "rb") as file:
            data = file.read()
        try:
            net = Message(data)
            for layer in net.messages(100):
                self._add_layer(layer, old=False)
            for layer in net.messages(2):
                self._add_layer(layer, old=True)
            if not self.layers:
                raise ValueError("it has no layer that can be run")
        except (ValueError, IndexError) as error:
            fix = "give a whole binary .caffemodel file, not a .prototxt."
            raise ValueError(explained(f"cannot read {model_path}.", f"{error}.", fix)) from error

    def _add_layer(self, layer: Message, old: bool) -> None:
        fields = (4, 2, 3, 6) if old else (1, 3, 4, 7)
        name, inputs, outputs = (
            layer.text(fields[0]),
            layer.texts(fields[1]),
            layer.texts(fields[2]),
        )
        type_name = _OLD_TYPES.get(layer.integer(5), layer.integer(5)) if old else layer.text(2)
        if (
            not inputs or not outputs
        ):  # It feeds data in, which `forward`'s caller does, or drops it.
            return
        kind: LayerType | None = LAYER_TYPES.get(str(type_name))
        if kind is None:
            warnings.warn(
                f"layer {name} is left out: its type, {type_name}, is not supported", stacklevel=3
            )
            return
        settings = layer.message(kind.old_settings if old else kind.settings)
        try:
            function = kind.build(settings, list(map(blob_array, layer.messages(fields[3]))))
        except NotImplementedError as error:
            raise RuntimeError(f"layer {name} is not supported: {error}") from None
        if name in self.forwards or name in self._children:
            raise ValueError(f"two layers are named {name}")
        if isinstance(function, Link):
            self.add_link(name, function)
        else:
            self.forwards[name] = (
                partial(function, count=len(outputs)) if kind.counts_outputs else function
            )
        self.layers.append((name, inputs, outputs))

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
