"""The pieces of programs, read from the tables in this folder.

Their code sees the names of `prelude`, and these placeholders:

    $it     the object that `make` gave, wherever the program keeps it
    $value  what a holder is to hold
    $out    a local variable that the call returns
    $n      a number that keeps one feature's names apart from another's

A body also sees the model `self`, the argument `x`, and the array `h` that the model will take.
Arithmetic keeps to a few constants and 2x2 arrays, so that the kernel cache soon holds it all.
"""

import dataclasses
import tomllib
from collections.abc import Sequence
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    define: str = ""  # Statements at the top of the program.
    make: Sequence[str] = ()  # Expressions, any of which may give `$it`.
    later: Sequence[str] = ()  # More of them, which only a change brings.
    read: str = ""  # The expression by which a holder gives its value back.
    body: str = ""  # Statements in the decorated function.
    after_call: str = ""  # Statements in the caller, which has the call's `result`.
    changes: Sequence[str] = ()  # Statements, any of which may run between calls.
    weight: float = 1
    impure: bool = False  # It rules out replay, and so hides a missing guard of any other feature.

    @property
    def frequency(self):
        return self.weight / 2 if self.impure else self.weight


def _load(*names):
    texts = [Path(__file__).with_name(f"{name}.toml").read_text() for name in names]
    return [Feature(name, **row) for text in texts for name, row in tomllib.loads(text).items()]


HOLDERS = _load("holders")
USES = _load("values", "arrays", "effects", "errors")
SURROUNDINGS = _load("surroundings")
