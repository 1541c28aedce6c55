"""Watches a call: it notes which lines run, and has the functions that no proof covers vetted."""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import numpy as np

from staticgraph.capture import cpython
from staticgraph.capture.guards.bytecode import Coverage, Ran, attributes_in, inspected_in
from staticgraph.capture.guards.fresh_arrays import Filling, filled_on
from staticgraph.capture.guards.kinds import sharing_attributes
from staticgraph.capture.guards.purity import PROBES, is_inert, may_call_runtime, may_run_unwatched
from staticgraph.capture.guards.signals import has_onlookers, storing_lines
from staticgraph.capture.guards.vetting import Vetter, frames_of_call, interrupts_recording
from staticgraph.capture.guards.warned import WarningSpy
from staticgraph.capture.origins import Origin, origin_of_class, origin_of_file
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.capture.tracing.tracer import Tracer, read, tells_tracer
from staticgraph.core.variable import Variable
from staticgraph.devices.device import Device
from staticgraph.ir.obstacles import Obstacle
from staticgraph.support.configuration import get_dtype, matmul_precision_for

Hook = Callable[[FrameType, str, Any], Any]
_ENDS = (StopIteration, GeneratorExit)
_TAPE_PROPERTIES = {"creator", "creator_node", "node", "rank"}
_READERS_OF_SETTINGS = {
    id(get_dtype.__code__): "dtype",
    id(matmul_precision_for.__code__): "matmul_precision",
}
_METHODS_OF_VARIABLES = {
    id(member.__code__)
    for name, member in vars(Variable).items()
    if isinstance(member, FunctionType) and not name.startswith("_")
}


class Watcher:
    """Vets what this thread runs between `start` and `stop`."""

    def __init__(self, recording: CallRecording) -> None:
        self.recording, self.vetter = recording, Vetter(recording)
        self._hook: Hook | None = None
        self._has_onlookers: bool | None = None

    def start(self) -> None:
        self.recording.watched = True
        self._hook = self._on_call
        sys.settrace(self._hook)

    def stop(self) -> None:
        """It may be called again, and before `start`."""
        if self._hook is not None and sys.gettrace() is self._hook:
            sys.settrace(None)
        elif self._hook is not None and not self.recording.closed:
            self.recording.keep_python(Obstacle.DEBUGGER)
        self._hook = None

    def watch_stores(self, can_watch: bool) -> None:
        """From now on, have pending writes run before the user's code can tell a thread of them."""
        if self._has_onlookers is None:
            self._has_onlookers = has_onlookers()
        if self._has_onlookers and not can_watch:
            self._publish()
        elif self._has_onlookers:
            for frame in filter(_is_users, frames_of_call(sys._getframe())):
                frame.f_trace = frame.f_trace or self._on_line
            if self._hook is None:
                self.start()

    def _publish(self) -> None:
        if self.recording.written and not self.recording.updating:
            self.recording.flush(Obstacle.SIGNAL)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Hook | None:
        code = frame.f_code
        origin = origin_of_file(code.co_filename)
        if origin is Origin.USER and not _is_boilerplate(frame):
            self.vetter.vet(frame)
            return self._on_line if inspected_in(code) or self._has_onlookers else None
        if origin is Origin.LIBRARY and code.co_name == "__instancecheck__":
            cpython.replace_locals(frame, _of_its_type)
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line" and (chains := inspected_in(frame.f_code).get(frame.f_lineno)):
            self.vetter.check_operands(frame, chains)
        if self._has_onlookers and self._hook is not None:
            # The line that a function returns to may go on to store its result.
            for each in frames_of_call(frame.f_back) if event == "return" else [frame]:
                is_store = _is_users(each) and each.f_lineno in storing_lines(each.f_code)
                if is_store and not interrupts_recording():
                    self._publish()


