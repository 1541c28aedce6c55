"""What a run keeps in its models besides weights. A snapshot holds it, a model's file does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from staticgraph.core.changes import Changes, Holder
from staticgraph.core.followed import attributes_of
from staticgraph.core.link import Link
from staticgraph.core.stored_values import serialize_values
from staticgraph.links.classifier import Classifier
from staticgraph.training.ties import Ties

_RESULTS_OF_A_CLASSIFIER = "y", "loss", "accuracy"


class LinkAttributes:
    """Follows every link's attributes: recurrent state, counts, ratios, generators and ties."""

    def __init__(self) -> None:
        self._changes, self._ties = Changes(), Ties()

    def note(self, models: Mapping[str, Link]) -> None:
        self._ties.note(models)
        self._changes.note(self._holders(models))

    def serialize(
        self, serializer: Any, models: Mapping[str, Link], loads_arrays: bool = True
    ) -> None:
        self._ties.serialize(serializer["ties"], models)
        self._changes.serialize(serializer, self._holders(models), loads_arrays)

    def _holders(self, models: Mapping[str, Link]) -> dict[str, Holder]:
        params = [param for model in models.values() for param in model.params(False)]
        self._changes.leave_out(param.array for param in params)
        holders: dict[int, tuple[str, Holder]] = {}
        for name, model in models.items():
            for path, link in model.namedlinks():
                unused = _RESULTS_OF_A_CLASSIFIER if isinstance(link, Classifier) else ()
                holders.setdefault(id(link), (name + path, attributes_of(link, unused)))
        return dict(holders.values())


def serialize_gradients(serializer: Any, models: Mapping[str, Link], are_needed: bool) -> None:
    """Save the gradients if something has yet to read them, or load those that were saved."""
    for name, model in models.items():
        params = dict(model.namedparams(False))
        held = {path: (p.grad, p._loss_scale) for path, p in params.items()} if are_needed else {}
        for path, (grad, scale) in (serialize_values(serializer[name], held) or {}).items():
            if (param := params.get(path)) is not None:
                param.grad = None if grad is None else param.device.send(grad)
                param._loss_scale = scale
