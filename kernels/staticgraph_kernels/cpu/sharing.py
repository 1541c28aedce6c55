"""Subroutines that many kernels call, so that LLVM compiles each of them once.

LLVM's time goes by the number of loops, and most of a contraction's are in its tiles and packers.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Protocol

from staticgraph_kernels.cpu.frame import ATTRIBUTES, SYMBOL
from staticgraph_kernels.llvm import Function, Index, module_text


class Subroutine(Protocol):
    """A hashable recipe. Each of its numbers is an int, or a name that `Arguments` gave out."""

    def __hash__(self) -> int: ...

    def emit(self, function: Function) -> None: ...


class Arguments:
    """What one call passes."""

    def __init__(self, *, is_shared: bool = True, **pointers: str) -> None:
        self.is_shared, self.pointers = is_shared, pointers
        self.numbers: list[Index] = []

    def passed(self, number: Index) -> str:
        """Return the subroutine's name for a number, so that one copy serves all its values."""
        self.numbers.append(number)
        return f"%n{len(self.numbers) - 1}"

    def built_in(self, number: Index) -> Index:
        """Have a copy made for this number, if it is known."""
        return number if isinstance(number, int) else self.passed(number)

    def number(self, number: Index) -> Index:
        return self.passed(number) if self.is_shared else self.built_in(number)


class Calls:
    """Emits a function's calls of subroutines, and keeps the text of each by its symbol."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.texts: dict[str, str] = {}

    def __call__(self, subroutine: Subroutine, arguments: Arguments) -> None:
        pointers, numbers = arguments.pointers, arguments.numbers
        symbol, self.texts[symbol] = _module(subroutine, tuple(pointers), len(numbers))
        typed = [f"ptr {x}" for x in pointers.values()] + [f"i64 {x}" for x in numbers]
        self.function.call("void", symbol, *typed)


@functools.lru_cache(maxsize=256, typed=True)
def _module(subroutine: Subroutine, pointers: Sequence[str], numbers: int) -> tuple[str, str]:
    """Return a symbol that follows from the text, and the text."""
    parameters = [f"ptr noalias %{name}" for name in pointers]
    parameters += [f"i64 %n{number}" for number in range(numbers)]
    function = Function(f"void @{SYMBOL}({', '.join(parameters)}) {ATTRIBUTES}")
    subroutine.emit(function)
    function.do("ret void")
    text = module_text(function)
    digest = hashlib.sha256(text.encode()).hexdigest()[:32]
    symbol = f"{type(subroutine).__name__.lower()}_{digest}"
    return symbol, text.replace(SYMBOL, symbol)
