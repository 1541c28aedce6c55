"""Trading time for memory: forgetting intermediate values until backward needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.core.forgetting import call_and_forget
from staticgraph.core.variable import VariableLike, as_variable
from staticgraph.ir import Array, lift
from staticgraph.support.configuration import config

__all__ = ["forget"]


def as_first_seen(state: Array) -> Array:
    """Return an array that its reader goes on to update, as the first call of `forget` saw it."""
    return lift(state) if config.recomputation is None else config.recomputation.next(state)


def forget(func: Callable[..., Any], *xs: VariableLike) -> Any:
    """Return `func(*xs)`, keeping none of its intermediate values. Backward calls it again.

    The second call draws the same random numbers, and sees `config.in_recomputing` set. Links
    inside `func` get their gradients from `backward`, but not from `grad`.
    """
    if not callable(func):
        raise TypeError(f"forget takes a function first, not a {type(func).__name__}")
    if not config.enable_backprop:
        return func(*map(as_variable, xs))
    ys = call_and_forget(func, list(map(as_variable, xs)))
    return ys[0] if len(ys) == 1 else ys
