"""The attributes of optimizers and links whose changes a checkpoint holds.

It may run in a recorded call, so it reads fields directly, and nothing that it reads is guarded.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from staticgraph.core.changes import Holder
from staticgraph.core.link import Link

_OF_THE_FRAMEWORK = frozenset({"name", "_device", "_place", "_within_init_scope"})
_SAVED_WITH_OPTIMIZERS = frozenset({
    "epoch", "target", "use_auto_new_epoch", "_changes", "_ever_overflowed", "_fp32_param",
    "_hooks", "_loaded_fp32", "_overflowed", "_state", "_steps", "_came_late", "_set_aside",
})  # fmt: skip


def attributes_of(link: Link, unused: Iterable[str]) -> Holder:
    """Return what a link holds besides its parameters and persistent values."""
    return _without(link, _OF_THE_FRAMEWORK.union(link._params, link._persistent, unused))


def _without(target: Any, names: frozenset[str]) -> Holder:
    attributes = getattr(target, "__dict__", {})
    return Holder(target, {name: value for name, value in attributes.items() if name not in names})


class _Hooks:
    """The hooks of an optimizer, as attributes that can be deleted and put back."""

    def __init__(self, hooks: dict[str, Any]) -> None:
        vars(self).update(present=hooks, original=dict(hooks))

    def __delattr__(self, name: str) -> None:
        del vars(self)["present"][name]

    def __setattr__(self, name: str, value: Any) -> None:
        present, original = vars(self).values()
        kept = {key: hook for key, hook in original.items() if key in present or key == name}
        present.clear()  # Hooks run in the order of this dictionary.
        present.update(kept)


def own_settings(stepper: Any, path: str = "") -> dict[str, Holder]:
    """Return the attributes, hyperparameters and hooks of an optimizer or of one rule."""
    hooks = getattr(stepper, "_hooks", {})
    holders = {path: _without(stepper, _SAVED_WITH_OPTIMIZERS)}
    for name, (_, hook) in hooks.items():
        holders[f"{path}:hook {name}"] = _without(hook, frozenset())
    hyperparam = getattr(stepper, "hyperparam", None)
    if (settings := getattr(hyperparam, "_settings", None)) is not None:
        values = {name: setting.value for name, setting in settings.items()}
        holders[f"{path}:hyperparam"] = Holder(hyperparam, values)
    return holders


def settings_of(optimizer: Any) -> dict[str, Holder]:
    """Return all that decides an optimizer's updates, besides its counts and its rules' state."""
    hooks = optimizer._hooks
    holders = own_settings(optimizer)
    holders[":hooks"] = Holder(_Hooks(hooks), dict.fromkeys(hooks, True), is_code=True)
    for number, group in enumerate(getattr(getattr(optimizer, "hyperparam", None), "_groups", ())):
        holders[f":group {number}"] = Holder(group, settings_of_group(group))
    set_aside = {id(param): rule for param, rule in optimizer._set_aside}
    for path, param in _named_params(optimizer.target, ""):
        holders[f"{path}:parameter"] = Holder(param, {"requires_grad": param._requires_grad})
        if (rule := set_aside.get(id(param), param.update_rule)) is not None:
            holders |= own_settings(rule, path)
    return holders


def settings_of_group(group: Any) -> dict[str, Any]:
    values = {name: setting.value for name, setting in group._settings.items()}
    values.pop(group._rate_name(), None)  # It follows from `lr_scale`.
    return values


def distinct(objects: Iterable[Any]) -> list[Any]:
    """Return each object once. Which of a model's objects are the same is guarded already."""
    return list({id(each): each for each in objects}.values())


def one_pair_each(pairs: Iterable[tuple[Any, Any]], others: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Return one pair for each object that begins one of `pairs`: that of `others`, if any."""
    found = {id(pair[0]): pair for pair in pairs}
    for pair in others:
        if id(pair[0]) in found:
            found[id(pair[0])] = pair
    return list(found.values())


def note_first_update(optimizer: Any) -> None:
    if not (changes := optimizer._changes).has_begun:
        optimizer.params_and_rules()  # A layer may have been replaced since `setup`.
        changes.note(settings_of(optimizer), is_certain=False)
        changes.has_begun = True


def _named_params(link: Link, path: str) -> Iterator[tuple[str, Any]]:
    for name in sorted(link._params):
        yield f"{path}/{name}", getattr(link, name)
    for name, child in link._named_children():
        yield from _named_params(child, f"{path}/{name}")
