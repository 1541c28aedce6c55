"""The environment variables that steer the compiler."""

from __future__ import annotations

import os

DEBUG_WORDS = ("passes", "schedule", "source", "timing", "retrace", "verify", "guard", "no-reuse")


def debugging(word: str) -> bool:
    """Tell whether `STATICGRAPH_DEBUG`, a comma-separated list of words, holds `word`."""
    return word in os.environ.get("STATICGRAPH_DEBUG", "").split(",")


def _choice(name: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip()
    if value and value not in allowed:
        raise ValueError(f"{name} is {value!r}; set it to {' or '.join(allowed)}, or unset it")
    return value


def emulates_cuda() -> bool:
    """Tell whether `STATICGRAPH_BACKEND` sends NumPy arrays through the CUDA kernels."""
    return _choice("STATICGRAPH_BACKEND", ("cpu", "cuda-host")) == "cuda-host"


def allows_tf32() -> bool:
    """Tell whether `STATICGRAPH_TF32` lets large float32 products on a GPU round to TF32."""
    return _choice("STATICGRAPH_TF32", ("0", "1")) == "1"
