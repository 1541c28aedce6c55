"""Guards on which of the objects that a call reaches are one, or share their memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.codegen import Source
from staticgraph.capture.origins import Origin, origin_of_class
from staticgraph.capture.tracing.aliasing import any_overlap, have_distinct_owners, share_an_owner
from staticgraph.capture.tracing.call_recorder import CallRecording
from staticgraph.core import fields
from staticgraph.core.fields import ARRAY
from staticgraph.core.variable import Variable
from staticgraph.support.arrays import Array

_FEW_ARRAYS = 4  # For so many, comparing each pair in line is quicker than a call.


class SharingGuards:
    def __init__(self, walk: Walk, recording: CallRecording, written: set[int]) -> None:
        self.walk, self.code, self.recording, self.written = walk, walk.code, recording, written

    def guard_memory(self) -> None:
        """Guard the sharing that the call depended on, and the schedule cannot see."""
        walk, code = self.walk, self.code
        keys = [key for key in walk.state if key in walk.reached and key in self.written]
        written = "".join([f"{walk.reached[key][1]}, " for key in keys])
        # What NumPy computed from these is a constant by now, and would miss a write.
        compared = "".join([f"{self.walk.name_of(array)}, " for array in walk.compared.values()])
        if written and compared:
            code.miss_if(f"{code.constant(any_overlap)}(({written}), ({compared}))")
        # A write that the call undoes leaves no sign, and may show through another array.
        arrays = list(walk.compared.values())
        if not have_distinct_owners(*arrays):
            for array in arrays:
                code.require_identity(self.walk.name_of(array), array)
        elif len(arrays) > 1:
            code.miss_if(f"not {code.constant(have_distinct_owners)}({compared})")
        if arrays and walk.mentions.writes_arrays:
            self._guard_owners(arrays)

    def _guard_owners(self, compared: list[Array]) -> None:
        """Keep the arrays that the schedule only reads from being views of these."""
        walk, code = self.walk, self.code
        keys = [key for key in walk.state if key in walk.reached and key not in self.written]
        apart = [walk.state[x] for x in keys if not share_an_owner(compared, [walk.state[x]])]
        ours, others = ([*map(self.walk.name_of, arrays)] for arrays in (compared, apart))
        if others and len(ours) > _FEW_ARRAYS:
            lists = ", ".join(f"[{', '.join(names)}]" for names in (ours, others))
            code.miss_if(f"{code.constant(share_an_owner)}({lists})")
        elif others:
            shares = code.constant(share_an_owner)
            for name in ours:  # Most arrays own their memory, which is quick to see.
                base = code.local(f"{name}.base")
                for x in others:
                    has_base = f"({base} is not None or {x}.base is not None)"
                    owner = f"({x} if {x}.base is None else {x}.base)"
                    hides = f"getattr({owner}, 'base', 0) is not None"
                    doubt = f"({base} is not None or {x}.base is {name} or {hides})"
                    code.miss_if(
                        f"{x} is {name} or {has_base} and {doubt} and {shares}([{name}], [{x}])"
                    )

    def guard_distinctness(self, stored_on: set[type], leaves_tape: bool) -> None:
        """Objects that were different must stay so, wherever the call could tell."""
        walk, recording = self.walk, self.recording
        changes_variables = (
            leaves_tape
            or recording.walked_tape
            or any(x.grad_set or x.data_set or x.node_dropped for x in recording.uses.values())
        )
        is_key = walk.may_be_key
        groups = [
            names
            for kind, names in walk.instances.items()
            if (
                walk.mentions.compares_objects
                or is_key(kind)
                or kind in stored_on
                or (changes_variables and issubclass(kind, Variable))
            )
            and not self._overwrites_each(names)
        ]
        compares = walk.mentions.compares_objects
        groups += [names for kind, names in walk.containers.items() if compares or is_key(kind)]
        groups += [names for names in walk.changeable.values() if names not in groups]
        for names in groups:
            self._keep_apart(names)

    def guard_tables(self, keys: set[str]) -> None:
        """An assignment shows in every object that has the same `__dict__`, or is that."""
        walk, holders = self.walk, tables_with(self.walk, keys - fields.RECORDED)
        tables = [(vars(x), name) for x, name in holders]
        reached = [x for x in walk.reached.values() if x[1] in walk.users_dicts]
        found = [(x, name.code) for x, name in reached if not keys.isdisjoint(x)] if tables else []
        if not found and all(origin_of_class(type(x)) is Origin.FRAMEWORK for x, _ in holders):
            return
        first: dict[int, str] = {}
        for table, name in tables + found:
            if first.setdefault(id(table), name) != name:
                self.code.miss_if(f"{name} is not {first[id(table)]}")
        self._keep_apart(list(first.values()))

    def _keep_apart(self, names: Sequence[Source | str]) -> None:
        if len(names) == 2:
            self.code.miss_if(f"{names[0]} is {names[1]}")
        elif len(names) > 2:
            identities = ", ".join(f"id({name})" for name in names)
            self.code.miss_if(f"len({{{identities}}}) != {len(names)}")

    def _overwrites_each(self, names: list[Source]) -> bool:
        """Tell whether these are Variables whose arrays the schedule itself keeps apart."""
        arrays = {
            self.walk.reached[key][1].code: state[ARRAY]
            for key, state in self.walk.variables.items()
        }
        keys = {
            id(x) for name in names if type(x := arrays.get(name.code)) is np.ndarray and x.size
        }
        return len(keys & self.written) == len(names)


def tables_with(walk: Walk, keys: set[str]) -> list[tuple[Any, str]]:
    """Return the objects that have one of these attributes, each with its `__dict__`."""
    holders = [(x, name) for x, name in walk.tables if not keys.isdisjoint(vars(x))]
    return [(x, f"{name}.__dict__") for x, name in holders]
