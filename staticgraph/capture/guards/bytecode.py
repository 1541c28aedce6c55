"""Which names the lines that a call ran can use."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from staticgraph.capture.cpython import Instruction, Role, instructions, while_lines
from staticgraph.capture.guards.classes import is_special
from staticgraph.capture.guards.dtypes import strings_in
from staticgraph.capture.guards.purity import PROBES, Impure, is_opaque_name
from staticgraph.capture.origins import Origin, origin_of_file
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.errors import Site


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
    probes: set[tuple[type, str, bool]] = field(default_factory=set)
    """What `getattr` and its kin were given: a holder's type, a name, and whether by the user."""
    handles_error: bool = False
    settings: set[str] = field(default_factory=set)
    """What the runtime read from `config`, beyond what every call depends on."""
    methods: set[tuple[type, str]] = field(default_factory=set)
    """The runtime's methods that ran on Variables from before the call."""

    def __or__(self, other: Coverage) -> Coverage:
        functions = dict(self.functions)
        for key, ran in other.functions.items():
            functions[key] = ran._replace(lines=ran.lines | functions.get(key, ran).lines)
        handles = self.handles_error or other.handles_error
        settings, methods = self.settings | other.settings, self.methods | other.methods
        return Coverage(functions, self.probes | other.probes, handles, settings, methods)


class GlobalUse(NamedTuple):
    """A global and the attributes that are taken from it straight away, as in `np.linalg.norm`."""

    ran: Ran
    names: tuple[str, ...]
    site: Site


class Does(enum.Enum):
    LOAD_GLOBAL = enum.auto()
    LOAD_ATTRIBUTE = enum.auto()
    STORE_ATTRIBUTE = enum.auto()
    USE_CELL = enum.auto()
    STORE_CELL = enum.auto()  # Of a function that encloses this one.
    MAKE_DICT = enum.auto()
    MAKE_SET = enum.auto()
    LOAD_STRINGS = enum.auto()
    PROBE_ANY_NAME = enum.auto()  # By `getattr` or its kin, on what may be a tracer.
    COMPARE = enum.auto()
    TEST_IDENTITY = enum.auto()
    FORMAT = enum.auto()
    FORMAT_KEY = enum.auto()  # The text is only looked up.
    MUTATE = enum.auto()
    RERAISE = enum.auto()
    SEARCH = enum.auto()  # A container that is no constant, by identity first.
    LOOP = enum.auto()
    DELEGATE = enum.auto()  # By `yield from`.
    INSPECT = enum.auto()  # It must not be given a tracer. The names lead to its operand.
    IMPORT = enum.auto()
    BARRED_TO_USERS = enum.auto()  # The framework's code is known to do it harmlessly.
    BARRED = enum.auto()


class Use(NamedTuple):
    line: int | None
    does: Does
    names: tuple[str, ...] = ()


def _raise(problem: Impure) -> None:
    raise problem


