"""Python's cycle collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause Python's cycle collector.

    It would walk a large graph again and again, and find nothing. In a watched call, the callbacks
    and finalizers that it runs would pass for the call's own code.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
