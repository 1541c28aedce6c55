"""Differentiable functions of Variables and arrays. Each module's `__all__` is published here."""

import inspect as _inspect

from staticgraph.functions.activation import *
from staticgraph.functions.attention import *
from staticgraph.functions.convolution import *
from staticgraph.functions.dense import *
from staticgraph.functions.elementwise import *
from staticgraph.functions.evaluation.accuracy import *
from staticgraph.functions.evaluation.scores import *
from staticgraph.functions.joining import *
from staticgraph.functions.linalg import *
from staticgraph.functions.loss.likelihood import *
from staticgraph.functions.loss.margins import *
from staticgraph.functions.loss.regression import *
from staticgraph.functions.loss.sampled import *
from staticgraph.functions.loss.sequences import *
from staticgraph.functions.loss.softmax_cross_entropy import *
from staticgraph.functions.n_step import *
from staticgraph.functions.noise import *
from staticgraph.functions.normalization import *
from staticgraph.functions.padding import *
from staticgraph.functions.pooling import *
from staticgraph.functions.products import *
from staticgraph.functions.recomputation import *
from staticgraph.functions.recurrent import *
from staticgraph.functions.reduction import *
from staticgraph.functions.regions import *
from staticgraph.functions.resampling import *
from staticgraph.functions.selection import *
from staticgraph.functions.shapes import *
from staticgraph.functions.sliding import *
from staticgraph.functions.special import *
from staticgraph.functions.whitening import *

__all__ = sorted(name for name, value in globals().items() if _inspect.isfunction(value))
