"""Optimizers: they give each parameter of a link an update rule, and run them all."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

from staticgraph.core.changes import Changes
from staticgraph.core.followed import note_first_update, own_settings, settings_of
from staticgraph.core.link import Link, decorations_of
from staticgraph.core.recording import slot
from staticgraph.core.row_gradients import held_gradient
from staticgraph.core.scalars import Counter
from staticgraph.core.serializer import Deserializer, optional
from staticgraph.core.stored_values import serialize_values
from staticgraph.core.update_rule import (
    BuiltInRule,
    Hyperparameter,
    HyperparameterProxy,
    NoStoredState,
    Stepping,
    UpdateRule,
)
from staticgraph.core.variable import Variable
from staticgraph.devices.device import CPU
from staticgraph.support import unpatched
from staticgraph.support.arrays import working_on

__all__ = ["GradientMethod", "Hyperparameter", "HyperparameterProxy", "Optimizer", "UpdateRule"]


class Optimizer(Stepping):
    """The base of all optimizers."""

    target: Any = None
    epoch = 0
    use_auto_new_epoch = False
    _use_cleargrads = True
    _loss_scale: float | None = None
    _loss_scale_growth: float | None = None  # Set if the scale adapts.
    _overflowed = False
    _ever_overflowed = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Subclasses written for Chainer need not call __init__.
        optimizer = super().__new__(cls)
        optimizer._reset()
        return optimizer

    def setup(self, link: Link) -> Self:
        """Take `link` as the target, and forget counts and hooks."""
        if not isinstance(link, Link):
            raise TypeError(f"an optimizer's target must be a Link, not a {type(link).__name__}")
        self.target = link
        self.epoch = 0
        self._reset()
        self._changes.note_early(own_settings(self))
        return self

    def _reset(self) -> None:
        super()._reset()
        self._changes = Changes(with_arrays=False)

    def note_settings(self) -> None:
        """Take the present settings for the script's own, and later changes for the run's."""
        self._changes.note(settings_of(self))
        self._changes.has_begun = True

    def require_target(self) -> None:
        if self.target is None:
            raise RuntimeError("this optimizer has no target; call its setup(link) first")

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        raise NotImplementedError

    def backpropagate(self, loss: Any) -> None:
        """Replace the target's gradients by those of `loss`."""
        if self._use_cleargrads:
            self.target.cleargrads()
        else:
            self.target.zerograds()
        loss.backward(loss_scale=self._loss_scale)

    def new_epoch(self, auto: bool = False) -> None:
        """Count an epoch. An updater that does so itself passes `auto`."""
        if auto != self.use_auto_new_epoch:
            raise RuntimeError(
                "new_epoch(auto=True) needs use_auto_new_epoch"
                if auto
                else "the updater counts epochs; give it auto_new_epoch=False to do so yourself"
            )
        self.epoch += 1

    def add_hook(self, hook: Any, name: str | None = None, timing: str = "auto") -> None:
        """Register `hook(optimizer)`, or `hook(rule, param)` if it has `call_for_each_param`."""
        self.require_target()
        super().add_hook(hook, name, timing)

    def call_hooks(self, timing: str = "pre") -> None:
        if timing not in ("pre", "post"):
            raise ValueError(f"timing must be 'pre' or 'post', not {timing!r}")
        for hook in self._hooks_at(timing):
            self.call_hook(hook)

    def call_hook(self, hook: Any) -> None:
        if getattr(hook, "call_for_each_param", False):
            for param in self.target.params():
                if param.requires_grad:
                    with working_on(param):
                        hook(param.update_rule, param)
        else:
            hook(self)

    def serialize(self, serializer: Any) -> None:
        """Save or load the counts, every rule's state and the settings, but not the target.

        A load restores the settings that the saved run changed, unless this script gives others.
        """
        self.require_target()
        if isinstance(serializer, Deserializer):
            self._changes.note(settings_of(self))
        self._changes.serialize(serializer["_changes"], settings_of(self))
        if self._loss_scale_growth is not None:
            self._loss_scale = optional(serializer, "_loss_scale", self._loss_scale)
            self._ever_overflowed = optional(serializer, "_ever_overflowed", self._ever_overflowed)
        self.t = serializer("t", self.t)
        self.epoch = serializer("epoch", self.epoch)
        _serialize_gradient_scales(self.target, serializer["_gradient_scales"])
        for path, param in self.target.namedparams():
            if param.update_rule is not None:
                try:
                    _check_stored_state(param, serializer[path[1:]])
                    param.update_rule.serialize(serializer[path[1:]])
                except NoStoredState:
                    if param.array is not None:  # One that was never sized counts steps too.
                        raise
                _serialize_fp32_copy(param, serializer[path[1:]])

    def loss_scaling(self, interval: int = 1000, scale: float | None = None) -> None:
        """Scale gradients by `scale`, or by a factor that doubles every `interval` good steps."""
        if interval < 1 or (scale is not None and scale <= 0):
            raise ValueError("loss scaling needs a positive interval and scale")
        self._loss_scale = 1.0 if scale is None else scale
        self._loss_scale_growth = 2 ** (1 / interval) if scale is None else None

    def set_loss_scale(self, loss_scale: float) -> None:
        self.loss_scaling(scale=loss_scale)

    def check_nan_in_grads(self) -> None:
        """With an adaptive loss scale, note whether a gradient has overflowed."""
        if self._loss_scale_growth is None:
            return
        self._overflowed = False
        for path, param in self.target.namedparams():
            with working_on(param):
                is_idle = not param.requires_grad or param.grad is None
                is_finite = is_idle or unpatched.isfinite(param.grad).all()
            if not is_finite:
                self._overflowed = self._ever_overflowed = True
                warnings.warn(
                    f"the gradient of {path} is not finite at loss scale {self._loss_scale}, "
                    "so this update is skipped",
                    stacklevel=2,
                )

    def is_safe_to_update(self) -> bool:
        return not self._overflowed

    def update_loss_scale(self) -> None:
        """Halve an adaptive scale after an overflow, and otherwise let it grow."""
        if self._loss_scale_growth is not None and self._loss_scale is not None:
            growth = self._loss_scale_growth if self._ever_overflowed else 2.0
            scale = self._loss_scale * (0.5 if self._overflowed else growth)
            self._loss_scale = min(max(scale, 1), 65504)


