"""Compiles `optimizer.update()` too, when the optimizer trains a decorated chain."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from staticgraph.capture.decorator import is_decorated
from staticgraph.capture.dispatch import Options, StaticFunction
from staticgraph.capture.guards.codegen import MISS
from staticgraph.capture.guards.purity import Origin, origin_of_class
from staticgraph.core.optimizer import GradientMethod
from staticgraph.core.scalars import Counter

# By the optimizer's count of steps, which `setup` replaces.
_compiled: WeakKeyDictionary[Counter, StaticFunction | None] = WeakKeyDictionary()


def _is_built_in(optimizer: GradientMethod) -> bool:
    """Users' own rules and hooks were not decorated, so they should never meet a duck array."""
    steppers: list[Any] = [optimizer, *[param.update_rule for param in optimizer.target.params()]]
    hooks = [hook for stepper in filter(None, steppers) for _, hook in stepper._hooks.values()]
    return all(origin_of_class(type(x)) is Origin.FRAMEWORK for x in filter(None, steppers + hooks))


def apply_updates(optimizer: GradientMethod) -> None:
    key = optimizer._steps
    if key not in _compiled:
        step = GradientMethod._apply_updates
        is_wanted = is_decorated(optimizer.target)
        _compiled[key] = StaticFunction(step, Options(quiet=True)) if is_wanted else None
    static = _compiled[key]
    if static is not None and static.likeliest((optimizer,), {}) is not MISS:
        return
    if static is not None and _is_built_in(optimizer):
        static.call((optimizer,), {})
    else:
        optimizer._apply_updates()


GradientMethod._run_updates = staticmethod(apply_updates)