class Mentions:
    """All that the covered lines can name. `refuse` is told of what no replay can stand for."""

    def __init__(self, coverage: Coverage, refuse: Callable[[Impure], None] = _raise) -> None:
        self.coverage, self._refuse = coverage, refuse
        self.references: list[GlobalUse] = []
        self.attributes: set[str] = set()
        self.users_attributes: set[str] = set()
        self.cells: set[str] = set()
        self.assigned_cells: set[str] = set()
        self.sites: dict[str, Site] = {}  # Where the user first wrote each name.
        self.loaded: set[str] = set()  # The attributes that are read, and not only assigned.
        self.assigned: set[str] = set()  # The attributes that the user's lines may assign.
        self.stored: set[str] = set()  # Those that any line may.
        self.identified: set[str] = set()  # Those that lead to the right operand of an `is`.
        self.strings: set[str] = set()  # The user's literals. The walk adds those that it meets.
        self.looked_up: set[str] = set()  # By C code, on whatever object it is given.
        self.tests_identity = self._mutates = self.probes_any_name = False
        self.keeps_text = self._formats_keys = False
        self.makes_dicts = self.makes_sets = self.takes_classes = self.searches = False
        self.reraises = self.calls_numpy = self.loops = self.has_while = False
        # An ordering of sequences raises on items that differ, and passes over the same one.
        self.compares_objects = coverage.handles_error
        for ran in coverage.functions.values():
            seen = set()
            # Sequences compare their items by identity first, and call these only for the rest.
            self.compares_objects |= ran.is_users and ran.code.co_name in _COMPARISONS
            self.has_while |= ran.is_users and not ran.lines.isdisjoint(while_lines(ran.code))
            self.makes_dicts |= ran.is_users and bool(ran.code.co_flags & inspect.CO_VARKEYWORDS)
            for line, does, names in uses_of(ran.code):
                if (line is None or line in ran.lines) and (does, names) not in seen:
                    seen.add((does, names))
                    site = Site(ran.code.co_filename, line or ran.code.co_firstlineno)
                    self._add(ran, does, names, site)
        probed = tuple(name for _, name, by_user in coverage.probes if by_user)
        self.add_attributes(probed, True)
        for _, _, action in _bars(None, probed):
            self._refuse(Impure(f"it {action[0]}"))
        self.compares_objects |= not _VIEWS.isdisjoint(probed)
        self.add_attributes(tuple(name for _, name in coverage.methods), False)
        self.assigned.update(probed if self._names_setattr else ())
        self.stored.update([name for _, name, _ in coverage.probes if self._names_setattr])
        for name in filter(_is_kept_by_c, self.assigned):
            self._refuse(Impure(f"it assigns to {name}", self.sites.get(name)))

    @property
    def _names_setattr(self) -> bool:
        return any(use.names[0] in ("setattr", "delattr") for use in self.references)

    @property
    def changes_containers(self) -> bool:
        """Whether the user's lines may change a list, a set or a dictionary, if only for a time."""
        return self._mutates or not MUTATORS.isdisjoint(self.users_attributes)

    @property
    def writes_arrays(self) -> bool:
        """Whether the user's lines may write to a real array, if only for a time."""
        return self._mutates or self.calls_numpy or not _WRITERS.isdisjoint(self.users_attributes)

    @property
    def may_assign_layout(self) -> bool:
        return not self.assigned.isdisjoint(_LAYOUT)

    @property
    def formats(self) -> bool:
        return self.keeps_text or self._formats_keys

    @property
    def reads_whole_objects(self) -> bool:
        """Whether `==` or `repr` could look at attributes that no line names."""
        return self.compares_objects or self.formats

    def _add(self, ran: Ran, does: Does, names: tuple[str, ...], site: Site) -> None:
        is_users = ran.is_users
        if does is Does.LOAD_STRINGS:
            self.strings.update(names if is_users else ())
            return
        for name in names if is_users else ():
            self.sites.setdefault(name, site)
        if does is Does.LOAD_GLOBAL:
            self.references.append(GlobalUse(ran, names, site))
            self.compares_objects |= is_users and names[0] in ("set", "frozenset", "dict")
            self.takes_classes |= is_users and names[0] == "type"
        elif does in (Does.LOAD_ATTRIBUTE, Does.STORE_ATTRIBUTE):
            self.add_attributes(names, is_users, site, does is Does.LOAD_ATTRIBUTE)
            self.assigned.update(names if is_users and does is Does.STORE_ATTRIBUTE else ())
            self.stored.update(names if does is Does.STORE_ATTRIBUTE else ())
        elif does is Does.MUTATE:
            self._mutates |= is_users
        elif does is Does.RERAISE:
            self.reraises |= is_users
        elif does is Does.SEARCH:
            self.searches |= is_users
        elif does is Does.LOOP:
            self.loops |= is_users
        elif does is Does.DELEGATE:
            self.looked_up.update(("close", "send", "throw") if is_users else ())
        elif does is Does.USE_CELL:
            self.cells.update(names)
        elif does is Does.STORE_CELL:
            self.assigned_cells.update(names if is_users else ())
        elif does is Does.MAKE_DICT:
            self.makes_dicts |= is_users
        elif does is Does.MAKE_SET:
            self.makes_sets |= is_users
            self.compares_objects |= is_users
        elif does is Does.PROBE_ANY_NAME:
            self.probes_any_name |= is_users
        elif does is Does.FORMAT:
            self.keeps_text |= is_users
        elif does is Does.FORMAT_KEY:
            self._formats_keys |= is_users
        elif does in (Does.COMPARE, Does.TEST_IDENTITY):
            self.compares_objects |= is_users
            self.tests_identity |= is_users and does is Does.TEST_IDENTITY
            self.identified.update(names if is_users else ())
        elif does is Does.IMPORT and (is_users or not names[0].startswith("staticgraph")):
            self._refuse(Impure(f"it imports {names[0]}", site))
        elif does is Does.BARRED or (does is Does.BARRED_TO_USERS and is_users):
            self._refuse(Impure(f"it {' '.join(names)}", site))

    def add_attributes(
        self, names: tuple[str, ...], is_users: bool, site: Site | None = None, loads: bool = True
    ) -> None:
        self.attributes.update(names)
        self.loaded.update(names if loads else ())
        if is_users:
            self.users_attributes.update(names)
            self.compares_objects |= not _SEARCHERS.isdisjoint(names)
            self.searches |= not {"count", "index", "remove"}.isdisjoint(names)
            self.makes_sets |= not _SET_MAKERS.isdisjoint(names)
            self.takes_classes |= "__class__" in names
            for name in filter(is_opaque_name, names):
                self._refuse(Impure(f"it uses {name}", site))


