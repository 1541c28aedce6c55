"""Updaters, each of which defines one iteration of training."""

from staticgraph.training.updater import StandardUpdater
from staticgraph.training.updaters.parallel import MultiprocessParallelUpdater, ParallelUpdater

__all__ = ["MultiprocessParallelUpdater", "ParallelUpdater", "StandardUpdater"]
