"""Data parallelism over the devices of one process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from staticgraph.core.link import Link
from staticgraph.data.convert import call_converter, call_with, concat_examples
from staticgraph.devices.device import get_device
from staticgraph.training.steps import compiled, observe_links
from staticgraph.training.updaters.standard import StandardUpdater


def _count_initialized(model: Link) -> int:
    return sum(1 for _ in model.params(include_uninit=False))


def _copy_values(source: Link, target: Link) -> None:
    # Sizing a parameter draws values for it, which would change the order of later batches.
    is_unsized = _count_initialized(target) < _count_initialized(source)
    numbers = np.random.get_state() if is_unsized else None
    with target.device.create_context():
        target.copyparams(source)
    target.to_device(target.device)  # Persistent arrays may be new to it.
    frozen = {path for path, param in source.namedparams() if not param.requires_grad}
    for path, param in target.namedparams():
        param.requires_grad = path not in frozen
    if numbers is not None:
        np.random.set_state(numbers)


def _add_gradients(source: Link, target: Link) -> None:
    """Unlike `addgrads`, this counts a parameter once, however many links hold it."""
    theirs = dict(source.namedparams())
    pairs = {id(theirs[path]): (param, theirs[path]) for path, param in target.namedparams()}
    for param, other in pairs.values():
        if other is not param and other.grad is not None:
            param.addgrad(other)
            param._loss_scale = other._loss_scale  # The target's share may not have reached it.


class ParallelUpdater(StandardUpdater):
    """Deals each batch out to copies of the model, and updates from the sum of their gradients.

    `devices` maps names to devices, and must have 'main'. Give `models`, under the same names, to
    use copies of your own. With `mean`, each share counts by its size, so for a loss that is a
    mean over examples the step is that of one device on the whole batch.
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
        mean: bool = False,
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
        self.mean, main = mean, self._optimizers["main"].target
        if devices is None:
            devices = {name: model.device for name, model in (models or {}).items()}
        if not isinstance(devices, Mapping) or "main" not in devices:
            raise ValueError("give devices or models, as in devices={'main': 0, 'second': 1}")
        self._devices = {name: get_device(devices[name]) for name in ("main", *devices)}
        self._owns_replicas = models is None
        if models is None:
            models = {name: main if name == "main" else main.copy("copy") for name in devices}
        if models.keys() != devices.keys() or models["main"] is not main:
            raise ValueError("models must have the names of devices, and 'main' be the optimizer's")
        for name, model in models.items():
            if dict(model.namedparams()).keys() != dict(main.namedparams()).keys():
                raise ValueError(f"the model {name!r} must have the parameters that 'main' has")
        self._models = {name: models[name].to_device(d) for name, d in self._devices.items()}
        self._steps: dict[str, Callable[..., None]] = {}

    def connect_trainer(self, trainer: Any) -> None:
        for name, model in self._models.items():
            if model is not self._models["main"]:
                observe_links(trainer.reporter, name, model)

    def get_all_targets(self) -> dict[str, Link]:
        return dict(self._models)

    def _next_shares(self) -> list[Any]:
        batch, count = next(self._iterators["main"]), len(self._models)
        return [batch[first::count] for first in range(count)]

    def update_core(self) -> None:
        optimizer, shares = self._optimizers["main"], self._next_shares()
        total, main = sum(map(len, shares)), self._models["main"]
        self._copy_from(main)  # It may have been loaded or edited since the last update.
        for model in self._models.values():
            model.cleargrads()
        for (name, device), share in zip(self._devices.items(), shares, strict=True):
            model = self._models[name]
            initialized = _count_initialized(model)
            if len(share):
                with device.create_context():
                    arrays = call_converter(self.converter, share, device)
                    weight = len(share) / total if self.mean else 1.0
                    self._step_of(name)(arrays, weight, optimizer._loss_scale)
            if _count_initialized(model) > initialized:  # A link has inferred its sizes.
                self._copy_from(model)
        with self._devices["main"].create_context():
            for replica in self._others(main):
                _add_gradients(replica, main)
            optimizer.update()
        if not self._owns_replicas:  # The caller can see them.
            self._copy_from(main)
        if self.auto_new_epoch and self.is_new_epoch:
            optimizer.new_epoch(auto=True)

    def _others(self, model: Link) -> list[Link]:
        return list({id(x): x for x in self._models.values() if x is not model}.values())

    def _copy_from(self, source: Link) -> None:
        for model in self._others(source):
            _copy_values(source, model)

    def _loss_func_of(self, model: Link) -> Callable[..., Any]:
        """The main model, or a method of it, stands for the same of each copy."""
        main, loss_func = self._models["main"], self.loss_func
        if loss_func is None or loss_func is main:
            return model
        if isinstance(loss_func, MethodType) and loss_func.__self__ is main:
            return MethodType(loss_func.__func__, model)
        return loss_func

    def _step_of(self, name: str) -> Callable[..., None]:
        wanted = id(self.loss_func), self.static, self.loss_func  # Held, so its id stays its own.
        if wanted != self._step_was_made_for:
            self._steps, self._step_was_made_for = {}, wanted
        if name not in self._steps:
            model = self._models[name]
            loss_func = self._loss_func_of(model)

            def step(arrays: Any, weight: float, loss_scale: float | None) -> None:
                (call_with(loss_func, arrays) * weight).backward(loss_scale=loss_scale)

            self._steps[name] = compiled(step, self.static, model)
            self.step = self._steps.get("main")
        return self._steps[name]


class MultiprocessParallelUpdater(ParallelUpdater):
    """A `ParallelUpdater` that takes the mean, with an iterator for each device and no processes.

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
        self.mean = True

    @staticmethod
    def available() -> bool:
        return True

    def _next_shares(self) -> list[Any]:
        return list(map(next, self._iterators.values()))
