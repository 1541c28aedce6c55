"""The environment variables that this package reads. The kernels read their own."""

from __future__ import annotations

import os

_DEBUG_WORDS = ("passes", "schedule", "source", "retrace", "verify", "canary", "no-reuse")


def _words(name: str) -> list[str]:
    return os.environ.get(name, "").replace(",", " ").split()


def _choice(name: str, allowed: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip()
    if value and value not in allowed:
        raise ValueError(f"{name} is {value!r}; set it to {' or '.join(allowed)}, or unset it")
    return value


def debugging(word: str) -> bool:
    """Tell whether `STATICGRAPH_DEBUG`, a comma-separated list of words, holds `word`."""
    words = _words("STATICGRAPH_DEBUG")
    for given in words:
        if given not in _DEBUG_WORDS:
            raise ValueError(
                f"STATICGRAPH_DEBUG holds {given!r}; its words are {', '.join(_DEBUG_WORDS)}"
            )
    return word in words


def skipped_passes() -> list[str]:
    return _words("STATICGRAPH_SKIP_PASSES")


def backend() -> str:
    """Return what `STATICGRAPH_BACKEND` names for NumPy arrays, or "" for the best that can run."""
    return _choice("STATICGRAPH_BACKEND", ("cpu", "numba", "cuda-host"))


def emulates_cuda() -> bool:
    """Tell whether `STATICGRAPH_BACKEND` sends NumPy arrays through the CUDA kernels."""
    return backend() == "cuda-host"


def allows_tf32() -> bool:
    """Tell whether `STATICGRAPH_TF32` lets large float32 products on a GPU round to TF32."""
    return _choice("STATICGRAPH_TF32", ("0", "1")) == "1"


def in_force() -> list[tuple[str, str]]:
    """Return each `STATICGRAPH_*` variable that is set, with its value."""
    return sorted(item for item in os.environ.items() if item[0].startswith("STATICGRAPH_"))


def default_dtype() -> str:
    name = os.environ.get("CHAINER_DTYPE", "float32")
    if name not in ("float16", "float32", "float64", "mixed16"):
        raise TypeError(f"CHAINER_DTYPE must be float16, float32, float64 or mixed16, not {name!r}")
    return name


def default_debug() -> bool:
    return os.environ.get("CHAINER_DEBUG", "0") != "0"


def default_type_check() -> bool:
    return os.environ.get("CHAINER_TYPE_CHECK", "1") != "0"


def default_dataset_root() -> str:
    home = os.path.expanduser("~")
    return os.environ.get("CHAINER_DATASET_ROOT") or os.path.join(home, ".chainer", "dataset")
