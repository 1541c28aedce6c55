"""Devices, and moving arrays between them."""

from staticgraph.backends import cuda, intel64
from staticgraph.compat import backend as _backend
from staticgraph.compat.backend import *

__all__ = [*_backend.__all__, "cuda", "intel64"]
