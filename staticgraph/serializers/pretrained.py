"""Loads weights that have PyTorch's names into a model that has ours."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.link import Link
from staticgraph.core.sequential import Sequential
from staticgraph.errors import explained
from staticgraph.serializers.entries import Unread
from staticgraph.serializers.fitting import misfit
from staticgraph.serializers.safetensors import opened_entries
from staticgraph.serializers.table import TableDeserializer, collect, load_table
from staticgraph.support.files import PathLike

__all__ = ["WeightReport", "load_pretrained"]

_THEIRS = {
    "W": "weight", "b": "bias", "gamma": "weight", "beta": "bias", "avg_mean": "running_mean",
    "avg_var": "running_var",
}  # fmt: skip
_OUR_COUNTER, _THEIR_COUNTER = "N", "*num_batches_tracked"
_SHOWN = 12


class WeightReport(NamedTuple):
    """What `load_pretrained` matched, and what it did not. Print it."""

    loaded: dict[str, str]
    """For each path in the model, the name in the file."""
    missing: dict[str, str]
    """For each path that the file has nothing for, the name that was looked for."""
    misfits: dict[str, str]
    """For each path whose tensor has another shape or kind, the reason."""
    unused: list[str]
    """The names in the file that no path took."""

    def __str__(self) -> str:
        problems = {
            "missing": [f"{path} (as {name})" for path, name in self.missing.items()],
            "misfit": [f"{path}: {reason}" for path, reason in self.misfits.items()],
            "unused": self.unused,
        }
        lines = [f"{len(self.loaded)} matched"]
        for kind, items in problems.items():
            lines[0] += f", {len(items)} {kind}"
            lines += [f"  {kind:7} {item}" for item in items[:_SHOWN]]
            lines += [f"  and {len(items) - _SHOWN} more"] * (len(items) > _SHOWN)
        return "\n".join(lines)


def load_pretrained(
    filename: PathLike | Iterable[PathLike],
    link: Link,
    *,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    transpose: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    strict: bool = True,
) -> WeightReport:
    """Load a safetensors file of PyTorch's or Hugging Face's into a model, and report on it.

    The path `/layer1/0/bn/gamma` takes `layer1.0.bn.weight`: `W` and `gamma` are `weight`, `b` and
    `beta` are `bias`, and `avg_mean` and `avg_var` are `running_mean` and `running_var`. Floats,
    bfloat16 included, are converted to the model's dtype. After an error nothing has changed.

    Args:
        filename: The file, or a list of shards.
        link: The model. Parameters that have no shape yet get the file's.
        rename: Regular expressions and their replacements, which are applied in turn to each name
            in the file. Or a function from that name to the new one.
        transpose: Patterns such as "*.c_fc.weight", for matrices that the file holds the other way.
            Each must match one.
        ignore: Patterns for names in the file that are to be left out.
        strict: Whether anything missing, misfit or unused is an error. Otherwise the rest loads.
    """
    files = [filename] if isinstance(filename, str | os.PathLike) else list(filename)
    transpose, ignore = ([x] if isinstance(x, str) else list(x) for x in (transpose, ignore))
    source = ", ".join(map(str, files)) or "an empty list of files"
    with contextlib.ExitStack() as stack:
        shards: list[Any] = [stack.enter_context(opened_entries(file)) for file in files]
        names = _renamed([key for shard in shards for key in shard], rename, ignore)
        _require_matrices(transpose, stored := ChainMap(*shards), source)
        table, report = _match(link, stored, names, transpose)
    if not table or (strict and (report.missing or report.misfits or report.unused)):
        fix = "use rename, transpose or ignore"
        fix += ", or load only what matches with strict=False." if table else "."
        cause = str(report).replace("\n", "\n       ")
        raise ValueError(explained(f"{source} does not match the model.", cause, fix))
    load_table(TableDeserializer(table, strict=False), source, link)
    return report


def _matches(name: str, patterns: str | Iterable[str]) -> bool:
    listed = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in listed)


def _require_matrices(patterns: Iterable[str], stored: Mapping[str, Any], source: str) -> None:
    """A square matrix fits either way, so nothing else would show a wrong pattern."""
    for pattern in patterns:
        names = [name for name in stored if _matches(name, pattern)]
        if not any(isinstance(stored[name], Unread) or stored[name].ndim == 2 for name in names):
            nearest = difflib.get_close_matches(pattern, list(stored), cutoff=0)
            cause = f"the file's nearest names are {', '.join(nearest)}."
            raise ValueError(
                explained(
                    f"transpose={pattern!r} matches no matrix in {source}.",
                    f"{names[0]} has {stored[names[0]].ndim} axes." if names else cause,
                    "match whole names with `*` and `?`, as the file has them before `rename`.",
                )
            )


def _renamed(keys: list[str], rename: Any, ignore: Any) -> dict[str, str]:
    """Return the name that the file has for each new one."""
    names: dict[str, str] = {}
    for key in keys:
        if _matches(key, ignore) or _matches(key, _THEIR_COUNTER):
            continue
        name = rename(key) if callable(rename) else key
        for pattern, replacement in rename.items() if isinstance(rename, Mapping) else ():
            name = re.sub(pattern, replacement, name)
        if name in names:
            cause = f"{names[name]} and {key} both stand for it."
            raise ValueError(explained(f"{name} comes twice.", cause, "rename or ignore one."))
        names[name] = key
    return names


def _prefixes(link: Link) -> dict[str, str]:
    """Return PyTorch's prefix for each link's path. Its `Sequential` numbers functions too."""
    links, prefixes = {path.rstrip("/"): each for path, each in link.namedlinks()}, {"": ""}
    for path, each in list(links.items())[1:]:
        above, _, name = path.rpartition("/")
        if isinstance(parent := links[above], Sequential):
            name = str(next(place for place, layer in enumerate(parent) if layer is each))
        prefixes[path] = f"{prefixes[above]}{name}."
    return prefixes


def _match(
    link: Link, stored: Mapping[str, Any], names: dict[str, str], transpose: Any
) -> tuple[dict[str, Any], WeightReport]:
    table: dict[str, Any] = {}
    report, prefixes = WeightReport({}, {}, {}, []), _prefixes(link)
    unused, parameters = dict.fromkeys(names.values()), dict(link.namedparams())
    values, first = collect(link), dict[int, str]()
    for key, value in values.items():
        path = f"/{key}"
        above, _, own = path.rpartition("/")
        if own == _OUR_COUNTER and path not in parameters:
            continue
        prefix = prefixes.get(above, above[1:].replace("/", ".") + ".")
        theirs, folder = _THEIRS.get(own, own), key.removesuffix(own)
        # A link may have both `W` and `gamma`, or a `weight` of its own. Only one can take it.
        rivals = [
            x for x in _THEIRS if x != own and _THEIRS[x] == theirs and prefix + x not in names
        ]
        is_contested = any(folder + x in values for x in (theirs, *rivals))
        wanted = prefix + (own if is_contested else theirs)
        if (name := names.get(prefix + own) or names.get(wanted)) is None:
            report.missing[path] = wanted
            continue
        unused.pop(name, None)
        tensor = stored[name]
        if isinstance(tensor, Unread):
            report.misfits[path] = tensor.reason
            continue
        tensor = tensor.T if tensor.ndim == 2 and _matches(name, transpose) else tensor
        tied = first.get(id(parameters.get(path)))
        if (reason := misfit(tensor, value)) is not None:
            fits_turned = tensor.ndim == 2 and misfit(tensor.T, value) is None
            report.misfits[path] = reason + " Its transpose would fit." * fits_turned
        elif tied and not np.array_equal(tensor, table[tied], equal_nan=True):
            report.misfits[path] = f"it is tied to /{tied}, for which the file has other values."
        else:
            table[key], report.loaded[path] = tensor, name
            if path in parameters:
                first.setdefault(id(parameters[path]), key)
    # A file holds a tied weight once.
    filled = {
        id(parameters[path]): name for path, name in report.loaded.items() if path in parameters
    }
    for path in [path for path in report.missing if id(parameters.get(path)) in filled]:
        report.loaded[path] = filled[id(parameters[path])]
        del report.missing[path]
    report.unused.extend(unused)
    return table, report
