"""The plain loop behind `F.scan`, one step at a time, so that a recorded call can look at each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.variable import Variable, as_variable
from staticgraph.errors import ShapeError, explained
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.movement import Reshape
from staticgraph.ir.scan_gradient import AttachAll
from staticgraph.ir.spec import describe
from staticgraph.support.arrays import is_array
from staticgraph.support.configuration import get_dtype
from staticgraph.support.tree import leaves, map_leaves


class Taken(NamedTuple):
    """What one step was given and gave: the carry's leaves, and then the others."""

    inputs: list[Variable]
    outputs: list[Variable]


class Stepper:
    """Holds the carry and the slices as flat lists. A form is a tree with True for each leaf."""

    def __init__(
        self, body: Callable[[Any, Any], Any], init: Any, xs: Any, length: int | None, reverse: bool
    ) -> None:
        self.body, self.reverse = body, bool(reverse)
        self.carry_form, self.xs_form, self.ys_form = _form(init), _form(xs), None
        self.xs = _variables(xs, "xs", get_dtype())
        floats = [x.dtype for x in self.xs if x.dtype.kind == "f"]
        self.init = self.carry = _variables(init, "init", floats[0] if floats else get_dtype())
        self.length = _length(self.xs, length)
        self.rows: list[list[Variable]] = []

    def step(self, call: Callable[..., Any] = operator.call) -> Taken:
        """Take the next step, by `call(body, carry, x)`."""
        t = self.length - 1 - len(self.rows) if self.reverse else len(self.rows)
        # New Variables, so that nothing but their values tells the steps apart. A carry is passed
        # by value, since compiled code cannot know whose memory it would share.
        carry = [Cast(x.dtype)(x) for x in self.carry]
        row = [Reshape(x.shape[1:])(ops.slice_axis(x, 0, t, t + 1)) for x in self.xs]
        result = call(self.body, _filled(self.carry_form, carry), _filled(self.xs_form, row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            cause = f"it returned a {type(result).__name__}."
            fix = "return (carry, y), with None for y if there is nothing to stack."
            raise TypeError(explained("a scan's body returns a pair.", cause, fix))
        if not self.rows:
            self.ys_form = _form(result[1])
        self.carry = _alike(result[0], self.carry_form, self.carry, "the carry")
        self.rows.append(_alike(result[1], self.ys_form, self.rows[0] if self.rows else None, "y"))
        return Taken([*carry, *row], [*self.carry, *self.rows[-1]])

    def finish(self) -> list[Variable]:
        """Take the steps that are left. Return the last carry's leaves, and then the stacks."""
        while len(self.rows) < self.length:
            self.step()
        columns = zip(*self.rows[:: -1 if self.reverse else 1], strict=True)
        stacks = [ops.concat([ops.reshape(y, (1, *y.shape)) for y in ys], 0) for ys in columns]
        results = [*self.carry, *stacks]
        tied = [x for x in (*results, *self.init) if x.requires_grad]
        return [AttachAll()(x, *tied) if x.requires_grad else Cast(x.dtype)(x) for x in results]

    def nested(self, results: Sequence[Variable]) -> tuple[Any, Any]:
        count = len(self.init)
        return _filled(self.carry_form, results[:count]), _filled(self.ys_form, results[count:])


def _form(tree: Any) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else True, tree)


def _filled(form: Any, values: Sequence[Variable]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda leaf: None if leaf is None else next(remaining), form)


def _variables(tree: Any, name: str, float_dtype: Any) -> list[Variable]:
    found = []
    for leaf in leaves(tree):
        if isinstance(leaf, Variable) or is_array(leaf):
            found.append(as_variable(leaf))
        elif isinstance(leaf, np.generic | bool):
            found.append(as_variable(np.asarray(leaf)))
        elif isinstance(leaf, int | float):
            found.append(
                as_variable(np.asarray(leaf, "i" if isinstance(leaf, int) else float_dtype))
            )
        elif leaf is not None:
            summary = f"{name} of a scan holds Variables, arrays, numbers and None."
            fix = "nest them in tuples, lists and dictionaries, and close over anything else."
            raise TypeError(explained(summary, f"it has a {type(leaf).__name__}.", fix))
    return found


def _length(xs: Sequence[Variable], given: int | None) -> int:
    lengths = {x.shape[:1] for x in xs} | (set() if given is None else {(operator.index(given),)})
    if len(lengths) != 1 or () in lengths or min(lengths)[0] < 0:
        raise ShapeError(
            "a scan needs one number of steps.",
            cause=f"length is {given}, and xs has {', '.join(map(describe, xs)) or 'no array'}.",
            fix="give arrays that are equally long on axis 0, or None for xs and a length.",
        )
    return min(lengths)[0]


def _in_order(tree: Any, form: Any) -> list[Any] | None:
    """Return a tree's leaves in the order of `form`'s, or None if it is nested otherwise."""
    if isinstance(form, dict):
        if not isinstance(tree, dict) or tree.keys() != form.keys():
            return None
        tree, form = [tree[key] for key in form], list(form.values())
    is_nested = isinstance(tree, list | tuple | dict)
    if not isinstance(form, list | tuple):
        return None if is_nested or (tree is None) != (form is None) else [tree]
    if not isinstance(tree, list | tuple) or len(tree) != len(form):
        return None
    found: list[Any] = []
    for branch, shape in zip(tree, form, strict=True):
        if (more := _in_order(branch, shape)) is None:
            return None
        found += more
    return found


def _alike(tree: Any, form: Any, earlier: Sequence[Variable] | None, name: str) -> list[Variable]:
    ordered = _in_order(tree, form)
    found = _variables(tree if ordered is None else ordered, name, get_dtype())
    types = [[(x.shape, x.dtype) for x in side] for side in (found, earlier or found)]
    if ordered is None or types[0] != types[1]:
        before = _filled(form, list(map(describe, earlier or ())))  # type: ignore[arg-type]
        after = map_leaves(lambda x: describe(x) if hasattr(x, "shape") else x, tree)
        raise ShapeError(
            f"{name} of a scan keeps its nesting, shapes and dtypes from step to step.",
            cause=f"it was {before}, and the body returned {after}.",
            fix="start from values of the types that the body returns, or write a Python loop.",
        )
    return found
