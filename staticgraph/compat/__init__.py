"""Run code that imports Chainer, without changing it."""

from __future__ import annotations

import importlib
import sys

from staticgraph.compat.layout import PACKAGES
from staticgraph.compat.modules import Alias, Finder

__all__ = ["install"]

_FINDER = Finder(PACKAGES)


def install(static: bool = False) -> None:
    """Make `chainer`, `chainerx`, `chainermn` and `onnx_chainer` import staticgraph.

    It holds for this process and for those that `multiprocessing` starts from it. With `static`,
    every updater that is not told otherwise compiles its step, and a Trainer ends with a report.
    """
    from staticgraph.compat import workers

    for package in PACKAGES:
        if not isinstance(sys.modules.get(package), Alias | None):
            raise RuntimeError(
                f"{package} is already imported; call staticgraph.compat.install() before that"
            )
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    if static:
        importlib.import_module("staticgraph.training").Updater.static = True
    workers.call_at_start(install, static)
