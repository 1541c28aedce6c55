"""Symbolic sizes: one graph from the translations of a model at several sizes.

The translations must have the same steps. A number that differs between them is replaced by a
formula in the sizes of earlier values, which has two unknowns and must fit all of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from staticgraph.errors import ExportError, Site, refusal
from staticgraph.export.frozen import Frozen
from staticgraph.export.onnx.builder import Builder, Step
from staticgraph.ir import Array, Node

Series = tuple[Any, ...]
"""A number in each translation."""

_MAX_FACTORS = 3
_MAX_AXES = 12  # The latest ones are tried as factors.


def depends_on_size(cause: str, site: Site | None) -> ExportError:
    return refusal(
        "this line cannot be exported with symbolic sizes.",
        cause,
        "give that axis a fixed size in input_shapes.",
        site,
    )


def general_pads(models: Sequence[Frozen]) -> dict[Node, list[tuple[int, int]]]:
    """Return padding that suits every size, for `cover_all` along a symbolic axis."""
    covering = [
        [node for node in model.graph.nodes if getattr(node.op, "cover_all", False)]
        for model in models
    ]
    pads: dict[Node, list[tuple[int, int]]] = {}
    for nodes in zip(*covering, strict=False):
        ops: list[Any] = [node.op for node in nodes]
        for axis, sizes in enumerate(zip(*[op.size for op in ops], strict=False)):
            for node, op in zip(nodes, ops, strict=True) if len(set(sizes)) > 1 else ():
                before = op.pads[axis][0]
                pads.setdefault(node, list(op.pads))[axis] = (before, before + op.strides[axis] - 1)
    return pads


def first_difference(a: Builder, b: Builder) -> Site | None:
    pairs = itertools.zip_longest(a.steps, b.steps)
    steps = next(((x, y) for x, y in pairs if x != y), (None, None))
    sites = [builder.sites[x.outputs[0]] for builder, x in zip((a, b), steps, strict=True) if x]
    return sites[0] if sites else None


class Generalization:
    """Rewrites the first of several translations with equal steps, so that it suits them all."""

    def __init__(self, builders: Sequence[Builder], input_names: Sequence[str]) -> None:
        self.builders, self.b = builders, builders[0]
        self.axes: dict[Series, tuple[str, int]] = {}
        self.sizes: dict[Series, str] = {}
        steps, self.b.steps = self.b.steps, []
        self._note(input_names)
        for step in steps:
            self.b.site = self.b.sites[step.outputs[0]]
            inputs = [self._operand(step, index) for index in range(len(step.inputs))]
            self.b.steps.append(step._replace(inputs=tuple(inputs)))
            self._note(step.outputs)
        self.b.outputs = [self._value(name) for name in self.b.outputs]
        self.b.prune()

    def _note(self, names: Sequence[str]) -> None:
        for name in names:
            shapes = [b.shapes.get(name, ()) for b in self.builders]
            for axis, series in enumerate(zip(*shapes, strict=False)):
                if len(set(series)) > 1:
                    self.axes.setdefault(series, (name, axis))

    def _operand(self, step: Step, index: int) -> str:
        name = step.inputs[index]
        if (step.kind, index, step.attributes) == ("Reshape", 1, {}) and name in self.b.literals:
            shapes = np.array([b.literals[name] for b in self.builders])
            varying = (shapes != shapes[0]).any(0)
            if varying.sum() == 1 and shapes.min() > 0:
                return self.b.literal(np.where(varying, -1, shapes[0]))
        return self._value(name)

    def _value(self, name: str) -> str:
        if name not in self.b.literals:
            return name
        first, *others = arrays = [b.literals[name] for b in self.builders]
        if all(np.array_equal(first, other, equal_nan=True) for other in others):
            return name
        if any(x.shape != first.shape for x in others) or first.ndim > 1 or first.size > 64:
            cause = "it uses a NumPy array that the model makes anew for each size."
            raise depends_on_size(cause, self.b.site)
        columns = zip(*[x.ravel().tolist() for x in arrays], strict=True)
        parts = [self._number(series, first.dtype) for series in columns]
        if not first.shape:
            return self.b.emit("Squeeze", parts[0])
        return self.b.emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _number(self, series: Series, dtype: np.dtype[Any]) -> str:
        """Return a vector of one element, which takes these values."""
        if len(set(series)) == 1:
            return self.b.literal(series[:1], dtype)
        for factors in self._products() if np.isfinite(series).all() else ():
            fit = self._real if dtype.kind == "f" else self._whole
            if name := fit(factors, series, dtype):
                return name
        cause = f"a number in it follows the sizes by no simple rule: it was {series}."
        raise depends_on_size(cause, self.b.site)

    def _products(self) -> Iterator[Sequence[Series]]:
        yield from ([series] for series in self.axes)
        for count in range(2, _MAX_FACTORS + 1):
            axes = list(self.axes)
            axes = axes[:_MAX_FACTORS] + axes[_MAX_FACTORS:][-_MAX_AXES:]
            yield from itertools.combinations_with_replacement(axes, count)

    def _size(self, factors: Sequence[Series]) -> str:
        for series in factors:
            if series not in self.sizes:
                name, axis = self.axes[series]
                self.sizes[series] = self.b.emit("Shape", name, start=axis, end=axis + 1)
        product = self.sizes[factors[0]]
        for series in factors[1:]:
            product = self.b.emit("Mul", product, self.sizes[series])
        return product

    def _apply(self, x: str, dtype: Any, **operands: Any) -> str:
        for kind, operand in operands.items():
            if operand != (0 if kind == "Add" else 1):
                x = self.b.emit(kind, x, self.b.literal(operand, dtype))
        return x

    def _whole(self, factors: Sequence[Series], series: Series, dtype: Any) -> str | None:
        line = _line(_product(factors), list(map(Fraction, series)), 0)
        if line is None:
            return None
        slope, offset = line
        scale = math.lcm(slope.denominator, offset.denominator)
        terms = {"Mul": int(slope * scale), "Add": int(offset * scale), "Div": scale}
        return self.b.cast(self._apply(self._size(factors), np.int64, **terms), np.int64, dtype)

    def _real(self, factors: Sequence[Series], series: Series, dtype: Any) -> str | None:
        """Fit a power of a line: counts, their reciprocals and the square roots of both."""
        values, working = np.array(series), np.promote_types(dtype, np.float32)
        for power in (1, -1, 2, -2) if (values > 0).all() else (1, -1) if values.all() else (1,):
            tolerance = 4 * float(np.finfo(dtype).eps)
            if line := _line(_product(factors), values**power, tolerance):
                size = self.b.cast(self._size(factors), np.int64, working)
                y = self._apply(size, working, Mul=line[0], Add=line[1], Pow=1 / power)
                return self.b.cast(y, working, dtype)
        return None


def _product(factors: Sequence[Series]) -> list[int]:
    return list(map(math.prod, zip(*factors, strict=True)))


def _line(xs: Sequence[int], ys: Array, tolerance: float) -> tuple[Any, Any] | None:
    """Return the slope and offset of a line through all the points. One through 0 comes first."""
    (x0, y0), (x1, y1) = min(points := list(zip(xs, ys, strict=True))), max(points)
    if len(set(xs)) < 3:  # A line passes through any two.
        return None
    slope = (y1 - y0) / (x1 - x0)
    for a, b in ((y1 / x1, 0 * y1), (slope, y0 - slope * x0)):
        if all(abs(a * x + b - y) <= tolerance * abs(y) for x, y in points):
            return a, b
    return None
