"""NumPy-like arrays that carry their own gradients, as ChainerX's do.

Any other function of NumPy's is here too, most of them without a gradient.
"""

from typing import Any

import numpy as _numpy
from numpy import bool_, float16, float32, float64, int8, int16, int32, int64, uint8

from staticgraph.errors import ShapeError as _ShapeError
from staticgraph.support.configuration import config as _config
from staticgraph.support.configuration import force_backprop_mode, no_backprop_mode
from staticgraph.support.patches import watch as _watch_for_patches
from staticgraph.x import creation, devices, layers, linalg, random, routines
from staticgraph.x.arrays import grad, ndarray
from staticgraph.x.creation import *
from staticgraph.x.devices import *
from staticgraph.x.fallback import fallback as _fallback
from staticgraph.x.gradients import backward
from staticgraph.x.layers import *
from staticgraph.x.routines import *

__all__ = [
    *creation.__all__, *devices.__all__, *layers.__all__, *routines.__all__, "ChainerxError",
    "DimensionError", "DtypeError", "backward", "bool_", "float16", "linalg",
    "float32", "float64", "force_backprop_mode", "grad", "int8", "int16", "int32", "int64",
    "is_backprop_required", "ndarray", "no_backprop_mode", "random", "uint8",
]  # fmt: skip

# Errors here do not tell a wrong shape from a wrong dtype.
ChainerxError = DimensionError = DtypeError = _ShapeError

_NUMPY_NAMES = vars(_numpy)  # Calling `vars` for each name would keep a call from replaying.


def is_backprop_required() -> bool:
    """Tell whether results are being put on the graph: False within `no_backprop_mode`."""
    return _config.enable_backprop


def __getattr__(name: str) -> Any:
    found = _NUMPY_NAMES.get(name, _numpy)
    if name.startswith("_") or isinstance(found, type(_numpy)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _fallback(name) if callable(found) and not isinstance(found, type) else found


_watch_for_patches()
