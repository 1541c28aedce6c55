"""Differentiable functions of Variables and arrays. Each module's `__all__` is published here."""

import inspect as _inspect
import typing as _typing

from staticgraph.functions.activation import *
from staticgraph.functions.array.joining import *
from staticgraph.functions.array.lookup import *
from staticgraph.functions.array.padding import *
from staticgraph.functions.array.selection import *
from staticgraph.functions.array.shapes import *
from staticgraph.functions.array.sorting import *
from staticgraph.functions.attention import *
from staticgraph.functions.conv.adaptive import *
from staticgraph.functions.conv.convolution import *
from staticgraph.functions.conv.pooling import *
from staticgraph.functions.conv.regions import *
from staticgraph.functions.conv.resampling import *
from staticgraph.functions.conv.sliding import *
from staticgraph.functions.dense import *
from staticgraph.functions.evaluation.accuracy import *
from staticgraph.functions.evaluation.scores import *
from staticgraph.functions.loss.likelihood import *
from staticgraph.functions.loss.margins import *
from staticgraph.functions.loss.regression import *
from staticgraph.functions.loss.sampled import *
from staticgraph.functions.loss.sequences import *
from staticgraph.functions.loss.softmax_cross_entropy import *
from staticgraph.functions.math.elementwise import *
from staticgraph.functions.math.linalg import *
from staticgraph.functions.math.products import *
from staticgraph.functions.math.reduction import *
from staticgraph.functions.math.special import *
from staticgraph.functions.noise import *
from staticgraph.functions.normalization.standardizing import *
from staticgraph.functions.normalization.whitening import *
from staticgraph.functions.recomputation import *
from staticgraph.functions.rnn.n_step import *
from staticgraph.functions.rnn.recurrent import *
from staticgraph.functions.scanning import *
from staticgraph.support.spellings import name_refuser as _name_refuser

__all__ = sorted(n for n, value in globals().items() if _inspect.isfunction(value) and n[0] != "_")
if not _typing.TYPE_CHECKING:  # A type checker would take any name for good.
    __getattr__ = _name_refuser(__name__)
