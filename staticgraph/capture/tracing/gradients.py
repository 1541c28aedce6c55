"""Records a backward pass without running it: each gradient of a step is one entry.

The `vjp` then runs once for each compile, and on symbolic sizes if the schedule is a family's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.tracing.array_recorder import ArrayRecording
from staticgraph.capture.tracing.trace import Form, Signature
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.core.tape import Application, VariableNode
from staticgraph.ir.gradients import Gradient
from staticgraph.ir.graph import trace
from staticgraph.ir.op import Kind, Op, suspended
from staticgraph.ir.spec import Spec


def is_built_in(ends: Iterable[VariableNode]) -> bool:
    """Tell whether no other code sees gradients on their way, and so whether two share memory."""
    stack, seen = list(ends), set()
    while stack:
        step = stack.pop().creator_node
        if step is not None and step not in seen:
            if type(step) is not Application:
                return False
            seen.add(step)
            stack += step.inputs
    kinds = {type(step.op) for step in seen}
    return all(map(has_our_vjp, kinds))


def has_our_vjp(kind: type[Op]) -> bool:
    return origin_of_class(kind) is Origin.FRAMEWORK and not kind.runs_users_code


def deferred_gradients(
    recorder: ArrayRecording, step: Application, y: int, wanted: list[int], gy: Any
) -> list[Tracer | None] | None:
    """Return the gradients of the step whose result is entry `y`, unless its `vjp` has to run."""
    entries = recorder.entries
    forward, *operands = entries[y]
    if type(gy) is not Tracer or gy._type != forward.type or 0 in forward.shape:
        return None
    if len(operands) != len(step.inputs) or min(operands) < 0 or forward.op != step.op:
        return None
    saves = forward.op.saves
    for index, node in zip(operands, step.inputs, strict=True):
        made = entries[index][0]
        if made.shape != node.shape or made.dtype != node.dtype or 0 in made.shape:
            return None
        if saves.inputs and (node.data is None or recorder.index_of(node.data) != index):
            return None  # It has been overwritten or replaced.
    if saves.output and (step.result is None or recorder.index_of(step.result) != y):
        return None
    known = forward.form.gradients
    for wrt in wanted:
        if wrt not in known:
            known[wrt] = _form_of(forward, wrt, [entries[index][0] for index in operands])
        if known[wrt] is False:
            return None
    given = recorder.index_of(gy), y, *operands
    found: list[Tracer | None] = []
    for wrt in wanted:
        if (form := known[wrt]) is None:
            found.append(None)
        else:
            signature = entries[operands[wrt]][0].retyped(Gradient(forward.op, wrt), form)
            found.append(recorder.pending_tracer(recorder.append((signature, *given))))
    return found


def _form_of(forward: Signature, wrt: int, operands: list[Signature]) -> Any:
    """Return a gradient's form, None if there is no gradient, or False if it cannot be deferred."""
    gradient = Gradient(forward.op, wrt)
    specs = [Spec(x.shape, x.dtype) for x in (forward, forward, *operands)]

    def expand(*nodes: Any) -> list[Any]:
        return [] if (gx := gradient.expand(*nodes)) is None else [gx]

    try:
        with suspended():
            body = trace(expand, *specs)
    except Exception:  # It will raise again where eager mode does, or needs arrays.
        return False
    if not body.outputs:
        return None
    # What can fail or communicates has to do so at its line. Indices have been checked already.
    is_quiet = not any(node.op.kind in (Kind.OPAQUE, Kind.COLLECTIVE) for node in body.nodes)
    is_quiet &= not body.effects or forward.checks is not None
    is_quiet &= forward.op.kind not in (Kind.OPAQUE, Kind.COLLECTIVE)
    return Form() if is_quiet and body.outputs[0].spec == gradient.infer(*specs) else False
