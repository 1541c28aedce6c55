"""The walk over all the state that a call's code can name, made just before the call.

It refuses what could have an effect, writes a guard for all that could be read, and remembers
enough to tell afterwards what the call changed. Guards follow paths from the arguments and check
types, so they keep no model alive, and serve every model of the same build.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Container
from types import FunctionType, MemberDescriptorType, MethodDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from staticgraph.capture.guards import dtypes
from staticgraph.capture.guards.bytecode import Coverage
from staticgraph.capture.guards.classes import ClassGuard, is_special
from staticgraph.capture.guards.codegen import Source
from staticgraph.capture.guards.definitions import ABSENT, DefinitionWalk
from staticgraph.capture.guards.kinds import (
    PARTS,
    functions_of,
    is_built_in,
    keeps_its_identity,
    may_be_users,
    shows_its_address,
)
from staticgraph.capture.guards.purity import ARRAY_PROTOCOL, READ_BY_C, Impure, is_plain
from staticgraph.capture.guards.signals import has_onlookers
from staticgraph.capture.guards.text import guard_text_settings
from staticgraph.capture.guards.warned import lines_that_warn
from staticgraph.capture.origins import (
    Origin,
    equals_itself,
    is_constant,
    origin_of_class,
    origin_of_file,
)
from staticgraph.capture.tracing.array_recorder import is_liftable
from staticgraph.capture.tracing.tracer import Tracer
from staticgraph.capture.wrappers import DecoratedLink
from staticgraph.core import fields, random
from staticgraph.core.kernel import Kernel
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.scalars import Counter, Setting
from staticgraph.core.tape import Creator, VariableNode
from staticgraph.core.update_rule import Hyperparameter, UpdateRule
from staticgraph.core.variable import Variable
from staticgraph.errors import Site
from staticgraph.ir.spec import describe
from staticgraph.support.arrays import Array, is_array, is_gpu_array
from staticgraph.support.configuration import config
from staticgraph.support.spellings import AbsentMember

MAX_VALUES = 50_000
MAX_DEPTH = 50
MAX_COMPARED_BYTES = 1 << 22
"""Arrays that code can read unseen are compared on every call, up to this size in all."""
_OF_VARIABLES = frozenset(x for x in dir(Variable) if x.startswith("_") and not is_special(x))


class Walk(DefinitionWalk):
    def __init__(self, coverage: Coverage, resized: Container[int] = ()) -> None:
        super().__init__(coverage)
        self._resized = resized  # The ids of arguments whose shapes may change.
        self.instances: dict[type, list[Source]] = defaultdict(list)
        self.containers: dict[type, list[Source]] = defaultdict(list)
        self.users_dicts: list[Source] = []
        self.tables: list[tuple[Any, Source]] = []  # Objects that have a `__dict__`.
        self.variables: dict[int, dict[str, Any]] = {}  # By id: the attributes before the call.
        self.unchecked: dict[int, Array] = {}  # Arrays whose shape and dtype have no guard yet.
        self.state: dict[int, Array] = {}  # Arrays that are seen only through the recorder.
        self.compared: dict[int, Array] = {}  # Arrays that are guarded by their contents.
        self.named_state: list[tuple[Link, str]] = []  # To be lifted before the call starts.
        # Unguarded attributes: the holder, the name, the value before, and its expression.
        self.overwritten: list[tuple[Any, str, Any, Source]] = []
        self.constants: dict[int, tuple[Any, Source]] = {}  # By id: where each was first found.
        self._state_tables: set[int] = set()  # The ids of the rules' dictionaries of state.
        self._namespaces: list[tuple[SimpleNamespace, Source]] = []  # They may be read whole.
        self._members_of: dict[type, dict[str, Any]] = {}
        self._depth = self._count = self._compared_bytes = 0

    def start(self, function: Any, arguments: dict[str, Any], kwargs: dict[str, Any]) -> None:
        """Walk from a function and its arguments, which come first as they change most."""
        code, mentions = self.code, self.mentions
        for each in mentions.coverage.functions.values():
            if lines := each.lines & lines_that_warn.get(each.code, set()):
                raise Impure("it gives a warning", Site(each.code.co_filename, min(lines)))
        if (
            mentions.has_while
            and (mentions.assigned or mentions.changes_containers)
            and has_onlookers()
        ):
            raise Impure("it stores a value, and may wait for another thread to look at it")
        roots = [self._resolve(reference) for reference in mentions.references]
        # The framework reads names only for its messages, and slots only while copying.
        mentions.attributes -= {"name", "__slots__"} - mentions.users_attributes
        if "confine" not in mentions.users_attributes:
            # A range only refuses an assignment, and no call is replayed that makes or tries one.
            mentions.attributes -= {fields.RANGES} - mentions.users_attributes
        mentions.attributes |= {fields.NAME} if "name" in mentions.attributes else set()
        names = code.unpack("args", len(arguments))
        for (path, value), source in zip(arguments.items(), names, strict=True):
            self.visit(value, source.called(path))
        if kwargs:
            self.visit(kwargs, Source("kwargs", "kwargs"))
        else:
            code.miss_if("kwargs")
        self.visit(
            function, code.constant(function).called(getattr(function, "__name__", "function"))
        )
        for root in filter(None, roots):
            root()
        used = {name for reference in mentions.references for name in reference.names}
        found = code.constant(config).called("config")
        for name in ("enable_backprop", "function_hooks", *sorted(mentions.coverage.settings)):
            self.visit(getattr(config, name), code.attribute(found, name))
        self.remember(found, vars(config).copy)
        ran = {each.code.co_name for each in mentions.coverage.functions.values()}
        if "xp" in used | mentions.users_attributes or "get_array_module" in ran:
            self.visit(np, code.constant(np).called("xp"))
        counter = random.generator.counter
        self.reached[id(counter)] = (counter, code.constant(counter))
        self._visit_unnamed()
        for key in self.state.keys() & self.compared.keys() if mentions.compares_objects else ():
            self.refuse(self.reached[key][1], "is reached both as a tracer and as itself")
        self._visit_class(Variable)  # Any call may make one, and its methods are not watched.
        self.class_names.update(_OF_VARIABLES)
        # First, since another guard would run a property that a class has gained.
        guard = ClassGuard(self.classes, self.class_names)
        code.lines.insert(0, f"if {guard.condition(code)}: return MISS")

    def _visit_unnamed(self) -> None:
        """Guard what comparing, hashing and formatting learn with no line naming it."""
        code, mentions = self.code, self.mentions
        mentions.looked_up |= ARRAY_PROTOCOL if self.compared else set()
        for value, source in self.tables if mentions.looked_up else ():  # It grows meanwhile.
            self._visit_looked_up(value, source)
        if "__self__" in mentions.users_attributes and self._reaches_builtin_function:
            raise Impure("it may take a module from a function", mentions.sites.get("__self__"))
        mentions.compares_objects |= self._namespaces_may_tie()
        while True:
            mentions.keeps_text |= dtypes.may_format(mentions.strings)
            if not (mentions.reads_whole_objects and self._namespaces):
                break
            self._visit_whole(*self._namespaces.pop())
        if dtypes.may_tell_time(mentions.strings, bool(mentions.looked_up)):
            raise Impure("it names NumPy's type for dates, which can tell the time")
        if mentions.formats:
            self._guard_shown_names()
        if mentions.reraises:
            if sys.exception() is not None:
                raise Impure("it may raise the exception that its caller is handling")
            code.require_identity(f"{code.constant(sys.exception)}()", None)
        guard_text_settings(code, mentions)
        for kind, sources in [*self.instances.items(), *self.containers.items()]:
            is_hashed = mentions.makes_sets and kind.__hash__ not in (None, tuple.__hash__)
            is_shown = mentions.keeps_text and shows_its_address(kind) and self._is_in_reach(kind)
            for value, source in self.reached.values() if is_hashed or is_shown else ():
                if type(value) is kind and source in sources and not source.is_constant:
                    # A set's order and a default `repr` follow from this. It keeps nothing alive.
                    code.miss_if(f"id({source}) != {id(value)}")

    def _visit_looked_up(self, value: Any, source: Source) -> None:
        """Guard what C code would find on one of the user's objects, if it were given that."""
        kind, code, own = type(value), self.code, vars(value)
        if any(origin_of_class(base) is Origin.FRAMEWORK for base in kind.__mro__):
            return
        names, members = self.mentions.looked_up, self._members(kind)
        for name in sorted(names - self.mentions.attributes):
            if name in own:
                self.visit(own[name], code.attribute(source, name))
            elif name in members:
                code.miss_if(f"{code.constant(name)} in {source}.__dict__")
                if not isinstance(member := members[name], FunctionType | MethodDescriptorType):
                    for part in functions_of(member) or [member]:
                        self.visit(part, code.constant(part).called(f"{source.label}.{name}"))
        self.class_names |= names
        if kind is not FunctionType:
            table, absent = f"{source}.__dict__", code.constant(frozenset(names - own.keys()))
            code.miss_if(f"len({table}) != {len(own)} and not {absent}.isdisjoint({table})")

    def _guard_shown_names(self) -> None:
        """Guard the names in a `repr` of the user's classes and functions, or of an instance."""
        for cls in self.classes:
            if origin_of_class(cls) is Origin.USER and self._shows_name(cls):
                self._guard_names(cls)
        for value, source in self.reached.values() if self.mentions.keeps_text else ():
            is_function = type(value) is FunctionType
            if is_function and origin_of_file(value.__code__.co_filename) is Origin.USER:
                self.code.require_value(source.part("__qualname__"), value.__qualname__)

    def _shows_name(self, cls: type) -> bool:
        return (cls, True) in self._explored or (
            self.mentions.keeps_text and shows_its_address(cls)
        )

    def _namespaces_may_tie(self) -> bool:
        """An ordering of sequences passes over namespaces that are equal in every attribute."""
        names = [frozenset(vars(namespace)) for namespace, _ in self._namespaces]
        makes_one = id(SimpleNamespace) in self.reached or self.mentions.takes_classes
        return len(set(names)) < len(names) or (makes_one and bool(names))

    def name_of(self, value: Any) -> str:
        """Return the expression by which a replay finds an object."""
        if id(value) not in self.reached:
            raise Impure(f"it uses a {type(value).__name__} whose origin cannot be checked")
        return self.reached[id(value)][1].code

    @property
    def meets_real_arrays(self) -> bool:
        return any(array.ndim > 1 for array in self.compared.values())

    def _is_in_reach(self, kind: type) -> bool:
        """Tell whether the user's lines may get hold of an object of this type."""
        is_named = not {"hyperparam", "update_rule"}.isdisjoint(self.mentions.users_attributes)
        return is_named or not issubclass(kind, UpdateRule | Hyperparameter)

    def may_be_key(self, kind: type) -> bool:
        """Tell whether the user's lines may file objects of this type in a dictionary or a set."""
        is_in_reach = self._is_in_reach(kind) and kind.__hash__ is not None
        changes_one = any(issubclass(each, dict | set) for each in self.changeable)
        return is_in_reach and (changes_one or self.mentions.makes_dicts)

    def visit(self, value: Any, source: Source, is_state: bool = False) -> None:
        """Guard `source`, whose value is `value`. Arrays in it are state if `is_state`."""
        self._count += 1
        self._depth += 1
        if self._count > MAX_VALUES or self._depth > MAX_DEPTH:
            self.refuse(source, "leads to more state than can be checked on each call")
        if source.field == "__array_interface__":
            self.refuse(source, "points to memory that cannot be checked")
        if source.field in self.mentions.assigned and hasattr(type(value), "__del__"):
            self.refuse(source, "has a finalizer, which runs when it is replaced")
        if is_constant(value):
            is_told_apart = self.mentions.tests_identity or not equals_itself(value)
            self.mentions.strings |= dtypes.strings_in(value)
            (self.code.require_identity if is_told_apart else self.code.require_value)(
                source, value
            )
            self.facts[source.label] = repr(value)
            self.constants.setdefault(id(value), (value, source))
        elif type(value) is Tracer or is_array(value):
            self._visit_array(value, source, is_state)
        elif keeps_its_identity(value):
            self._visit_fixed(value, self.code.require_identity(source, value).called(source.label))
        elif id(value) in self.reached:
            self.code.miss_if(f"{source} is not {self.reached[id(value)][1]}")
            if id(value) in self._state_tables and not is_state:  # This way gives real arrays.
                self._state_tables.remove(id(value))
                self._visit_items(value, self.code.local(source), is_state=False)
        elif type(value) in (Setting, Counter):
            self.reached[id(value)] = (value, source)
            self.classes.add(type(value))
            self.reached[id(value.array)] = (value.array, source.part("array"))
        else:
            source = self.code.local(source)
            self.reached[id(value)] = (value, source)
            is_fixed = source.is_constant and origin_of_class(type(value)) is not Origin.USER
            if not is_fixed and not self._is_internal(value, source):
                self.code.require_identity(f"type({source})", type(value))
            self.facts[source.label] = f"a {type(value).__name__}"
            self._visit_object(value, source, is_state)
        self._depth -= 1

    def _is_internal(self, value: Any, source: Source) -> bool:
        """Tell whether this is a table of the framework's, whose type it never changes."""
        is_table = source.field in fields.TABLES and type(value) in (dict, set, Hyperparameter)
        return is_table and not self._is_named(source)

    def _is_frameworks(self, source: Source) -> bool:
        is_ours = source.field in (*fields.TABLES, fields.PERSISTENT) or source.code == "kwargs"
        return is_ours and not self._is_named(source)

    def _is_named(self, source: Source) -> bool:
        return source.field in self.mentions.users_attributes

    def _visit_array(self, value: Any, source: Source, is_state: bool) -> None:
        code, is_argument = self.code, type(value) is Tracer
        if is_argument and (value._recorder.closed or value._real is None):
            self.refuse(source, "stands for an array of another call")
        array = value._real if is_argument else value
        if not is_constant(array.dtype) or not (type(array) is np.ndarray or is_gpu_array(array)):
            self.refuse(source, "is a special kind of array")
        if id(array) in self.reached:
            code.miss_if(f"{source} is not {self.reached[id(array)][1]}")
        else:
            source = code.local(source)
            self.reached[id(array)] = (array, source)
            self.unchecked[id(array)] = array
            # Of state, the schedule checks the type too.
            if not is_state:
                code.require_identity(f"type({source})", type(array))
            # The schedule checks this too, but a miss here is quicker.
            if is_argument and id(array) not in self._resized:
                code.miss_if(f"{source}.shape != {code.constant(array.shape)}")
            if is_argument or not is_state:
                self.containers[type(array)].append(source)
        self.facts[source.label] = describe(array)
        if is_state or is_argument:
            self.state[id(array)] = array
        elif id(array) not in self.compared:
            self._compared_bytes += array.nbytes
            if self._compared_bytes > MAX_COMPARED_BYTES:
                self.refuse(source, "is too large to compare on each call; pass it as an argument")
            self.compared[id(array)] = array
            content = array.tobytes()
            found = self.reached[id(array)][1]
            code.miss_if(f"{found}.tobytes() != {code.constant(content)}")
            self.mentions.keeps_text |= array.dtype.kind in "SU"
            # Its layout decides between a view and a copy, and a write may leave no sign.
            is_usual = type(array) is np.ndarray and array.flags.carray
            if is_usual:
                code.miss_if(f"not {found}.flags.carray")
            elif type(array) is np.ndarray:
                code.miss_if(f"{found}.flags.num != {array.flags.num}")
            if not is_usual or array.ndim > 1 or "strides" in self.mentions.users_attributes:
                code.miss_if(f"{found}.strides != {code.constant(array.strides)}")
            if "flags" in self.mentions.users_attributes:
                self.refuse(source, "has flags that cannot be checked")
            if "base" in self.mentions.users_attributes:
                self.visit(array.base, code.attribute(found, "base"))
            self.facts[source.label] += f" with contents {hash(content) & 0xFFFF:04x}"
            self.remember(source, lambda: [array.shape, array.tobytes()])

    def _visit_object(self, value: Any, source: Source, is_state: bool) -> None:
        kind = type(value)
        if kind is FunctionType or kind in (*PARTS, set):
            self.containers[kind].append(source)
        if self._is_changeable(value, source):
            self.changeable[kind].append(source)
        if kind is FunctionType:
            self._visit_function(value, source)
        elif issubclass(kind, DecoratedLink):
            self.classes.add(kind)
            self.visit(value.undecorated, source.part("undecorated"))
        elif kind is Kernel:
            self._visit_kernel(value, source)
        elif kind in PARTS:
            for part in PARTS[kind]:
                found = self.code.attribute(source, part)
                self.visit(getattr(value, part), source.part(part) if part[0] == "_" else found)
            if kind is functools.partial:
                self._visit_attributes(value, source)
        elif kind is set and is_constant(items := frozenset(value)) and equals_itself(items):
            if source.field in (*fields.TABLES, fields.PERSISTENT) and not self._is_named(source):
                self.code.miss_if(f"{source} != {self.code.constant(frozenset(value))}")
            else:  # Equal sets may hold 1 and 1.0, or iterate in another order.
                self.code.require_value(f"tuple({source})", tuple(value))
                self._guard_set_layout(value, source)
            self.remember(source, lambda: [frozenset(value)])
        elif not is_plain(kind) or isinstance(value, VariableNode | Creator):
            self.refuse(source, f"is a {kind.__name__}, whose state cannot be checked")
        else:
            if isinstance(value, dict | list | tuple):
                self.containers[kind].append(source)
                self._state_tables.update([id(value)] * is_state)
                if kind is dict and not self._is_frameworks(source):
                    self.users_dicts.append(source)
                self._visit_items(value, source, is_state)
            if kind not in (dict, list, tuple):
                self.instances[kind].append(source)
                self._visit_class(kind)
                self._visit_attributes(value, source)
            if isinstance(value, Variable):
                self._visit_variable(value, source)
            if isinstance(value, defaultdict):
                self.visit(value.default_factory, self.code.attribute(source, "default_factory"))

    def _guard_set_layout(self, items: set[Any], source: Source) -> None:
        """Where a new item goes, and which is popped next, do not follow from a set's contents."""
        if "pop" in self.mentions.users_attributes:
            self.refuse(source, "is a set, which remembers where it was last popped")
        if self.mentions.changes_containers:
            self.code.miss_if(f"{source}.__sizeof__() != {items.__sizeof__()}")

    def _visit_kernel(self, kernel: Kernel, source: Source) -> None:
        """Its body runs in no Python, so the kernel itself watches what that reads."""
        code, parts = self.code, kernel.parts
        code.require_identity(source.part("parts"), parts)
        code.miss_if(f"{source}.current() != {code.constant(kernel.current())}")
        for name, function in (("out", parts.out), ("vjp", parts.vjp)):
            self.visit(function, code.constant(function).called(f"{source.label}'s {name}"))
        self._visit_tags(kernel, source)

    def _is_changeable(self, value: Any, source: Source) -> bool:
        """Tell whether a line may change this and change it back, which leaves no sign."""
        mentions, kind = self.mentions, type(value)
        is_container = issubclass(kind, list | dict | set) and not self._is_frameworks(source)
        if is_container and mentions.changes_containers:
            return True
        own = getattr(value, "__dict__", ()) if is_plain(kind) else ()
        slots = [
            k for k in mentions.assigned if type(self._members(kind).get(k)) is MemberDescriptorType
        ]
        return bool(slots) or not mentions.assigned.isdisjoint(own)

    def _visit_items(self, value: Any, source: Source, is_state: bool) -> None:
        code = self.code
        base: Any = next(b for b in (OrderedDict, dict, list, tuple) if isinstance(value, b))
        exact, of_base = type(value) is base, code.constant(base)
        keys = list(base.keys(value)) if issubclass(base, dict) else None
        if keys is None:
            self.remember(source, lambda: list(base.__iter__(value)))
            items = list(base.__iter__(value))
            names = code.unpack(source if exact else f"{of_base}.__iter__({source})", len(items))
        else:
            self.remember(source, lambda: [*base.keys(value), *base.values(value)])
            items = list(base.values(value))
            if exact and all(type(key) is str for key in keys):
                is_unordered = source.field in (fields.RULE_STATE, fields.SETTINGS)
                if (
                    is_unordered
                    and (keys or source.field == fields.RULE_STATE)
                    and self._is_internal(value, source)
                ):
                    code.miss_if(f"len({source}) != {len(keys)}")
                elif keys and self._may_show_keys(source):
                    self._guard_keys(keys, source)
                else:
                    code.miss_if(f"[*{source}] != {code.constant(keys)}" if keys else source.code)
                names = [Source(f"{source}[{code.constant(key)}]") for key in keys]
            else:
                self.mentions.compares_objects |= not all(map(is_constant, keys))
                found = code.unpack(f"{of_base}.keys({source})", len(keys))
                for key, expression in zip(keys, found, strict=True):
                    self.visit(key, expression.called(f"a key of {source.label}"))
                names = code.unpack(f"{of_base}.values({source})", len(items))
        self.facts[source.label] = f"{len(items)} items"
        for index, (item, expression) in enumerate(zip(items, names, strict=True)):
            key = keys[index] if keys and is_constant(keys[index]) else index
            # Tracers take the place of a rule's own arrays, and not of those in a list of its.
            is_lifted = is_state and is_liftable(item)
            self.visit(item, expression.called(f"{source.label}[{key!r}]"), is_lifted)

    def _may_show_keys(self, source: Source) -> bool:
        if source.code == "kwargs":
            return self.mentions.makes_dicts  # As a function that takes `**kwargs` does.
        return not self._is_frameworks(source)

    def _guard_keys(self, keys: list[str], source: Source) -> None:
        """An equal key of a subclass, such as an enum's member, prints and acts otherwise."""
        code = self.code
        for key, found in zip(keys, code.unpack(source, len(keys)), strict=True):
            name = code.constant(key)
            is_other = f" and (type({found}) is not str or {found} != {name})"
            code.miss_if(f"{found} is not {name}{is_other * (not self.mentions.tests_identity)}")

    def _visit_attributes(self, value: Any, source: Source) -> None:
        code, kind = self.code, type(value)
        own = vars(value) if kind.__dictoffset__ or isinstance(value, threading.local) else None
        members = self._members(kind)
        if own is not None:
            self.remember(source, own.copy, None if kind is FunctionType else value)
            self.tables.append((value, source))
        present, absent = [], []
        names = self.mentions.attributes
        if origin_of_class(kind) is not Origin.FRAMEWORK:
            # A library may call a method that no line names.
            names = names | READ_BY_C | (self.class_names & members.keys())
        if isinstance(value, SimpleNamespace):
            self._namespaces.append((value, source))
        for key in self._names_on(value, names):
            member = members.get(key, ABSENT)
            if key in fields.RECORDED and isinstance(value, Variable):
                continue
            if isinstance(member, MemberDescriptorType) and kind not in (FunctionType, *PARTS):
                self._visit_slot(member, value, code.attribute(source, key))
            elif own is not None and key in own:
                present.append(key)
            elif member is ABSENT:
                if key in self._probes[kind] and "__getattr__" not in members:
                    code.miss_if(f"hasattr({source}, {code.constant(key)})")
            elif not hasattr(type(member), "__get__"):
                if key in fields.FIXED_DEFAULTS and own is not None:
                    absent.append(key)
                else:
                    self.visit(member, code.attribute(source, key))
            elif own is not None and self._could_be_shadowed(kind, key):
                absent.append(key)
        if own is not None and (present or absent or "__getattr__" in members):
            self._visit_own(value, source, present, absent)

    def _visit_whole(self, namespace: SimpleNamespace, source: Source) -> None:
        own = vars(namespace)
        self.code.miss_if(f"[*{source}.__dict__] != {self.code.constant([*own])}")
        for key in sorted(own.keys() - self.mentions.attributes):
            self.visit(own[key], self.code.attribute(source, key))

    def _visit_own(self, value: Any, source: Source, present: list[str], absent: list[str]) -> None:
        """Guard attributes through the instance's dictionary, which is the quickest way."""
        code, own, kind = self.code, vars(value), type(value)
        members = self._members(kind)
        falls_back = "__getattr__" in members
        direct = len(present) < 3 and not absent and not falls_back
        direct = direct and not any(hasattr(type(members.get(key)), "__get__") for key in present)
        # An assignment would put back one that has gone, though the class's has the same value.
        direct = direct and not self.mentions.assigned.intersection(present, members)
        table = None if direct else code.local(f"{source}.__dict__")
        if falls_back:
            code.miss_if(f"{table}.keys() != {code.constant(set(own))}")
        elif len(absent) > 1 and (kind is Parameter or is_built_in(value)):
            # Nobody deletes the attributes of these, so a new one shows in their number.
            code.miss_if(f"len({table}) != {len(own)}")
        else:
            for key in absent:
                code.miss_if(f"{code.constant(key)} in {table}")
        for key in present:
            found = code.attribute(source, key, table)
            if self._is_only_overwritten(value, key):
                self.overwritten.append((value, key, own[key], found))
            else:
                self.visit(own[key], found, self._holds_state(value, key))

    def _is_only_overwritten(self, holder: Any, key: str) -> bool:
        """Tell whether this holds arrays that an earlier call left, and that no line reads."""
        mentions, value = self.mentions, vars(holder)[key]
        if key not in mentions.users_attributes or key in mentions.loaded:
            return False
        if key in self._probes[type(holder)] or isinstance(holder, SimpleNamespace):
            return False
        return not key.startswith("_") and (is_array(value) or type(value) in (list, dict))

    def _members(self, kind: type) -> dict[str, Any]:
        if kind not in self._members_of:
            bases = kind.__mro__[::-1]
            members = [pair for base in bases for pair in vars(base).items()]
            self._members_of[kind] = {k: v for k, v in members if type(v) is not AbsentMember}
        return self._members_of[kind]

    def _could_be_shadowed(self, kind: type, key: str) -> bool:
        member, is_named = self._members(kind)[key], key in self.mentions.users_attributes
        if hasattr(type(member), "__set__") or key.startswith("__"):
            return False
        owner = next(base for base in kind.__mro__ if key in vars(base))
        if origin_of_class(owner) is Origin.LIBRARY:  # Nothing tells whether it ran.
            return is_named or key in self._probes[kind]
        if key.startswith("_") and not is_named:
            return False
        functions = functions_of(member)
        is_users = may_be_users(member, owner) and (is_named or not functions)
        is_runtimes = (kind, key) in self.mentions.coverage.methods
        return is_users or is_runtimes or any(map(self._ran, functions))

    def _visit_slot(self, member: Any, holder: Any, source: Source) -> None:
        def read() -> list[Any]:
            try:
                return [member.__get__(holder)]
            except AttributeError:
                return []

        if not read():
            self.refuse(source, "has no value yet")
        self.remember(source, read)
        self.visit(read()[0], source)

    def _holds_state(self, holder: Any, key: str) -> bool:
        """Tell whether code gets this attribute's arrays only as tracers."""
        is_named = key in self.mentions.users_attributes or key in self._probes[type(holder)]
        if not isinstance(holder, Link):
            return key == fields.RULE_STATE and isinstance(holder, UpdateRule) and not is_named
        if key not in vars(holder).get(fields.PERSISTENT, ()) or not is_liftable(vars(holder)[key]):
            return False
        self.named_state.append((holder, key))  # Its link may be used without being called.
        return True

    def _visit_variable(self, variable: Variable, source: Source) -> None:
        self.variables[id(variable)] = vars(variable).copy()
        self.visit(variable.stored_array, source.part(fields.ARRAY), is_state=True)
        if fields.REQUIRES_GRAD not in self.mentions.attributes:
            found = source.part(fields.REQUIRES_GRAD).called(f"{source.label}.requires_grad")
            self.visit(variable.requires_grad, found)
        if is_array(variable.stored_grad):
            self.state[id(variable.stored_grad)] = variable.stored_grad
