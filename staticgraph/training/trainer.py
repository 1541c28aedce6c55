"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from staticgraph.core.reporter import Reporter
from staticgraph.core.serializer import optional, serialize_if_able
from staticgraph.core.summary import DictSummary
from staticgraph.serializers.random_state import serialize_global_state
from staticgraph.support.files import PathLike
from staticgraph.training.extensions.base import Extension
from staticgraph.training.intervals import get_trigger
from staticgraph.training.steps import observe_links


@dataclass(slots=True)
class _Entry:
    extension: Any
    trigger: Callable[[Any], bool]
    priority: int
    call_before_training: bool


class Trainer:
    """Runs `updater` until `stop_trigger` fires, and after each update the extensions that are due.

    What was reported in the current iteration is in `observation`. Files go to the folder `out`.
    """

    def __init__(
        self,
        updater: Any,
        stop_trigger: Any = None,
        out: PathLike = "result",
        extensions: Iterable[Any] | None = None,
    ) -> None:
        self.updater = updater
        self.stop_trigger = get_trigger(stop_trigger)
        self.out = out
        self.observation: dict[str, Any] = {}
        self.reporter = Reporter()
        for name, optimizer in updater.get_all_optimizers().items():
            observe_links(self.reporter, name, optimizer.target)
        self._extensions: dict[str, _Entry] = {}
        self._snapshot_elapsed_time = 0.0
        self._start_at: float | None = None
        self._end_at: float | None = None
        updater.connect_trainer(self)
        for extension in extensions or ():
            self.extend(extension)

    @property
    def is_before_training(self) -> bool:
        return self.updater.iteration == 0

    @property
    def elapsed_time(self) -> float:
        """Seconds of training, with those before the snapshot that it resumed from."""
        if self._start_at is None:
            raise RuntimeError("elapsed_time does not exist until run() has started")
        return (self._end_at or time.perf_counter()) - self._start_at + self._snapshot_elapsed_time

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: Any = None,
        priority: int | None = None,
        *,
        call_before_training: bool = False,
    ) -> None:
        """Register an extension. What is left as None comes from the extension's attributes."""
        if not callable(extension):
            raise TypeError(f"an extension must be callable, and {extension!r} is not")
        names = (getattr(extension, key, None) for key in ("name", "default_name", "__name__"))
        name = name or next(filter(None, names), type(extension).__name__)
        if name == "training":
            raise ValueError("the name 'training' is reserved; give this extension another")
        candidates = itertools.chain([name], (f"{name}_{i}" for i in itertools.count(1)))
        name = next(free for free in candidates if free not in self._extensions)
        if trigger is None:
            trigger = getattr(extension, "trigger", Extension.trigger)
        if priority is None:
            priority = getattr(extension, "priority", Extension.priority)
        entry = _Entry(extension, get_trigger(trigger), priority, call_before_training)
        with contextlib.suppress(AttributeError):  # A bound method takes no attributes.
            extension.name = name
        self._extensions[name] = entry

    def get_extension(self, name: str) -> Any:
        if name not in self._extensions:
            raise ValueError(f"no extension is named {name!r}; there are {list(self._extensions)}")
        return self._extensions[name].extension

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train. It can be called once."""
        if self._start_at is not None:
            raise RuntimeError("a Trainer runs only once; make another to go on")
        os.makedirs(self.out, exist_ok=True)
        entries = sorted(self._extensions.values(), key=lambda entry: -entry.priority)
        self._start_at = time.perf_counter()
        # Each of these runs, last registered first, even if an earlier one raises.
        with contextlib.ExitStack() as ending:
            ending.callback(lambda: setattr(self, "_end_at", time.perf_counter()))
            ending.callback(self.updater.finalize)
            for finalize in reversed(_methods(entries, "finalize")):
                ending.callback(finalize)
            # Loading comes first, so that every extension starts from the restored state.
            for start in _methods(entries, "autoload_snapshot") + _methods(entries, "initialize"):
                start(self)
            try:
                self._loop(entries)
            except Exception as error:
                if show_loop_exception_msg:
                    print(
                        f"Training failed at iteration {self.updater.iteration}.", file=sys.stderr
                    )
                self._notify_of(error, entries)
                raise

    def _loop(self, entries: list[_Entry]) -> None:
        reporter, update = self.reporter, self.updater.update
        calls = [(entry.trigger, entry.extension) for entry in entries]
        with reporter.scope(self.observation):
            for entry in entries if self.is_before_training else ():
                if entry.call_before_training:
                    entry.extension(self)
            while not self.stop_trigger(self):
                self.observation = reporter.observation = {}
                update()
                for is_due, extension in calls:
                    if is_due(self):
                        extension(self)

    def _notify_of(self, error: Exception, entries: list[_Entry]) -> None:
        for on_error in _methods(entries, "on_error"):
            try:
                on_error(self, error, error.__traceback__)
            except Exception:
                traceback.print_exc()  # It must not hide the error that ended training.

    def serialize(self, serializer: Any) -> None:
        """Save or load all that a run needs to go on as if it had not been interrupted."""
        self.updater.serialize(serializer["updater"])
        serialize_if_able(self.stop_trigger, serializer, "stop_trigger")
        for name, entry in self._extensions.items():
            serialize_if_able(entry.extension, serializer["extensions"], name)
            serialize_if_able(entry.trigger, serializer["extension_triggers"], name)
        elapsed = self._snapshot_elapsed_time if self._start_at is None else self.elapsed_time
        self._snapshot_elapsed_time += serializer("_snapshot_elapsed_time", elapsed) - elapsed
        # The stop trigger has not yet seen the iteration in which a snapshot is taken.
        (scalars := DictSummary()).add(self.observation)
        text = json.dumps(scalars.float_means())
        if (stored := optional(serializer["observation"], "scalars", text)) != text:
            self.observation = json.loads(stored)
        # Last, because sizing a parameter from the file draws numbers.
        serialize_global_state(serializer["random"])


def _methods(entries: list[_Entry], name: str) -> list[Callable[..., Any]]:
    return [method for entry in entries if (method := getattr(entry.extension, name, None))]