MUTATORS = frozenset({*dir(list), *dir(set), *dir(OrderedDict)}).difference(
    dir(tuple), dir(frozenset), dir(MappingProxyType)
)
# The last seven search only a dictionary or a set, whose making or changing is noted.
_BLIND_METHODS = """__getitem__ __iter__ __len__ __setitem__ append clear copy extend insert reverse
    sort add get items keys pop update values"""
_SEARCHERS = {*dir(list), *dir(set), *dir(dict)} - {*dir(object), *_BLIND_METHODS.split()} | {
    "__eq__"
}
_READERS = "T astype copy data device dtype flatten item ndim ravel reshape shape size transpose"
_WRITERS = {*dir(np.ndarray)} - {*dir(object), *_READERS.split()}  # Most take an `out`.
_SET_MAKERS = {*dir(frozenset)} - {*dir(dict)}
_COMPARISONS = ("__eq__", "__ge__", "__gt__", "__le__", "__lt__")


def _is_kept_by_c(name: str) -> bool:
    """Tell whether an assignment to this attribute may leave no sign in any dictionary."""
    return is_special(name) or name == "default_factory"


_DESCRIPTIONS = {
    "STORE_GLOBAL": "assigns to the global", "DELETE_GLOBAL": "deletes the global",
    "LOAD_BUILD_CLASS": "defines a class", "LOAD_NAME": "evaluates",
    "MATCH_CLASS": "matches a class",
}  # fmt: skip
_ATOMS = (Role.LOCAL, Role.CELL, Role.GLOBAL, Role.CONSTANT)
_LAYOUT = ("shape", "dtype", "strides", "real", "imag")  # NumPy lets code assign these.
_OF_TRACERS = frozenset(x for x in dir(Tracer) if x.startswith("_") and not x.endswith("__"))
_FIELD_ATTRIBUTE = re.compile(r"\.([^.\[{}!:]+)")
_VIEWS = frozenset({"keys", "items"})  # These have a set's operators.
_EXACT_TYPES = {"bytes", "complex", "float", "float64", "ndarray"}  # Their methods refuse a tracer.
# These methods of a real array refuse a tracer as `out`.
_FILLERS = {
    "argmax", "argmin", "choose", "compress", "cumprod", "cumsum", "dot", "round", "take", "trace",
}  # fmt: skip
_OPERATORS = {*filter(is_special, dir(float))} - {*dir(object)}
_SIMPLE = {
    Role.SUPER_ATTRIBUTE: Does.LOAD_ATTRIBUTE, Role.ATTRIBUTE: Does.LOAD_ATTRIBUTE,
    Role.STORE_ATTRIBUTE: Does.STORE_ATTRIBUTE, Role.DELETE_ATTRIBUTE: Does.STORE_ATTRIBUTE,
    Role.CELL: Does.USE_CELL, Role.IMPORT: Does.IMPORT,
}  # fmt: skip


