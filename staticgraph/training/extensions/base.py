"""What a Trainer calls between updates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Extensions run by falling priority, so those that report come before those that read reports.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100


class Extension:
    """Subclasses define `__call__(trainer)`. Any callable with some of these attributes will do."""

    trigger: Any = 1, "iteration"
    priority = PRIORITY_READER
    name: str | None = None
    reads_gradients = False
    """If so, a snapshot that comes earlier in an iteration holds the gradients."""

    @property
    def default_name(self) -> str:
        return type(self).__name__

    def __call__(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def autoload_snapshot(self, trainer: Any) -> bool:
        """Called before any `initialize`, to load a run to resume. Return whether one was."""
        return False

    def initialize(self, trainer: Any) -> None:
        """Called before the loop starts, also when it resumes."""

    def on_error(self, trainer: Any, exc: BaseException, tb: Any) -> None:
        """Called when the loop raises, before `finalize`."""

    def finalize(self) -> None:
        """Called when the loop ends, however it ends."""

    def serialize(self, serializer: Any) -> None:
        """Save or load what a resumed run needs."""


def make_extension(
    trigger: Any = None,
    default_name: str | None = None,
    priority: int | None = None,
    finalizer: Callable[[], Any] | None = None,
    initializer: Callable[[Any], Any] | None = None,
    on_error: Callable[..., Any] | None = None,
) -> Callable[[Any], Any]:
    """Return a decorator that gives a function of the trainer an extension's attributes."""

    def decorate(function: Any) -> Any:
        function.trigger = Extension.trigger if trigger is None else trigger
        function.default_name = default_name or function.__name__
        function.priority = Extension.priority if priority is None else priority
        function.finalize, function.initialize = finalizer, initializer
        function.on_error = on_error
        return function

    return decorate
