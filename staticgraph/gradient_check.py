"""Checks of hand-written gradients against finite differences."""

from staticgraph.tools.gradient_check import *
from staticgraph.tools.gradient_check import __all__
