"""Hooks that change gradients before an optimizer uses them."""

from staticgraph.optimizers.hooks import *
from staticgraph.optimizers.hooks import __all__
from staticgraph.support.submodules import submodule_getter

__path__: list[str] = []
__getattr__ = submodule_getter(__name__)
