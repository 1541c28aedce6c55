"""Pictures of a run, drawn with matplotlib."""

from __future__ import annotations

import importlib.util
import json
import os
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.core.link import Link
from staticgraph.core.serializer import serialize_if_able
from staticgraph.core.stored_values import serialize_values
from staticgraph.devices.device import CPU
from staticgraph.support.extras import require
from staticgraph.support.files import atomic_write
from staticgraph.training.averaging import Averaging
from staticgraph.training.extensions.base import Extension
from staticgraph.training.extensions.observers import SIGMA_PERCENTILES
from staticgraph.training.intervals import get_trigger


class _Plot(Extension):
    """Without matplotlib it warns and draws nothing, so that training goes on."""

    def __init__(self, filename: str, marker: Any, grid: bool) -> None:
        self._filename, self._marker, self._grid = filename, marker, grid
        try:
            # Not pyplot, which would choose a backend and keep every figure alive.
            self._new_figure = require("matplotlib.figure", "plot").Figure
        except ModuleNotFoundError as error:
            warnings.warn(f"{filename} will not be drawn: {error}", stacklevel=3)
            self._new_figure = None

    @staticmethod
    def available() -> bool:
        return importlib.util.find_spec("matplotlib") is not None

    def _save(self, figure: Any, trainer: Any) -> None:
        with atomic_write(os.path.join(trainer.out, self._filename), sync=False) as draft:
            suffix = os.path.splitext(self._filename)[1]
            figure.savefig(draft, format=suffix[1:] or "png", bbox_inches="tight")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


class PlotReport(Averaging, _Plot):
    """Plots the means of `y_keys` against `x_key`, adding a point whenever `trigger` fires.

    `postprocess(figure, axes, summary)` may change the picture before it is saved.
    """

    def __init__(
        self,
        y_keys: Any,
        x_key: str = "iteration",
        trigger: Any = (1, "epoch"),
        postprocess: Callable[..., Any] | None = None,
        filename: str | None = None,
        marker: Any = "x",
        grid: bool = True,
        *,
        file_name: str = "plot.png",
    ) -> None:
        super().__init__(filename or file_name, marker, grid)
        y_keys = [y_keys] if isinstance(y_keys, str) else list(y_keys)
        self._average_over(trigger, [*y_keys, x_key])
        self._x_key, self._postprocess = x_key, postprocess
        self._data: dict[str, list[Any]] = {key: [] for key in y_keys}

    def __call__(self, trainer: Any) -> None:
        summary, updater = self._summary, trainer.updater
        means = self._observe(trainer, trainer.observation)
        if means is None:
            return
        means.update(epoch=updater.epoch, iteration=updater.iteration)
        means["elapsed_time"] = trainer.elapsed_time
        for key, points in self._data.items():
            if key in means:
                points.append((means[self._x_key], means[key]))
        if self._new_figure is not None and any(self._data.values()):
            self._save(self._draw(summary), trainer)

    def _draw(self, summary: Any) -> Any:
        figure = self._new_figure()
        axes = figure.add_subplot(xlabel=_literal(self._x_key))
        axes.grid(self._grid)
        for key, points in self._data.items():
            if points:
                axes.plot(*np.transpose(points), marker=self._marker, label=_literal(key))
        if self._postprocess is not None:
            self._postprocess(figure, axes, summary)
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)
        return figure

    def serialize(self, serializer: Any) -> None:
        self._data.update(json.loads(serializer(f"_plot_{self._filename}", json.dumps(self._data))))
        self._serialize_window(serializer)


