"""Decorators that run a random test several times."""

from __future__ import annotations

import functools
import unittest
from collections.abc import Callable
from typing import Any

__all__ = ["repeat", "repeat_with_success_at_least", "retry"]


def repeat_with_success_at_least(times: int, min_success: int) -> Callable[[Any], Any]:
    """Pass once `min_success` of up to `times` runs have. A TestCase is set up afresh for each."""
    if not 0 < min_success <= times:
        raise ValueError(f"min_success must be from 1 to {times}, not {min_success}")

    def decorate(test: Any) -> Any:
        @functools.wraps(test)
        def repeated(*args: Any, **kwargs: Any) -> None:
            failures = 0
            for run in range(times):
                if run and args and isinstance(args[0], unittest.TestCase):
                    args[0].tearDown()
                    args[0].setUp()
                try:
                    test(*args, **kwargs)
                except unittest.SkipTest:
                    raise
                except Exception as error:
                    failures += 1
                    if failures > times - min_success:
                        error.add_note(f"{failures} of {run + 1} runs failed")
                        raise
                if run + 1 - failures == min_success:
                    return

        return repeated

    return decorate


def repeat(times: int) -> Callable[[Any], Any]:
    """Pass only if all of `times` runs do."""
    return repeat_with_success_at_least(times, times)


def retry(times: int) -> Callable[[Any], Any]:
    """Pass if any of `times` runs does."""
    return repeat_with_success_at_least(times, 1)
