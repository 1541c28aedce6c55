"""Optimizers. Every built-in rule compiles, and its hyperparameters may change at any step."""

from staticgraph.optimizers.adam import AdaBound, Adam, AdamW, AMSBound, AMSGrad
from staticgraph.optimizers.sgd import SGD, MomentumSGD

__all__ = ["AMSBound", "AMSGrad", "AdaBound", "Adam", "AdamW", "MomentumSGD", "SGD"]
