"""A Python function as it is at one moment, with every global, cell and helper that it reads.

numba takes those for constants. So they are copied here, name the compiled code, and are watched.
"""

from __future__ import annotations

import builtins
import dis
import functools
import hashlib
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_ABSENT = object()
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_LIBRARIES = {"builtins", "cmath", "math", "numba", "numpy", "operator", "_operator", "staticgraph"}
_PURE_BUILTINS = frozenset(
    {
        "abs",
        "all",
        "any",
        "bool",
        "divmod",
        "enumerate",
        "float",
        "int",
        "isinstance",
        "len",
        "list",
    }
    | {"max", "min", "pow", "range", "reversed", "round", "slice", "sum", "tuple", "zip"}
)
_STATEFUL = frozenset({"random", "config", "global_config", "get_dtype", "report"})
_CODE_FIELDS = (
    "co_code", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_argcount",
    "co_kwonlyargcount", "co_flags", "co_exceptiontable",
)  # fmt: skip

Jit = Callable[[FunctionType, Any], Any]
"""Takes a function's copy and the original, which may be numba's, and returns what to call."""


@dataclass(eq=False)
class _Function:
    original: Any
    code: CodeType
    defaults: Any = None
    names: dict[str, Any] = field(default_factory=dict)
    cells: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class _Module:
    name: str
    members: dict[str, Any] = field(default_factory=dict)


class Snapshot:
    """Two are equal if their functions compute the same."""

    def __init__(self, function: Any) -> None:
        self.name: str = getattr(function, "__name__", "kernel")
        self.is_portable = True
        """Whether `digest` means the same in another process."""
        self.is_closed = True
        """Whether the function can neither read nor change anything but what is watched here."""
        self._facts: list[Any] = []
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._arrays: list[tuple[np.ndarray, tuple[Any, ...]]] = []
        self._seen: dict[Any, Any] = {}
        self._root = self._freeze(function, frozenset())
        self.digest = hashlib.sha256(repr(self._facts).encode()).hexdigest()[:40]
        del self._facts, self._seen

    def is_current(self) -> bool:
        for read, value in self._watched:
            if (now := read()) is not value and not _is_equal_atom(now, value):
                return False
        return all([_contents(array) == contents for array, contents in self._arrays])

    def thawed(self, jit: Jit) -> Any:
        """Return a copy of the function that reads only copies, each function through `jit`."""
        return _thaw(self._root, jit, {})

    def __eq__(self, other: object) -> bool:
        return type(other) is Snapshot and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return self.digest

    def _read(self, read: Callable[[], Any], attributes: frozenset[str] = frozenset()) -> Any:
        self._watched.append((read, value := read()))
        return self._freeze(value, attributes)

    def _freeze(self, value: Any, attributes: frozenset[str]) -> Any:
        """`attributes` are those that the code which reads `value` may ask of a module."""
        kind, facts = type(value), self._facts
        has_memory = isinstance(value, np.ndarray | np.void)  # A record is a view of its array.
        if value is _ABSENT:
            facts.append("absent")
        elif kind in _ATOMS or (isinstance(value, np.dtype | np.generic) and not has_memory):
            facts.append((kind.__name__, value, getattr(value, "dtype", None)))
        elif isinstance(value, tuple):
            facts.append((kind.__name__, getattr(value, "_fields", len(value))))
            return getattr(kind, "_make", tuple)([self._freeze(x, attributes) for x in value])
        elif has_memory and not value.dtype.hasobject:
            self.is_closed &= kind is np.ndarray  # A subclass may have more state.
            self._arrays.append((value, contents := _contents(value)))
            facts.append((kind.__name__, *contents[:2], hashlib.sha256(contents[2]).digest()))
            return value.copy()
        elif (key := (id(value), attributes if isinstance(value, ModuleType) else 0)) in self._seen:
            facts.append(("again", list(self._seen).index(key)))
            return self._seen[key]
        elif getattr(kind, "is_composed", False):  # Its `parts`, a tuple, are all that it is.
            self._seen[key] = value
            self._read(functools.partial(getattr, value, "parts"))
        elif is_jitted(value):
            facts.append((value.targetoptions, value.locals, declared_signatures(value)))
            return self._function(key, value, value.py_func)
        elif name := _library_name(value):
            facts.append(name)
            self.is_closed &= _STATEFUL.isdisjoint(name.split(".")) and name not in _IMPURE_BUILTINS
        elif kind is FunctionType:
            return self._function(key, value, value)
        elif isinstance(value, ModuleType):
            module = self._seen[key] = _Module(value.__name__)
            for name in sorted(attributes.intersection(dir(value))):
                facts.append(name)
                read = functools.partial(getattr, value, name, _ABSENT)
                module.members[name] = self._read(read, attributes)
            return module
        else:
            facts.append(id(value))  # It is kept, so no other object can take its id.
            self.is_portable = self.is_closed = False
        return value

    def _function(self, key: Any, original: Any, function: FunctionType) -> _Function:
        code = function.__code__
        frozen = self._seen[key] = _Function(original, code)
        self._watched.append((functools.partial(getattr, function, "__code__"), code))
        facts, names, attributes, stores = _read_code(code)
        self._facts.append(facts)
        self.is_closed &= not (stores or attributes & _STATEFUL or function.__kwdefaults__)
        frozen.defaults = self._read(functools.partial(getattr, function, "__defaults__"))
        for name in names:
            read = functools.partial(function.__globals__.get, name, _ABSENT)
            frozen.names[name] = value = self._read(read, attributes)
            self.is_closed &= value is not _ABSENT or name in _PURE_BUILTINS
        for cell in function.__closure__ or ():
            frozen.cells.append(self._read(functools.partial(_in_cell, cell), attributes))
        return frozen


