"""Ready-made hooks for links."""

from staticgraph.links.hooks import *
from staticgraph.links.hooks import __all__

__path__: list[str] = []  # Lets Chainer's modules below this one be imported.
