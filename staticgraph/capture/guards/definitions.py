"""The part of the walk that guards definitions: globals, modules, functions and classes."""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from staticgraph.capture.guards.bytecode import Coverage, GlobalUse, Mentions
from staticgraph.capture.guards.classes import is_special, registrations
from staticgraph.capture.guards.codegen import Code, Source
from staticgraph.capture.guards.kinds import (
    fields_of,
    functions_of,
    is_framework_fixture,
    is_plumbing,
    may_be_users,
)
from staticgraph.capture.guards.purity import (
    FORMATTERS,
    PROBES,
    READ_BY_C,
    Impure,
    inherits_no_effect,
    is_converter,
    is_pure,
    looked_up_by,
    may_compare,
    may_write,
)
from staticgraph.capture.origins import (
    Origin,
    is_constant,
    is_mutable,
    nested,
    origin_of_class,
    origin_of_file,
    origin_of_module,
)
from staticgraph.core import fields
from staticgraph.core.link import Link
from staticgraph.core.recording import Immutable
from staticgraph.devices.device import Device
from staticgraph.errors import Site
from staticgraph.ir.op import Op
from staticgraph.support.arrays import loaded_cupy
from staticgraph.support.configuration import GlobalConfig, LocalConfig, config

ABSENT = object()
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_FLOATS: tuple[Any, ...] = (np.float16, np.float32, np.float64, np.longdouble)
_GENERATOR_CONTEXT = type(contextlib.contextmanager(iter)(()))


class Snapshot(NamedTuple):
    """A mutable object's contents before the call."""

    source: Source
    read: Callable[[], Any]  # Returns a list or a dictionary.
    before: Any
    instance: Any = None  # Set if these are its attributes.


