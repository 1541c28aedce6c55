"""Updaters, each of which defines one iteration of training."""

from staticgraph.training.updater import StandardUpdater

__all__ = ["StandardUpdater"]
