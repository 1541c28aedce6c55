"""When, and with which random numbers, tests run."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import random
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from staticgraph.core.random import seed


@contextlib.contextmanager
def _fixed_seeds() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()  # The latter covers dropout's stream.
    random.seed(0)
    np.random.seed(0)
    seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def fix_random(
    *, setup_method: str = "setUp", teardown_method: str = "tearDown"
) -> Callable[[Any], Any]:
    """Seed Python, NumPy and staticgraph for a test function, or for each test of a class."""

    def decorate(test: Any) -> Any:
        if not isinstance(test, type):
            return _fixed_seeds()(test)
        set_up, tear_down = (
            getattr(test, name, lambda self: None) for name in (setup_method, teardown_method)
        )

        @functools.wraps(set_up)
        def seeded(self: Any, *args: Any, **kwargs: Any) -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_fixed_seeds())
                set_up(self, *args, **kwargs)
                self._random_states = stack.pop_all()

        @functools.wraps(tear_down)
        def restored(self: Any, *args: Any, **kwargs: Any) -> None:
            with self._random_states:
                tear_down(self, *args, **kwargs)

        setattr(test, setup_method, seeded)
        setattr(test, teardown_method, restored)
        return test

    return decorate


def _is_installed(text: str) -> bool:
    from packaging.requirements import Requirement  # It comes with pytest.

    requirement = Requirement(text)
    try:
        version = importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return requirement.specifier.contains(version, prereleases=True)


def with_requires(*requirements: str) -> Callable[[Any], Any]:
    """Skip a test unless requirements such as 'numpy>=2.1' are met."""
    missing = [text for text in requirements if not _is_installed(text)]
    return unittest.skipIf(bool(missing), f"needs {', '.join(missing)}")


def run_module(name: str, file: str) -> None:
    """With `run_module(__name__, __file__)`, running a file as a script runs its tests."""
    if name == "__main__":
        import pytest

        raise SystemExit(pytest.main([file]))
