"""Notes which lines a call runs."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from staticgraph.capture.guards.bytecode import Coverage, Ran, uses_of
from staticgraph.capture.origins import Origin, origin_of_file
from staticgraph.capture.tracing import array_recorder, numpy_rules
from staticgraph.capture.tracing.array_recorder import ArrayRecording
from staticgraph.capture.tracing.tracer import LAYOUT, refusing_new_layouts
from staticgraph.ir.obstacles import Obstacle

PROBES = ("getattr", "hasattr", "setattr", "delattr")
_RECORDING_FILES = {module.__file__ for module in (numpy_rules, array_recorder)}
_ARGPARSE = argparse.Namespace.__init__.__code__.co_filename
_TAPE_PROPERTIES = {"creator", "creator_node", "node", "rank"}


class Watcher:
    """Notes the coverage of what this thread runs in a `with` block."""

    def __init__(self, recorder: ArrayRecording, expected: Coverage) -> None:
        self.recorder, self.expected = recorder, expected
        self.coverage = Coverage()
        self.surprised = False
        self._hooks: dict[int, Callable[..., Any]] = {}
        self._spied: list[tuple[dict[str, Any], str]] = []
        self._cleanup = contextlib.ExitStack()
        self._thread = threading.get_ident()

    def __enter__(self) -> None:
        self._hook = self._on_call
        sys.settrace(self._hook)

    def __exit__(self, *exception: object) -> None:
        if sys.gettrace() is self._hook:
            sys.settrace(None)
        else:
            self.recorder.keep_python(Obstacle.DEBUGGER)
        for namespace, name in self._spied:
            namespace.pop(name, None)
        self._cleanup.close()
        self._hooks.clear()
        del self._hook

    def _surprise(self) -> None:
        self.surprised = True
        # Running what is pending would renumber the operands of a half-recorded operation.
        if self.recorder.trusted and not _interrupts_recording():
            self.recorder.distrust()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        origin = origin_of_file(code.co_filename)
        if origin is Origin.RUNTIME:
            if code.co_name in _TAPE_PROPERTIES and _is_users(frame.f_back):
                self.recorder.keep_python(Obstacle.TAPE)
            return None
        if code.co_filename == _ARGPARSE:
            self.recorder.keep_python(
                Obstacle.UNGUARDED, "it searches, compares or formats a whole Namespace"
            )
        if origin is Origin.LIBRARY or (code.co_filename == "<string>" and _is_boilerplate(frame)):
            return None
        hook = self._hooks.get(id(code))
        if hook is None:
            hook = self._hooks[id(code)] = self._hook_for(frame)
        elif self.coverage.functions[id(code)].globals is not frame.f_globals:
            self.recorder.keep_python(
                Obstacle.UNGUARDED, "it runs one piece of code with two sets of globals"
            )
        return hook

    def _hook_for(self, frame: FrameType) -> Callable[..., Any]:
        code, lines = frame.f_code, set[int]()
        self.coverage.functions[id(code)] = Ran(code, frame.f_globals, lines)
        known = self.expected.functions.get(id(code))
        if known is None or known.globals is not frame.f_globals:
            self._surprise()
        if origin_of_file(code.co_filename) is Origin.USER and _sets_layout(code):
            self._cleanup.enter_context(refusing_new_layouts())
        # A computed name shows only in the call, so these builtins are shadowed meanwhile.
        for name in PROBES:
            if name in code.co_names and name not in frame.f_globals:
                frame.f_globals[name] = self._spy(getattr(builtins, name))
                self._spied.append((frame.f_globals, name))

        is_users = _is_users(frame)

        def trace(frame: FrameType, event: str, argument: Any) -> None:
            if is_users:
                self.recorder.site = None
            if event == "line" and frame.f_lineno not in lines:
                lines.add(frame.f_lineno)
                if known is not None and frame.f_lineno not in known.lines:
                    self._surprise()
            elif event == "exception" and issubclass(argument[0], AttributeError | NameError):
                handles = _is_users(frame) and code.co_name != "__getattr__"
                if handles:
                    self.recorder.keep_python(
                        Obstacle.UNGUARDED, f"it handles {argument[0].__name__}"
                    )

        return trace

    def _spy(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        def spy(holder: Any, name: str, *rest: Any) -> Any:
            if threading.get_ident() == self._thread and isinstance(name, str):
                self.coverage.probes.add((type(holder), name))
                if (type(holder), name) not in self.expected.probes:
                    self._surprise()
            return builtin(holder, name, *rest)

        return spy


def _sets_layout(code: CodeType) -> bool:
    return any(kind == "store" and names[0] in LAYOUT for _, kind, names in uses_of(code))


def _interrupts_recording() -> bool:
    """Tell whether code was called from the recorder, as a shape rule or a finalizer can be."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(file in _RECORDING_FILES for file in files)


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.USER


def _is_boilerplate(frame: FrameType) -> bool:
    """Tell whether generated code belongs to a named tuple, or to one of our data classes."""
    return str(frame.f_globals.get("__name__")).startswith(("namedtuple_", "staticgraph."))
