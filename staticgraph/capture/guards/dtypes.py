"""Strings that name the dtypes with which NumPy does more than arithmetic."""

from __future__ import annotations

import re
from typing import Any

_TEXT = re.compile(r"[<>=|]?([STU]\d*|str_?|bytes_?|unicode)")
_TIME = re.compile(r"[<>=|]?(M8|datetime64)(\[.*\])?")


def strings_in(constant: Any) -> set[str]:
    if type(constant) in (tuple, frozenset):
        return {text for item in constant for text in strings_in(item)}
    if isinstance(constant, bytes):
        return {constant.decode("latin-1")}
    return {str(constant)} if isinstance(constant, str) else set()


def may_format(strings: set[str]) -> bool:
    """A cast to text formats whatever object it is given."""
    return any(map(_TEXT.fullmatch, strings))


def may_tell_time(strings: set[str], uses_numpy: bool) -> bool:
    """A cast of "now" or "today" to a date reads the clock."""
    asks = any(text.lower() in ("now", "today") for text in strings)
    return (asks and uses_numpy) or any(map(_TIME.fullmatch, strings))
