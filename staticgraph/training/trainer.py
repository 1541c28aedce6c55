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

from staticgraph.core.changes import Changes, Holder
from staticgraph.core.link import Link
from staticgraph.core.reporter import Reporter
from staticgraph.core.serializer import Deserializer, optional, serialize_if_able
from staticgraph.core.stored_values import serialize_values
from staticgraph.core.summary import DictSummary, is_scalar
from staticgraph.core.variable import as_array
from staticgraph.serializers.random_state import serialize_global_state
from staticgraph.support.files import PathLike
from staticgraph.training import own_steps
from staticgraph.training.extensions.base import Extension
from staticgraph.training.interrupts import DeferredInterrupt
from staticgraph.training.intervals import get_trigger
from staticgraph.training.model_state import LinkAttributes, serialize_gradients
from staticgraph.training.steps import observe_links
from staticgraph.training.updaters.standard import update_of


@dataclass(slots=True)
class _Entry:
    name: str
    extension: Any
    trigger: Callable[[Any], bool]
    priority: int
    call_before_training: bool

    def shared_trigger(self) -> Callable[[Any], bool]:
        """An extension that involves several ranks may have them agree on when it is due."""
        is_shared = hasattr(type(self.extension), "on_all_ranks")
        return self.extension.on_all_ranks(self.trigger) if is_shared else self.trigger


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
        self._has_stopped = False
        self.was_interrupted = False
        """Whether Ctrl-C has ended a call of `run`."""
        self._can_go_on = True
        self._calling: _Entry | None = None
        self._awaited: list[tuple[str, bool]] | None = None
        """The extensions that a resumed iteration owes a turn, and whether they are due anyway."""
        self._links, self._batch_sizes = LinkAttributes(), Changes()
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
        entry = _Entry(name, extension, get_trigger(trigger), priority, call_before_training)
        with contextlib.suppress(AttributeError):  # A bound method takes no attributes.
            extension.name = name
        self._extensions[name] = entry

    def get_extension(self, name: str) -> Any:
        if name not in self._extensions:
            raise ValueError(f"no extension is named {name!r}; there are {list(self._extensions)}")
        return self._extensions[name].extension

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train. After Ctrl-C, and only then, it can be called again to go on.

        Ctrl-C lets the iteration finish, so that nothing is lost. A second one stops it at once.
        """
        if not self._can_go_on:
            raise RuntimeError("a Trainer runs only once; make another to go on")
        self._can_go_on = False
        if self.was_interrupted:
            self._snapshot_elapsed_time, self._end_at = self.elapsed_time, None
        os.makedirs(self.out, exist_ok=True)
        entries = self._in_order()
        self._start_at = time.perf_counter()
        # Each of these runs, last registered first, even if an earlier one raises.
        with contextlib.ExitStack() as ending:
            ending.callback(lambda: setattr(self, "_end_at", time.perf_counter()))
            ending.callback(own_steps.report)
            ending.callback(self.updater.finalize)
            for finalize in reversed(_methods(entries, "finalize")):
                ending.callback(finalize)
            # Loading comes first, so that every extension starts from the restored state.
            if not self.was_interrupted:
                self._begin(entries)
            for initialize in _methods(entries, "initialize"):
                initialize(self)
            try:
                with DeferredInterrupt() as interrupt:
                    self._loop(entries, interrupt)
            except KeyboardInterrupt:
                self.was_interrupted, self._can_go_on = True, not self._has_stopped
                if self._calling is not None:
                    name, self._calling = self._calling.name, None
                    self._awaited = [(name, True), *_after(name, entries)]
                raise
            except Exception as error:
                if show_loop_exception_msg:
                    print(
                        f"Training failed at iteration {self.updater.iteration}.", file=sys.stderr
                    )
                self._notify_of(error, entries)
                raise

    def _begin(self, entries: list[_Entry]) -> None:
        for optimizer in self.updater.get_all_optimizers().values():
            if hasattr(optimizer, "note_settings"):
                optimizer.note_settings()
        self._note_attributes()
        for load in _methods(entries, "autoload_snapshot"):
            load(self)

    def _in_order(self) -> list[_Entry]:
        return sorted(self._extensions.values(), key=lambda entry: -entry.priority)

    def _loop(self, entries: list[_Entry], interrupt: DeferredInterrupt) -> None:
        reporter, update = self.reporter, update_of(self.updater)
        calls = [(entry.shared_trigger(), entry) for entry in entries]
        if self._awaited is None:
            first = entries if self.is_before_training else []
            self._awaited = [(entry.name, True) for entry in first if entry.call_before_training]
        with reporter.scope(self.observation):
            while self._awaited:
                name, is_due = self._awaited.pop(0)
                if (owed := self._extensions.get(name)) and (is_due or owed.shared_trigger()(self)):
                    owed.extension(self)
            while not self.stop_trigger(self):
                self.observation = reporter.observation = {}
                update()
                for trigger, entry in calls:
                    if trigger(self):
                        self._calling = entry
                        entry.extension(self)
                self._calling = None
                if interrupt.is_pending:
                    return
        self._has_stopped = True

    def _notify_of(self, error: Exception, entries: list[_Entry]) -> None:
        for on_error in _methods(entries, "on_error"):
            try:
                on_error(self, error, error.__traceback__)
            except Exception:
                traceback.print_exc()  # It must not hide the error that ended training.

    def serialize(self, serializer: Any) -> None:
        """Save or load all that a run needs to go on as if it had not been interrupted."""
        if isinstance(serializer, Deserializer):
            self._note_attributes()
            for narrow in _methods(self._in_order(), "for_this_rank"):
                serializer = narrow(serializer)
        self.updater.serialize(serializer["updater"])
        serialize_if_able(self.stop_trigger, serializer, "stop_trigger")
        for name, entry in self._extensions.items():
            serialize_if_able(entry.extension, serializer["extensions"], name)
            serialize_if_able(entry.trigger, serializer["extension_triggers"], name)
        elapsed = self._snapshot_elapsed_time if self._start_at is None else self.elapsed_time
        self._snapshot_elapsed_time += serializer("_snapshot_elapsed_time", elapsed) - elapsed
        self._serialize_attributes(serializer)
        self._serialize_iteration(serializer)
        # Last, because sizing a parameter from the file draws numbers.
        serialize_global_state(serializer["random"])

    def _models(self) -> dict[str, Link]:
        """Return the models that are trained, the updater's copies, and the evaluated ones."""
        found = {name: each.target for name, each in self.updater.get_all_optimizers().items()}
        owners = {name: entry.extension for name, entry in self._extensions.items()}
        for owner, each in {"updater": self.updater, **owners}.items():
            if hasattr(type(each), "get_all_targets"):
                found |= {f"{owner}:{name}": x for name, x in each.get_all_targets().items()}
        return {name: model for name, model in found.items() if isinstance(model, Link)}

    def _iterators(self) -> dict[str, Holder]:
        has_them = hasattr(type(self.updater), "get_all_iterators")
        return {
            name: Holder(each, {"batch_size": each.batch_size})
            for name, each in (self.updater.get_all_iterators() if has_them else {}).items()
            if isinstance(getattr(each, "batch_size", None), int)
        }

    def _note_attributes(self) -> None:
        self._links.note(self._models())
        self._batch_sizes.note(self._iterators())

    def _serialize_attributes(self, serializer: Any) -> None:
        self._batch_sizes.serialize(serializer["iterators"], self._iterators())
        sizes = json.dumps([each.values["batch_size"] for each in self._iterators().values()])
        # A recurrent state has a row for each example of a batch.
        fits = optional(serializer["iterators"], "batch_sizes", sizes) == sizes
        self._links.serialize(serializer["links"], self._models(), loads_arrays=fits)

    def _serialize_iteration(self, serializer: Any) -> None:
        """The stop trigger, and any later extension, have yet to see a snapshot's iteration."""
        entries, awaited = self._in_order(), self._awaited
        if self._calling is not None:
            awaited = _after(self._calling.name, entries)
        later = [
            self._extensions[name].extension
            for name, _ in awaited or ()
            if name in self._extensions
        ]
        reported = {} if self._has_stopped else self.observation
        numbers = {key: value for key, value in reported.items() if _is_number(value)}
        (summary := DictSummary()).add(numbers)
        means = json.dumps(summary.float_means())
        stored_means = optional(serializer["observation"], "scalars", means)
        exact = serialize_values(
            serializer["observation"]["values"], reported if later else numbers
        )
        needs_gradients = any(getattr(each, "reads_gradients", False) for each in later)
        serialize_gradients(serializer["gradients"], self._models(), needs_gradients)
        turns = serialize_values(serializer["iteration"], {"awaited": awaited})
        if isinstance(serializer, Deserializer) and self._calling is None:
            self.observation = json.loads(stored_means) if exact is None else exact
            self._awaited = None if turns is None else turns["awaited"]
            if turns is None and self.observation:  # Release 0.1 did not say.
                writers = [x.name for x in entries if getattr(x.extension, "saves_trainer", False)]
                self._awaited = _after(writers[0], entries) if writers else None


def _after(name: str, entries: list[_Entry]) -> list[tuple[str, bool]]:
    names = [entry.name for entry in entries]
    return [(later, False) for later in names[names.index(name) + 1 :]]


def _is_number(value: Any) -> bool:
    """Tell whether a report is a scalar, or one with its weight."""
    parts = value if isinstance(value, tuple) and len(value) == 2 else [value]
    return all(is_scalar(as_array(part)) for part in parts)


def _methods(entries: list[_Entry], name: str) -> list[Callable[..., Any]]:
    return [method for entry in entries if (method := getattr(entry.extension, name, None))]
