"""A quick way to record `a + b` on ducks, since gradients and update rules are mostly that.

The first time that an operator meets two types, the general rule runs; what it appended to the
trace is remembered, and repeated from then on.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from staticgraph.capture.tracing.trace import MAX_SIGNATURES, Signature


class Shortcut(NamedTuple):
    signature: Signature
    casts: tuple[Signature | None, ...]  # For each operand, the conversion that it needs.
    acts_as: type


_shortcuts: dict[tuple[Any, ...], Shortcut] = {}


def record_binary(recorder: Any, rule: Any, a: Any, b: Any) -> Any:
    """Return `rule(a, b)`. Each operand is a float or one of the recorder's ducks."""
    key = (
        rule,
        None if type(a) is float else a._type,
        a.__class__,
        None if type(b) is float else b._type,
        b.__class__,
    )
    shortcut = _shortcuts.get(key)
    if shortcut is None:
        return _learn(key, recorder, rule, a, b)
    signature, casts, acts_as = shortcut
    entry: list[Any] = [signature]
    for x, cast in ((a, casts[0]), (b, casts[1])):
        if type(x) is float:
            entry.append(~len(recorder.scalars))
            recorder.scalars.append(x)
        elif cast is None:
            entry.append(x._index if x._index >= 0 else recorder.index_of(x))
        else:
            entry.append(recorder.append((cast, recorder.index_of(x))))
    result = recorder.pending_duck(recorder.append(tuple(entry)))
    if not signature.shape:
        result._acts_as = acts_as
    return result


def _learn(key: tuple[Any, ...], recorder: Any, rule: Any, a: Any, b: Any) -> Any:
    result, entries = rule(a, b), recorder.entries
    signature, *operands = entries[result._index]
    casts = tuple(
        None if type(x) is float or x.dtype == signature.dtype else entries[operand][0]
        for x, operand in zip((a, b), operands, strict=True)
    )
    if len(_shortcuts) >= MAX_SIGNATURES:
        _shortcuts.clear()
    if signature.dtype.kind == "f":
        _shortcuts[key] = Shortcut(signature, casts, result._acts_as)
    return result
