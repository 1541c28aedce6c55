"""Hooks that change gradients before an optimizer uses them."""

from staticgraph.optimizer_hooks.common import GradientClipping, WeightDecay

__all__ = ["GradientClipping", "WeightDecay"]
