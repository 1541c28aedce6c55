"""What a recorded call may do that a replay would leave out, so that its Python keeps running."""

from __future__ import annotations

import enum
from typing import NamedTuple

from staticgraph.errors import Site


class Obstacle(enum.Enum):
    """Each value is the cause as `explain` gives it. `{}` takes a detail, such as a name."""

    READ = "it reads the contents of an array"
    READS_COUNT = "it reads a count of updates"
    PARTIAL_WRITE = "it writes to part of an array"
    SHARED_WRITE = "it updates an array that other code can reach, not as an argument or persistent"
    SHARED_PARTIAL_WRITE = "it writes to part of an array that other code can reach"
    REAL_ARRAYS = "it runs {}, which computes with real arrays"
    FAILS = "an operation fails on its values"
    SEES_TRACERS = "it runs code that needs real arrays, such as a library or a test of identity"
    SPECIAL_ARRAY = "it uses {}, for which there are no kernels"
    THREADS = "it works with other threads"
    SIGNAL = "it stores a value after an update, and another thread may be waiting for that"
    ERROR_STATE = "np.errstate asks for more than warnings"
    UNKNOWN_PYTHON = "this interpreter is not one that replays are known to work on"
    TOO_LONG = "it records more operations than can be compiled"
    SEVERAL_DEVICES = "it uses several devices"
    MESSAGE = "it sends or receives a message from Python"
    STATIC_CODE = "it calls static_code"
    HOOK = "it uses a hook"
    REPORTER = "it uses or changes one particular reporter"
    TAPE = "it inspects or edits the tape"
    COPIES_VARIABLE = "it copies a Variable"
    CHANGES = "it changes {}"
    DEBUGGER = "a debugger or a coverage tool is tracing it"
    UNGUARDED = "{}"


SHARED_WRITES = (Obstacle.SHARED_WRITE, Obstacle.SHARED_PARTIAL_WRITE)
"""These go away if a proof finds that the call reaches the array in one way only."""


class Finding(NamedTuple):
    """An obstacle, as it was met."""

    obstacle: Obstacle
    detail: str
    site: Site | None

    @classmethod
    def of(cls, cause: str, site: Site | None = None) -> Finding:
        return cls(Obstacle.UNGUARDED, cause, site)

    def __str__(self) -> str:
        return self.obstacle.value.format(self.detail)
