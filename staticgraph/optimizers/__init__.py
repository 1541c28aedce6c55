"""Optimizers. Every built-in rule compiles, and its hyperparameters may change at any step."""

from staticgraph.optimizers.adam import AdaBound, Adam, AdamW, AMSBound, AMSGrad, LazyAdam
from staticgraph.optimizers.adaptive import (
    MSVAG,
    SMORMS3,
    AdaDelta,
    AdaGrad,
    RMSprop,
    RMSpropGraves,
)
from staticgraph.optimizers.sgd import SGD, CorrectedMomentumSGD, MomentumSGD, NesterovAG
from staticgraph.support.patches import watch as _watch_for_patches

__all__ = [
    "AMSBound", "AMSGrad", "AdaBound", "AdaDelta", "AdaGrad", "Adam", "AdamW",
    "CorrectedMomentumSGD", "LazyAdam", "MSVAG", "MomentumSGD", "NesterovAG", "RMSprop",
    "RMSpropGraves", "SGD", "SMORMS3",
]  # fmt: skip

_watch_for_patches()
