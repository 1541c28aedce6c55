"""What updaters, evaluators and sessions share, so that each word means the same in all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from staticgraph.capture import compiled_for_training, is_decorated
from staticgraph.core.link import Link
from staticgraph.core.reporter import Reporter
from staticgraph.support.configuration import no_backprop_mode, using_config


def compiled(step: Callable[..., Any], static: bool | None, *models: Link) -> Callable[..., Any]:
    """Compile a step if `static` is true or, with None, if a model holds a decorated chain."""
    wanted = any(map(is_decorated, models)) if static is None else static
    return compiled_for_training(step) if wanted else step


@contextlib.contextmanager
def inference() -> Iterator[None]:
    with using_config("train", False), no_backprop_mode():
        yield


def by_name(objects: Any) -> dict[str, Any]:
    """Return a dictionary as it is, and anything else under the name 'main'."""
    return objects if isinstance(objects, dict) else {"main": objects}


def observe_links(reporter: Reporter, name: str, model: Link) -> None:
    """Have what `model` and its links report appear under `name` and their paths."""
    reporter.add_observer(name, model)
    reporter.add_observers(name, model.namedlinks(skipself=True))


def finalize_all(objects: Iterable[Any]) -> None:
    for each in objects:
        if hasattr(each, "finalize"):
            each.finalize()