class CoverageWatcher(Watcher):
    """Notes the coverage too. The `expected` lines need no vetting: a walk has passed them."""

    def __init__(self, recording: CallRecording, expected: Coverage) -> None:
        super().__init__(recording)
        self.expected, self.coverage = expected, Coverage()
        self.surprised, self.vetter.sees_probes = False, True
        self.tests_identity = False  # Whether the expected lines do.
        self._hooks: dict[int, Hook] = {}
        self._spied: list[tuple[dict[str, Any], str]] = []
        self._thread = threading.get_ident()
        self._warnings = WarningSpy(
            functools.partial(recording.keep_python, Obstacle.UNGUARDED, "it gives a warning")
        )

    def start(self) -> None:
        self._warnings.start()
        super().start()

    def stop(self) -> None:
        super().stop()
        self._warnings.stop()
        for namespace, name in self._spied:
            namespace.pop(name, None)
        self._spied.clear()
        self._hooks.clear()

    def _surprise(self, frame: FrameType) -> None:
        self.surprised = True
        if self.recording.is_proving and not interrupts_recording():
            self.recording.distrust()
        if self.tests_identity and _is_users(frame):  # New lines may reach an array that is lifted.
            self.vetter.expose(frame, Obstacle.SEES_TRACERS)
        if _is_users(frame):
            self.vetter.vet(frame)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Hook | None:
        code = frame.f_code
        origin = origin_of_file(code.co_filename)
        if origin is Origin.RUNTIME:
            self._enter_runtime(frame)
            return None
        if origin is Origin.LIBRARY:
            if _is_users(frame.f_back):
                self._enter_library(frame)
            self._enter_inherited(frame)
            return super()._on_call(frame, event, argument)
        if _is_boilerplate(frame):
            return None
        hook = self._hooks.get(id(code)) or self._hooks.setdefault(id(code), self._hook_for(frame))
        known = self.expected.functions.get(id(code))
        if self.coverage.functions[id(code)].globals is not frame.f_globals:
            self.recording.keep_python(Obstacle.UNGUARDED, "it runs code with two sets of globals")
        if frame.f_builtins is not vars(builtins) or type(frame.f_globals) is not dict:
            self.recording.keep_python(Obstacle.UNGUARDED, "it runs code with builtins of its own")
        if known is None or known.globals is not frame.f_globals:
            self._surprise(frame)
        elif self.surprised and origin is Origin.USER:  # It may be given other values now.
            self.vetter.vet(frame)
        return hook

    def _enter_runtime(self, frame: FrameType) -> None:
        """Note what the runtime is about to depend on, or do, without telling the recorder."""
        code, coverage, expected = frame.f_code, self.coverage, self.expected
        if setting := _READERS_OF_SETTINGS.get(id(code)):
            coverage.settings.add(setting)
            self.surprised |= setting not in expected.settings
        elif id(code) in _METHODS_OF_VARIABLES:
            variable = frame.f_locals["self"]
            if not all(is_inert(x) or isinstance(x, Variable | Device) for x in _arguments(frame)):
                self._keep_from_looking(code.co_name)
            if issubclass(type(variable), Variable) and variable.made_in != self.recording.serial:
                coverage.methods.add(method := (type(variable), code.co_name))
                self.surprised |= method not in expected.methods
        elif _is_users(frame.f_back):
            module = str(frame.f_globals.get("__name__"))
            if code.co_name in _TAPE_PROPERTIES:
                self.recording.keep_python(Obstacle.TAPE)
            elif not may_call_runtime(module, code.co_name):
                self.recording.keep_python(Obstacle.UNGUARDED, f"it calls {code.co_name}")

    def _enter_library(self, frame: FrameType) -> None:
        """A library's code is not watched, so it may get only values with nothing to hide."""
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if not may_run_unwatched(module, name):
            self.recording.keep_python(Obstacle.UNGUARDED, f"it runs {module}.{name}")
        elif module.startswith("numpy") and not all(map(is_inert, _arguments(frame))):
            self._keep_from_looking(name)

    def _enter_inherited(self, frame: FrameType) -> None:
        """A method that the user's class has from a library reads what no watched line names."""
        code = frame.f_code
        if not code.co_argcount or code.co_varnames[0] not in ("self", "cls"):
            return
        holder: Any = frame.f_locals.get(code.co_varnames[0])
        kind = holder if issubclass(type(holder), type) else type(holder)
        if origin_of_class(kind) is Origin.USER:
            probes = {(kind, name, False) for name in attributes_in(code)}
            self.coverage.probes |= probes
            self.surprised |= not probes <= self.expected.probes

    def _keep_from_looking(self, name: str) -> None:
        self.recording.keep_python(Obstacle.UNGUARDED, f"it gives {name} an object to look into")

    def _hook_for(self, frame: FrameType) -> Hook:
        code, lines, is_users = frame.f_code, set[int](), _is_users(frame)
        self.coverage.functions[id(code)] = Ran(code, frame.f_globals, lines)
        known = self.expected.functions.get(id(code))
        misses = (AttributeError, NameError) if is_users else ()
        may_decline = code.co_name == "__getattr__"
        inspects = is_users and inspected_in(code)
        filling = Filling(self.recording, code) if is_users and filled_on(code) else None
        # A computed name shows only in the call, so these builtins are shadowed meanwhile.
        for name in PROBES:
            if name in code.co_names and name not in frame.f_globals:
                self._spied.append((frame.f_globals, name))
                frame.f_globals[name] = functools.partial(self._spy, getattr(builtins, name))

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            if is_users:
                self.recording.site = None
            if event == "line" and frame.f_lineno not in lines:
                lines.add(frame.f_lineno)
                if known is not None and frame.f_lineno not in known.lines:
                    self._surprise(frame)
            elif (
                event == "exception"
                and issubclass(argument[0], misses)
                and not (may_decline and cpython.raises_or_calls(frame))
            ):
                self.recording.keep_python(Obstacle.UNGUARDED, f"it handles {argument[0].__name__}")
            elif event == "exception" and is_users and not issubclass(argument[0], _ENDS):
                self.coverage.handles_error = True
                self.surprised |= not self.expected.handles_error
            if filling and not self.tests_identity:
                filling.observe(frame, event)
            if inspects or (is_users and self._has_onlookers):
                self._on_line(frame, event, argument)

        return hook

    def _spy(self, builtin: Callable[..., Any], holder: Any, name: str, *rest: Any) -> Any:
        if threading.get_ident() != self._thread or not (isinstance(name, str) and self._hook):
            return builtin(holder, name, *rest)
        caller = sys._getframe(1)
        by_user = _is_users(caller)
        probes = {(type(each), name, by_user) for each in sharing_attributes(holder)}
        self.coverage.probes |= probes
        if not probes <= self.expected.probes:
            self._surprise(caller)
        if by_user and name in _TAPE_PROPERTIES and hasattr(type(holder), name):
            self.recording.keep_python(Obstacle.TAPE)
        if type(holder) is Tracer and (builtin is setattr or tells_tracer(holder.__class__, name)):
            holder = read(holder) if by_user else holder
        found = builtin(holder, name, *rest)
        if by_user and self.surprised and builtin is getattr:
            self.vetter.vet(caller, found)
        return found


def _of_its_type(value: Any) -> Any:
    """An abstract base class would judge a tracer by its own special methods."""
    if type(value) is not Tracer or value.__class__ is np.ndarray:
        return np.empty(0) if type(value) is Tracer else value
    return value.__class__(0)


def _arguments(frame: FrameType) -> list[Any]:
    return [value for name, value in frame.f_locals.items() if name not in ("self", "cls")]


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.USER


def _is_boilerplate(frame: FrameType) -> bool:
    """Tell whether generated code belongs to a named tuple, or to one of our data classes."""
    is_generated = frame.f_code.co_filename == "<string>"
    module = str(frame.f_globals.get("__name__"))
    return is_generated and module.startswith(("namedtuple_", "staticgraph."))
