"""The environment variables that steer the compiler."""

from __future__ import annotations

import os

DEBUG_WORDS = ("passes", "schedule", "source", "timing", "retrace", "verify", "guard", "no-reuse")


def debugging(word: str) -> bool:
    """Tell whether `STATICGRAPH_DEBUG`, a comma-separated list of words, holds `word`."""
    return word in os.environ.get("STATICGRAPH_DEBUG", "").split(",")
