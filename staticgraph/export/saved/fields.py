"""Reads JSON values of a saved schedule, each with a check of its type and its bounds."""

from __future__ import annotations

from typing import Any

MAX_SIZE = 2**31 - 1
MAX_TEXT = 256


class Malformed(ValueError):
    """A file breaks a rule of the format."""


def check(condition: Any, complaint: str) -> None:
    if not condition:
        raise Malformed(complaint)


def integer(value: Any, low: int = 0, high: int = MAX_SIZE) -> int:
    check(type(value) is int and low <= value <= high, f"expected an integer in [{low}, {high}]")
    return value


def items(value: Any, most: int, least: int = 0) -> list[Any]:
    fits = type(value) is list and least <= len(value) <= most
    check(fits, f"expected a list of {least} to {most} items")
    return value


def fields(value: Any, *keys: str) -> list[Any]:
    check(type(value) is dict and value.keys() == set(keys), f"expected the keys {list(keys)}")
    return [value[key] for key in keys]


def text(value: Any) -> str:
    fits = type(value) is str and len(value) <= MAX_TEXT and value.isprintable()
    check(fits, f"expected at most {MAX_TEXT} printable characters")
    return value
