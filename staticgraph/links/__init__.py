"""Layers that own parameters. Each module's `__all__` is published here."""

from staticgraph.links.dense import *

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))
