"""Files that list paths, alone or with labels, as editors and spreadsheets save them."""

from __future__ import annotations

import itertools
import re
from fractions import Fraction

from staticgraph.data.readers.files import numbered_lines
from staticgraph.errors import explained
from staticgraph.support.files import PathLike

_MAX_LINE = 8192
_SEPARATORS = ",; \t\xa0"
_LABEL = re.compile(r'[,;\s]"?([-+]?[0-9]{1,20}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?)"?$')


def _rows(path: PathLike) -> list[tuple[int, str]]:
    """Return the lines without their empty cells, leaving out those that have nothing else."""
    rows = []
    for number, line in numbered_lines(path):
        if len(line) > _MAX_LINE:
            cause = f"it has {len(line):,} characters, and the limit is {_MAX_LINE:,}."
            fix = "give a file with one path on each line."
            raise ValueError(explained(f"line {number} of {path} is too long.", cause, fix))
        if row := line.lstrip("\ufeff").strip(_SEPARATORS):
            rows.append((number, row))
    return rows


def _unquoted(cell: str) -> str:
    cell = cell.strip(_SEPARATORS)
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell


def _pair(row: str) -> tuple[str, int] | None:
    found = _LABEL.search(row)
    if found is None or found[1].endswith(".000"):  # 3.000 could be three thousand.
        return None
    label = Fraction(found[1])
    return (_unquoted(row[: found.start()]), int(label)) if label.denominator == 1 else None


def read_paths(path: PathLike) -> list[str]:
    """Return the path on each line."""
    return [_unquoted(row) for _, row in _rows(path)]


def read_pairs(path: PathLike) -> list[tuple[str, int]]:
    """Return the path and the label on each line. Headings at the top are passed over."""
    rows = _rows(path)
    body = list(itertools.dropwhile(lambda row: "." not in row[1] and not _pair(row[1]), rows))
    # Among paths without a suffix, a heading cannot be told from a line that lacks its label.
    pairs = []
    for number, row in body if body and "." in body[0][1] else rows:
        if (pair := _pair(row)) is None:
            raise ValueError(
                explained(
                    f"line {number} of {path} is not a path and a label.",
                    cause=f"it reads {row!r}.",
                    fix="give each line two columns: a path, and a whole number such as 1200.",
                )
            )
        pairs.append(pair)
    return pairs
