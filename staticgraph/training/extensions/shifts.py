"""Schedules for a hyperparameter. Each call is one step of the schedule; none recompiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph.core.serializer import Deserializer, optional
from staticgraph.training.extensions.base import Extension


class _Shift(Extension):
    """Sets `attr` of `optimizer` (the main one by default), starting from `init` or its value."""

    def __init__(self, attr: str, init: float | None, optimizer: Any) -> None:
        self._attr, self._optimizer = attr, optimizer
        self._init: Any = init
        self._t = 0
        self._last_value: float | None = None
        self._started = False

    def _value(self) -> float | None:
        """Return the value after `self._t` calls, or None to leave it alone."""
        raise NotImplementedError

    def _first_value(self) -> float | None:
        return self._value() if self._t else self._init

    def initialize(self, trainer: Any) -> None:
        if self._optimizer is None:
            self._optimizer = trainer.updater.get_optimizer("main")
        if not hasattr(self._optimizer, self._attr):
            raise AttributeError(f"{type(self._optimizer).__name__} has no {self._attr} to shift")
        if self._init is None:
            self._init = getattr(self._optimizer, self._attr)
        self._set(self._first_value() if self._last_value is None else self._last_value)
        self._started = True

    def __call__(self, trainer: Any) -> None:
        if not self._started:
            self.initialize(trainer)
        self._t += 1
        self._set(self._value())

    def _set(self, value: float | None) -> None:
        if value is not None:
            setattr(self._optimizer, self._attr, value)

    def serialize(self, serializer: Any) -> None:
        self._t = serializer("_t", self._t)
        if isinstance(serializer, Deserializer):
            value = optional(serializer, "_last_value", None)
            self._last_value = None if value is None else value.item()
            if self._started:
                self._set(self._last_value)
        else:
            # The optimizer's own value, so that two shifts of one attribute agree on a resume.
            value = getattr(self._optimizer, self._attr) if self._started else self._last_value
            optional(serializer, "_last_value", value)


def _stopped_at(target: float | None, value: float, growing: bool) -> float:
    if target is None:
        return value
    return target if (abs(value) > abs(target)) == growing else value


class StepShift(_Shift):
    """`init * gamma ** (t // step)`, as far as `target`."""

    def __init__(
        self,
        attr: str,
        gamma: float,
        step: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma, self._step, self._target = gamma, step, target

    def _value(self) -> float:
        try:
            value = self._init * self._gamma ** (self._t // self._step)
        except OverflowError:
            value = self._init * float("inf")
        return _stopped_at(self._target, value, self._gamma > 1)


class ExponentialShift(StepShift):
    """`init * rate ** t`, as far as `target`."""

    def __init__(
        self,
        attr: str,
        rate: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        if rate < 0:
            raise ValueError(f"rate must not be negative, and is {rate}")
        super().__init__(attr, rate, 1, init, target, optimizer)


class InverseShift(_Shift):
    """`init * (1 + gamma * t) ** -power`, as far as `target`."""

    def __init__(
        self,
        attr: str,
        gamma: float,
        power: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        if gamma < 0:
            raise ValueError(f"gamma must not be negative, and is {gamma}")
        super().__init__(attr, init, optimizer)
        self._gamma, self._power, self._target = gamma, power, target

    def _value(self) -> float:
        value = self._init * (1 + self._gamma * self._t) ** -self._power
        return _stopped_at(self._target, value, self._power < 0)


class PolynomialShift(_Shift):
    """`init * (1 - t / max_count) ** rate`, as far as `target`."""

    def __init__(
        self,
        attr: str,
        rate: float,
        max_count: int,
        init: float | None = None,
        target: float | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._rate, self._max_count, self._target = rate, max_count, target

    def _value(self) -> float:
        value = self._init * max(1 - self._t / self._max_count, 0) ** self._rate
        return _stopped_at(self._target, value, self._rate < 0)


class LinearShift(_Shift):
    """A straight line through `value_range` over the calls in `time_range`, and level outside."""

    def __init__(
        self,
        attr: str,
        value_range: tuple[float, float],
        time_range: tuple[float, float],
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, value_range[0], optimizer)
        self._final, self._time_range = value_range[1], time_range

    def _value(self) -> float:
        start, end = self._time_range
        if self._t <= start or self._t >= end:
            return self._init if self._t <= start else self._final
        return self._init + (self._t - start) / (end - start) * (self._final - self._init)


class WarmupShift(LinearShift):
    """Rises from `warmup_start` to `init` in `warmup_iter` calls, and then leaves it alone."""

    def __init__(
        self, attr: str, warmup_start: float, warmup_iter: int, init: float, optimizer: Any = None
    ) -> None:
        super().__init__(attr, (warmup_start, init), (0, warmup_iter), optimizer)

    def _first_value(self) -> float:
        return super()._value()

    def _value(self) -> float | None:
        return super()._value() if self._t <= self._time_range[1] else None


class MultistepShift(_Shift):
    """Multiplies by `gamma` at each of the calls that `step_value` lists."""

    def __init__(
        self,
        attr: str,
        gamma: float,
        step_value: Sequence[int],
        init: float | None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma, self._step_value = gamma, step_value

    def _steps_passed(self) -> int:
        return sum(step <= self._t for step in self._step_value)

    def _value(self) -> float:
        return self._init * self._gamma ** self._steps_passed()

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        optional(serializer, "_current_step", self._steps_passed())  # Chainer reads it.
