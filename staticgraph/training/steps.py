"""What the updater, the evaluator and the session share: compiling a step, and calling it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.capture import is_decorated, static_graph
from staticgraph.core.link import Link


def compiled(function: Callable[..., Any], static: bool | None) -> Callable[..., Any]:
    return static_graph(function) if static else function


def compiled_for(model: Link, step: Callable[..., Any], static: bool | None) -> Callable[..., Any]:
    """Compile an updater's step if asked to or, with None, if `model` holds a decorated chain."""
    return compiled(step, is_decorated(model) if static is None else static)


def call_with(function: Callable[..., Any], arrays: Any) -> Any:
    """Call `function` with what a converter returned: a tuple, a dictionary or one array."""
    if isinstance(arrays, tuple):
        return function(*arrays)
    return function(**arrays) if isinstance(arrays, dict) else function(arrays)


def by_name(objects: Any) -> dict[str, Any]:
    """Return a dictionary as it is, and anything else under the name 'main'."""
    return objects if isinstance(objects, dict) else {"main": objects}
