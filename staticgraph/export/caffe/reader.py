"""`CaffeFunction`: a caffemodel as a chain."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from staticgraph.core.link import Chain, Link
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import explained
from staticgraph.export.caffe.files import Stored, read_caffemodel, read_prototxt
from staticgraph.export.caffe.layers import BUILDERS
from staticgraph.export.caffe.schema import protobuf, type_of
from staticgraph.support.files import PathLike


@contextlib.contextmanager
def _reading(path: PathLike, fix: str) -> Iterator[None]:
    damage = protobuf("message").DecodeError, protobuf("text_format").ParseError
    try:
        yield
    except (*damage, ValueError, IndexError, TypeError) as error:
        raise ValueError(explained(f"cannot read {path}.", f"{error}.", fix)) from error


class CaffeFunction(Chain):
    """The network in a `.caffemodel` file. Layers with weights become children of their names.

    A caffemodel usually holds the network that was trained. With `prototxt`, the layers are that
    file's, and take their weights from the caffemodel by name. A layer that is not supported gives
    a warning, and asking for a result that depends on it raises `RuntimeError`.
    """

    def __init__(self, model_path: PathLike, prototxt: PathLike | None = None) -> None:
        super().__init__()
        self.layers: list[tuple[str, list[str], list[str]]] = []  # Name, inputs and outputs.
        self.forwards: dict[str, Any] = {}  # The layers that have no weights.
        self._unsupported: dict[str, str] = {}  # The layers that cannot run, with the reason.
        source, fix = model_path, "give a whole binary .caffemodel file first, not a .prototxt."
        with _reading(source, fix):
            stored = read_caffemodel(model_path)
        if prototxt is not None:
            source, fix = prototxt, f"give the prototxt that goes with {model_path}, as UTF-8 text."
            with _reading(source, fix):
                stored = read_prototxt(prototxt, stored)
        with _reading(source, fix):
            for each in stored:
                # The others feed data in, which `forward`'s caller does, or drop it.
                if each.layer.bottom and each.layer.top:
                    self._add_layer(each)
            if not self.layers:
                raise ValueError("it has no layer with an input and an output")

    def _add_layer(self, stored: Stored) -> None:
        layer, name, kind = stored.layer, stored.layer.name, type_of(stored.layer)
        if not isinstance(name, str):
            raise ValueError(f"the name {name} is not UTF-8 text")
        if name in self.forwards or name in self._children or name in self._unsupported:
            raise ValueError(f"two layers are named {name}")
        self.layers.append((name, list(layer.bottom), list(layer.top)))
        if kind not in BUILDERS or stored.unknown:
            what = f"setting, {stored.unknown[0]}" if kind in BUILDERS else f"type, {kind}"
            self._unsupported[name] = f"layer {name} cannot run: its {what}, is not supported"
            if not kind.endswith(("Loss", "Accuracy")):  # Few callers want these, or have labels.
                warnings.warn(self._unsupported[name], stacklevel=3)
            return
        try:
            function = BUILDERS[kind](layer, stored.blobs)
        except NotImplementedError as error:
            fix = "give a prototxt in which the layer says otherwise, or that ends before it."
            summary = f"layer {name} is not supported."
            raise RuntimeError(explained(summary, f"{error}.", fix)) from None
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"layer {name} is not a valid {kind}: {error}") from error
        if not isinstance(function, Link):
            self.forwards[name] = function
        elif hasattr(self, name):
            raise ValueError(
                f"a layer with weights cannot be named {name}, as a link's attribute is"
            )
        else:
            self.add_link(name, function)

    def forward(
        self,
        inputs: Mapping[str, VariableLike],
        outputs: Iterable[str],
        disable: Container[str] = (),
    ) -> tuple[Variable, ...]:
        """Return the blobs named in `outputs`, from those given in `inputs`.

        Every layer whose inputs are at hand runs, unless its name is in `disable`.
        """
        blobs: dict[str, Any] = dict(inputs)
        blocked: dict[
            str, str
        ] = {}  # The blobs that depend on an unsupported layer, with its name.
        for name, sources, results in self.layers:
            if name in disable:
                continue
            is_ready = all(source in blobs for source in sources)
            if is_ready and name not in self._unsupported:
                function = self.forwards[name] if name in self.forwards else self[name]
                ys = function(*[as_variable(blobs[source]) for source in sources])
                blobs.update(zip(results, ys if isinstance(ys, tuple) else (ys,), strict=True))
                continue
            culprit = next((blocked[x] for x in sources if x in blocked and x not in blobs), name)
            for result in results:
                # What it would have overwritten must not pass for its result.
                if result in sources or blobs.get(result) is not inputs.get(result):
                    blobs.pop(result, None)
                if culprit in self._unsupported:
                    blocked[result] = culprit
        return tuple([self._blob(name, blobs, blocked) for name in outputs])

    def _blob(self, name: str, blobs: dict[str, Any], blocked: dict[str, str]) -> Variable:
        if name in blobs:
            return blobs[name]
        if name not in blocked:
            made = {result for _, xs, ys in self.layers for result in ys if result not in xs}
            starts = sorted({source for _, xs, _ in self.layers for source in xs} - made)
            raise KeyError(
                f"the blob {name!r} was not computed; these were: {list(blobs)}. "
                f"The network's inputs are {starts}"
            )
        fix = "ask for an earlier blob, compute that layer yourself, and pass its result in inputs"
        fix += f" with disable=[{blocked[name]!r}]."
        cause = f"{self._unsupported[blocked[name]]}."
        raise RuntimeError(explained(f"the blob {name!r} cannot be computed.", cause, fix))
