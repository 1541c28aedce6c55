"""Settings that are global by default and can be overridden for one thread."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np


class _Settings:
    def show(self, file: TextIO | None = None) -> None:
        """Print every setting and its value."""
        names = sorted({*_defaults(), *vars(self)})
        width = max(map(len, names))
        for name in names:
            print(f"{name:<{width}} {getattr(self, name)}", file=file or sys.stdout)


class LocalConfig(_Settings, threading.local):
    """This thread's settings. The global ones are class attributes, so a read is one lookup."""

    debug: bool = os.environ.get("CHAINER_DEBUG", "0") != "0"
    default_device: str = "native:0"  # Where `staticgraph.x` makes arrays.
    dtype: Any = np.dtype(np.float32)
    enable_backprop: bool = True
    function_hooks: tuple[Any, ...] = ()
    in_recomputing: bool = False
    keep_graph_on_report: bool = False
    link_hooks: tuple[Any, ...] = ()
    train: bool = True
    type_check: bool = os.environ.get("CHAINER_TYPE_CHECK", "1") != "0"
    use_static_graph: bool = True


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
            delattr(config, name)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Within this block, results remember nothing for `backward`."""
    return using_config("enable_backprop", False)


def force_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Within this block, results can be differentiated even inside `no_backprop_mode`."""
    return using_config("enable_backprop", True)


def get_dtype(dtype: Any = None, map_mixed16: Any = None) -> np.dtype[Any]:
    """Return `dtype`, or `config.dtype` if it is None."""
    return np.dtype(config.dtype if dtype is None else dtype)
