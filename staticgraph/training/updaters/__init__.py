"""Updaters, each of which defines one iteration of training."""

from staticgraph.training.updaters.parallel import MultiprocessParallelUpdater, ParallelUpdater
from staticgraph.training.updaters.standard import StandardUpdater

__all__ = ["MultiprocessParallelUpdater", "ParallelUpdater", "StandardUpdater"]
