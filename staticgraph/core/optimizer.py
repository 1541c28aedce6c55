"""Optimizers: they give each parameter of a link an update rule, and run them all."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from staticgraph.core.changes import Changes
from staticgraph.core.followed import (
    note_first_update,
    one_pair_each,
    own_settings,
    settings_of,
    settings_of_group,
)
from staticgraph.core.link import Link, decorations_of
from staticgraph.core.parameter import Parameter
from staticgraph.core.recording import slot
from staticgraph.core.row_gradients import held_gradient
from staticgraph.core.scalars import Counter
from staticgraph.core.serializer import Checker, Deserializer, optional
from staticgraph.core.stored_values import serialize_values
from staticgraph.core.update_rule import (
    BuiltInRule,
    Group,
    Hyperparameter,
    HyperparameterProxy,
    NoStoredState,
    Stepping,
    UpdateRule,
)
from staticgraph.core.variable import Variable
from staticgraph.devices.device import CPU
from staticgraph.errors import explained
from staticgraph.support import unpatched
from staticgraph.support.arrays import working_on
from staticgraph.support.spellings import advise_on

__all__ = ["GradientMethod", "Hyperparameter", "HyperparameterProxy", "Optimizer", "UpdateRule"]

_alive: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
"""Every optimizer. A rule cannot name its own, which it would keep alive, and copy with a link."""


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
    _set_aside: tuple[tuple[Parameter, Any], ...] = ()
    """Its rules for the parameters whose `update_rule` is that of a later optimizer."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Subclasses written for Chainer need not call __init__.
        optimizer = super().__new__(cls)
        optimizer._reset()
        _alive[id(optimizer)] = optimizer
        return optimizer

    def setup(self, link: Link) -> Self:
        """Take `link` as the target, and forget counts and hooks."""
        if not isinstance(link, Link):
            raise TypeError(f"an optimizer's target must be a Link, not a {type(link).__name__}")
        _refuse_if_unregistered(link)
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
        self.params_and_rules()
        self._changes.note(settings_of(self))
        self._changes.has_begun = True

    def params_and_rules(self) -> list[tuple[Parameter, Any]]:
        """Return each parameter of the target once, however many links hold it, with its rule."""
        pairs = [(param, param.update_rule) for param in self.target.params()]
        pairs = one_pair_each(pairs, self._set_aside)
        for _, rule in pairs:
            if rule is None:
                return [(p, self._missing_rule(p) if own is None else own) for p, own in pairs]
        return pairs

    def _missing_rule(self, param: Parameter) -> Any:
        return None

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
            for param, rule in self.params_and_rules():
                if param.requires_grad:
                    with working_on(param):
                        hook(rule, param)
        else:
            hook(self)

    def serialize(self, serializer: Any) -> None:
        """Save or load the counts, every rule's state and the settings, but not the target.

        A load restores the settings that the saved run changed, unless this script gives others.
        """
        self.require_target()
        rules = {id(param): rule for param, rule in self.params_and_rules()}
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
            rule = rules[id(param)]
            if rule is not None and not _was_saved_without(rule, serializer[path[1:]]):
                try:
                    _check_stored_state(param, rule, serializer[path[1:]])
                    rule.serialize(serializer[path[1:]])
                except NoStoredState:
                    if param.array is not None:  # One that was never sized counts steps too.
                        raise
                _serialize_fp32_copy(param, rule, serializer[path[1:]])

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


advise_on(Optimizer, {
    "step": "optimizer.update()",
    "zero_grad": "model.cleargrads(), then loss.backward() and optimizer.update()",
    "param_groups": "optimizer.add_group(link, lr=...), or set an attribute such as optimizer.lr",
    "state_dict load_state_dict": "sg.serializers.save_npz(path, optimizer) and load_npz",
})  # fmt: skip


def _refuse_if_unregistered(link: Link) -> None:
    """Links may be left out on purpose, but not all that there are."""
    if next(link.params(), None) is not None:
        return
    for holder in link.links():
        for name, value in vars(holder).items():
            if isinstance(value, Link) and next(value.params(), None) is not None:
                raise ValueError(
                    explained(
                        f"{type(link).__name__} has no parameters to optimize.",
                        cause=f"{type(holder).__name__}.{name} is a link that is not registered.",
                        fix="assign layers under `with self.init_scope():`, in a sg.Chain.",
                    )
                )


def _was_saved_without(rule: Any, serializer: Any) -> bool:
    """In the files of Chainer and of release 0.1, a layer that came after `setup` has no rule."""
    loader = getattr(serializer, "rehearsed", serializer)
    is_late = getattr(rule, "_came_late", False)
    return is_late and isinstance(loader, Deserializer) and optional(loader, "t", None) is None


def _serialize_gradient_scales(target: Link, serializer: Any) -> None:
    """A parameter that a backward pass does not reach is updated at the scale of its last one."""
    params = dict(target.namedparams())
    scales = {path: p._loss_scale for path, p in params.items() if p._loss_scale is not None}
    if scales or isinstance(serializer, Deserializer):
        for path, scale in (serialize_values(serializer, scales) or {}).items():
            if path in params and params[path].stored_grad is None:
                params[path]._loss_scale = scale


def _serialize_fp32_copy(param: Any, rule: Any, serializer: Any) -> None:
    if isinstance(serializer, Deserializer):
        stored = optional(serializer, "_fp32_param", None) if rule._use_fp32_update else None
        rule._fp32_param = None if stored is None else Variable(stored.copy(), name=param.name)
        rule._loaded_fp32 = None
        rule.follow(param)
        if rule._fp32_param is not None and (CPU.send(rule._fp32_param.array) != stored).any():
            rule._loaded_fp32 = stored
    elif rule._fp32_param is not None:
        optional(serializer, "_fp32_param", rule._fp32_param.array)


