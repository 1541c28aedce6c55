"""`Sequential`: links and functions, applied one after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from staticgraph.core.link import ChainList, Link

Layer = Callable[..., Any]


class Sequential(ChainList):
    """A list of layers, each a link or any other callable. A tuple result is unpacked.

    Indexing and `len` count every layer. Only the links are children, so the parameters of
    `Sequential(L.Linear(3), F.relu, L.Linear(2))` are under `/0` and `/1`. If the first layer is a
    link, the other links are numbered from the end, as they are in Chainer's checkpoints.
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        self._layers: list[Layer] = []
        self._set_layers(layers)

    def _set_layers(self, layers: Iterable[Layer]) -> None:
        layers = list(layers)
        for layer in layers:
            if not callable(layer):
                raise ValueError(f"a layer must be callable, and {layer!r} is not")
        self._layers = layers
        self._children = [layer for layer in layers if isinstance(layer, Link)]
        if layers and isinstance(layers[0], Link):
            self._children[1:] = self._children[:0:-1]
        self._renumber()

    def forward(self, *x: Any) -> Any:
        """Give the arguments to the first layer, and each result to the next."""
        if not self._layers:
            raise RuntimeError("this Sequential has no layers to call")
        for layer in self._layers:
            y = layer(*x)
            x = y if isinstance(y, tuple) else (y,)
        return y

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __getitem__(self, i: Any) -> Any:
        return self._layers[i]

    def __setitem__(self, i: Any, layer: Any) -> None:
        layers = list(self._layers)
        layers[i] = layer
        self._set_layers(layers)

    def __delitem__(self, i: Any) -> None:
        layers = list(self._layers)
        del layers[i]
        self._set_layers(layers)

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to one, not a {type(other).__name__}")
        return Sequential(*self, *other)

    def __iadd__(self, other: Sequential) -> Self:
        self._set_layers(self + other)
        return self

    def insert(self, i: int, layer: Layer) -> None:
        self._set_layers([*self._layers[:i], layer, *self._layers[i:]])

    def append(self, layer: Layer) -> None:
        self.extend([layer])

    def extend(self, sequential: Iterable[Layer]) -> None:
        self._set_layers([*self._layers, *sequential])

    def pop(self, i: int = -1) -> Layer:
        return super().pop(i)

    def index(self, layer: Layer, start: int | None = None, end: int | None = None) -> int:
        return super().index(layer, start or 0, len(self) if end is None else end)

    def remove(self, layer: Layer) -> None:
        if layer not in self._layers:
            raise ValueError(f"{layer!r} is not a layer of this Sequential")
        super().remove(layer)

    def count(self, layer: Layer) -> int:
        return self._layers.count(layer)

    def count_by_layer_type(self, type_name: str) -> int:
        """Count the links of a class, or the functions of a name."""
        return sum(_type_name(layer) == type_name for layer in self._layers)

    def remove_by_layer_type(self, type_name: str) -> None:
        """Remove the links of a class, or the functions of a name."""
        self._set_layers(layer for layer in self._layers if _type_name(layer) != type_name)

    def flatten(self) -> Sequential:
        """Return the same layers with every nested `Sequential` spliced in."""
        layers: list[Layer] = []
        for layer in self._layers:
            layers += layer.flatten() if isinstance(layer, Sequential) else [layer]
        return Sequential(*layers)

    def _share_children(self) -> None:
        self._set_layers(x.copy() if isinstance(x, Link) else x for x in self._layers)


def _type_name(layer: Layer) -> str:
    while isinstance(layer, functools.partial):
        layer = layer.func
    return getattr(layer, "__name__", type(layer).__name__)
