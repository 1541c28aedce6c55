"""Which names the lines that a call ran can use."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from staticgraph.capture.guards.purity import OPAQUE_NAMES, Impure
from staticgraph.capture.origins import Origin, origin_of_file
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
    probes: set[tuple[type, str]] = field(default_factory=set)  # Names that `getattr` was given.

    def __or__(self, other: Coverage) -> Coverage:
        functions = dict(self.functions)
        for key, ran in other.functions.items():
            functions[key] = ran._replace(lines=ran.lines | functions.get(key, ran).lines)
        return Coverage(functions, self.probes | other.probes)


class GlobalUse(NamedTuple):
    """A global and the attributes that are taken from it straight away, as in `np.linalg.norm`."""

    ran: Ran
    names: tuple[str, ...]
    site: Site


class Mentions:
    """All that the covered lines can name."""

    def __init__(self, coverage: Coverage) -> None:
        self.coverage = coverage
        self.references: list[GlobalUse] = []
        self.attributes: set[str] = set()
        self.users_attributes: set[str] = set()
        self.cells: set[str] = set()
        self.sites: dict[str, Site] = {}  # Where the user first wrote each name.
        self.loaded: set[str] = set()  # The attributes that are read, and not only assigned.
        self.compares_objects = self._formats = False
        for ran in coverage.functions.values():
            seen = set()
            for line, kind, names in uses_of(ran.code):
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
            self.references.append(GlobalUse(ran, names, site))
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
def uses_of(code: CodeType) -> list[tuple[int | None, str, tuple[str, ...]]]:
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
