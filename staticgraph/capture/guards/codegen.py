"""The text of a generated function. Values enter it as named constants, never as text."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Callable
from typing import Any, NamedTuple

from staticgraph.capture.origins import differs
from staticgraph.capture.wrappers import MISS
from staticgraph.support import patches
from staticgraph.support.configuration import LocalConfig, config

_BUILT_IN_SETTINGS = frozenset(LocalConfig.__annotations__)


def read_setting(name: str) -> str:
    """Return `config.<name>` for code that has `overrides = vars(config)`, which is quicker."""
    return f"(overrides[{name!r}] if {name!r} in overrides else LocalConfig.{name})"


class Source(NamedTuple):
    """Where a replay finds a value. In generated code it stands for its expression."""

    code: str
    label: str = ""  # As the user would write it.
    is_constant: bool = False
    field: str = ""  # The attribute that it was last taken from.

    def __str__(self) -> str:
        return self.code

    def called(self, label: str) -> Source:
        return self._replace(label=label)

    def part(self, name: str) -> Source:
        """Return an attribute that the user would not name."""
        return Source(f"{self}.{name}", self.label)


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "differs": differs}
        self._constants: dict[int, Source] = {}
        self._numbers = itertools.count()

    def constant(self, value: Any) -> Source:
        if value is None or type(value) is bool:
            return Source(repr(value), is_constant=True)
        if id(value) not in self._constants:
            name = f"c{len(self._constants)}"
            self._constants[id(value)], self.namespace[name] = Source(name, is_constant=True), value
        return self._constants[id(value)]

    def local(self, source: Source | str) -> Source:
        """Return a name for a value, so that it is computed once."""
        source = Source(source) if isinstance(source, str) else source
        if source.code.isidentifier():
            return source
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {source}")
        return source._replace(code=name)

    def unpack(self, iterable: Source | str, count: int) -> list[Source]:
        """Return names for the items of an iterable. Another length raises, and so misses."""
        names = [f"v{next(self._numbers)}" for _ in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {iterable}")
        return list(map(Source, names))

    def attribute(self, holder: Source, name: str, table: Source | None = None) -> Source:
        """Return an attribute, taken from the holder's dictionary if that is given as `table`."""
        known = self.namespace.get(holder.code)
        if type(known) is patches.WatchedModule and name in vars(known):
            table = self.constant(vars(known))  # Python's quick lookup is only for plain modules.
        if table is not None:
            code = f"{table}[{self.constant(name)}]"
        elif known is config and name in _BUILT_IN_SETTINGS:
            code = read_setting(name)
        elif name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            code = f"{holder}.{name}"
        else:
            code = f"getattr({holder}, {self.constant(name)})"
        return Source(code, f"{holder.label}.{name}", field=name)

    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def require_identity(self, source: Source | str, value: Any) -> Source:
        name = self.constant(value)
        if str(source) != name.code:
            self.miss_if(f"{source} is not {name}")
        return name

    def require_value(self, source: Source | str, value: Any) -> None:
        if value is None or type(value) is bool:
            self.require_identity(source, value)
        else:
            name = self.constant(value)
            self.miss_if(f"{source} is not {name} and differs({source}, {name})")

    def take(self, indent: int) -> list[str]:
        """Return the lines so far, indented, and start afresh."""
        lines, self.lines = self.lines, []
        return ["    " * indent + line for line in lines]

    def define(self, name: str, lines: list[str]) -> Callable[..., Any]:
        exec(compile("\n".join(lines), "<staticgraph replay>", "exec"), self.namespace)
        return self.namespace.pop(name)  # Left there, it would keep itself alive.
