"""Schedules for a hyperparameter. Each call is one step of the schedule; none recompiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from staticgraph.core.serializer import Deserializer, optional
from staticgraph.core.stored_values import serialize_values
from staticgraph.training.extensions.base import Extension


class _Shift(Extension):
    """Sets `attr` of `optimizer` (the main one by default), starting from `init` or its value."""

    attr: str
    init: Any
    optimizer: Any
    _t = 0
    _last_value: float | None = None
    _started = False
    _found_init: Any = None  # The optimizer's value, if it stood in for `init`.

    def _value(self) -> float | None:
        """Return the value after `self._t` calls, or None to leave it alone."""
        raise NotImplementedError

    def _first_value(self) -> float | None:
        return self._value() if self._t else self.init

    def initialize(self, trainer: Any) -> None:
        if self._started and getattr(trainer, "was_interrupted", False):
            return
        if self.optimizer is None:
            self.optimizer = trainer.updater.get_optimizer("main")
        if not hasattr(self.optimizer, self.attr):
            raise AttributeError(f"{type(self.optimizer).__name__} has no {self.attr} to shift")
        value = self._last_value
        if self.init is None:
            self.init = present = getattr(self.optimizer, self.attr)
            if self._found_init is not None and present in (value, self._found_init):
                self.init = self._found_init
            elif self._found_init is not None:  # The script has changed it on purpose.
                value = None
            self._found_init = self.init
        self._set(self._first_value() if value is None else value)
        self._started = True

    def __call__(self, trainer: Any) -> None:
        if not self._started:
            self.initialize(trainer)
        self._t += 1
        self._set(self._value())

    def _set(self, value: float | None) -> None:
        if value is not None:
            setattr(self.optimizer, self.attr, value)

    def serialize(self, serializer: Any) -> None:
        self._t = serializer("_t", self._t)
        # The optimizer's own value, so that two shifts of one attribute agree on a resume.
        value = getattr(self.optimizer, self.attr) if self._started else self._last_value
        exact = (
            serialize_values(serializer["exact"], {"init": self._found_init, "last": value}) or {}
        )
        if isinstance(serializer, Deserializer):
            value = optional(serializer, "_last_value", None)
            self._last_value = exact.get("last", None if value is None else value.item())
            self._found_init = exact.get("init", self._found_init)
            if self._started:
                self._set(self._last_value)
        else:
            optional(serializer, "_last_value", value)


def _stopped_at(target: float | None, value: float, growing: bool) -> float:
    if target is None:
        return value
    return target if (abs(value) > abs(target)) == growing else value


@dataclass(eq=False)
class StepShift(_Shift):
    """`init * gamma ** (t // step)`, as far as `target`."""

    attr: str
    gamma: float
    step: int
    init: Any = None
    target: float | None = None
    optimizer: Any = None

    def _value(self) -> float:
        try:
            value = self.init * self.gamma ** (self._t // self.step)
        except OverflowError:
            value = self.init * float("inf")
        return _stopped_at(self.target, value, self.gamma > 1)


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


@dataclass(eq=False)
class InverseShift(_Shift):
    """`init * (1 + gamma * t) ** -power`, as far as `target`."""

    attr: str
    gamma: float
    power: float
    init: Any = None
    target: float | None = None
    optimizer: Any = None

    def __post_init__(self) -> None:
        if self.gamma < 0:
            raise ValueError(f"gamma must not be negative, and is {self.gamma}")

    def _value(self) -> float:
        value = self.init * (1 + self.gamma * self._t) ** -self.power
        return _stopped_at(self.target, value, self.power < 0)


@dataclass(eq=False)
class PolynomialShift(_Shift):
    """`init * (1 - t / max_count) ** rate`, as far as `target`."""

    attr: str
    rate: float
    max_count: int
    init: Any = None
    target: float | None = None
    optimizer: Any = None

    def _value(self) -> float:
        value = self.init * max(1 - self._t / self.max_count, 0) ** self.rate
        return _stopped_at(self.target, value, self.rate < 0)


@dataclass(eq=False)
class LinearShift(_Shift):
    """A straight line through `value_range` over the calls in `time_range`, and level outside."""

    attr: str
    value_range: tuple[float, float]
    time_range: tuple[float, float]
    optimizer: Any = None

    def __post_init__(self) -> None:
        self.init, self._final = self.value_range

    def _value(self) -> float:
        start, end = self.time_range
        if self._t <= start or self._t >= end:
            return self.init if self._t <= start else self._final
        return self.init + (self._t - start) / (end - start) * (self._final - self.init)


class WarmupShift(LinearShift):
    """Rises from `warmup_start` to `init` in `warmup_iter` calls, and then leaves it alone."""

    def __init__(
        self, attr: str, warmup_start: float, warmup_iter: int, init: float, optimizer: Any = None
    ) -> None:
        super().__init__(attr, (warmup_start, init), (0, warmup_iter), optimizer)

    def _first_value(self) -> float:
        return super()._value()

    def _value(self) -> float | None:
        return super()._value() if self._t <= self.time_range[1] else None


@dataclass(eq=False)
class CosineShift(_Shift):
    """Rises to `init` in a straight line over `warmup` calls, then falls along half a cosine.

    It reaches `target` after `max_count` calls in all, and stays there. The first step of the
    warm-up is taken at `init / warmup`, so that none is wasted.
    """

    attr: str
    max_count: int
    warmup: int = 0
    init: Any = None
    target: float = 0.0
    optimizer: Any = None

    def __post_init__(self) -> None:
        if not 0 <= self.warmup < self.max_count:
            raise ValueError(
                f"warmup must be from 0 to below max_count, {self.max_count}, and is {self.warmup}"
            )

    def _first_value(self) -> float:
        return self._value()

    def _value(self) -> float:
        if self._t < self.warmup:
            return self.init * (self._t + 1) / self.warmup
        progress = min((self._t - self.warmup) / (self.max_count - self.warmup), 1)
        return self.target + (self.init - self.target) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(eq=False)
class MultistepShift(_Shift):
    """Multiplies by `gamma` at each of the calls that `step_value` lists."""

    attr: str
    gamma: float
    step_value: Sequence[int]
    init: Any
    optimizer: Any = None

    def _steps_passed(self) -> int:
        return sum(step <= self._t for step in self.step_value)

    def _value(self) -> float:
        return self.init * self.gamma ** self._steps_passed()

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        optional(serializer, "_current_step", self._steps_passed())  # Chainer reads it.
