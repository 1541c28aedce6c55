"""Triggers for extensions, and for stopping."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.serializer import Deserializer, optional, serialize_amount, serialize_if_able
from staticgraph.training.averaging import Averaging
from staticgraph.training.intervals import (
    IntervalTrigger,
    ProgressTrigger,
    get_trigger,
    warn_of_lost_state,
)

__all__ = [
    "BestValueTrigger", "EarlyStoppingTrigger", "IntervalTrigger", "ManualScheduleTrigger",
    "MaxValueTrigger", "MinValueTrigger", "OnceTrigger", "TimeTrigger",
]  # fmt: skip


class ManualScheduleTrigger(ProgressTrigger):
    """Fires when one of `points`, in epochs or iterations, has been passed."""

    def __init__(self, points: Any, unit: str) -> None:
        super().__init__(unit)
        self.points = np.ravel(points).tolist()
        self.finished = False

    def __call__(self, trainer: Any) -> bool:
        before, now = self._stretch(trainer.updater)
        self.finished = now >= max(self.points, default=0)
        return any([before < point <= now for point in self.points])

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self.finished = optional(serializer, "finished", self.finished)


class OnceTrigger:
    """Fires the first time, and with `call_on_resume` also the first time after each resume."""

    def __init__(self, call_on_resume: bool = False) -> None:
        self._first = True
        self._first_of_this_run = call_on_resume

    @property
    def finished(self) -> bool:
        return not (self._first or self._first_of_this_run)

    def __call__(self, trainer: Any) -> bool:
        due = not self.finished
        self._first = self._first_of_this_run = False
        return due

    def serialize(self, serializer: Any) -> None:
        try:
            self._first = serializer("_flag_first", self._first)
        except KeyError:
            if isinstance(serializer, Deserializer):
                warn_of_lost_state(self)


class TimeTrigger:
    """Fires every `period` seconds of training."""

    def __init__(self, period: float) -> None:
        self._period = self._next_time = float(period)

    def __call__(self, trainer: Any) -> bool:
        due = self._next_time < trainer.elapsed_time
        if due:
            self._next_time += self._period
        return due

    def serialize(self, serializer: Any) -> None:
        self._next_time = serialize_amount(serializer, "next_time", self._next_time)


class BestValueTrigger(Averaging):
    """Fires at the first window's end, and then whenever `compare(best, mean of key)` is true."""

    def __init__(
        self, key: str, compare: Callable[[float, float], bool], trigger: Any = (1, "epoch")
    ) -> None:
        self._average_over(trigger, [key])
        self._key, self._compare = key, compare
        self._best_value: float | None = None
        self._was_just_loaded = False

    def __call__(self, trainer: Any) -> bool:
        means = self._observe(trainer, trainer.observation)
        # In Chainer's snapshots, a window may end in an iteration whose reports are lost.
        may_lack_key, self._was_just_loaded = self._was_just_loaded, False
        if means is None or (may_lack_key and self._key not in means):
            return False
        if self._key not in means:
            raise KeyError(f"{self._key} was not reported; these were: {list(trainer.observation)}")
        best = self._best_value
        if best is not None and not self._compare(best, means[self._key]):
            return False
        self._best_value = means[self._key]
        return True

    def serialize(self, serializer: Any) -> None:
        self._serialize_window(serializer, "interval_trigger", "summary")
        best = serializer("best_value", self._best_value)
        self._best_value = None if best is None else float(best)
        self._was_just_loaded |= isinstance(serializer, Deserializer)


class MaxValueTrigger(BestValueTrigger):
    """Fires when the mean of `key` is the highest so far."""

    def __init__(self, key: str, trigger: Any = (1, "epoch")) -> None:
        super().__init__(key, operator.lt, trigger)


class MinValueTrigger(BestValueTrigger):
    """Fires when the mean of `key` is the lowest so far."""

    def __init__(self, key: str, trigger: Any = (1, "epoch")) -> None:
        super().__init__(key, operator.gt, trigger)


class EarlyStoppingTrigger(Averaging):
    """Fires once `monitor` has not improved for `patience` checks (3), or at `max_trigger`.

    `mode` is 'min', 'max', or 'auto', which maximises a key with 'accuracy' in it.
    """

    def __init__(
        self,
        check_trigger: Any = (1, "epoch"),
        monitor: str = "main/loss",
        patience: int | None = None,
        mode: str = "auto",
        verbose: bool = False,
        max_trigger: Any = (100, "epoch"),
        *,
        patients: int | None = None,
    ) -> None:
        if patience is not None and patients is not None:
            raise TypeError("patients is the old spelling of patience; give only one")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode must be 'auto', 'min' or 'max', not {mode!r}")
        self._average_over(check_trigger, [monitor])
        self._max_trigger: Any = get_trigger(max_trigger)
        self._sign = 1 if mode == "max" or (mode == "auto" and "accuracy" in monitor) else -1
        self.monitor, self.verbose = monitor, verbose
        self.patience = next(number for number in (patience, patients, 3) if number is not None)
        self.count = 0
        self.best = -self._sign * math.inf

    def __call__(self, trainer: Any) -> bool:
        means = self._observe(trainer, trainer.observation)
        is_last = self._max_trigger(trainer)
        if means is None or (is_last and self.monitor not in means):
            return is_last
        if self.monitor not in means:
            warnings.warn(f"{self.monitor} was not reported, so it cannot stop", stacklevel=2)
            return False
        if self._sign * means[self.monitor] > self._sign * self.best:
            self.best, self.count = means[self.monitor], 0
        else:
            self.count += 1
        if is_last:  # The check still counts, since a later run may go on from here.
            return True
        if self.count >= self.patience and self.verbose:
            print(f"stopping early in epoch {trainer.updater.epoch}: {self.monitor} has stalled")
        return self.count >= self.patience

    def get_training_length(self) -> tuple[float, str]:
        return self._max_trigger.get_training_length()

    def serialize(self, serializer: Any) -> None:
        self._serialize_window(serializer)
        serialize_if_able(self._max_trigger, serializer, "_max_trigger")
        self.count = optional(serializer, "count", self.count)
        self.best = optional(serializer, "best", self.best)
