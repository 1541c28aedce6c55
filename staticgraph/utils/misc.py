"""Small helpers that belong to no other module."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from staticgraph.support.arrays import Array


def force_array(x: Any, dtype: Any = None) -> Array:
    """Return an array where NumPy has made a scalar, as it does for 0-d results."""
    if np.isscalar(x):
        return np.array(x, dtype)
    return x if dtype is None else x.astype(dtype, copy=False)


def experimental(api_name: str) -> None:
    """Warn the caller's caller that an interface may still change."""
    packages = map(sys.modules.get, ("staticgraph", "chainer"))
    if not any(getattr(each, "disable_experimental_feature_warning", False) for each in packages):
        warnings.warn(f"{api_name} is experimental, and may change.", FutureWarning, stacklevel=3)
