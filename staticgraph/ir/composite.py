"""Composites: named operations that are defined by other operations."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from staticgraph.ir.graph import Graph, trace
from staticgraph.ir.op import Kind, Op
from staticgraph.ir.spec import SCALAR_TYPES, Spec, Value
from staticgraph.support.arrays import Array


class Composite(Op):
    """Recorded as one node, which the compiler inlines and an exporter may translate whole.

    Only `expand` is required. Add `reference` or `vjp` where that is faster or stabler, and
    `infer` for a better message. Without a `vjp`, the tape holds the expansion.
    """

    kind = Kind.COMPOSITE

    def expand(self, *operands: Any) -> Value:
        """Compute the result with `ops` and operators, so that any kind of value will do."""
        raise NotImplementedError

    def checked(self, *operands: Any) -> Value:
        """Compute a part of the expansion that holds all its checks. A small one records sooner."""
        return self.expand(*operands)

    def infer(self, *operands: Any) -> Spec:
        specs = [
            Spec((), self.scalar_dtype(operands))
            if type(x) in SCALAR_TYPES
            else Spec(x.shape, x.dtype)
            for x in operands
        ]
        return expansion(self, *specs).outputs[0].spec

    def reference(self, *arrays: Any) -> Array:
        return self.expand(*arrays)


class Mixing(Composite):
    """Each result depends on its whole first operand along `axes`, as in batch normalization.

    If any of those elements is not finite, the result is NaN. So a pass may let the operand's
    rounding, NaN and infinities spread along those axes.
    """

    axes: tuple[int, ...]
    is_gradient: ClassVar[bool] = False
    """Whether it is the gradient of a mixed operand, and so NaN if that is not finite either."""


class Windowed(Composite):
    """It pairs the pixels of an image with the positions of a window that slides over them."""

    window: tuple[int, ...]

    @property
    def covers(self) -> bool:
        """Whether every pixel is in some window, and every window has a pixel in it."""
        raise NotImplementedError


class Blending(Windowed):
    """Each result is a weighted sum of nearby pixels of its first operand, as in a convolution."""


@functools.lru_cache(maxsize=4096)
def expansion(op: Composite, *specs: Spec) -> Graph:
    """Return what `op` stands for on operands of these types."""
    return trace(op.expand, *specs)


@dataclass(frozen=True, repr=False, eq=False)
class Unexpanded(Op):
    """A composite that has no one expansion for symbolic sizes, so that its reference runs."""

    composite: Composite
    name = "unexpanded"
    kind = Kind.OPAQUE

    def infer(self, *operands: Any) -> Spec:
        return self.composite.infer(*operands)
