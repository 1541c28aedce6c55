"""Gives what a dry run recorded the sizes of a later call."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from staticgraph.capture.backward.segment import Tape, Tapes
from staticgraph.capture.backward.tape_template import Stored, TapeTemplate
from staticgraph.capture.cache import Cache, Structure
from staticgraph.capture.guards.replay import FIRST_PATIENCE
from staticgraph.capture.runners import Runner
from staticgraph.capture.tracing.trace import Signature, signature_of
from staticgraph.ir.numbering import map_numbers, map_op
from staticgraph.ir.traced_sizes import TracedSize, value_among
from staticgraph.support.arrays import Shape

_BINDINGS = 64
_KEPT_BYTES = 1 << 20  # Of the arrays that NumPy made for one binding.
Resolve = Callable[[Any], Any]
"""Gives a traced size its value for some shapes, and leaves other numbers alone."""


class Binder:
    """Finds, for the shapes of some arguments, a schedule and all else that depends on them."""

    def __init__(
        self,
        numbers: Sequence[Any],
        scalars: Sequence[Any],
        cache: Cache,
        structure: Structure,
        like: Runner,
    ) -> None:
        self._cache, self._structure, self._kind = cache, structure, type(like.executable.run)
        self._numbers, self._scalars = _filler(numbers), _filler(scalars)
        self.sizes: Any = None
        self.makers: list[Callable[[Resolve], Any]] = []
        self.tables: set[int] = set()  # The ids of the arrays that `sizes` holds anyway.
        self._bindings: OrderedDict[tuple[Shape, ...], tuple[Any, list[int]]] = OrderedDict()
        self._calls = 0

    def __call__(self, *shapes: Shape) -> tuple[Any, ...] | None:
        binding, uses = self._bindings.pop(shapes, (None, [0]))
        if binding is None or binding[0].code.evicted:
            binding = self._bind(shapes)
        if binding is None:
            return None
        owners = [_owner_of(x) for x in binding[3] if type(x) is np.ndarray]
        is_large = sum([x.nbytes for x in owners if id(x) not in self.tables]) > _KEPT_BYTES
        self._bindings[shapes] = None if is_large else binding, uses
        if len(self._bindings) > _BINDINGS:
            self._bindings.popitem(last=False)
        self._calls, uses[0] = self._calls + 1, uses[0] + 1
        if uses[0] <= FIRST_PATIENCE or 2 * uses[0] <= self._calls:
            return binding
        self._cache.settle(binding[0])  # Shapes that take most calls earn their own kernels.
        return None

    def _bind(self, shapes: tuple[Shape, ...]) -> tuple[Any, ...] | None:
        try:
            with np.errstate(all="ignore"):
                values = self.sizes(*shapes)
            if values is None:
                return None
            scalars = self._scalars(values)
            runner = self._cache.find(self._structure, tuple(self._numbers(values)), scalars)
            if runner is None or type(runner.executable.run) is not self._kind:
                return None
            extras = [make(functools.partial(value_among, values)) for make in self.makers]
            return runner, runner.executable.run, runner.scalars.arrays(scalars), extras
        except Exception:  # Python will raise it again, at the user's line.
            return None


def _owner_of(array: Any) -> Any:
    """Return what a view keeps alive. `as_strided` puts another object in between."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _filler(template: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Return what gives a list's numbers from the values of the traced sizes among them."""
    fixed = list(template)
    gaps = [(place, x) for place, x in enumerate(fixed) if type(x) is TracedSize]

    def fill(values: Sequence[Any]) -> list[Any]:
        filled = fixed.copy()
        for place, size in gaps:
            filled[place] = value_among(values, size)
        return filled

    return fill


def tape_at(
    tapes: Tapes,
    template: TapeTemplate,
    scalars: Sequence[Any],
    operands: Mapping[Signature, Sequence[Any]],
    resolve: Resolve,
) -> tuple[Tape, list[Any], tuple[int, ...]]:
    """Return a segment's tape, its scalars, and which of those vary."""

    @functools.cache
    def resolved(signature: Signature) -> Signature:
        types = [map_numbers(x, resolve) for x in operands[signature]]
        return signature_of(map_op(signature.op, resolve), types)

    places = [x._replace(spec=map_numbers(x.spec, resolve)) for x in template.places]
    steps = [(x and resolved(x), result, sources) for x, result, sources in template.steps]
    entries: Sequence[Any] = template.values
    values = [x if type(x) is Stored else (resolved(x[0]), *x[1:]) for x in entries]
    template = template._replace(places=tuple(places), steps=tuple(steps), values=tuple(values))
    numbers = list(map(resolve, scalars))
    tape = tapes.of(template, numbers)
    return tape, numbers, tape.scalars.observe(numbers)
