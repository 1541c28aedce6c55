"""The walk over all the state that a call's code can name, made just before the call.

It refuses what could have an effect, writes a guard for all that could be read, and remembers
enough to tell afterwards what the call changed. Guards follow paths from the arguments and check
types, so they keep no model alive, and serve every model of the same build.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from staticgraph.capture.guards.definitions import ABSENT, DefinitionWalk
from staticgraph.capture.guards.kinds import (
    PARTS,
    functions_of,
    is_built_in,
    is_constant_name,
    keeps_its_identity,
)
from staticgraph.capture.guards.purity import (
    Origin,
    is_constant,
    is_plain,
    origin_of_class,
)
from staticgraph.capture.guards.watcher import Coverage
from staticgraph.capture.tracing.call_recorder import is_liftable
from staticgraph.capture.tracing.tracer import Duck
from staticgraph.core import random
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.scalars import Cell, Counter
from staticgraph.core.tape import Creator, VariableNode
from staticgraph.core.update_rule import Hyperparameter, UpdateRule
from staticgraph.core.variable import Variable
from staticgraph.ir.spec import describe
from staticgraph.support.arrays import Array, is_array
from staticgraph.support.configuration import config

MAX_VALUES = 50_000
MAX_DEPTH = 50
MAX_COMPARED_BYTES = 1 << 22
"""Arrays that code can read unseen are compared on every call, up to this size in all."""

VARIABLE_INTERNALS = frozenset({"_data", "_grad", "_grad_var", "_node", "_call"})
_INSTANCE_SETTINGS = ("_initial_device", "_local_hooks", "_use_fp32_update", "_within_init_scope")
"""Their class defaults never change."""
_TABLES = ("_cells", "_children", "_hooks", "_params", "_parent", "_state", "hyperparam")


class Walk(DefinitionWalk):
    def __init__(self, coverage: Coverage) -> None:
        super().__init__(coverage)
        self.instances: dict[type, list[str]] = defaultdict(list)
        self.containers: dict[type, list[str]] = defaultdict(list)
        self.variables: dict[int, dict[str, Any]] = {}  # By id: the attributes before the call.
        self.unchecked: dict[int, Array] = {}  # Arrays whose shape and dtype have no guard yet.
        self.state: dict[int, Array] = {}  # Arrays that are seen only through the recorder.
        self.compared: dict[int, Array] = {}  # Arrays that are guarded by their contents.
        self.named_state: list[tuple[Link, str]] = []  # To be lifted before the call starts.
        # Unguarded attributes: the holder, the name, the value before, and its expression.
        self.overwritten: list[tuple[Any, str, Any, str]] = []
        self._members_of: dict[type, dict[str, Any]] = {}
        self._depth = self._count = self._compared_bytes = 0

    def start(self, function: Any, arguments: dict[str, Any], kwargs: dict[str, Any]) -> None:
        """Walk from a function and its arguments, which come first as they change most."""
        source, mentions = self.source, self.mentions
        roots = [self._resolve(reference) for reference in mentions.references]
        # The framework reads names only for its messages, and slots only while copying.
        mentions.attributes -= {"name", "__slots__"} - mentions.users_attributes
        mentions.attributes |= {"_name"} if "name" in mentions.attributes else set()
        names = source.unpack("args", len(arguments))
        for (path, value), name in zip(arguments.items(), names, strict=True):
            self.visit(value, name, path)
        if kwargs:
            self.visit(kwargs, "kwargs", "kwargs")
        else:
            source.miss_if("kwargs")
        self.visit(function, source.constant(function), getattr(function, "__name__", "function"))
        for root in filter(None, roots):
            root()
        used = {name for reference in mentions.references for name in reference.names}
        settings = [
            "enable_backprop",
            "function_hooks",
            *["dtype"] * ("get_dtype" in used | mentions.attributes),
        ]
        for name in settings:
            self.visit(getattr(config, name), f"{source.constant(config)}.{name}", f"config.{name}")
        if not {"is_debug", "set_debug"}.isdisjoint(used | mentions.attributes):
            self.visit(config.debug, f"{source.constant(config)}.debug", "config.debug")
            self.remember("config", vars(config).copy)
        if not {"xp", "get_array_module"}.isdisjoint(used | mentions.users_attributes):
            self.visit(np, source.constant(np), "xp")
        counter = random.generator.counter
        self.reached[id(counter)] = (counter, source.constant(counter))

    def visit(self, value: Any, expression: str, path: str, is_state: bool = False) -> None:
        """Guard `expression`, whose value is `value`. Arrays in it are state if `is_state`."""
        self._count += 1
        self._depth += 1
        if self._count > MAX_VALUES or self._depth > MAX_DEPTH:
            self.refuse(path, "leads to more state than can be checked on each call")
        if is_constant(value):
            self.source.require_value(expression, value)
            self.facts[path] = repr(value)
        elif type(value) is Duck or is_array(value):
            self._visit_array(value, expression, path, is_state)
        elif keeps_its_identity(value):
            self._visit_fixed(value, self.source.require_identity(expression, value), path)
        elif id(value) in self.reached:
            self.source.miss_if(f"{expression} is not {self.reached[id(value)][1]}")
        elif type(value) in (Cell, Counter):
            self.reached[id(value)] = (value, expression)
            self.reached[id(value.array)] = (value.array, f"{expression}.array")
        else:
            name = self.source.local(expression)
            self.reached[id(value)] = (value, name)
            if not is_constant_name(name) and not self._is_internal(value, path):
                self.source.require_identity(f"type({name})", type(value))
            self.facts[path] = f"a {type(value).__name__}"
            self._visit_object(value, name, path, is_state)
        self._depth -= 1

    def _is_internal(self, value: Any, path: str) -> bool:
        """Tell whether this is a table of the framework's, whose type it never changes."""
        key = path.rpartition(".")[2]
        is_table = key in _TABLES and type(value) in (dict, set, Hyperparameter)
        return is_table and key not in self.mentions.users_attributes

    def _visit_array(self, value: Any, expression: str, path: str, is_state: bool) -> None:
        source, is_argument = self.source, type(value) is Duck
        if is_argument and (value._recorder.closed or value._real is None):
            self.refuse(path, "stands for an array of another call")
        array = value._real if is_argument else value
        if array.dtype.hasobject or (
            isinstance(array, np.ndarray) and type(array) is not np.ndarray
        ):
            self.refuse(path, "is a special kind of array")
        if id(array) in self.reached:
            source.miss_if(f"{expression} is not {self.reached[id(array)][1]}")
        else:
            name = source.local(expression)
            self.reached[id(array)] = (array, name)
            self.unchecked[id(array)] = array
            # Of state, the schedule checks the type too.
            if not is_state:
                source.require_identity(f"type({name})", type(array))
            if is_argument:  # The schedule checks this too, but a miss here is quicker.
                source.miss_if(f"{name}.shape != {source.constant(array.shape)}")
                self.containers[type(array)].append(name)
        self.facts[path] = describe(array)
        if is_state or is_argument:
            self.state[id(array)] = array
        elif id(array) not in self.compared:
            self._compared_bytes += array.nbytes
            if self._compared_bytes > MAX_COMPARED_BYTES:
                self.refuse(path, "is too large to compare on each call; pass it as an argument")
            self.compared[id(array)] = array
            content = array.tobytes()
            source.miss_if(f"{self.reached[id(array)][1]}.tobytes() != {source.constant(content)}")
            self.facts[path] += f" with contents {hash(content) & 0xFFFF:04x}"
            self.remember(path, lambda: [array.shape, array.tobytes()])

    def _visit_object(self, value: Any, name: str, path: str, is_state: bool) -> None:
        kind = type(value)
        if kind is FunctionType:
            self._visit_function(value, name, path)
        elif kind in PARTS:
            for part in PARTS[kind]:
                label = path if part.startswith("__") else f"{path}.{part}"
                self.visit(getattr(value, part), f"{name}.{part}", label)
        elif kind in (set, frozenset) and is_constant(frozenset(value)):
            if all(type(item) is str for item in value):
                self.source.miss_if(f"{name} != {self.source.constant(frozenset(value))}")
            else:  # Equal sets may hold 1 and 1.0.
                self.source.require_value(f"tuple({name})", tuple(value))
            self.remember(path, lambda: [frozenset(value)])
        elif not is_plain(kind) or isinstance(value, VariableNode | Creator):
            self.refuse(path, f"is a {kind.__name__}, whose state cannot be checked")
        else:
            if isinstance(value, dict | list | tuple):
                self.containers[kind].append(name)
                self._visit_items(value, name, path, is_state)
            if kind not in (dict, list, tuple):
                self.instances[kind].append(name)
                self._visit_class(kind, path)
                self._visit_attributes(value, name, path)
            if isinstance(value, Variable):
                self._visit_variable(value, name, path)

    def _visit_items(self, value: Any, name: str, path: str, is_state: bool) -> None:
        source = self.source
        base: Any = next(b for b in (OrderedDict, dict, list, tuple) if isinstance(value, b))
        exact, of_base = type(value) is base, source.constant(base)
        keys = list(base.keys(value)) if issubclass(base, dict) else None
        if keys is None:
            self.remember(path, lambda: list(base.__iter__(value)))
            items = list(base.__iter__(value))
            names = source.unpack(name if exact else f"{of_base}.__iter__({name})", len(items))
        else:
            self.remember(path, lambda: [*base.keys(value), *base.values(value)])
            items = list(base.values(value))
            if exact and all(type(key) is str for key in keys):
                if keys and self._is_internal(value, path) and path.endswith(("_state", "_cells")):
                    source.miss_if(f"len({name}) != {len(keys)}")  # Their order does not matter.
                else:
                    source.miss_if(f"[*{name}] != {source.constant(keys)}" if keys else name)
                names = [f"{name}[{source.constant(key)}]" for key in keys]
            else:
                self.mentions.compares_objects |= not all(map(is_constant, keys))
                found = source.unpack(f"{of_base}.keys({name})", len(keys))
                for key, expression in zip(keys, found, strict=True):
                    self.visit(key, expression, f"a key of {path}")
                names = source.unpack(f"{of_base}.values({name})", len(items))
        self.facts[path] = f"{len(items)} items"
        for index, (item, expression) in enumerate(zip(items, names, strict=True)):
            key = keys[index] if keys and is_constant(keys[index]) else index
            self.visit(item, expression, f"{path}[{key!r}]", is_state)

    def _visit_attributes(self, value: Any, name: str, path: str) -> None:
        source, kind = self.source, type(value)
        own = vars(value) if kind.__dictoffset__ or isinstance(value, threading.local) else None
        members = self._members(kind)
        if own is not None:
            self.remember(path, own.copy, None if kind is FunctionType else value)
        present, absent = [], []
        names = self.mentions.attributes
        if isinstance(value, SimpleNamespace) and self.mentions.reads_whole_objects:
            source.miss_if(f"[*{name}.__dict__] != {source.constant([*vars(value)])}")
            names = names | vars(value).keys()
        for key in self._names_on(value, names):
            member, label = members.get(key, ABSENT), f"{path}.{key}"
            if key in VARIABLE_INTERNALS and isinstance(value, Variable):
                continue
            if isinstance(member, MemberDescriptorType) and kind is not FunctionType:
                self._visit_slot(member, value, source.attribute(name, key), label)
            elif own is not None and key in own:
                present.append(key)
            elif member is ABSENT:
                if key in self._probes[kind] and "__getattr__" not in members:
                    source.miss_if(f"hasattr({name}, {source.constant(key)})")
                elif "__getattr__" in members and origin_of_class(kind) is Origin.USER:
                    self._once(f"hasattr({source.constant(kind)}, {source.constant(key)})")
            elif not hasattr(type(member), "__get__"):
                if key in _INSTANCE_SETTINGS and own is not None:
                    absent.append(key)
                else:
                    self.visit(member, source.attribute(name, key), label)
            elif own is not None and self._could_be_shadowed(key, member):
                absent.append(key)
        if own is not None and (present or absent or "__getattr__" in members):
            self._visit_own(value, name, path, present, absent)

    def _visit_own(
        self, value: Any, name: str, path: str, present: list[str], absent: list[str]
    ) -> None:
        """Guard attributes through the instance's dictionary, which is the quickest way."""
        source, own, kind = self.source, vars(value), type(value)
        members = self._members(kind)
        falls_back = "__getattr__" in members
        direct = len(present) < 3 and not absent and not falls_back
        direct = direct and not any(hasattr(type(members.get(key)), "__get__") for key in present)
        table = "" if direct else source.local(f"{name}.__dict__")
        if falls_back:
            source.miss_if(f"{table}.keys() != {source.constant(set(own))}")
        elif len(absent) > 1 and (kind is Parameter or is_built_in(value)):
            # Nobody deletes the attributes of these, so a new one shows in their number.
            source.miss_if(f"len({table}) != {len(own)}")
        else:
            for key in absent:
                source.miss_if(f"{source.constant(key)} in {table}")
        for key in present:
            found = source.attribute(name, key) if direct else f"{table}[{source.constant(key)}]"
            if self._is_only_overwritten(value, key):
                self.overwritten.append((value, key, own[key], found))
            else:
                self.visit(own[key], found, f"{path}.{key}", self._holds_state(value, key))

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
            self._members_of[kind] = {k: v for base in bases for k, v in vars(base).items()}
        return self._members_of[kind]

    def _could_be_shadowed(self, key: str, member: Any) -> bool:
        if hasattr(type(member), "__set__") or key.startswith("__"):
            return False
        is_private = key.startswith("_") and key not in self.mentions.users_attributes
        is_users_descriptor = origin_of_class(type(member)) is Origin.USER
        return not is_private and (is_users_descriptor or any(map(self._ran, functions_of(member))))

    def _visit_slot(self, member: Any, holder: Any, expression: str, path: str) -> None:
        def read() -> list[Any]:
            try:
                return [member.__get__(holder)]
            except AttributeError:
                return []

        if not read():
            self.refuse(path, "has no value yet")
        self.remember(path, read)
        self.visit(read()[0], expression, path)

    def _holds_state(self, holder: Any, key: str) -> bool:
        """Tell whether code gets this attribute's arrays only as ducks."""
        is_named = key in self.mentions.users_attributes or key in self._probes[type(holder)]
        if not isinstance(holder, Link):
            return key == "_state" and isinstance(holder, UpdateRule) and not is_named
        if key not in vars(holder).get("_persistent", ()) or not is_liftable(vars(holder)[key]):
            return False
        if is_named:
            self.named_state.append((holder, key))
        return True

    def _visit_variable(self, variable: Variable, name: str, path: str) -> None:
        self.variables[id(variable)] = vars(variable).copy()
        self.visit(variable._data, f"{name}._data", path, is_state=True)
        if "_requires_grad" not in self.mentions.attributes:
            self.visit(variable._requires_grad, f"{name}._requires_grad", f"{path}.requires_grad")
        if variable._grad is not None:
            self.state[id(variable._grad)] = variable._grad
