"""Optional dependencies, imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module.removeprefix('google.').partition('.')[0]}, which is missing. "
            f'In the staticgraph checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
