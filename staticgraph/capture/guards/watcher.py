"""Which lines a call ran, and which names those lines use."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import dis
import functools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from staticgraph.capture.guards.purity import OPAQUE_NAMES, Impure, Origin, origin_of_file
from staticgraph.capture.tracing import array_recorder as recorder
from staticgraph.capture.tracing import memo as shortcuts
from staticgraph.capture.tracing import numpy_rules
from staticgraph.capture.tracing.array_recorder import Recorder
from staticgraph.capture.tracing.tracer import LAYOUT, refusing_new_layouts
from staticgraph.errors import Site

PROBES = ("getattr", "hasattr", "setattr", "delattr")
_RECORDING_FILES = {module.__file__ for module in (numpy_rules, recorder, shortcuts)}
_ARGPARSE = argparse.Namespace.__init__.__code__.co_filename
_TAPE_PROPERTIES = {"creator", "creator_node", "node", "rank"}


class Ran(NamedTuple):
    """The lines of one function that ran."""

    code: CodeType
    globals: dict[str, Any]
    lines: set[int]

    @property
    def is_users(self) -> bool:
        return origin_of_file(self.code.co_filename) is Origin.USER


@dataclass
class Coverage:
    functions: dict[int, Ran] = field(default_factory=dict)  # By the id of the code.
    probes: set[tuple[type, str]] = field(default_factory=set)  # Names that `getattr` was given.

    def __or__(self, other: Coverage) -> Coverage:
        functions = dict(self.functions)
        for key, ran in other.functions.items():
            functions[key] = ran._replace(lines=ran.lines | functions.get(key, ran).lines)
        return Coverage(functions, self.probes | other.probes)


class Watcher:
    """Notes the coverage of what this thread runs in a `with` block."""

    def __init__(self, recorder: Recorder, expected: Coverage) -> None:
        self.recorder, self.expected = recorder, expected
        self.coverage = Coverage()
        self.surprised = False
        self._tracers: dict[int, Callable[..., Any]] = {}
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
            self.recorder.keep_python("a debugger is tracing it")
        for namespace, name in self._spied:
            namespace.pop(name, None)
        self._cleanup.close()
        self._tracers.clear()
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
                self.recorder.keep_python("it inspects the tape")
            return None
        if code.co_filename == _ARGPARSE:
            self.recorder.keep_python("it searches, compares or formats a whole Namespace")
        if origin is Origin.LIBRARY or (code.co_filename == "<string>" and _is_boilerplate(frame)):
            return None
        tracer = self._tracers.get(id(code))
        if tracer is None:
            tracer = self._tracers[id(code)] = self._tracer_for(frame)
        elif self.coverage.functions[id(code)].globals is not frame.f_globals:
            self.recorder.keep_python("it runs one piece of code with two sets of globals")
        return tracer

    def _tracer_for(self, frame: FrameType) -> Callable[..., Any]:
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
                    self.recorder.keep_python(f"it handles {argument[0].__name__}")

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
    return any(kind == "store" and names[0] in LAYOUT for _, kind, names in _uses(code))


def _interrupts_recording() -> bool:
    """Tell whether code was called from the recorder, as a shape rule or a finalizer can be."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(file in _RECORDING_FILES for file in files)


def _is_users(frame: FrameType | None) -> bool:
    return frame is not None and origin_of_file(frame.f_code.co_filename) is Origin.USER


def _is_boilerplate(frame: FrameType) -> bool:
    """Tell whether generated code belongs to a named tuple, or to one of our data classes."""
    return str(frame.f_globals.get("__name__")).startswith(("namedtuple_", "staticgraph."))


class Reference(NamedTuple):
    """A global and the attributes that are taken from it straight away, as in `np.linalg.norm`."""

    ran: Ran
    names: tuple[str, ...]
    site: Site


