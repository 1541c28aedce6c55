"""Ready-made hooks for functions."""

from staticgraph.tools.function_hooks import *
from staticgraph.tools.function_hooks import __all__

__path__: list[str] = []  # Lets Chainer's modules below this one be imported.
