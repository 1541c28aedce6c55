"""What the updater, the evaluator and the session share: compiling a step, and calling it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import staticgraph
from staticgraph.capture import is_decorated
from staticgraph.core.link import Link


def compiled(function: Callable[..., Any], static: bool | None) -> Callable[..., Any]:
    return staticgraph.static_graph(function) if static else function


def holds_decorated_chain(model: Link) -> bool:
    return is_decorated(model)


def call_with(function: Callable[..., Any], arrays: Any) -> Any:
    """Call `function` with what a converter returned: a tuple, a dictionary or one array."""
    if isinstance(arrays, tuple):
        return function(*arrays)
    return function(**arrays) if isinstance(arrays, dict) else function(arrays)


def by_name(objects: Any) -> dict[str, Any]:
    """Return a dictionary as it is, and anything else under the name 'main'."""
    return objects if isinstance(objects, dict) else {"main": objects}
