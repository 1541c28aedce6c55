"""Probability distributions. Sampling follows `staticgraph.seed`, and can be compiled."""

from staticgraph.distributions.discrete import *
from staticgraph.distributions.gamma_family import *
from staticgraph.distributions.location_scale import *
from staticgraph.distributions.multivariate import *
from staticgraph.distributions.skewed import *
from staticgraph.support.patches import watch as _watch_for_patches

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type))

_watch_for_patches()
