"""Hooks that change gradients before an optimizer uses them."""

from staticgraph.optimizer_hooks.common import GradientClipping, WeightDecay
from staticgraph.optimizer_hooks.per_parameter import (
    GradientHardClipping,
    GradientLARS,
    GradientNoise,
    Lasso,
)

__all__ = [
    "GradientClipping", "GradientHardClipping", "GradientLARS", "GradientNoise", "Lasso",
    "WeightDecay",
]  # fmt: skip
