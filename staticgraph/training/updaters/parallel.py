"""Data parallelism over the devices of one process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staticgraph.core.device import get_device
from staticgraph.core.link import Link
from staticgraph.dataset.convert import call_converter, concat_examples
from staticgraph.training.steps import call_with, compiled_for
from staticgraph.training.updater import StandardUpdater


class ParallelUpdater(StandardUpdater):
    """Deals each batch out to copies of the model, and updates from their mean gradient.

    `devices` maps names to devices, and must have 'main'. Give `models`, under the same names, to
    use copies of your own. Each share counts by its size, so for a loss that is a mean over
    examples the step is that of one device on the whole batch.
    """

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        models: dict[str, Link] | None = None,
        devices: dict[str, Any] | None = None,
        loss_func: Callable[..., Any] | None = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        static: bool | None = None,
    ) -> None:
        super().__init__(
            iterator,
            optimizer,
            converter,
            None,
            loss_func,
            loss_scale,
            auto_new_epoch,
            static=static,
        )
        main = self._optimizers["main"].target
        if devices is None:
            devices = {name: model.device for name, model in (models or {}).items()}
        if "main" not in devices:
            raise ValueError("give devices or models, as in devices={'main': 0, 'second': 1}")
        self._devices = {name: get_device(devices[name]) for name in ("main", *devices)}
        if models is None:
            models = {name: main if name == "main" else main.copy("copy") for name in devices}
        if models.keys() != devices.keys() or models["main"] is not main:
            raise ValueError("models must have the names of devices, and 'main' be the optimizer's")
        self._models = {name: models[name].to_device(d) for name, d in self._devices.items()}
        self._replicas = list(self._models.values())[1:]
        self._steps: dict[str, Callable[..., None]] = {}
        self._in_step = False  # Whether the replicas have the main model's values.

    def connect_trainer(self, trainer: Any) -> None:
        for name, model in self._models.items():
            if name != "main":
                trainer.reporter.add_observer(name, model)
                trainer.reporter.add_observers(name, model.namedlinks(skipself=True))

    def _next_shares(self) -> list[Any]:
        batch, count = next(self._iterators["main"]), len(self._models)
        return [batch[first::count] for first in range(count)]

    def update_core(self) -> None:
        optimizer, shares = self._optimizers["main"], self._next_shares()
        total, main = sum(map(len, shares)), optimizer.target
        for (name, device), share in zip(self._devices.items(), shares, strict=True):
            self._models[name].cleargrads()
            if len(share):
                with device.create_context():
                    arrays = call_converter(self.converter, share, device)
                    self._step_of(name)(arrays, len(share) / total, optimizer._loss_scale)
            if not self._in_step:  # Only now has a model that infers its sizes got its values.
                self._copy_to_replicas()
        with self._devices["main"].create_context():
            for replica in self._replicas:
                main.addgrads(replica)
            optimizer.update()
        self._copy_to_replicas()
        if self.auto_new_epoch and self.is_new_epoch:
            optimizer.new_epoch(auto=True)

    def _copy_to_replicas(self) -> None:
        for replica in self._replicas:
            with replica.device.create_context():
                replica.copyparams(self._models["main"])
            if not self._in_step:
                replica.to_device(replica.device)  # Persistent arrays may be new to it.
        self._in_step = True

    def _step_of(self, name: str) -> Callable[..., None]:
        if name not in self._steps:
            model = self._models[name]
            loss_func = model if self.loss_func is None else self.loss_func

            def step(arrays: Any, weight: float, loss_scale: float | None) -> None:
                (call_with(loss_func, arrays) * weight).backward(loss_scale=loss_scale)

            self._steps[name] = compiled_for(model, step, self.static)
            self.step = self._steps["main"]
        return self._steps[name]

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self._in_step = False


class MultiprocessParallelUpdater(ParallelUpdater):
    """A `ParallelUpdater` with one iterator for each device. It needs no other processes.

    `devices` is a dictionary or a list, whose first is the main one.
    """

    def __init__(
        self,
        iterators: Sequence[Any],
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        devices: Any = None,
        auto_new_epoch: bool = True,
    ) -> None:
        devices = range(len(iterators)) if devices is None else devices
        if len(devices) != len(iterators):
            raise ValueError(f"{len(devices)} devices need as many iterators, not {len(iterators)}")
        names = ["main", *map("device{}".format, range(1, len(devices)))]
        if not isinstance(devices, dict):
            devices = dict(zip(names, devices, strict=True))
        named = dict(zip(names, iterators, strict=True))
        super().__init__(named, optimizer, converter, None, devices, None, None, auto_new_epoch)

    @staticmethod
    def available() -> bool:
        return True

    def _next_shares(self) -> list[Any]:
        return list(map(next, self._iterators.values()))
