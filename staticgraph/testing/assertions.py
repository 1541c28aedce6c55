"""Assertions about arrays and warnings."""

from __future__ import annotations

import contextlib
import unittest
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.devices.device import CPU
from staticgraph.support.arrays import is_array


def assert_allclose(
    x: Any, y: Any, atol: float = 1e-5, rtol: float = 1e-4, verbose: bool = True
) -> None:
    """Require `abs(x - y) <= atol + rtol * abs(y)` of arrays on any device."""
    x, y = (CPU.send(value) if is_array(value) else value for value in (x, y))
    np.testing.assert_allclose(x, y, rtol, atol, verbose=verbose)


@contextlib.contextmanager
def assert_warns(expected: type[Warning]) -> Iterator[None]:
    """Require the block to issue a warning of this category."""
    with warnings.catch_warnings(action="always"), unittest.TestCase().assertWarns(expected):
        yield