class Mentions:
    """All that the covered lines can name."""

    def __init__(self, coverage: Coverage) -> None:
        self.coverage = coverage
        self.references: list[Reference] = []
        self.attributes: set[str] = set()
        self.users_attributes: set[str] = set()
        self.cells: set[str] = set()
        self.sites: dict[str, Site] = {}  # Where the user first wrote each name.
        self.loaded: set[str] = set()  # The attributes that are read, and not only assigned.
        self.compares_objects = self._formats = False
        for ran in coverage.functions.values():
            seen = set()
            for line, kind, names in _uses(ran.code):
                if (line is None or line in ran.lines) and (kind, names) not in seen:
                    seen.add((kind, names))
                    site = Site(ran.code.co_filename, line or ran.code.co_firstlineno)
                    self._add(ran, kind, names, site)

    @property
    def reads_whole_objects(self) -> bool:
        """Whether `==` or `repr` could look at attributes that no line names."""
        return self.compares_objects or self._formats or "format" in self.users_attributes

    def _add(self, ran: Ran, kind: str, names: tuple[str, ...], site: Site) -> None:
        is_users = ran.is_users
        for name in names if is_users else ():
            self.sites.setdefault(name, site)
        if kind == "global":
            self.references.append(Reference(ran, names, site))
            self.compares_objects |= is_users and names[0] in ("set", "frozenset", "dict")
            self._formats |= is_users and names[0] in ("str", "repr", "format")
        elif kind in ("attribute", "store"):
            self.add_attributes(names, is_users, site, loads=kind == "attribute")
        elif kind == "formatting":
            self._formats |= is_users
        elif kind == _EFFECTS["DELETE_ATTR"] and not is_users:
            self.add_attributes(names, is_users, site)
        elif kind == "cell":
            self.cells.update(names)
        elif kind == "comparison":
            self.compares_objects |= is_users
        elif is_users or kind != "imports" or not names[0].startswith("staticgraph"):
            raise Impure(f"it {kind} {names[0]}".rstrip(), site)

    def add_attributes(
        self, names: tuple[str, ...], is_users: bool, site: Site, loads: bool = True
    ) -> None:
        self.attributes.update(names)
        self.loaded.update(names if loads else ())
        if is_users:
            self.users_attributes.update(names)
            self.compares_objects |= "index" in names or "count" in names
            for name in OPAQUE_NAMES.intersection(names):
                raise Impure(f"it uses {name}", site)


_EFFECTS = {
    "STORE_GLOBAL": "assigns to the global", "DELETE_GLOBAL": "deletes the global",
    "IMPORT_NAME": "imports", "LOAD_BUILD_CLASS": "defines a class", "LOAD_NAME": "evaluates",
    "MATCH_CLASS": "matches a class", "DELETE_ATTR": "deletes the attribute",
}  # fmt: skip
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_USES = (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR")
_FORMAT_FIELD = re.compile(r"\{\w*(\.[\w.]+)")  # As in "{0.rate}".format(settings).
_HASHING = ("BUILD_SET", "SET_ADD", "MAP_ADD")


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, bool]]:
    """Yield each instruction, and whether a jump leads to it."""
    joined = False
    for instruction in dis.get_instructions(code):
        joined |= instruction.is_jump_target
        if instruction.opname != "EXTENDED_ARG":
            yield instruction, joined
            joined = False


@functools.lru_cache(maxsize=2048)
def _uses(code: CodeType) -> list[tuple[int | None, str, tuple[str, ...]]]:
    """Return the line, kind and names of all that a function's instructions refer to."""
    uses: list[tuple[int | None, str, tuple[str, ...]]] = []
    in_chain, after_constant = False, False
    for instruction, joined in _instructions(code):
        operation, name = instruction.opname, instruction.argval
        line = instruction.positions and instruction.positions.lineno
        if in_chain and not joined and operation in _ATTRIBUTE_LOADS:
            uses[-1] = (*uses[-1][:2], (*uses[-1][2], name))
            continue
        in_chain = operation == "LOAD_GLOBAL"
        tests_equality = operation == "COMPARE_OP" and name in ("==", "!=")
        if in_chain:
            uses.append((line or None, "global", (name,)))
        elif operation in _ATTRIBUTE_USES:
            uses.append((line or None, "attribute", (name,)))
        elif operation == "STORE_ATTR":
            uses.append((line or None, "store", (name,)))
        elif operation.startswith("FORMAT_"):
            uses.append((line or None, "formatting", ()))
        elif operation == "LOAD_CONST" and type(name) is str and _FORMAT_FIELD.search(name):
            fields = "".join(_FORMAT_FIELD.findall(name)).split(".")[1:]
            uses.append((line or None, "attribute", tuple(fields)))
        elif operation.endswith("_DEREF"):
            uses.append((line or None, "cell", (name,)))
        elif operation in _EFFECTS:
            uses.append((line or None, _EFFECTS[operation], (name if type(name) is str else "",)))
        elif operation in _HASHING or (
            (tests_equality or operation in ("IS_OP", "CONTAINS_OP"))
            and (joined or not after_constant)
        ):
            uses.append((line or None, "comparison", ()))
        after_constant = operation == "LOAD_CONST"
    return uses
