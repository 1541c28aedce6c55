"""Where backpropagation through arrays starts."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from staticgraph.core import backprop
from staticgraph.core.variable import Variable
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.movement import Reshape
from staticgraph.support.configuration import force_backprop_mode, using_config


class _Checks(threading.local):
    devices = True


checks = _Checks()


def crossing_devices() -> contextlib.AbstractContextManager[None]:
    """A gradient keeps the name of the `native` device that it came from, so ignore names."""
    return using_config("devices", False, checks)


def with_seeds(outputs: Any) -> tuple[list[Any], list[Any]]:
    listed = [outputs] if isinstance(outputs, Variable) else list(outputs)
    if not all([isinstance(y, Variable) and y._requires_grad for y in listed]):
        raise ValueError(
            explained(
                "there is nothing to differentiate.",
                cause="an output depends on no array that requires a gradient.",
                fix="call require_grad() on the inputs first, outside no_backprop_mode().",
            )
        )
    # The gradient that an input holds is a total so far, and no seed.
    given = [None if y.node.creator_node is None else y.grad for y in listed]
    pairs = zip(listed, given, strict=True)
    return listed, [ops.full(y.shape, 1, y.array) if seed is None else seed for y, seed in pairs]


def backward(outputs: Any, *, enable_double_backprop: bool = False) -> None:
    """Backpropagate from an array or a list of them, starting from each one's grad or ones."""
    outputs, seeds = with_seeds(outputs)
    with force_backprop_mode():  # The tape passes over an output that is an input too.
        outputs = [Reshape(y.shape)(y) if y.creator_node is None else y for y in outputs]
    with crossing_devices():
        backprop.backward(outputs, seeds, enable_double_backprop=enable_double_backprop)
