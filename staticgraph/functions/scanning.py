"""A loop that a decorated call compiles once, however long it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.core.recording import slot
from staticgraph.core.stepping import Stepper

__all__ = ["scan"]


def scan(
    body: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    recompute: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each `x` along axis 0 of `xs`. Return `(carry, ys)`.

    The carry starts as `init`, and `ys` stacks each step's `y`. All three may be nested in tuples,
    lists and dictionaries, or be None; the body gets Variables. Without `xs`, give a `length`.
    With `reverse`, the steps go from the last `x` to the first, and `ys[t]` still belongs to
    `xs[t]`. With no steps, `ys` is None.

    The carry is passed by value, and the results are new arrays. They count as one step of the
    tape, so `unchain_backward` on one of them cuts the history of all.

    With `recompute`, compiled code keeps only each step's carry for the backward pass, and
    computes the rest again.
    """
    if not callable(body):
        raise TypeError(f"scan takes a function first, not a {type(body).__name__}")
    stepper = Stepper(body, init, xs, length, reverse)
    results = None if slot.recorder is None else slot.recorder.roll(stepper, bool(recompute))
    return stepper.nested(stepper.finish() if results is None else results)