class VariableStatisticsPlot(_Plot):
    """Plots the mean, deviation and percentiles of Variables or links, and of their gradients.

    It keeps an even random sample of at most `max_sample_size` iterations.
    """

    reads_gradients = True

    def __init__(
        self,
        targets: Any,
        max_sample_size: int = 1000,
        report_data: bool = True,
        report_grad: bool = True,
        plot_mean: bool = True,
        plot_std: bool = True,
        percentile_sigmas: Any = (0, *SIGMA_PERCENTILES, 100),
        trigger: Any = (1, "epoch"),
        filename: str | None = None,
        figsize: Any = None,
        marker: Any = None,
        grid: bool = True,
        *,
        file_name: str = "statistics.png",
    ) -> None:
        super().__init__(filename or file_name, marker, grid)
        self._targets = targets if isinstance(targets, list | tuple) else [targets]
        self._attrs = ["data"] * report_data + ["grad"] * report_grad
        self._percents = [] if percentile_sigmas is None else np.ravel(percentile_sigmas).tolist()
        self._plot_mean, self._plot_std, self._figsize = plot_mean, plot_std, figsize
        if not self._attrs or not (plot_mean or plot_std or self._percents):
            raise ValueError("these options leave nothing to plot")
        self._trigger = get_trigger(trigger)
        self._samples: list[tuple[int, Any]] = []
        self._capacity, self._seen = max_sample_size, 0

    def __call__(self, trainer: Any) -> None:
        self._seen += 1
        place = self._seen - 1
        if place >= self._capacity:  # Its own numbers, so that plotting does not change the run.
            place = random.Random(place).randrange(self._seen)
        if place < self._capacity:
            sample = trainer.updater.iteration, [self._measure(attr) for attr in self._attrs]
            self._samples[place : place + 1] = [sample]
        if self._trigger(trainer) and self._new_figure is not None:
            self._save(self._draw(), trainer)

    def serialize(self, serializer: Any) -> None:
        serialize_if_able(self._trigger, serializer, "_trigger")
        state = {
            "iterations": np.array([iteration for iteration, _ in self._samples], np.int64),
            "samples": np.array([sample for _, sample in self._samples], np.float64),
            "seen": self._seen,
        }
        if (stored := serialize_values(serializer["samples"], state)) is not None:
            width = len(self._attrs), 2 + len(self._percents)
            if stored["samples"].shape[1:] == width:  # Other statistics start a new picture.
                columns = stored["iterations"].tolist(), stored["samples"].tolist()
                self._samples, self._seen = list(zip(*columns, strict=True)), stored["seen"]

    def _measure(self, attr: str) -> list[float]:
        variables = [v for t in self._targets for v in (t.params() if isinstance(t, Link) else [t])]
        arrays = [getattr(variable, attr) for variable in variables]
        flat = np.concatenate([CPU.send(a).ravel() for a in arrays if a is not None] or [[np.nan]])
        return [flat.mean(), flat.std(), *np.percentile(flat, self._percents)]

    def _draw(self) -> Any:
        x, samples = zip(*sorted(self._samples), strict=True)
        has_moments = self._plot_mean or self._plot_std
        figure = self._new_figure(figsize=self._figsize)
        rows = has_moments + bool(self._percents)
        grid = figure.subplots(rows, len(self._attrs), sharex=True, squeeze=False)
        for column, attr in enumerate(self._attrs):
            mean, std, *percentiles = np.array(samples)[:, column].T
            top, bottom = grid[0, column], grid[-1, column]
            if self._plot_mean and self._plot_std:
                top.errorbar(x, mean, std, marker=self._marker, label="mean and deviation")
            elif has_moments:
                line, label = (mean, "mean") if self._plot_mean else (std, "deviation")
                top.plot(x, line, marker=self._marker, label=label)
            self._draw_percentiles(bottom, x, percentiles)
            top.set_title(attr)
            bottom.set_xlabel("iteration")
        for axes in grid.flat:
            axes.grid(self._grid)
            axes.legend()
        return figure

    def _draw_percentiles(self, axes: Any, x: Sequence[int], lines: list[Any]) -> None:
        for i in range((len(lines) + 1) // 2):
            label = None if i else "percentiles"
            if i == len(lines) - 1 - i:
                axes.plot(x, lines[i], "C0", marker=self._marker, label=label)
            else:
                axes.fill_between(x, lines[i], lines[-1 - i], color="C0", alpha=0.2, label=label)
