"""What a recorded call may do that a replay would leave out, so that its Python keeps running."""

import enum


class Obstacle(enum.Enum):
    """Each value is the cause as `explain` gives it. `{}` takes a detail, such as a name."""

    READ = "it reads the contents of an array"
    READS_COUNT = "it reads a count of updates"
    PARTIAL_WRITE = "it writes to part of an array, or fills a new one"
    SHARED_WRITE = "it updates an array that other code can reach, not as an argument or persistent"
    REAL_ARRAYS = "it runs {}, which computes with real arrays"
    BAD_INDEX = "an index is out of range"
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
