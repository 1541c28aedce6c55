"""What a run has changed in the attributes of its objects, as part of a checkpoint.

A checkpoint holds each changed value, and those that the script had given. A load restores a value
only where the script gives one of those again. Any other is a change made on purpose, and stays.
"""

from __future__ import annotations

import functools
import json
import random
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.serializer import Checker, Deserializer, optional
from staticgraph.core.stored_values import ArrayStore, Opaque, decoded, encoded
from staticgraph.devices.device import CPU, overwrite
from staticgraph.support.arrays import Array, is_array

_ABSENT: Any = object()
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)


class Holder(NamedTuple):
    """An object, and the present values of the attributes that are followed."""

    target: Any
    values: Mapping[str, Any]
    is_code: bool = False
    """Whether the values stand for code, which a load can take away but cannot bring."""


Holders = Mapping[str, Holder]


class _Seen(NamedTuple):
    outline: str | None
    """The value without its arrays' and generators' contents, or None if it cannot be stored."""
    contents: Any
    identity: int


_NOT_SEEN = _Seen('["absent"]', [], id(_ABSENT))


class Changes:
    """Remembers what the script has set, to tell it from what the run does afterwards."""

    def __init__(self, with_arrays: bool = True) -> None:
        self._with_arrays = with_arrays
        self._noted: dict[str, list[dict[str, _Seen]]] = {}
        self._early: dict[str, dict[str, _Seen]] = {}
        self._restored: dict[str, dict[str, _Seen]] = {}
        self._saved_elsewhere: set[int] = set()
        self.has_begun = False
        """Whether the run is under way, so that changes are no longer the script's."""

    def note(self, holders: Holders, is_certain: bool = True) -> None:
        """Take the present values for the script's.

        Unless that is certain, as it is not once a loop has begun, those of `note_early` count too.
        """
        for name, holder in holders.items():
            seen, notes = self._see_all(holder), self._noted.setdefault(name, [])
            for attribute, restored in self._restored.get(name, {}).items():
                if seen.get(attribute, _NOT_SEEN)[:2] == restored[:2]:  # That is not the script's.
                    seen[attribute] = notes[-1].get(attribute, _NOT_SEEN)
            seen = {attribute: each for attribute, each in seen.items() if each is not _NOT_SEEN}
            notes[:] = [*[earlier for earlier in notes if earlier != seen], seen]
        if is_certain:
            self._early = {}

    def note_early(self, holders: Holders) -> None:
        self._early = {name: self._see_all(holder) for name, holder in holders.items()}

    def leave_out(self, arrays: Iterable[Array]) -> None:
        """Name arrays that are saved anyway. A restored view of one would be a view no longer."""
        self._saved_elsewhere = {id(_root(array)) for array in arrays}

    def _see_all(self, holder: Holder) -> dict[str, _Seen]:
        return {name: self._see(value) for name, value in holder.values.items()}

    def _see(self, value: Any) -> _Seen:
        checksums = []

        def check(array: Array) -> None:
            if not self._with_arrays or id(_root(array)) in self._saved_elsewhere:
                raise Opaque
            host = np.ascontiguousarray(CPU.send(array))
            checksums.append((array.shape, array.dtype.name, zlib.crc32(host.data)))

        if type(value) in _GENERATORS:
            return _Seen(json.dumps(type(value).__name__), [_state_of(value)], id(value))
        try:
            outline = json.dumps(_encoded(value, check))
        except Opaque:
            size = len(value) if type(value) in (list, dict, set) else None
            return _Seen(None, (id(value), size), id(value))
        return _Seen(outline, checksums, id(value) if checksums else 0)

    def serialize(self, serializer: Any, holders: Holders, loads_arrays: bool = True) -> None:
        """Save or load the changes. To load, call `note` before anything else is loaded.

        Without `loads_arrays`, an object whose arrays have changed stays as it is.
        """
        store = ArrayStore(serializer)
        if isinstance(serializer, Deserializer):
            for name, entries in json.loads(optional(serializer, "record", "{}")).items():
                if name in holders and (loads_arrays or '["array", ' not in json.dumps(entries)):
                    for attribute, entry in entries.items():
                        seen = self._restore(serializer, holders[name], attribute, store, *entry)
                        if seen is not None:
                            self._restored.setdefault(name, {})[attribute] = seen
            return
        record = {name: self._entries(name, holder, store) for name, holder in holders.items()}
        if record := {name: entries for name, entries in record.items() if entries}:
            store.save(record)

    def _entries(self, name: str, holder: Holder, store: ArrayStore) -> dict[str, Any]:
        early = [self._early[name]] if name in self._early else []
        if not (notes := self._noted.get(name, early)):
            return {}
        now, changed = self._see_all(holder), {}
        for attribute in sorted(set(now).union(*notes)):
            present = now.get(attribute, _NOT_SEEN)
            earlier = [note.get(attribute, _NOT_SEEN) for note in notes]
            is_opaque = None in (present.outline, earlier[-1].outline)
            is_generator = type(holder.values.get(attribute)) in _GENERATORS
            if (is_opaque and present[:2] != earlier[-1][:2]) or (
                is_generator and present.outline != earlier[-1].outline
            ):
                return {}  # A flag that says it was built must not come back without the thing.
            if present.outline is not None and any(present[:2] != each[:2] for each in earlier):
                given = {note.get(attribute, _NOT_SEEN).outline for note in notes}
                given |= {note[attribute].outline for note in early if attribute in note}
                changed[attribute] = (
                    sorted(filter(None, given)),
                    present.identity == earlier[-1].identity,
                )
        return {
            attribute: [*entry, _encoded(holder.values.get(attribute, _ABSENT), store.store)]
            for attribute, entry in changed.items()
        }

    def _restore(
        self,
        serializer: Any,
        holder: Holder,
        attribute: str,
        store: ArrayStore,
        given: list[str],
        was_in_place: bool,
        data: Any,
    ) -> _Seen | None:
        """Return the restored value, or None if the script's stays."""
        present = holder.values.get(attribute, _ABSENT)
        seen = self._see(present)
        # Arrays that a run changes are its state, also when an earlier run has left them there.
        is_state = seen.outline is not None and seen.contents
        if attribute.startswith("__") or not (seen.outline in given or is_state):
            return None
        match data:
            case ["absent"]:
                value = _ABSENT
            case _ if holder.is_code:
                if json.dumps(data) not in given:
                    message = f"the saved run had added {attribute}, which is code; add it again"
                    warnings.warn(message, stacklevel=2)
                return None
            case ["generator", kind, state]:
                if type(present).__name__ != kind:
                    return None
                put = functools.partial(_set_state, present)
                _put_undoably(serializer, put, _state_of(present), state)
                return self._see(present)
            case _:
                value = decoded(data, store.load, getattr(holder.target, "device", CPU))
        restored = self._see(value)
        if restored[:2] == seen[:2]:  # The object's own `serialize` has done it.
            return restored
        if was_in_place and is_array(present) and _layout(present) == _layout(value):
            put = functools.partial(overwrite, present)  # Other objects may hold the same array.
            _put_undoably(serializer, put, present.copy(), value)
        else:
            put = functools.partial(_set, holder.target, attribute)
            _put_undoably(serializer, put, present, value)
        return restored


def _put_undoably(serializer: Any, put: Any, old: Any, new: Any) -> None:
    put(new)
    if isinstance(serializer, Checker):
        serializer.on_failure(functools.partial(put, old))


def _set(target: Any, attribute: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(target, attribute)
    else:
        setattr(target, attribute, value)


def _encoded(value: Any, store: Any) -> Any:
    if type(value) in _GENERATORS:
        return ["generator", type(value).__name__, _state_of(value)]
    return ["absent"] if value is _ABSENT else encoded(value, store)


def _state_of(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_modern else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def _set_state(generator: Any, text: str) -> None:
    state = json.loads(text)
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _layout(value: Any) -> Any:
    return (value.shape, value.dtype) if is_array(value) else None


def _root(array: Array) -> Array:
    while is_array(array.base):
        array = array.base
    return array
