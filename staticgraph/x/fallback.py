"""NumPy's or CuPy's version of a function that has no differentiable one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.configuration import config
from staticgraph.core.device import is_array
from staticgraph.ir.errors import explained
from staticgraph.x.arrays import ndarray
from staticgraph.x.creation import placed
from staticgraph.x.devices import get_device


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def fallback(name: str) -> Callable[..., Any]:
    """Return `numpy.<name>` or `cupy.<name>`, whichever the arrays need, as a function of them."""

    def routine(*args: Any, **kwargs: Any) -> Any:
        places: set[str] = set()

        def bare(value: Any) -> Any:
            if not isinstance(value, ndarray):
                return value
            if value.requires_grad and config.enable_backprop:
                raise TypeError(
                    explained(
                        f"{name} has no gradient.",
                        cause="NumPy or CuPy computes it, and an argument requires a gradient.",
                        fix="pass array.as_grad_stopped(), or look in staticgraph.functions.",
                    )
                )
            places.add(value.device.name)
            return value.array

        def dressed(value: Any) -> Any:
            if isinstance(value, np.generic):
                value = np.asarray(value)
            return placed(value, device) if is_array(value) else value

        args, kwargs = _mapped(bare, (args, kwargs))
        if len(places) > 1:
            raise TypeError(f"{name} takes arrays on one device, not on {sorted(places)}")
        device = get_device(*places)
        with device.create_context():
            return _mapped(dressed, getattr(device.xp, name)(*args, **kwargs))

    routine.__name__ = routine.__qualname__ = name
    return routine
