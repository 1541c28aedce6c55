"""Hooks that change gradients before an optimizer uses them."""

from staticgraph.optimizer_hooks.global_norm import GradientClipping
from staticgraph.optimizer_hooks.per_parameter import (
    GradientHardClipping,
    GradientLARS,
    GradientNoise,
    Lasso,
    WeightDecay,
)

__all__ = [
    "GradientClipping", "GradientHardClipping", "GradientLARS", "GradientNoise", "Lasso",
    "WeightDecay",
]  # fmt: skip
