"""The numbers in an operation's `sized` settings, in one order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from staticgraph.ir.body import Body
from staticgraph.ir.boxes import Span, spaced
from staticgraph.ir.op import Op
from staticgraph.ir.spec import Spec

Numbers = tuple[int, ...]


def map_numbers(setting: Any, change: Callable[[Any], Any], join: Any = spaced) -> Any:
    """Return a setting with each number changed. A range has two: its start and its length."""
    if type(setting) is tuple:
        return tuple(
            [change(x) if type(x) is int else map_numbers(x, change, join) for x in setting]
        )
    if isinstance(setting, Spec):
        return Spec(tuple(map(change, setting.shape)), setting.dtype)
    if type(setting) is range:
        return join(change(setting.start), change(len(setting)), setting.step)
    if type(setting) is Span:
        return join(change(setting.start), change(setting.length), setting.step)
    if type(setting) is bytes:
        number = change(int.from_bytes(setting, "little"))
        return number if number is None else number.to_bytes(len(setting), "little")
    if type(setting) is Body:
        return setting.with_ops(lambda op: map_op(op, change))
    return map_op(setting, change) if isinstance(setting, Op) else change(setting)


def map_op(op: Op, change: Callable[[Any], Any]) -> Op:
    settings = {name: map_numbers(getattr(op, name), change) for name in op.sized}
    return type(op)(**vars(op) | settings) if settings else op


def split_op(op: Op) -> tuple[Any, Numbers]:
    """Return an operation without the numbers in its `sized` settings, and those numbers."""
    if not op.sized:
        return op, ()
    numbers: list[int] = []
    settings = dict(zip(vars(op), op.settings(), strict=True))
    for name in op.sized:
        if isinstance(setting := settings[name], Body | Op):
            split: Any = split_op if isinstance(setting, Op) else _split_body
            settings[name], inner = split(setting)
            numbers += inner
        else:
            settings[name] = map_numbers(setting, numbers.append, _step)
    return (type(op), *settings.values()), tuple(numbers)


@functools.lru_cache(maxsize=256)
def _split_body(body: Body) -> tuple[Any, Numbers]:
    parts = list(map(split_op, body.ops))
    forms = tuple([form for form, _ in parts])
    return (forms, body.wiring), tuple([number for _, numbers in parts for number in numbers])


def _step(start: None, length: None, step: int) -> int:
    return step