def _serialize_gradient_scales(target: Link, serializer: Any) -> None:
    """A parameter that a backward pass does not reach is updated at the scale of its last one."""
    params = dict(target.namedparams())
    scales = {path: p._loss_scale for path, p in params.items() if p._loss_scale is not None}
    if scales or isinstance(serializer, Deserializer):
        for path, scale in (serialize_values(serializer, scales) or {}).items():
            if path in params and params[path].stored_grad is None:
                params[path]._loss_scale = scale


def _serialize_fp32_copy(param: Any, serializer: Any) -> None:
    rule = param.update_rule
    if isinstance(serializer, Deserializer):
        stored = optional(serializer, "_fp32_param", None) if rule._use_fp32_update else None
        rule._fp32_param = None if stored is None else Variable(stored.copy(), name=param.name)
        rule._loaded_fp32 = None
        rule.follow(param)
        if rule._fp32_param is not None and (CPU.send(rule._fp32_param.array) != stored).any():
            rule._loaded_fp32 = stored
    elif rule._fp32_param is not None:
        optional(serializer, "_fp32_param", rule._fp32_param.array)


def _check_stored_state(param: Any, serializer: Any) -> None:
    """While a load is rehearsed, try it on a copy of a rule that has no state to compare with."""
    loader = getattr(serializer, "rehearsed", None)
    if loader is not None and param.update_rule._state is None:
        trial = copy.copy(param.update_rule)
        trial.serialize(loader)
        if isinstance(trial, BuiltInRule) and param.array is not None:
            for name in trial._state or ():
                serializer.require_fit(name, param.array)


# By the optimizer's count of steps, which `setup` replaces.
_updates: WeakKeyDictionary[Counter, Callable[[Any], None]] = WeakKeyDictionary()


def _updates_for(optimizer: GradientMethod) -> Callable[[Any], None]:
    """Return the function that applies the updates: compiled, if the target is decorated."""
    updates = _updates.get(optimizer._steps)
    if updates is None:
        updates = GradientMethod._apply_updates
        if found := decorations_of(optimizer.target):
            updates = found[0].compile_updates(updates)
        _updates[optimizer._steps] = updates
    return updates


class GradientMethod(Optimizer):
    """An optimizer that needs only gradients. Subclasses define `create_update_rule`."""

    _use_fp32_update = False

    def __init__(self) -> None:
        self.hyperparam = Hyperparameter()

    def create_update_rule(self) -> UpdateRule:
        raise NotImplementedError

    def setup(self, link: Link) -> Self:
        super().setup(link)
        for param in link.params():
            param.update_rule = self.create_update_rule()
            if self._use_fp32_update:
                param.update_rule.use_fp32_update()
        return self

    def reallocate_cleared_grads(self) -> None:
        """Give zeros to each parameter that has no gradient, and is not frozen."""
        for param in self.target.params(False):
            if param.requires_grad and held_gradient(param) is None:
                param.zerograd()

    def call_hook(self, hook: Any) -> None:
        super().call_hook(hook)
        self.reallocate_cleared_grads()

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        """Update every parameter, from the gradients of `lossfun(*args, **kwds)` if it is given."""
        self.require_target()
        note_first_update(self)
        if lossfun is not None:
            self.backpropagate(lossfun(*args, **kwds))
        if slot.recorder is None:
            _updates_for(self)(self)
        else:
            self._apply_updates()

    def _apply_updates(self) -> None:
        if slot.recorder is not None:
            slot.recorder.note_update(True)
        self.reallocate_cleared_grads()
        self.check_nan_in_grads()
        self.call_hooks("pre")
        self._steps.advance()
        if self.is_safe_to_update():
            for param in self.target.params():
                param.update()
        self.call_hooks("post")
        self.update_loss_scale()
        if slot.recorder is not None:
            slot.recorder.note_update(False)

    def use_cleargrads(self, use: bool = True) -> None:
        """Choose between `cleargrads` and `zerograds` for `update(lossfun)`."""
        self._use_cleargrads = use

    def use_fp32_update(self, flag: bool = True) -> None:
        """Update float16 parameters through float32 copies."""
        self._use_fp32_update = flag
        for param in () if self.target is None else self.target.params():
            param.update_rule.use_fp32_update(flag)
