"""Rolls the steps of a long Python loop back up into a scan, before the other passes meet them."""

from staticgraph.compiler.passes.rolling.rebuilding import roll_loops

__all__ = ["roll_loops"]
