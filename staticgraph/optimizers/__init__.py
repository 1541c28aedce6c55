"""Optimizers. Every built-in rule compiles, and its hyperparameters may change at any step."""

import typing as _typing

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
from staticgraph.support.spellings import name_refuser as _name_refuser

__all__ = [
    "AMSBound", "AMSGrad", "AdaBound", "AdaDelta", "AdaGrad", "Adam", "AdamW",
    "CorrectedMomentumSGD", "LazyAdam", "MSVAG", "MomentumSGD", "NesterovAG", "RMSprop",
    "RMSpropGraves", "SGD", "SMORMS3",
]  # fmt: skip

_watch_for_patches()
if not _typing.TYPE_CHECKING:  # A type checker would take any name for good.
    __getattr__ = _name_refuser(__name__)
