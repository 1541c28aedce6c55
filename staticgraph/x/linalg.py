"""Linear algebra. `cholesky`, `inv` and `solve` have gradients; the rest is NumPy's or CuPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from staticgraph.x.fallback import fallback

_NUMPY_NAMES = vars(np.linalg)


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name not in _NUMPY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = _NUMPY_NAMES[name]
    return found if isinstance(found, type) else fallback(name, in_linalg=True)


__all__: list[str] = []  # `__getattr__` makes each routine when it is asked for.
