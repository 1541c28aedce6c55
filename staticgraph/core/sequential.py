"""`Sequential`: links and functions, applied one after another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from staticgraph.core.link import ChainList, Link
from staticgraph.core.serializer import Checker
from staticgraph.errors import also

Layer = Callable[..., Any]


class Sequential(ChainList):
    """A list of layers, each a link or any other callable. A tuple result is unpacked.

    Indexing and `len` count every layer. Only the links are children, so the parameters of
    `Sequential(L.Linear(3), F.relu, L.Linear(2))` are under `/0` and `/1`. With more links the
    numbers are not in the layers' order: they are those of Chainer's checkpoints.
    """

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        self._layers: list[Layer] = []
        self._link_count = [0]  # The links share it, to work out their names.
        self.extend(layers)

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

    def __setitem__(self, i: int, layer: Layer) -> None:
        _require_callable(layer)
        i = range(len(self))[i]
        if self._layers[i] is not layer:
            del self[i]
            self.insert(i, layer)

    def __delitem__(self, i: int) -> None:
        layer = self._layers.pop(i)
        if isinstance(layer, Link):
            layer.name = layer.name  # It no longer follows the count.
            self._children.remove(layer)
            self._renumber()

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to one, not a {type(other).__name__}")
        return Sequential(*self, *other)

    def __iadd__(self, other: Sequential) -> Self:
        if not isinstance(other, Iterable):
            raise also(TypeError, ValueError)(f"only layers can be added, not {other!r}")
        self.extend(other)
        return self

    def insert(self, i: int, layer: Layer) -> None:
        _require_callable(layer)
        before = range(len(self))[:i]
        self._layers.insert(i, layer)
        if isinstance(layer, Link):
            # Chainer numbers a new link by the position of the first link, not of the last one
            # before it. Any other rule would load its checkpoints into the wrong layers.
            first = next((j for j in before if isinstance(self._layers[j], Link)), 0)
            number = first + 1 if before else 0
            self._children.insert(number, layer)
            self._place_links(number + 1)

    def _renumber(self, start: int = 0) -> None:
        self._place_links(len(self._children))

    def _place_links(self, stop: int) -> None:
        """Tell the first links how far they are from the end."""
        self._link_count[0] = count = len(self._children)
        for number, link in enumerate(self._children[:stop]):
            vars(link).pop("name", None)
            link._place = self._link_count, count - number

    def append(self, layer: Layer) -> None:
        self.insert(len(self), layer)

    def extend(self, sequential: Iterable[Layer]) -> None:
        for layer in list(sequential):
            self.append(layer)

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
        for layer in [layer for layer in self._layers if _type_name(layer) == type_name]:
            self.remove(layer)

    def flatten(self) -> Sequential:
        """Return the same layers with every nested `Sequential` spliced in."""
        layers: list[Layer] = []
        for layer in self._layers:
            layers += layer.flatten() if isinstance(layer, Sequential) else [layer]
        return Sequential(*layers)

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        if isinstance(serializer, Checker):
            serializer.require_same_numbering()

    def _printed_parts(self) -> list[tuple[str, Any]]:
        parts = [x if isinstance(x, Link) else _type_name(x) for x in self._layers]
        return [(str(index), part) for index, part in enumerate(parts)]

    def _adopt_chainers_state(self) -> None:
        super()._adopt_chainers_state()
        self._link_count = [0]
        self._renumber()

    def _share_children(self) -> None:
        self._link_count = [0]
        originals = list(map(id, self._children))
        super()._share_children()
        copies = dict(zip(originals, self._children, strict=True))
        self._layers = [copies.get(id(layer), layer) for layer in self._layers]


def _require_callable(layer: Layer) -> None:
    if not callable(layer):
        raise ValueError(f"a layer must be callable, and {layer!r} is not")


def _type_name(layer: Layer) -> str:
    while isinstance(layer, functools.partial):
        layer = layer.func
    return getattr(layer, "__name__", type(layer).__name__)