@functools.lru_cache(maxsize=2048)
def uses_of(code: CodeType) -> list[Use]:
    """Return all that a function's instructions refer to."""
    steps, uses, chained = list(instructions(code)), list[Use](), 0
    for position, (role, opcode, name, line, is_joined) in enumerate(steps):
        before = None if is_joined or not position else steps[position - 1]
        after_constant = before is not None and before.role is Role.CONSTANT
        if role is Role.ATTRIBUTE and name in _VIEWS and not _is_looped(steps, position):
            uses.append(Use(line, Does.COMPARE))
        elif role is Role.ATTRIBUTE and name == "__class__" and not _is_self(before):
            uses.append(_holder_of(steps, position, "takes the class of a value"))
        elif role is Role.ATTRIBUTE and name in _OPERATORS and not _may_be_super(before):
            uses.append(Use(line, Does.BARRED_TO_USERS, ("calls the operator", name)))
        elif role is Role.ATTRIBUTE and name in _FILLERS and _is_given_out(steps, position):
            uses.append(Use(line, Does.BARRED_TO_USERS, ("gives `out` to", name)))
        elif role is Role.ATTRIBUTE and name == "flat" and _is_indexed(steps, position):
            uses.append(Use(line, Does.BARRED_TO_USERS, ("indexes `flat`",)))
        if position < chained:
            continue
        if role is Role.CONSTANT:
            uses.append(Use(line, Does.LOAD_STRINGS, tuple(strings_in(name))))
            if type(name) is bytes and steps[position + 1].role is Role.ATTRIBUTE:
                uses.append(Use(line, Does.BARRED_TO_USERS, ("takes a method from bytes",)))
        elif role is Role.GLOBAL:
            names = _chain(steps, position)
            uses.append(Use(line, Does.LOAD_GLOBAL, names))
            chained = position + len(names)
            if name == "type":
                uses.append(_operand_of_type(steps, position))
            elif name in PROBES and not _is_plain_probe(steps, position):
                uses.append(Use(line, Does.PROBE_ANY_NAME))
            elif exact := _EXACT_TYPES.intersection(names[:-1]):
                uses.append(Use(line, Does.BARRED_TO_USERS, ("takes a method from", *exact)))
            uses += _bars(line, names[1:])
        elif role is Role.ATTRIBUTE and name in ("format", "format_map") and after_constant:
            fields = str(steps[position - 1].argument).partition("{")[2].rpartition("}")[0]
            uses.append(Use(line, Does.LOAD_ATTRIBUTE, tuple(_FIELD_ATTRIBUTE.findall(fields))))
            uses.append(Use(line, Does.FORMAT))
        elif name == "__setattr__" and role in _SIMPLE and _may_set_directly(code, steps, position):
            continue
        elif role in _SIMPLE:
            uses += [Use(line, _SIMPLE[role], (name,)), *_bars(line, (name,))]
            if name in _OF_TRACERS and role is not Role.CELL and not _is_self(before):
                uses.append(Use(line, Does.BARRED_TO_USERS, ("takes the private name", name)))
            if role is Role.STORE_ATTRIBUTE and name in _LAYOUT:
                uses.append(_holder_of(steps, position, f"assigns a {name}"))
            elif role is Role.DELETE_ATTRIBUTE:
                uses.append(Use(line, Does.BARRED_TO_USERS, ("deletes the attribute", name)))
            elif opcode == "STORE_DEREF" and name in code.co_freevars:
                uses.append(Use(line, Does.STORE_CELL, (name,)))
        elif "JUMP_BACKWARD" in opcode or role is Role.ITERATION:
            uses.append(Use(line, Does.LOOP))
        elif opcode == "SEND":
            uses.append(Use(line, Does.DELEGATE))
        elif role is Role.NEW_DICT:
            uses.append(Use(line, Does.MAKE_DICT))
        elif role is Role.NEW_SET:
            uses.append(Use(line, Does.MAKE_SET))
        elif role is Role.MUTATION:
            uses.append(Use(line, Does.MUTATE))
        elif role is Role.RERAISE:
            uses.append(Use(line, Does.RERAISE))
        elif role is Role.FORMAT and not (after_constant and opcode == "BINARY_OP"):
            uses.append(Use(line, Does.FORMAT_KEY if _is_key(steps, position) else Does.FORMAT))
        elif role is Role.IDENTITY and not after_constant:
            uses.append(_test_of_identity(steps, position))
        elif role is Role.EQUALITY and not (after_constant and opcode.endswith("_OP")):
            uses.append(Use(line, Does.COMPARE))
            if opcode == "CONTAINS_OP" and not (
                steps[position - 2].role is Role.CONSTANT and before and before.role in _ATOMS
            ):
                uses.append(Use(line, Does.SEARCH))
        elif opcode == "MATCH_SEQUENCE" and _arrays_match_sequences():  # A tracer does not.
            uses.append(Use(line, Does.BARRED_TO_USERS, ("matches a sequence",)))
        elif role is Role.UNKNOWN:
            action = _DESCRIPTIONS.get(opcode, f"uses the instruction {opcode}")
            uses.append(Use(line, Does.BARRED, (action, name) if type(name) is str else (action,)))
    return uses


