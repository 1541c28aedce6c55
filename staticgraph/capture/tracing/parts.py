"""Takes a small part of a large shared array at once, since the trace would keep a copy of all."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from staticgraph.capture.tracing.trace import needed_by
from staticgraph.capture.tracing.tracer import State, Tracer, array_of, root_of, state_of
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Kind, evaluate, suspended

if TYPE_CHECKING:
    from staticgraph.capture.tracing.array_recorder import ArrayRecording

LARGE = 1 << 18
# A call that may yet be proved should record the graph that its replay will have.
_LARGE_BEFORE_A_PROOF = 1 << 23
_SMALL_SHARE = 1 / 8
_CHEAP_INDICES = 16  # Entries.


def spare_large(recording: ArrayRecording, entry: list[Any]) -> Tracer | None:
    """Shrink the operands of an entry that are still tracers, or return the result of a lookup."""
    signature = entry[0]
    looks_up = signature.op.kind is Kind.INDEXED
    for position, x in enumerate(entry):
        if type(x) is not Tracer or not _is_large(root := root_of(x), recording.began_exposed):
            continue
        is_part = x.size <= _SMALL_SHARE * root.size
        is_table = looks_up and math.prod(signature.shape) <= _SMALL_SHARE * root.size
        if (is_part or is_table) and recording.is_proving:
            if root._real.flags.c_contiguous or recording.is_export:
                recording.partly_used.add(id(root._real))
                continue
            # A schedule would first copy all of it.
            recording.keep_python(Obstacle.UNGUARDED, "it uses a small part of a strided array")
        if is_part:
            entry[position] = recording.lift(array_of(x))
        elif is_table:
            return _looked_up(recording, entry, position)
    return None


def _is_large(root: Tracer, is_exposed: bool) -> bool:
    is_apart = root._shared and state_of(root) is State.CONCRETE and type(root._real) is np.ndarray
    return is_apart and root.nbytes > (LARGE if is_exposed else _LARGE_BEFORE_A_PROOF)


def _looked_up(recording: ArrayRecording, entry: list[Any], table: int) -> Tracer | None:
    others = {
        position: recording.index_of(x) if type(x) is Tracer else x
        for position, x in enumerate(entry)
        if position not in (0, table)
    }
    behind = needed_by(recording.entries, others.values(), recording.peeked)
    kinds = {recording.entries[index][0].op.kind for index in behind}
    if len(behind) > _CHEAP_INDICES or Kind.COLLECTIVE in kinds:
        return None
    values = {position: recording.peek(index) for position, index in others.items()}
    operands = [values.get(i) if i != table else array_of(entry[i]) for i in range(1, len(entry))]
    with suspended():
        result = recording.of_real(np.array(evaluate(entry[0].op, operands), order="C"), False)
    result._signature = entry[0]
    return result
