"""The training loop: `Trainer` with its extensions, or a `Session` driven by hand."""

from staticgraph.training import extension, extensions, trigger, triggers, updater, updaters
from staticgraph.training.extension import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from staticgraph.training.session import Session, TrainingConfig, TrainingListener
from staticgraph.training.trainer import Trainer
from staticgraph.training.trigger import IntervalTrigger, get_trigger
from staticgraph.training.updater import StandardUpdater, Updater
from staticgraph.training.updaters import ParallelUpdater

__all__ = [
    "PRIORITY_EDITOR", "PRIORITY_READER", "PRIORITY_WRITER", "Extension", "IntervalTrigger",
    "ParallelUpdater", "Session", "StandardUpdater", "Trainer", "TrainingConfig",
    "TrainingListener", "Updater", "get_trigger", "make_extension",
]  # fmt: skip
