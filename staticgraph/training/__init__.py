"""The training loop: `Trainer` with its extensions, or a `Session` driven by hand."""

from staticgraph.support.submodules import submodule_getter
from staticgraph.training import extensions, triggers, updaters
from staticgraph.training.extensions.base import (
    PRIORITY_EDITOR,
    PRIORITY_READER,
    PRIORITY_WRITER,
    Extension,
    make_extension,
)
from staticgraph.training.intervals import IntervalTrigger, get_trigger
from staticgraph.training.session import Session, TrainingConfig, TrainingListener
from staticgraph.training.trainer import Trainer
from staticgraph.training.updaters import ParallelUpdater
from staticgraph.training.updaters.standard import StandardUpdater, Updater

__all__ = [
    "PRIORITY_EDITOR", "PRIORITY_READER", "PRIORITY_WRITER", "Extension", "IntervalTrigger",
    "ParallelUpdater", "Session", "StandardUpdater", "Trainer", "TrainingConfig",
    "TrainingListener", "Updater", "get_trigger", "make_extension",
]  # fmt: skip

__getattr__ = submodule_getter(__name__)
