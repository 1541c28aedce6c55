"""Compiles the `update` or `update_core` that a user wrote, and tells how each updater ran."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from staticgraph.capture import compiled_if_it_pays, is_decorated
from staticgraph.core.link import decorations_of

_unreported: dict[int, Any] = {}
_has_reported = False


class OwnStep:
    """Runs a method of an updater: at first as it is, and from then on as one compiled call.

    The method reads its iterator, so its Python keeps running. Where the first call shows that it
    hands its work to something decorated, it stays as it is: those parts replay without Python.
    """

    def __init__(self, method: Callable[[Any], None]) -> None:
        self.method = method
        self.function: Callable[[Any], None] | None = None

    def __call__(self, updater: Any) -> None:
        if self.function is not None:
            self.function(updater)
            return
        self.method(updater)
        if _decorated_parts(updater):
            self.function = self.method
        else:
            self.function = updater.step = compiled_if_it_pays(self.method)


def _decorated_parts(updater: Any) -> list[Any]:
    models = [optimizer.target for optimizer in updater.get_all_optimizers().values()]
    members = [*vars(updater).values(), *vars(type(updater)).values()]
    return [x for x in [*members, *models] if callable(x) and is_decorated(x)]


def note_running(updater: Any) -> None:
    _unreported[id(updater)] = updater


def report(is_last: bool = False) -> None:
    """Print, for each updater that has run since the last report, what was compiled."""
    global _has_reported
    for updater in _unreported.values():
        print(*_account_of(updater), sep="\n", file=sys.stderr)
    _has_reported |= bool(_unreported)
    _unreported.clear()
    if is_last and not _has_reported:
        print("--static met no updater: a loop of your own needs @static_graph.", file=sys.stderr)


def _account_of(updater: Any) -> list[str]:
    name = type(updater).__name__
    found: list[Any] = [x for part in _decorated_parts(updater) for x in decorations_of(part)]
    lines = [f"--static, {name}:"]
    for static in dict.fromkeys(found):
        count = static.stats
        if compiled := count.traces + count.replays:
            followed = f", {count.followed} of them with its Python" if count.followed else ""
            lines.append(f"  {static.name} ran compiled in {compiled} calls{followed}.")
        if count.fallbacks:
            causes = "; ".join(sorted(static.fallback_reasons))
            lines.append(f"  {static.name} ran eagerly in {count.fallbacks} calls: {causes}.")
    rest = "The rest" if len(lines) > 1 else "Everything"
    return [*lines, f"  {rest} ran eagerly, as evaluators and other extensions do."]