class DefinitionWalk:
    """A subclass visits the data that definitions lead to."""

    def __init__(self, coverage: Coverage) -> None:
        self.mentions = Mentions(coverage)
        self.code = Code()
        self.reached: dict[int, tuple[Any, Source]] = {}  # By the object's id.
        self.snapshots: list[Snapshot] = []
        self.explored_code: set[int] = set()
        self.facts: dict[str, str] = {}  # For telling the user what has changed.
        self._explored: set[Any] = set()
        self._probes: dict[type, set[str]] = defaultdict(set)
        self.classes: set[type] = set()
        self.class_names: set[str] = set()  # The members that the call may look up.
        self.changeable: dict[type, list[Source]] = defaultdict(list)  # By the user's lines.
        self._reaches_builtin_function = False
        for kind, name, _ in coverage.probes:
            self._probes[kind].add(name)

    def visit(self, value: Any, source: Source, is_state: bool = False) -> None:
        raise NotImplementedError

    def _visit_attributes(self, value: Any, source: Source) -> None:
        raise NotImplementedError

    def site_of(self, path: str) -> Site | None:
        sites = self.mentions.sites
        names = [name for name in re.findall(r"\w+", path) if name in sites]
        return sites[names[-1]] if names else None

    def refuse(self, source: Source, problem: str) -> NoReturn:
        subject = "a hyperparameter" if source.field == fields.SETTINGS else source.label
        raise Impure(f"{subject} {problem}", self.site_of(source.label))

    def _resolve(self, reference: GlobalUse) -> Callable[[], None] | None:
        """Follow a global through modules. Return what visits it, once all names are known."""
        ran, (name, *rest), site = reference
        code, namespace = self.code, ran.globals
        if name not in namespace:
            builtin = getattr(builtins, name, None)
            if name not in (*PROBES, "type") and not is_pure(builtin):
                raise Impure(f"it uses {name}, which may have an effect", site)
            self.mentions.add_attributes(tuple(rest), ran.is_users, site)
            if ran.is_users and is_pure(builtin):
                self._note_library(builtin)
            shadowed = f"{code.constant(name)} in {code.constant(namespace)}"
            found = code.attribute(code.constant(builtins), name)
            shadowed += f" or {found} is not {code.constant(builtin)}"
            return (lambda: self._once(shadowed)) if ran.is_users else None
        value, path = namespace[name], name
        expression = Source(f"{code.constant(namespace)}[{code.constant(name)}]")
        modules = []
        while rest and isinstance(value, ModuleType):
            modules.append(f"{expression} is not {code.constant(value)}")
            name, module = rest.pop(0), value
            is_users = origin_of_module(module.__name__) is Origin.USER  # Run none of its code.
            value = vars(module).get(name, ABSENT) if is_users else getattr(module, name, ABSENT)
            path = f"{path}.{name}"
            if value is ABSENT:
                raise Impure(f"{path} is not in its module", site)
            expression = code.attribute(code.constant(module), name)
        self.mentions.add_attributes(tuple(rest), ran.is_users, site)
        if not ran.is_users:
            if name.isupper() or is_framework_fixture(value):
                return None
            if is_pure(value) and not isinstance(value, abc.ABCMeta):
                is_fixed = isinstance(value, type) or not modules  # Else a patch would reach it.
                replaced = "" if is_fixed else f"{expression} is not {code.constant(value)}"
                return None if is_fixed else lambda: self._once(replaced)
            modules.clear()
            if callable(value) or value is config:
                expression = code.constant(value)

        def visit() -> None:
            for condition in modules:
                self._once(condition)
            if expression.code not in self._explored:
                self._explored.add(expression.code)
                self.visit(value, expression.called(path))

        return visit

    def _note_library(self, function: Any) -> None:
        """Note what a pure function may learn of objects. The user's name for it says nothing."""
        if self.mentions.searches and is_converter(function):
            raise Impure(
                "it searches a container, and may have an array both as a tracer and as itself"
            )
        self.mentions.keeps_text |= any(function is each for each in FORMATTERS)
        self.mentions.compares_objects |= may_compare(function)
        self.mentions.looked_up |= looked_up_by(function)
        self._reaches_builtin_function |= type(function) is BuiltinFunctionType
        self.mentions.calls_numpy |= may_write(function)
        self.mentions.makes_sets |= function is set or function is frozenset
        for shared in map(np.finfo, _FLOATS) if function is np.finfo else ():
            self._visit_tags(shared, self.code.constant(shared).called("finfo"))

    def _once(self, condition: str) -> None:
        if condition not in self._explored:
            self._explored.add(condition)
            self.code.miss_if(condition)

    def remember(self, source: Source, read: Callable[[], Any], instance: Any = None) -> None:
        self.snapshots.append(Snapshot(source, read, read(), instance))

    def _visit_fixed(self, value: Any, source: Source) -> None:
        """Explore a module, class, function or other object that is guarded by identity."""
        self.facts[source.label] = getattr(value, "__name__", type(value).__name__)
        if id(value) in self.reached:
            return
        self.reached[id(value)] = (value, source)
        if isinstance(value, abc.ABCMeta) and not issubclass(value, Link):
            self._once(registrations(self.code))
        if isinstance(value, ModuleType):
            self._visit_module(value, source)
        elif isinstance(value, type) and origin_of_class(value) is not Origin.LIBRARY:
            if not inherits_no_effect(value):
                self.refuse(source, "inherits what may have an effect")
            self._visit_class(value, is_named=True)
            self._visit_class(type(value))
        elif isinstance(value, FunctionType):
            self._visit_function(value, source)
        elif isinstance(value, GlobalConfig):
            self._visit_class(LocalConfig, is_named=True)
        elif isinstance(value, enum.Enum):
            if origin_of_class(type(value)) is Origin.USER:
                self._visit_enum_member(value, source)
        elif isinstance(value, Op | Device | Immutable):
            self._visit_tags(value, source)
        else:
            self._visit_library(value, source)

    def _visit_library(self, function: Any, source: Source) -> None:
        if not is_pure(function):
            self.refuse(source, "may have an effect")
        self._note_library(function)
        self._visit_tags(function, source)
        if isinstance(function, type):
            self._visit_library_class(function)

    def _visit_library_class(self, cls: type) -> None:
        """A library's methods are not watched, so any of them may run."""
        named = self.mentions.users_attributes
        for base in cls.__mro__:
            if origin_of_class(base) is Origin.LIBRARY and is_mutable(base):
                self.classes.add(cls)
                self.class_names |= {name for name in (*named, *vars(base)) if not is_special(name)}
                for name in sorted(named & vars(base).keys()):
                    member, holder = vars(base)[name], self.code.constant(base)
                    member = member.__func__ if type(member) is staticmethod else member
                    if not hasattr(type(member), "__get__") and not is_special(name):
                        self.visit(member, self.code.attribute(holder.called(base.__name__), name))

    def _visit_tags(self, value: Any, source: Source) -> None:
        """Guard what the user's lines may find on, or put on, an object that is not the user's."""
        kind, code = type(value), self.code
        own = vars(value) if kind.__dictoffset__ else {}
        if self.mentions.assigned:
            self.remember(source, own.copy)
        is_ours = origin_of_class(kind) is not Origin.LIBRARY
        for name in self._names_on(value, self.mentions.users_attributes):
            member = inspect.getattr_static(value, name, ABSENT) if is_ours else ABSENT
            if member is not ABSENT:
                self.classes.add(kind)
            member = ABSENT if hasattr(type(member), "__get__") else member
            if not isinstance(value, type) and (found := own.get(name, member)) is not ABSENT:
                self.visit(found, code.attribute(source, name))
            elif name in self._probes[kind] and not hasattr(value, name):
                code.miss_if(f"hasattr({source}, {code.constant(name)})")

    def _visit_enum_member(self, member: enum.Enum, source: Source) -> None:
        if not is_constant(member._value_):
            self.visit(member._value_, source.part("_value_").called(f"{source.label}.value"))
        self._visit_class(type(member))
        self._visit_attributes(member, source)

    def _names_on(self, holder: Any, names: set[str]) -> list[str]:
        return sorted(names | self._probes[type(holder)])

    def _visit_module(self, module: ModuleType, source: Source) -> None:
        members = vars(module)
        if origin_of_class(type(module)) is Origin.USER:
            self.refuse(source, "is a special kind of module")
        if origin_of_module(module.__name__) is Origin.USER or self.mentions.assigned:
            self.remember(source, members.copy)
        # Our own lines may draw from a module such as `np.random`. With `xp` they only compute.
        is_for_arrays = module is np or module is loaded_cupy()
        is_foreign = origin_of_module(module.__name__) is Origin.LIBRARY and not is_for_arrays
        names = self.mentions.attributes if is_foreign else self.mentions.users_attributes
        for member in self._names_on(module, names):
            if member in members:
                self.visit(members[member], self.code.attribute(source, member))
            elif member in self._probes[type(module)]:
                table, kind = self.code.constant(members), self.code.constant(type(module))
                self._once(f"{self.code.constant(member)} in {table}")
                fallback = self.code.constant(members.get("__getattr__"))
                self._once(f"{table}.get('__getattr__') is not {fallback}")
                self._once(f"type({self.code.constant(module)}) is not {kind}")

    def _ran(self, function: Any) -> bool:
        while isinstance(function, FunctionType):
            if id(function.__code__) in self.mentions.coverage.functions:
                return True
            function = vars(function).get("__wrapped__")
        return False

    def _visit_function(self, function: FunctionType, source: Source) -> None:
        code, body = self.code, function.__code__
        origin, wrapped = origin_of_file(body.co_filename), vars(function).get("__wrapped__")
        if origin is Origin.LIBRARY and not body.co_filename.endswith("contextlib.py"):
            self._visit_library(function, source)
            return
        if origin is Origin.USER or not source.is_constant:
            code.require_identity(source.part("__code__"), body)
        if origin in (Origin.LIBRARY, Origin.RUNTIME):
            if wrapped is not None:
                self.visit(wrapped, source.part("__wrapped__"))
                if "decoration" in vars(function):  # It passes its defaults on when it is called.
                    for name in ("__defaults__", "__kwdefaults__"):
                        code.require_identity(source.part(name), getattr(function, name))
                self._visit_attributes(function, source)
            else:
                self._visit_tags(function, source)
            if origin is Origin.LIBRARY and "self" in body.co_freevars:
                self._visit_context(function, source)
            return
        (self._visit_attributes if origin is Origin.USER else self._visit_tags)(function, source)
        if "__name__" in self.mentions.users_attributes:
            code.require_value(source.part("__name__"), function.__name__)
        if id(body) not in self.mentions.coverage.functions:
            is_lazy = body.co_flags & _LAZY  # Calling it takes its defaults, and runs no line.
            if origin is Origin.USER and (is_lazy or self.mentions.coverage.handles_error):
                self._visit_defaults(function, source)  # It may have lacked an argument.
            return
        self.explored_code.update(map(id, nested(body)))
        if origin is Origin.USER:
            self._visit_defaults(function, source)
        elif "." not in function.__qualname__:
            self._compare_defaults(function, source)
        if function.__closure__ and origin is Origin.USER and not source.is_constant:
            code.require_identity(source.part("__globals__"), function.__globals__)
        for index, cell in enumerate(function.__closure__ or ()):
            if (name := body.co_freevars[index]) in self.mentions.cells:
                found = source.part(f"__closure__[{index}]")
                self._visit_cell(
                    cell, (code.constant(cell) if source.is_constant else found).called(name)
                )

    def _visit_context(self, function: FunctionType, source: Source) -> None:
        """Guard the context manager that has decorated a function."""
        index = function.__code__.co_freevars.index("self")
        manager = inspect.getclosurevars(function).nonlocals["self"]
        found = self.code.local(source.part(f"__closure__[{index}].cell_contents"))
        if type(manager) is not _GENERATOR_CONTEXT:
            self.refuse(source, f"is decorated by a {type(manager).__name__}")
        self.code.require_identity(f"type({found})", _GENERATOR_CONTEXT)
        for part in ("func", "args", "kwds"):
            self.visit(getattr(manager, part, ABSENT), found.part(part))

    def _compare_defaults(self, function: FunctionType, source: Source) -> None:
        """Guard the defaults of a function of ours, in one step while they are constants."""
        given, by_name = function.__defaults__, function.__kwdefaults__ or {}
        if not is_constant((given, *by_name.values())):
            self._visit_defaults(function, source)
            return
        if given:
            self.code.require_value(source.part("__defaults__"), given)
        if by_name:
            self.code.miss_if(f"{source}.__kwdefaults__ != {self.code.constant(by_name.copy())}")

    def _visit_defaults(self, function: FunctionType, source: Source) -> None:
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name)
            if defaults is not None or self.mentions.coverage.handles_error:
                self.visit(defaults, self.code.attribute(source, name))

    def _visit_cell(self, cell: Any, source: Source) -> None:
        def read() -> list[Any]:
            try:
                return [cell.cell_contents]
            except ValueError:
                return []

        if not read():
            self.refuse(source, "has no value yet")
        if source.label in self.mentions.assigned_cells:  # Another function may share it.
            if id(cell) in self.reached:
                self.code.miss_if(f"{source} is not {self.reached[id(cell)][1]}")
            else:
                self.reached[id(cell)] = (cell, source)
                self.changeable[CellType].append(source)
        self.remember(source, read)
        self.visit(cell.cell_contents, source.part("cell_contents"))

    def _visit_class(self, cls: type, is_named: bool = False) -> None:
        """Explore a class. Unless it `is_named`, its data is reached through instances."""
        is_named |= self.mentions.takes_classes
        if (cls, is_named) in self._explored:
            return
        self._explored.add((cls, is_named))
        self.classes.add(cls)
        code, defined = self.code, set()
        names = READ_BY_C | self.mentions.attributes | self._probes[cls] | self._probes[type(cls)]
        # Through `super` or `cls`, the user's class gets at what an instance hides.
        inherited = self.mentions.users_attributes if origin_of_class(cls) is Origin.USER else ()
        self.class_names |= names
        self._guard_untagged(cls)
        if not issubclass(cls, enum.Enum):  # The module's own lines name its tables.
            self._visit_library_class(cls)
        if issubclass(cls, enum.Enum):  # Calling, indexing or iterating over it gives any member.
            for name, member in cls.__members__.items():
                self.visit(member, code.constant(member).called(f"{cls.__name__}.{name}"))
        for base in cls.__mro__:
            origin = origin_of_class(base)
            is_users = origin is Origin.USER
            if is_users or is_named:
                self.remember(code.constant(base).called(base.__name__), vars(base).copy)
            for name, member in vars(base).items() if origin is not Origin.LIBRARY else ():
                holder = code.constant(base if name in defined else cls)
                defined.add(name)
                source = code.attribute(holder.called(base.__name__), name)
                functions = functions_of(member)
                ran = any(map(self._ran, functions))
                if is_users and name == "__new__" and issubclass(base, tuple):  # It is not watched.
                    for function in filter(inspect.isfunction, functions):
                        self._visit_defaults(function, code.constant(function).called(source.label))
                if is_users and not ran and _computes(name, member, self.mentions.identified):
                    self.refuse(source, "may compute an operand of `is`")
                if ran or (functions and name in names and may_be_users(member, base)):
                    self.class_names.add(name)
                    for function in functions:
                        self.visit(function, code.constant(function).called(source.label))
                    for field in fields_of(member) if is_users else ():
                        held = code.constant(getattr(member, field))
                        self._once(f"{code.constant(member)}.{field} is not {held}")
                elif is_users and name in names and _is_renamed_getter(name, member):
                    self.refuse(source, f"is another name for {member.__name__}")
                elif is_users and is_special(name) and name not in names:
                    self._visit_special(name, member, source)
                elif functions or name not in names or is_plumbing(member):
                    continue
                elif hasattr(type(member), "__get__"):
                    self.visit(member, code.constant(member).called(source.label))
                elif is_users or is_named or name in inherited:
                    self.visit(member, source)

    def _guard_untagged(self, cls: type) -> None:
        """Some versions of Python leave a class's tag as it is when these are assigned."""
        found, mentions = self.code.constant(cls), self.mentions
        if origin_of_class(cls) is Origin.USER and "__name__" in mentions.users_attributes:
            self._guard_names(cls)
        if origin_of_class(type(cls)) is Origin.USER:
            self.code.require_identity(f"type({found})", type(cls))
            self._visit_class(type(cls))

    def _guard_names(self, cls: type) -> None:
        for name in ("__name__", "__qualname__"):
            self.code.require_value(self.code.constant(cls).part(name), getattr(cls, name))

    def _visit_special(self, name: str, member: Any, source: Source) -> None:
        """Python calls a special method with no line naming it, so it may run unseen."""
        for function in functions_of(member) or [member]:
            is_watched = type(function) is FunctionType  # If it runs, the watcher judges it.
            if not is_watched and not is_plumbing(function) and _acts(function, name):
                self.visit(function, self.code.constant(function).called(source.label))


def _is_renamed_getter(name: str, member: Any) -> bool:
    return type(member) is GetSetDescriptorType and member.__name__ != name


def _computes(name: str, member: Any, attributes: set[str]) -> bool:
    """Tell whether a class's member may run code when one of these attributes is read."""
    if name not in attributes:
        return name == "__getattr__" and bool(attributes)
    is_method = isinstance(member, FunctionType | staticmethod | classmethod | enum.property)
    is_computed = hasattr(type(member), "__get__") and not is_method and not is_plumbing(member)
    return is_computed or name == "__getitem__"


def _acts(member: Any, name: str) -> bool:
    """Tell whether a class's member is code, and not a method of a type such as `int`."""
    owner = getattr(member, "__self__", getattr(member, "__objclass__", None))
    is_inherited = isinstance(owner, type) and owner.__module__ == "builtins"
    if is_inherited and member.__name__ in ("__getattribute__", "__setattr__", "__delattr__"):
        return member.__name__ != name  # Then it takes names that no line has as an attribute.
    return (callable(member) or hasattr(type(member), "__get__")) and not is_inherited
