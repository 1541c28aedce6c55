"""Decorators that mark tests for pytest's `-m`, and skip those that need absent GPUs."""

from __future__ import annotations

import unittest
from collections.abc import Callable
from typing import Any

from staticgraph.devices.device import find_gpus

__all__ = ["gpu", "multi_gpu", "slow"]


def check_available() -> None:
    """Libraries call this before they mark tests. These marks need no package."""


def _marked(name: str, test: Any) -> Any:
    try:
        import pytest
    except ImportError:  # Under unittest alone, nothing would read the mark.
        return test
    return getattr(pytest.mark, name)(test)


def multi_gpu(gpu_num: int) -> Callable[[Any], Any]:
    """Mark a test as `gpu`, and skip it on a machine with fewer than `gpu_num`."""
    skip = unittest.skipIf(find_gpus()[0] < gpu_num, f"needs {gpu_num} GPUs")
    return lambda test: _marked("gpu", skip(test))


def gpu(test: Any) -> Any:
    """Mark a test as `gpu`, and skip it on a machine without one."""
    return multi_gpu(1)(test)


def slow(test: Any) -> Any:
    """Mark a test as `slow`."""
    return _marked("slow", test)