def _check_stored_state(param: Any, rule: Any, serializer: Any) -> None:
    """While a load is rehearsed, try it on a copy of a rule that has no state to compare with."""
    loader = getattr(serializer, "rehearsed", None)
    if loader is not None and rule._state is None:
        trial = copy.copy(rule)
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
        vars(self).pop("_set_aside", None)
        if hasattr(hyperparam := getattr(self, "hyperparam", None), "_groups"):
            hyperparam._groups = ()  # type: ignore[union-attr]
        self._give_rules({id(param): param for param in link.params()})
        return self

    def _give_rules(self, params: dict[int, Parameter]) -> None:
        """Put new rules on parameters. Any other optimizer of theirs keeps the rules it had."""
        for other in list(_alive.values()):
            if other is not self and isinstance(other, GradientMethod) and other.target is not None:
                other._keep_rules_of(params)
        for param in params.values():
            earlier, rule = param.update_rule, self._new_rule()
            is_enabled = param._starts_enabled if earlier is None else earlier.enabled
            if earlier is not None:
                earlier.enabled = True  # The switch that counts is that of `update_rule`.
            if not is_enabled:
                rule.enabled = False
            param.update_rule, param._has_had_rule = rule, True

    def _new_rule(self) -> UpdateRule:
        rule = self.create_update_rule()
        if self._use_fp32_update:
            rule.use_fp32_update()
        return rule

    def _keep_rules_of(self, params: dict[int, Parameter]) -> None:
        kept = {id(param) for param, _ in self._set_aside}
        shared = {id(p): p for p in self.target.params() if id(p) in params and id(p) not in kept}
        if shared:
            self._set_aside += tuple(
                [(p, p.update_rule or self._new_rule()) for p in shared.values()]
            )

    def _missing_rule(self, param: Parameter) -> Any:
        if not param._has_had_rule:
            self._give_rules({id(param): param})
            param.update_rule._came_late = True
        return param.update_rule

    def add_group(self, params: Link | Iterable[Any], **settings: Any) -> Group:
        """Give a link, or some links and parameters, their own values of hyperparameters.

        `lr` is kept as `lr_scale`, a multiple of the optimizer's rate, which may be given instead.
        So a schedule moves every group. The result has the settings as attributes, to change
        later. Where groups overlap, the later one overrides just the settings that it has.
        """
        self.require_target()
        rules = {id(param): rule for param, rule in self.params_and_rules()}
        members = [params] if isinstance(params, Link | Variable) else list(params)
        chosen = [p for x in members for p in (x.params() if isinstance(x, Link) else [x])]
        if not chosen or any([rules.get(id(param)) is None for param in chosen]):
            raise ValueError(
                explained(
                    "a group holds one or more parameters of the optimizer's target.",
                    cause="it was given something else." if chosen else "it was given none.",
                    fix="pass a part of the link that `setup` was given, or a list of parameters.",
                )
            )
        group = Group(self.hyperparam)
        for name, value in settings.items():
            setattr(group, name, value)
        self.hyperparam._groups += (group,)
        for key in (keys := dict.fromkeys(map(id, chosen))):
            rules[key].hyperparam._parent = group.over(rules[key].hyperparam._parent)
        if self._changes.has_begun:
            group._late_paths = [path for path, p in self.target.namedparams() if id(p) in keys]
        return group

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        groups = getattr(getattr(self, "hyperparam", None), "_groups", ())
        late = {
            str(number): [paths, settings_of_group(group)]
            for number, group in enumerate(groups)
            if (paths := group._late_paths)
        }
        if isinstance(serializer, Deserializer):
            stored = serialize_values(serializer["_late_groups"], {}) or {}
            for number, (paths, settings) in stored.items():
                if int(number) >= len(groups):  # Otherwise the script has given one in its place.
                    self._add_stored_group(serializer, paths, settings)
        elif late:
            serialize_values(serializer["_late_groups"], late)

    def _add_stored_group(self, serializer: Any, paths: list[str], settings: Any) -> None:
        """Bring back a group that the saved run added on its way, as gradual unfreezing does."""
        if not (params := [p for path, p in self.target.namedparams() if path in paths]):
            return
        if isinstance(serializer, Checker):
            own = [rule.hyperparam for _, rule in self.params_and_rules() if rule is not None]
            for each, name in [(self.hyperparam, "_groups"), *[(x, "_parent") for x in own]]:
                serializer.on_failure(functools.partial(setattr, each, name, getattr(each, name)))
        self.add_group(params, **settings)._late_paths = paths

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
            for param, rule in self.params_and_rules():
                if rule is param.update_rule:
                    param.update()
                elif is_updated(param):
                    _update_beside_another(param, rule)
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
        for _, rule in () if self.target is None else self.params_and_rules():
            if rule is not None:
                rule.use_fp32_update(flag)


def is_updated(param: Parameter) -> bool:
    """Tell whether a parameter is neither frozen nor disabled."""
    if param.update_rule is None:
        return param.requires_grad and param._starts_enabled and not param._has_had_rule
    return param.requires_grad and param.update_rule.enabled


def _update_beside_another(param: Parameter, rule: UpdateRule) -> None:
    """Each optimizer may have a float32 copy, which has to take up the other's steps."""
    rule.update(param)
    param.note_new_values()
