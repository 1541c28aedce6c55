"""A store may tell another thread that an update is done, so the update has to run before it."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from types import CodeType, FrameType

from staticgraph.capture.cpython import Instruction, Role, instructions
from staticgraph.capture.guards.bytecode import MUTATORS
from staticgraph.capture.origins import Origin, origin_of_file

_OF_VARIABLES = ("array", "grad")  # Assigning these is part of an update.


def has_onlookers() -> bool:
    """Tell whether another thread is running the user's code, other than on our behalf."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_users_thread, frames.values()))


def _is_users_thread(innermost: FrameType) -> bool:
    for frame, _ in reversed(list(traceback.walk_stack(innermost))):
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        if package in ("staticgraph", "staticgraph_kernels"):
            return False
        if origin_of_file(file) is Origin.USER and "-packages" not in file:
            return True
    return False


@functools.lru_cache(maxsize=2048)
def storing_lines(code: CodeType) -> set[int | None]:
    """Return the lines that may change what another thread can see."""
    steps = list(instructions(code))
    return {x.line for x, after in zip(steps, steps[1:], strict=False) if _stores(code, x, after)}


def _stores(code: CodeType, step: Instruction, after: Instruction) -> bool:
    role, opcode, name = step[:3]
    if role in (Role.STORE_ATTRIBUTE, Role.DELETE_ATTRIBUTE):
        return name not in _OF_VARIABLES
    if role is Role.ATTRIBUTE:  # An `update` without arguments is an optimizer's.
        return name in MUTATORS and (name, after.role, after.argument) != ("update", Role.CALL, 0)
    if role is Role.GLOBAL:
        return name in ("setattr", "delattr")
    if role is Role.CELL:
        return opcode != "LOAD_DEREF" and name in code.co_freevars
    is_item = role is Role.MUTATION and opcode != "BINARY_OP"
    return is_item or opcode in ("STORE_GLOBAL", "DELETE_GLOBAL")
