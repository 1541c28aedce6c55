"""Submodules as attributes, where no file has imported them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from staticgraph.support.spellings import no_such_name


def submodule_getter(package: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`, so that `dataset.convert` needs no import of its own.

    `compat` supplies Chainer's modules. Below a single file, it needs `__path__ = []` there.
    """

    def get(name: str) -> Any:
        try:
            if name.isidentifier():
                return importlib.import_module(f"{package}.{name}")
        except ImportError as error:
            if error.name != f"{package}.{name}":
                raise
            if not isinstance(error, ModuleNotFoundError):  # It says why the name is left out.
                raise AttributeError(error.msg) from None
        raise no_such_name(package, name)

    return get
