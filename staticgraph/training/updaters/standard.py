"""An updater defines one iteration of training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from staticgraph.core.serializer import serialize_if_able
from staticgraph.data.convert import call_with, concat_examples
from staticgraph.data.iterators.iterable import IterableIterator, is_plain_iterable
from staticgraph.data.iterators.serial import next_converted
from staticgraph.devices.device import CPU, get_device
from staticgraph.training.own_steps import OwnStep, note_running
from staticgraph.training.steps import by_name, compiled, finalize_all


class Updater:
    """What a Trainer needs. Triggers also read `iteration` and `epoch_detail`."""

    static: bool | None = None
    """Whether to compile. `compat.install(static=True)` sets it here, for every updater."""

    def connect_trainer(self, trainer: Any) -> None:
        """Called by the Trainer that is given this updater."""

    def finalize(self) -> None:
        """Called when training ends, however it ends."""

    def get_optimizer(self, name: str) -> Any:
        return self.get_all_optimizers()[name]

    def get_all_optimizers(self) -> dict[str, Any]:
        raise NotImplementedError

    def update(self) -> None:
        raise NotImplementedError

    def serialize(self, serializer: Any) -> None:
        raise NotImplementedError


def _of_main_iterator(name: str) -> Any:
    return property(lambda self: getattr(self._iterators["main"], name))


def update_of(updater: Any) -> Callable[[], None]:
    """Return `updater.update`, compiled if it is the user's own and the updater is `static`."""
    method = getattr(type(updater), "update", None)
    if method is StandardUpdater.update or "update" in vars(updater):
        return updater.update
    if Updater.static:
        note_running(updater)
    if method is None or not getattr(updater, "static", Updater.static):
        return updater.update
    return functools.partial(OwnStep(method), updater)


class StandardUpdater(Updater):
    """Takes a batch, converts it, and has the optimizer minimise `loss_func` or its target.

    `iterator` may be any iterable of batches, as `IterableIterator` describes.
    `iterator` and `optimizer` may be dictionaries, for a subclass that overrides `update_core`.
    Forward, backward and update compile into one schedule if `static` is true, or if it is None
    and the model holds a `static_graph` chain. If it is true, a subclass's `update_core` compiles.
    """

    step: Callable[..., None] | None = None
    """The function that the last update ran, for `staticgraph.stats` and `staticgraph.explain`."""
    _step_was_made_for: tuple[Any, ...] = ()
    _own_step: OwnStep | None = None

    epoch = _of_main_iterator("epoch")
    epoch_detail = _of_main_iterator("epoch_detail")
    previous_epoch_detail = _of_main_iterator("previous_epoch_detail")
    is_new_epoch = _of_main_iterator("is_new_epoch")

    def __init__(
        self,
        iterator: Any,
        optimizer: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        loss_func: Callable[..., Any] | None = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        input_device: Any = None,
        static: bool | None = None,
    ) -> None:
        self._iterators, self._optimizers = by_name(iterator), by_name(optimizer)
        as_given = converter is not concat_examples
        if plain := [name for name, each in self._iterators.items() if is_plain_iterable(each)]:
            wrapped = {name: IterableIterator(self._iterators[name], as_given) for name in plain}
            self._iterators = self._iterators | wrapped
        self.device = None if device is None else get_device(device)
        self.input_device = self.device if input_device is None else get_device(input_device)
        self.converter, self.loss_func = converter, loss_func
        self.loss_scale, self.auto_new_epoch = loss_scale, auto_new_epoch
        self.iteration = 0
        if static is not None:
            self.static = static
        for name, each in self._optimizers.items():
            if each.target is None:
                raise ValueError(f"the optimizer {name!r} has no model; call its setup(model)")
            if self.device not in (None, CPU):
                each.target.to_device(self.device)
            if loss_scale is not None:
                each.set_loss_scale(loss_scale)
            if auto_new_epoch:
                each.use_auto_new_epoch = True

    def get_iterator(self, name: str) -> Any:
        return self._iterators[name]

    def get_all_iterators(self) -> dict[str, Any]:
        return dict(getattr(self, "_iterators", {}))  # A subclass may have its own __init__.

    def get_all_optimizers(self) -> dict[str, Any]:
        return dict(self._optimizers)

    def update(self) -> None:
        if Updater.static:
            note_running(self)
        method = type(self).update_core
        if not self.static or method is StandardUpdater.update_core or "update_core" in vars(self):
            self.update_core()
        else:
            if self._own_step is None or self._own_step.method is not method:
                self._own_step = OwnStep(method)
            self._own_step(self)
        self.iteration += 1

    def update_core(self) -> None:
        """Do one iteration's work. This is the method to override."""
        iterator, optimizer = self._iterators["main"], self._optimizers["main"]
        arrays = next_converted(iterator, self.converter, self.input_device)
        loss_func = optimizer.target if self.loss_func is None else self.loss_func
        wanted = optimizer, id(loss_func), self.static
        if self.step is None or wanted != self._step_was_made_for:
            self.step, self._step_was_made_for = self._make_step(optimizer, loss_func), wanted
        call_with(self.step, arrays)
        if self.auto_new_epoch and iterator.is_new_epoch:
            optimizer.new_epoch(auto=True)

    def _make_step(self, optimizer: Any, loss_func: Callable[..., Any]) -> Callable[..., None]:
        def step(*args: Any, **kwargs: Any) -> None:
            optimizer.update(loss_func, *args, **kwargs)

        return compiled(step, self.static, optimizer.target)

    def finalize(self) -> None:
        finalize_all(self._iterators.values())

    def serialize(self, serializer: Any) -> None:
        for name, iterator in self._iterators.items():
            serialize_if_able(iterator, serializer, f"iterator:{name}")
        for name, optimizer in self._optimizers.items():
            optimizer.serialize(serializer[f"optimizer:{name}"])
            optimizer.target.serialize(serializer[f"model:{name}"])
        self.iteration = serializer("iteration", self.iteration)
