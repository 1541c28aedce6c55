"""Extensions that look at the state of training."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from staticgraph.core.reporter import report
from staticgraph.core.serializer import serialize_amount, serialize_if_able
from staticgraph.core.variable import as_array
from staticgraph.devices.device import CPU
from staticgraph.support.arrays import working_on
from staticgraph.training.averaging import Averaging
from staticgraph.training.extensions.base import (
    PRIORITY_EDITOR,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from staticgraph.training.intervals import get_trigger

# The shares of a normal distribution below -3, -2, ... 3 deviations.
SIGMA_PERCENTILES = 0.13, 2.28, 15.87, 50, 84.13, 97.72, 99.87


def observe_value(observation_key: str, target_func: Callable[[Any], Any]) -> Any:
    """Return an extension that reports `target_func(trainer)`, by default each epoch."""

    @make_extension((1, "epoch"), "_observe_value", PRIORITY_WRITER)
    def observe(trainer: Any) -> None:
        trainer.observation[observation_key] = target_func(trainer)

    return observe


def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Any:
    """Return an extension that reports an optimizer's learning rate."""
    return observe_value(observation_key, lambda t: t.updater.get_optimizer(optimizer_name).lr)


class MicroAverage(Extension):
    """Reports the sum of one key over the sum of another, whenever `trigger` fires."""

    priority = PRIORITY_EDITOR

    def __init__(
        self, numerator_key: str, denominator_key: str, result_key: str, trigger: Any = (1, "epoch")
    ) -> None:
        self._keys, self._result_key = (numerator_key, denominator_key), result_key
        self._trigger = get_trigger(trigger)
        self._numerator = self._denominator = 0.0

    def __call__(self, trainer: Any) -> None:
        if not all(key in trainer.observation for key in self._keys):
            return
        numerator, denominator = (float(as_array(trainer.observation[key])) for key in self._keys)
        self._numerator += numerator
        self._denominator += denominator
        if self._trigger(trainer):
            ratio = self._numerator / self._denominator if self._denominator else math.nan
            self._numerator = self._denominator = 0.0
            report({self._result_key: ratio})

    def serialize(self, serializer: Any) -> None:
        self._numerator = serialize_amount(serializer, "_numerator", self._numerator)
        self._denominator = serialize_amount(serializer, "_denominator", self._denominator)
        serialize_if_able(self._trigger, serializer, "_trigger")


class FailOnNonNumber(Extension):
    """Raises `RuntimeError` once a parameter holds NaN or infinity."""

    def __call__(self, trainer: Any) -> None:
        for name, optimizer in trainer.updater.get_all_optimizers().items():
            for path, param in optimizer.target.namedparams(False):
                with working_on(param):
                    is_finite = np.isfinite(param.array).all()
                if not is_finite:
                    raise RuntimeError(f"{name}{path} holds NaN or infinity: training has diverged")


class ParameterStatistics(Averaging, Extension):
    """Reports statistics of each parameter and gradient, averaged until `trigger` fires."""

    default_name = "parameter_statistics"  # type: ignore[assignment]
    priority = PRIORITY_WRITER
    reads_gradients = True
    report_key_template = "{prefix}{link_name}{param_name}/{attr_name}/{function_name}"
    default_statistics: Mapping[str, Callable[[Any], Any]] = {
        "mean": np.mean,
        "std": np.std,
        "min": np.min,
        "max": np.max,
        "zeros": lambda x: np.count_nonzero(x == 0),
        "percentile": lambda x: np.percentile(CPU.send(x), SIGMA_PERCENTILES),
    }

    def __init__(
        self,
        links: Any,
        statistics: Any = "default",
        report_params: bool = True,
        report_grads: bool = True,
        prefix: str | None = None,
        trigger: Any = (1, "epoch"),
        skip_nan_params: bool = False,
    ) -> None:
        self._average_over(trigger)
        self._links = links if isinstance(links, list | tuple) else [links]
        chosen = self.default_statistics if statistics == "default" else statistics
        self._statistics = dict(chosen or {})
        self._attrs = ["data"] * report_params + ["grad"] * report_grads
        self._prefix = f"{prefix}/" if prefix else ""
        self._skip_nan_params = skip_nan_params

    def register_statistics(self, name: str, function: Callable[[Any], Any]) -> None:
        """Add a function of a flat array, which returns a number or a vector."""
        self._statistics[name] = function

    def __call__(self, trainer: Any) -> None:
        values: dict[str, Any] = {}
        for link in self._links:
            for path, param in link.namedparams():
                for attr in self._attrs:
                    if (array := getattr(param, attr)) is not None:
                        names = {"link_name": link.name, "param_name": path, "attr_name": attr}
                        with working_on(array):
                            values.update(self._measure(array.ravel(), names))
        if (means := self._observe(trainer, values)) is not None:
            report(means)

    def _measure(self, flat: Any, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        skipped = self._skip_nan_params and np.isnan(flat).any()
        for name, function in self._statistics.items():
            key = self.report_key_template.format(prefix=self._prefix, function_name=name, **names)
            value: Any = math.nan if skipped else function(flat)
            if np.ndim(value):
                yield from ((f"{key}/{i}", item) for i, item in enumerate(value))
            else:
                yield key, value

    def serialize(self, serializer: Any) -> None:
        self._serialize_window(serializer)
