"""The triggers that count epochs or iterations, and the pairs that stand for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph.core.debugging import warn
from staticgraph.core.serializer import Deserializer, optional

_UNKNOWN = -1


class ProgressTrigger:
    """A trigger that looks at how far training has come since it was last asked."""

    def __init__(self, unit: str) -> None:
        if unit not in ("epoch", "iteration"):
            raise ValueError(f"a trigger's unit is 'epoch' or 'iteration', not {unit!r}")
        self.unit = unit
        self._previous_iteration = 0
        # A trigger that counts iterations spares itself the cost of following the epochs.
        self._previous_epoch_detail = 0.0 if unit == "epoch" else _UNKNOWN

    def _stretch(self, updater: Any) -> tuple[float, float]:
        """Return the progress at the last look and now, in this trigger's unit."""
        iteration, epoch = self._previous_iteration, self._previous_epoch_detail
        self._previous_iteration = now = updater.iteration
        if self.unit == "iteration":
            return now - 1 if iteration == _UNKNOWN else iteration, now
        self._previous_epoch_detail = now = updater.epoch_detail
        return (updater.previous_epoch_detail or 0.0) if epoch == _UNKNOWN else epoch, now

    def serialize(self, serializer: Any) -> None:
        if isinstance(serializer, Deserializer):  # The snapshot may be older than this trigger.
            self._previous_iteration = self._previous_epoch_detail = _UNKNOWN
        iteration, epoch = self._previous_iteration, float(self._previous_epoch_detail)
        self._previous_iteration = optional(serializer, "previous_iteration", iteration)
        self._previous_epoch_detail = optional(serializer, "previous_epoch_detail", epoch)
        if isinstance(serializer, Deserializer) and self._previous_iteration == _UNKNOWN:
            warn_of_lost_state(self)


def warn_of_lost_state(trigger: Any) -> None:
    warn(f"the snapshot lacks the state of a {type(trigger).__name__}, which may fire again")


class IntervalTrigger(ProgressTrigger):
    """Fires each time that a multiple of `period` epochs or iterations has been passed."""

    def __init__(self, period: float, unit: str) -> None:
        super().__init__(unit)
        if not period > 0:
            raise ValueError(f"a trigger's period must be positive, not {period!r}")
        self.period = period

    def __call__(self, trainer: Any) -> bool:
        before, now = self._stretch(trainer.updater)
        return before // self.period != now // self.period

    def get_training_length(self) -> tuple[float, str]:
        return self.period, self.unit


def _never(trainer: Any) -> bool:
    return False


def get_trigger(trigger: Any) -> Callable[[Any], bool]:
    """Return a callable as it is, `(period, unit)` as an interval, and None as never."""
    if trigger is None or callable(trigger):
        return _never if trigger is None else trigger
    if not isinstance(trigger, tuple | list) or len(trigger) != 2:
        raise TypeError(f"a trigger is a callable or a pair such as (1, 'epoch'), not {trigger!r}")
    return IntervalTrigger(*trigger)
