"""Settings that are global by default and can be overridden for one thread."""

from __future__ import annotations

import contextlib
import enum
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from staticgraph.errors import explained
from staticgraph.support import settings


class _Settings:
    def show(self, file: TextIO | None = None) -> None:
        """Print every setting and its value."""
        names = sorted({*_defaults(), *vars(self)})
        width = max(map(len, names))
        for name in names:
            print(f"{name:<{width}} {getattr(self, name)}", file=file or sys.stdout)


class _Mixed16(enum.Enum):
    """As `config.dtype`: float16, except float32 for normalization's parameters and statistics."""

    mixed16 = "mixed16"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float16)

    def __str__(self) -> str:
        return self.value


mixed16 = _Mixed16.mixed16
MATMUL_PRECISIONS = ("float32", "bfloat16")


def _default_dtype() -> Any:
    name = settings.default_dtype()
    return mixed16 if name == "mixed16" else np.dtype(name)


class LocalConfig(_Settings, threading.local):
    """This thread's settings. The global ones are class attributes, so a read is one lookup."""

    def __init__(self, global_config: GlobalConfig | None = None) -> None:
        """There is only one `GlobalConfig`, which every instance falls back on."""

    debug: bool = settings.default_debug()
    default_device: str = "native:0"  # Where `staticgraph.x` makes arrays.
    dtype: Any = _default_dtype()
    enable_backprop: bool = True
    function_hooks: tuple[Any, ...] = ()
    in_recomputing: bool = False
    keep_graph_on_report: bool = False
    link_hooks: tuple[Any, ...] = ()
    matmul_precision: str = "float32"
    recomputation: Any = None  # What the running `F.forget` keeps for its second call.
    train: bool = True
    type_check: bool = settings.default_type_check()
    use_static_graph: bool = True

    # Scripts set these to steer cuDNN and iDeep. Neither is used, so nothing reads them.
    autotune: bool = False
    cudnn_deterministic: bool = False
    cudnn_fast_batch_normalization: bool = False
    use_cudnn: str = "auto"
    use_cudnn_tensor_core: str = "auto"
    use_ideep: str = "never"
    warn_nondeterministic: bool = False


def _defaults() -> list[str]:
    return [name for name in vars(LocalConfig) if not name.startswith("_")]


class GlobalConfig(_Settings):
    """The settings of every thread that has not overridden them."""

    def __getattr__(self, name: str) -> Any:
        if name not in _defaults():
            raise AttributeError(f"there is no setting named {name!r}")
        return getattr(LocalConfig, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(LocalConfig, name, staticmethod(value) if callable(value) else value)

    def __delattr__(self, name: str) -> None:
        delattr(LocalConfig, name)


config = LocalConfig()
global_config = GlobalConfig()


@contextlib.contextmanager
def using_config(name: str, value: Any, config: Any = config) -> Iterator[None]:
    """Change a setting for the length of a `with` block."""
    was_set = name in (_defaults() if config is global_config else vars(config))
    previous = getattr(config, name) if was_set else None
    setattr(config, name, value)
    try:
        yield
    finally:
        if was_set:
            setattr(config, name, previous)
        else:
            with contextlib.suppress(AttributeError):
                delattr(config, name)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Within this block, results remember nothing for `backward`."""
    return using_config("enable_backprop", False)


def force_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Within this block, results can be differentiated even inside `no_backprop_mode`."""
    return using_config("enable_backprop", True)


def get_dtype(dtype: Any = None, map_mixed16: Any = None) -> np.dtype[Any]:
    """Return `dtype`, or `config.dtype` if it is None. `mixed16` gives `map_mixed16` or float16."""
    chosen = config.dtype if dtype is None else dtype
    if chosen is mixed16:
        return mixed16.dtype if map_mixed16 is None else np.dtype(map_mixed16)
    return np.dtype(chosen)


def matmul_precision_for(dtype: Any) -> str:
    """Return the precision of a product of `dtype`. Only float32 heeds the setting."""
    precision = config.matmul_precision
    if precision not in MATMUL_PRECISIONS:
        summary, cause = "config.matmul_precision is invalid.", f"it is {precision!r}."
        raise ValueError(explained(summary, cause, 'set it to "float32" or "bfloat16".'))
    return precision if precision == "float32" or dtype == np.float32 else "float32"


def is_debug() -> bool:
    """Tell whether this thread's debug mode is on."""
    return config.debug


def set_debug(debug: bool) -> None:
    """Turn this thread's debug mode on or off."""
    config.debug = debug