@functools.lru_cache(maxsize=2048)
def attributes_in(code: CodeType) -> set[str]:
    """Return the attributes that a function reads, other than special ones."""
    names = {x.argument for x in instructions(code) if x.role is Role.ATTRIBUTE}
    return set(itertools.filterfalse(is_special, names))


def _is_self(step: Instruction | None) -> bool:
    return step is not None and step.role in (Role.LOCAL, Role.CELL) and step.argument == "self"


def _may_be_super(step: Instruction | None) -> bool:
    return step is not None and step.role is Role.CALL


def _taker_of(steps: list[Instruction], position: int) -> int:
    """Return where the value that is made here is used, or else where that gets hard to tell."""
    depth = 0  # Of the values above it on the stack.
    for later, step in enumerate(steps[position + 1 :], position + 1):
        if step.role in _ATOMS or step.opcode == "KW_NAMES":
            depth += step.role in _ATOMS
        elif step.operand_count is None or step.operand_count > depth:
            return later
        else:
            depth += 1 - step.operand_count
    return position


def _is_indexed(steps: list[Instruction], position: int) -> bool:
    """Tell whether an array's attribute may get an array as its index. `flat` refuses a tracer."""
    if _is_self(steps[position - 1]):
        return False
    key, taker = steps[(end := _taker_of(steps, position)) - 1], steps[end]
    is_subscript = taker.role is Role.ITEM or taker.opcode in ("STORE_SUBSCR", "COPY")
    return is_subscript and key.role is not Role.CONSTANT and key.opcode != "BUILD_SLICE"


def _is_given_out(steps: list[Instruction], position: int) -> bool:
    """Tell whether the method that is taken here may be called with the keyword `out`."""
    end = _taker_of(steps, position)
    if steps[end].operand_count is None:
        return any(_names_out(x) and x.line == steps[position].line for x in steps[end:])
    return _names_out(steps[end - 1])


def _names_out(step: Instruction) -> bool:
    return type(step.argument) is tuple and "out" in step.argument


def _is_looped(steps: list[Instruction], position: int) -> bool:
    """Tell whether a method is called at once, for a loop over its result."""
    return [x.role for x in steps[position + 1 : position + 3]] == [Role.CALL, Role.ITERATION]


def _is_key(steps: list[Instruction], position: int) -> bool:
    """Tell whether the text that is formatted here goes straight to `[]` or to `getattr`."""

    def is_part(step: Instruction) -> bool:
        return step.role in (*_ATOMS, Role.ATTRIBUTE, Role.FORMAT)

    end = position + len(list(itertools.takewhile(is_part, steps[position:])))
    if steps[end].opcode == "BUILD_STRING":
        end += 1
    elif end > position + 1:
        return False
    if (steps[end].role, steps[end].argument) == (Role.CALL, 2):
        before = itertools.takewhile(is_part, reversed(steps[:position]))
        return any((x.role, x.argument) == (Role.GLOBAL, "getattr") for x in before)
    return steps[end].role is Role.ITEM


def _is_plain_probe(steps: list[Instruction], position: int) -> bool:
    """Tell whether `getattr` or its kin is given `self`, or a literal name and at most an atom."""
    chain = _chain(steps, position + 1)
    rest = steps[position + 1 + len(chain) :]
    if _is_self(steps[position + 1]) and len(chain) == 1:
        return bool(rest) and rest[0].role in _ATOMS
    if steps[position + 1].role not in _ATOMS or len(rest) < 3 or rest[0].role is not Role.CONSTANT:
        return False
    count = 3 if rest[1].role in _ATOMS else 2
    return (rest[count - 1].role, rest[count - 1].argument) == (Role.CALL, count)


