"""Checks for functions that take `**kwargs`."""

from __future__ import annotations

from typing import Any

__all__ = ["assert_kwargs_empty", "check_unexpected_kwargs", "parse_kwargs"]


def parse_kwargs(
    kwargs: dict[str, Any], *name_and_values: Any, **unexpected: str
) -> tuple[Any, ...]:
    """Remove and return the value of each `(name, default)`. Any other keyword is an error."""
    values = tuple([kwargs.pop(name, default) for name, default in name_and_values])
    check_unexpected_kwargs(kwargs, **unexpected)
    assert_kwargs_empty(kwargs)
    return values


def check_unexpected_kwargs(kwargs: dict[str, Any], **unexpected: str) -> None:
    """Raise `ValueError` with the given message if one of these keywords was passed."""
    for name, message in unexpected.items():
        if name in kwargs:
            raise ValueError(message)


def assert_kwargs_empty(kwargs: dict[str, Any]) -> None:
    if kwargs:
        raise TypeError(f"unexpected keyword arguments: {', '.join(map(repr, sorted(kwargs)))}")
