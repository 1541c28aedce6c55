"""The weights that a run has tied or untied on its way, as part of a snapshot."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

from staticgraph.core.link import Link
from staticgraph.core.serializer import Checker, Deserializer
from staticgraph.core.stored_values import serialize_values
from staticgraph.errors import explained

Members = dict[str, dict[str, Any]]
"""The parameters, their arrays and the links, each kind by path."""


class Ties:
    """Remembers which paths the script gave one object, to tell that from what the run does."""

    def __init__(self) -> None:
        self._given: dict[str, dict[str, str]] = {}
        """For each kind and path, the first path that had the same object."""
        # Not the arrays: a decorated call has to break its graph for one that others can reach.
        self._parameters: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def note(self, models: Mapping[str, Link]) -> None:
        """Only the first call counts, since a later one would find what a load has tied."""
        if not self._given:
            found = _members(models)
            self._parameters.update(found["parameters"])
            for kind, members in found.items():
                first = _first_paths(members)
                self._given[kind] = {path: first[id(member)] for path, member in members.items()}

    def serialize(self, serializer: Any, models: Mapping[str, Link]) -> None:
        """Save or load the changes. To load, load the weights first."""
        if not isinstance(serializer, Deserializer):
            if changes := self._changes(_members(models)):
                serialize_values(serializer, changes)
            return
        for kind, (tied, untied) in (serialize_values(serializer, {}) or {}).items():
            found = _members(models)  # Tying one kind ties the next too.
            members = found[kind]
            for path, other in untied.items():
                # If so, one's values have replaced the other's.
                if path in members and members[path] is members.get(other):
                    _refuse(f"untied {path} from {other}")
            for path, other in tied.items():
                if {path, other} <= members.keys() and members[path] is not members[other]:
                    holder, name = _place_of(kind, path, other, found)
                    setattr(holder, name, members[other])
                    if isinstance(serializer, Checker):
                        undo = functools.partial(setattr, holder, name, members[path])
                        serializer.on_failure(undo)

    def _changes(self, found: Members) -> dict[str, list[dict[str, str]]]:
        """For each kind, return the paths that were tied and untied, each with the other path."""
        changes = {}
        for kind, given in self._given.items():
            now = {path: member for path, member in found[kind].items() if path in given}
            # A tie goes to the path that has kept its parameter, whose rule both now follow.
            kept = {path: x for path, x in now.items() if self._parameters.get(path) is x}
            owners = _first_paths(now) | _first_paths(kept)
            tied, untied = {}, {}
            for path, member in now.items():
                first, owner = given[path], owners[id(member)]
                if given[owner] != first:
                    tied[path] = owner
                if now.get(first, member) is not member:
                    untied[path] = first
            if tied or untied:
                changes[kind] = [tied, untied]
        return changes


def _members(models: Mapping[str, Link]) -> Members:
    params = {name + path: x for name, model in models.items() for path, x in model.namedparams()}
    links = {name + path: x for name, model in models.items() for path, x in model.namedlinks()}
    arrays = {path: x.stored_array for path, x in params.items() if x.is_initialized}
    return {"links": links, "parameters": params, "arrays": arrays}


def _first_paths(members: dict[str, Any]) -> dict[int, str]:
    return {id(member): path for path, member in reversed(members.items())}


def _place_of(kind: str, path: str, other: str, members: Members) -> tuple[Any, str]:
    """Return the object and the attribute to assign to."""
    if kind == "links":  # Each kind of container holds its links in its own way.
        _refuse(f"put the link {other} at {path} too")
    if kind == "arrays":
        return members["parameters"][path], "array"
    above, _, name = path.rpartition("/")
    return members["links"][above if above in members["links"] else f"{above}/"], name


def _refuse(change: str) -> NoReturn:
    raise ValueError(
        explained(
            "the snapshot's model is tied otherwise than this one.",
            cause=f"the saved run had {change}, which a load cannot do.",
            fix="do that before the load, or pass ignore_names=lambda key: 'links/ties/' in key.",
        )
    )
