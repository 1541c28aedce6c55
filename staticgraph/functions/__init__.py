"""Differentiable functions of Variables and arrays. Each module's `__all__` is published here."""

import inspect as _inspect

from staticgraph.functions.activation import *
from staticgraph.functions.dense import *
from staticgraph.functions.elementwise import *
from staticgraph.functions.evaluation.accuracy import *
from staticgraph.functions.joining import *
from staticgraph.functions.loss.likelihood import *
from staticgraph.functions.loss.regression import *
from staticgraph.functions.loss.softmax_cross_entropy import *
from staticgraph.functions.noise import *
from staticgraph.functions.products import *
from staticgraph.functions.reduction import *
from staticgraph.functions.shapes import *

__all__ = sorted(name for name, value in globals().items() if _inspect.isfunction(value))
