"""Flattens what a program can observe into plain values by path, and compares two such records."""

import collections
import functools
import re
import types

import numpy as np

import staticgraph as sg
from tests.capture.programs import prelude

MODULE = "generated_program"
_DECORATED = {"forward", "step"}  # These names are all that may differ.
_EXACT = (int, str, bytes, bytearray, range, type(None))
_ADDRESS = re.compile(" at 0x[0-9a-f]+")  # It differs between any two runs.
_ROUNDED = (float, np.generic)


def snapshot(value, path):
    """Return a list of (path, fact). Types are exact, so a tracer cannot pass for an array."""
    facts, seen = [], {}

    def visit(value, path):
        cls = type(value)
        facts.append((f"type of {path}", "Link" if issubclass(cls, sg.Link) else cls.__name__))
        if issubclass(cls, _EXACT):
            facts.append((path, _ADDRESS.sub("", repr(value))))
        elif issubclass(cls, _ROUNDED):
            facts.append((path, np.array(value)))
        elif id(value) in seen:
            facts.append((f"identity of {path}", seen[id(value)][0]))
        elif issubclass(cls, np.ndarray):
            seen[id(value)] = path, value
            facts.append((f"form of {path}", (value.dtype.str, value.shape, value.flags.writeable)))
            facts.append((path, np.array(value.filled(-1) if cls is np.ma.MaskedArray else value)))
        elif parts := _parts(value):
            if not issubclass(cls, tuple):
                seen[id(value)] = path, value
            for name, part in parts:
                visit(part, f"{path}.{name}")

    visit(value, path)
    return facts


def public_items(namespace):
    """An underscore keeps a name out of snapshots, be it the framework's or the program's."""
    return [(k, v) for k, v in namespace.items() if k[0] != "_" and k not in _DECORATED]


def _parts(value):
    cls = type(value)
    if issubclass(cls, sg.Variable):
        parts = [(name, getattr(value, name)) for name in ("array", "grad", "requires_grad")]
        return [*parts, ("name", value.name), ("is_leaf", value.creator is None)]
    if issubclass(cls, sg.Optimizer):
        rules = [param.update_rule for param in value.target.params()]
        return [("t", value.t), ("rules", [rule and (rule.t, rule.state) for rule in rules])]
    if issubclass(cls, sg.Link):
        names = [name for name, _ in value.namedparams()]
        return [("params", names), *sorted(public_items(vars(value)), key=lambda item: item[0])]
    if issubclass(cls, (dict, collections.UserDict, collections.ChainMap)):
        return list(value.items())
    if issubclass(cls, (list, tuple, set, collections.deque)):
        return list(enumerate(value))
    if cls is types.CellType:
        return [("contents", value.cell_contents)]
    if cls is functools.partial:
        return [("args", value.args), ("keywords", value.keywords), *vars(value).items()]
    if _is_the_programs(value) or cls is types.SimpleNamespace:
        return _attributes(value)
    return []


def _is_the_programs(value):
    owner = value if type(value) is types.FunctionType or isinstance(value, type) else type(value)
    return owner.__module__ in (MODULE, prelude.__name__)


def _attributes(value):
    parts = public_items(getattr(value, "__dict__", {}))
    if type(value) is types.FunctionType:
        return [*parts, ("closure", value.__closure__), ("defaults", value.__defaults__)]
    return parts + [(name, getattr(value, name)) for name in getattr(type(value), "__slots__", ())]


def _agree(expected, got):
    if not (type(expected) is type(got) is np.ndarray):
        return type(expected) is type(got) and expected == got
    return expected.tobytes() == got.tobytes() or np.allclose(
        got, expected, rtol=1e-4, atol=1e-5, equal_nan=True
    )


def first_difference(expected, got):
    """Describe the first fact in which two snapshots differ, or return None."""
    end = [("the end", None)]
    for (path, fact), (other_path, other) in zip(expected + end, got + end, strict=False):
        if path != other_path:
            return f"expected {path} = {fact!r}, got {other_path} = {other!r}"
        if not _agree(fact, other):
            return " ".join(f"{path}: expected {fact!r}, got {other!r}".split())
    return None
