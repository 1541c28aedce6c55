"""Finds what a running line subscripts, since `__index__` is not told who asks."""

from __future__ import annotations

import functools
import gc
import inspect
from types import CodeType, FrameType
from typing import Any

import numpy as np

from staticgraph.capture.cpython import Instruction, Role, instructions

_VIEWS = ("T", "mT", "ravel", "reshape", "squeeze", "swapaxes", "transpose", "view")


def may_index_real_array(tracer: Any, frame: FrameType) -> bool:
    """Tell whether a frame may index a real array by `tracer`, and not only by a slice of it."""
    *steps, last = _steps_up_to(frame.f_code, frame.f_lasti)
    if last.role is not Role.ITEM:
        return False
    try:
        container, key = _operands(last, steps, frame)
    except LookupError:
        container = key = None
    if container is not None and not issubclass(type(container), np.ndarray):
        return False
    holders = [] if key is tracer else gc.get_referrers(tracer)
    slices = {id(x) for x in holders if type(x) is slice}
    return not slices or any(
        [type(x) is tuple and not slices.isdisjoint(map(id, x)) for x in holders]
    )


@functools.lru_cache(maxsize=256)
def _steps_up_to(code: CodeType, offset: int) -> list[Instruction]:
    return [x for x in instructions(code, offset) if x.opcode != "KW_NAMES"]


def _operands(step: Instruction, before: list[Instruction], frame: FrameType) -> list[Any]:
    if step.is_joined or (count := step.operand_count) is None:
        raise LookupError("the operands are not known")
    return [_value(before, frame) for _ in range(count)][::-1]


def _value(steps: list[Instruction], frame: FrameType) -> Any:
    """Take an expression off the end of `steps`. Return its value, or None if that needs code.

    An array stands for its views, and for the methods that give them.
    """
    step = steps.pop()
    if step.role is Role.CONSTANT:
        return step.argument
    if step.role in (Role.LOCAL, Role.GLOBAL) or step.opcode == "LOAD_DEREF":
        return (frame.f_globals if step.role is Role.GLOBAL else frame.f_locals).get(step.argument)
    holder, *keys = _operands(step, steps, frame) or [None]
    is_part = step.role is Role.ITEM or step.opcode == "BINARY_SLICE"
    is_view = is_part or step.role is Role.CALL or step.argument in _VIEWS
    if type(holder) is np.ndarray and not holder.dtype.hasobject and is_view:
        return holder
    if step.role is Role.ATTRIBUTE:
        found = inspect.getattr_static(holder, step.argument, None)
        return None if isinstance(found, property) else found
    is_plain = step.role is Role.ITEM and type(holder) in (dict, list, tuple)
    return holder[keys[0]] if is_plain and type(keys[0]) in (int, str) else None
