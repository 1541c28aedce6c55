"""Errors that name the user's line, the cause and the fix."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
from types import FrameType
from typing import Any, NamedTuple

PACKAGE_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep
_OWN_FILES = (PACKAGE_FOLDER, "<staticgraph", contextlib.__file__)


class Site(NamedTuple):
    """A line of the user's program, and the path of the link that was running, if known."""

    file: str
    line: int
    link: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def user_site() -> Site | None:
    """Return the innermost line on the stack that is not part of this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_OWN_FILES):
            return Site(file, frame.f_lineno)
        frame = frame.f_back
    return None


def explained(summary: str, cause: str, fix: str, site: Site | None = None) -> str:
    """Lay out a message. `site` defaults to the user's current line."""
    site = site or user_site()
    lines = [f"{site}: {summary}" if site else summary]
    if site and site.text:
        lines.append(f"    {site.text}")
    return "\n".join([*lines, f"  cause: {cause}", f"  fix:   {fix}"])


class InvalidType(Exception):
    """An argument's shape or dtype is not what a function takes."""

    def __init__(self, expect: str, actual: str, msg: str | None = None) -> None:
        super().__init__(msg or f"Expect: {expect}\nActual: {actual}")
        self.expect = expect
        self.actual = actual

    def __reduce__(self) -> tuple[Any, ...]:
        # The message holds the user's line, which a second construction would lose.
        return Exception.__new__, (type(self), *self.args), {**vars(self), "args": self.args}


class ShapeError(InvalidType, ValueError):
    """Shapes or dtypes do not fit together."""

    def __init__(self, summary: str, *, cause: str, fix: str) -> None:
        super().__init__(fix, cause, explained(summary, cause, fix))


@functools.cache
def also(kind: type[Exception], chainers: type[Exception]) -> type[Exception]:
    """Return a `kind` of error that is caught too by code that expects Chainer's for its cause."""
    members = {"__init__": Exception.__init__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, chainers), {"__module__": kind.__module__, **members})


class ExportError(ValueError):
    """A model cannot be written in the format asked for."""


class UnsupportedModel(ValueError):
    """A model to be imported has operators, attributes or dtypes that staticgraph lacks."""


def refusal(summary: str, cause: str, fix: str, site: Site | None = None) -> ExportError:
    return ExportError(explained(summary, cause, fix, site))


class MissingKey(KeyError):
    """A checkpoint lacks a key that the object needs, or an archive a file that is asked for."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message, and lose its lines.
