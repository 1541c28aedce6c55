"""How far training has come."""

from __future__ import annotations

import shutil
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

from staticgraph.training.extensions.base import Extension

_TEXT_WIDTH = 66


class ProgressBar(Extension):
    """Shows progress every `update_interval` iterations, towards the trainer's stop trigger.

    A terminal or a notebook gets a bar. A pipe gets a plain line for each tenth of the way.
    """

    def __init__(
        self,
        training_length: tuple[float, str] | None = None,
        update_interval: int = 100,
        bar_length: int = 50,
        out: TextIO | None = None,
    ) -> None:
        self._training_length, self._update_interval = training_length, update_interval
        self._bar_length, self._out = bar_length, out
        self._bar: Any = None
        self._start: tuple[int, float] | None = None
        self._tenths = 0

    def initialize(self, trainer: Any) -> None:
        if self._training_length is None and hasattr(trainer.stop_trigger, "get_training_length"):
            self._training_length = trainer.stop_trigger.get_training_length()
        self._start = trainer.updater.iteration, time.perf_counter()
        out = self._out or sys.stdout
        if out.isatty() or type(out).__module__.startswith("ipykernel"):
            room = shutil.get_terminal_size().columns - _TEXT_WIDTH
            bar = f"{{percentage:3.0f}}%|{{bar:{max(10, min(self._bar_length, room))}}}| "
            layout = bar + "{desc} [{elapsed}<{remaining}]" if self._training_length else "{desc}"
            done = self._fraction(trainer.updater)
            self._bar = tqdm(
                file=out, total=1, initial=done, miniters=0, bar_format=layout, leave=False
            )

    def __call__(self, trainer: Any) -> None:
        updater = trainer.updater
        if updater.iteration % self._update_interval:
            return
        if self._start is None:  # Another extension calls this one.
            self.initialize(trainer)
        iteration, then = self._start or (0, 0)
        speed = (updater.iteration - iteration) / (time.perf_counter() - then)
        text = f"iteration {updater.iteration}, epoch {updater.epoch_detail:.2f}, {speed:.1f}/s"
        done = self._fraction(updater)
        if self._bar is not None:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(done - self._bar.n)
        elif not self._training_length or int(done * 10) > self._tenths:
            self._tenths = int(done * 10)
            share = f"{done:4.0%} " if self._training_length else ""
            print(share + text, file=self._out or sys.stdout, flush=True)

    def _fraction(self, updater: Any) -> float:
        if not self._training_length:
            return 0.0
        length, unit = self._training_length
        return min((updater.iteration if unit == "iteration" else updater.epoch_detail) / length, 1)

    def finalize(self) -> None:
        if self._bar is not None:
            self._bar.close()
