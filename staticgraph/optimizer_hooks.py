"""Hooks that change gradients before an optimizer uses them."""

from staticgraph.optimizers.hooks import (
    GradientClipping,
    GradientHardClipping,
    GradientLARS,
    GradientNoise,
    Lasso,
    WeightDecay,
)
from staticgraph.support.submodules import submodule_getter

__all__ = [
    "GradientClipping", "GradientHardClipping", "GradientLARS", "GradientNoise", "Lasso",
    "WeightDecay",
]  # fmt: skip

__path__: list[str] = []
__getattr__ = submodule_getter(__name__)
