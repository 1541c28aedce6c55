"""Chainer's define-by-run API, with a compiler behind `@static_graph`."""

from staticgraph import initializers
from staticgraph.core.backprop import backward, grad
from staticgraph.core.configuration import (
    config,
    force_backprop_mode,
    get_dtype,
    global_config,
    no_backprop_mode,
    using_config,
)
from staticgraph.core.device import get_device
from staticgraph.core.link import Chain, ChainList, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.random import seed
from staticgraph.core.variable import Variable, as_array, as_variable
from staticgraph.initializers import Initializer

__version__ = "0.1.0"
