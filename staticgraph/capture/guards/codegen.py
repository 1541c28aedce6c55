"""The text of a generated function. Values enter it as named constants, never as text."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Callable
from typing import Any

from staticgraph.capture.guards.purity import differs

MISS = object()
"""What a replay returns when a guard fails."""


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "differs": differs}
        self._constants: dict[int, str] = {}
        self._numbers = itertools.count()

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def local(self, expression: str) -> str:
        """Return a name for the value of `expression`."""
        if expression.isidentifier():
            return expression
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        """Return names for the items of an iterable. Another length raises, and so misses."""
        names = [f"v{next(self._numbers)}" for _ in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        return names

    def attribute(self, holder: str, name: str) -> str:
        if name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            return f"{holder}.{name}"
        return f"getattr({holder}, {self.constant(name)})"

    def miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return MISS")

    def require_identity(self, expression: str, value: Any) -> str:
        name = self.constant(value)
        if expression != name:
            self.miss_if(f"{expression} is not {name}")
        return name

    def require_value(self, expression: str, value: Any) -> None:
        if value is None or type(value) is bool:
            self.require_identity(expression, value)
        else:
            name = self.constant(value)
            self.miss_if(f"{expression} is not {name} and differs({expression}, {name})")

    def take(self, indent: int) -> list[str]:
        """Return the lines so far, indented, and start afresh."""
        lines, self.lines = self.lines, []
        return ["    " * indent + line for line in lines]

    def define(self, name: str, lines: list[str]) -> Callable[..., Any]:
        exec(compile("\n".join(lines), "<staticgraph replay>", "exec"), self.namespace)
        return self.namespace.pop(name)  # Left there, it would keep itself alive.