_IMPURE_BUILTINS = {f"builtins.{name}" for name in vars(builtins).keys() - _PURE_BUILTINS}


def is_jitted(value: Any) -> bool:
    """Tell whether this is what `numba.njit` returns, without importing numba."""
    registry = sys.modules.get("numba.core.registry")
    return registry is not None and type(value) is registry.CPUDispatcher


def declared_signatures(dispatcher: Any) -> list[Any]:
    return [] if dispatcher._can_compile else dispatcher.nopython_signatures


def _library_name(value: Any) -> str | None:
    """Return the name of a module, class, function or type that a library's version settles."""
    module: Any
    if isinstance(value, ModuleType):
        module, name = value.__name__, ""
    elif type(value).__module__.startswith("numba.core.types"):
        module, name = "numba", str(value)
    elif isinstance(value, np.ufunc):
        module, name = "numpy", value.__name__
    else:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    if not isinstance(module, str) or module.partition(".")[0] not in _LIBRARIES:
        return None
    is_published = isinstance(value, ModuleType) or module == "numba"
    is_published = is_published or getattr(sys.modules.get(module), name, None) is value
    return f"{module}.{name}" if is_published else None


def _is_equal_atom(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in _ATOMS and repr(a) == repr(b)


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> tuple[list[Any], list[str], frozenset[str], bool]:
    """Return all that it does, its globals, its attributes, and whether it reaches further."""
    facts: list[Any] = []
    names, attributes, stores = set[str](), set[str](), False
    for each in _nested(code):
        facts += operator.attrgetter(*_CODE_FIELDS)(each)
        facts += ["code" if isinstance(x, CodeType) else x for x in each.co_consts]
        attributes.update(each.co_names)
        for step in dis.get_instructions(each):
            names.update([step.argval] * (step.opname == "LOAD_GLOBAL"))
            stores |= step.opname in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
            stores |= step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    return facts, sorted(names), frozenset(attributes), stores


def _thaw(frozen: Any, jit: Jit, made: dict[Any, Any]) -> Any:
    if isinstance(frozen, tuple):
        return getattr(type(frozen), "_make", tuple)([_thaw(x, jit, made) for x in frozen])
    if not isinstance(frozen, _Function | _Module):
        return frozen
    if frozen in made:
        return made[frozen]
    if isinstance(frozen, _Module):
        made[frozen] = module = ModuleType(frozen.name)
        vars(module).update({name: _thaw(x, jit, made) for name, x in frozen.members.items()})
        return module
    names: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}
    cells = tuple([CellType() for _ in frozen.cells])
    copy = FunctionType(frozen.code, names, None, _thaw(frozen.defaults, jit, made), cells)
    made[frozen] = jit(copy, frozen.original)  # First, since it may call itself.
    names.update(
        {name: _thaw(x, jit, made) for name, x in frozen.names.items() if x is not _ABSENT}
    )
    for cell, value in zip(cells, frozen.cells, strict=True):
        if value is not _ABSENT:
            cell.cell_contents = _thaw(value, jit, made)
    return made[frozen]