def _arrays_match_sequences() -> bool:
    """Tell whether this NumPy's arrays match a pattern such as `[a, b]`."""
    match np.empty(0):
        case []:
            return True
    return False


def _bars(line: int | None, names: tuple[str, ...]) -> list[Use]:
    """A template that is not a literal may name any attribute."""
    if {"format", "format_map"}.isdisjoint(names):
        return []
    return [Use(line, Does.BARRED_TO_USERS, ("formats with a template that is not a literal",))]


def _may_set_directly(code: CodeType, steps: list[Instruction], position: int) -> bool:
    """Tell whether this sets up a new object, or passes on a name that some line assigns."""
    if code.co_name != "__setattr__":
        return code.co_name in ("__init__", "__post_init__")
    name = code.co_varnames[1:2]
    given = list(itertools.takewhile(lambda x: x.role is Role.LOCAL, steps[position + 1 :]))
    return (
        steps[position + 1 + len(given)].role is Role.CALL
        and tuple(x.argument for x in given[-2:-1]) == name
        and not any(x.role is Role.STORE_LOCAL and x.argument in name for x in steps)
    )


def _chain(steps: list[Instruction], start: int) -> tuple[str, ...]:
    """Return the name that is loaded at `start`, and the attributes taken from it straight away."""
    end = start + 1
    while steps[end].role is Role.ATTRIBUTE and not steps[end].is_joined:
        end += 1
    return tuple(step.argument for step in steps[start:end])


def _operand_of_type(steps: list[Instruction], position: int) -> Use:
    end = position + 1 + len(_chain(steps, position + 1))
    is_simple = (steps[end].role, steps[end].argument) == (Role.CALL, 1) and not steps[
        end
    ].is_joined
    return _inspection(steps, position + 1, is_simple, "takes the type of a value")


def _holder_of(steps: list[Instruction], position: int, action: str) -> Use:
    """Return the use of the value whose attribute is taken or assigned here."""
    start = position - 1
    while steps[start].role is Role.ATTRIBUTE:
        start -= 1
    is_simple = not any(step.is_joined for step in steps[start + 1 : position + 1])
    use = _inspection(steps, start, is_simple, action)
    return use._replace(names=use.names[: position - start])


def _test_of_identity(steps: list[Instruction], position: int) -> Use:
    """The left operand waits on the stack, where a tracer cannot be replaced if new code runs."""
    start, names = position - 1, list[str]()
    while True:
        if steps[start].role is Role.ATTRIBUTE:
            start, names = start - 1, [steps[start].argument, *names]
        elif steps[start].role is Role.ITEM and steps[start - 1].role in _ATOMS:
            start, names = start - 2, ["__getitem__", *names]
        else:
            break
    is_joined = any(step.is_joined for step in steps[start + 1 : position + 1])
    if is_joined or steps[start].role not in _ATOMS:
        return Use(steps[position].line, Does.BARRED_TO_USERS, ("computes an operand of `is`",))
    return Use(steps[position].line, Does.TEST_IDENTITY, tuple(names))


def _inspection(steps: list[Instruction], start: int, is_simple: bool, action: str) -> Use:
    """Return the use of an operand, which has to be known as soon as its line begins."""
    root, names = steps[start], _chain(steps, start)
    stores = (Role.STORE_LOCAL, Role.STORE_ATTRIBUTE)
    is_assigned = any(
        (x.role in stores or x.opcode == "STORE_DEREF")
        and x.line == root.line
        and x.argument in names
        for x in steps[:start]
    )
    if is_simple and root.role in (Role.LOCAL, Role.CELL) and not is_assigned:
        return Use(root.line, Does.INSPECT, names)
    return Use(root.line, Does.BARRED_TO_USERS, (action,))


@functools.lru_cache(maxsize=2048)
def inspected_in(code: CodeType) -> dict[int | None, list[tuple[str, ...]]]:
    """Return, by line, the operands that must not be tracers: a variable and its attributes."""
    found: dict[int | None, list[tuple[str, ...]]] = {}
    for line, does, names in uses_of(code):
        if does is Does.INSPECT:
            found.setdefault(line, []).append(names)
    return found
