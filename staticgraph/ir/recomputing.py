"""What keeps the compiler from undoing a recomputation."""

from __future__ import annotations

from typing import Any

from staticgraph.ir import ops
from staticgraph.ir.composite import Composite
from staticgraph.ir.movement import Slice
from staticgraph.ir.op import operation
from staticgraph.ir.spec import Spec, Value
from staticgraph.support.arrays import Array


@operation
class Recomputed(Composite):
    """(x, gradient) -> x, as a value that is new, and that waits for the gradient.

    Work on it is then neither shared with the first time, nor done early. The gradient has
    at least one element.
    """

    differentiable = False

    def infer(self, x: Any, gradient: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any, gradient: Any) -> Value:
        first = ops.reshape(Slice((range(1),) * len(gradient.shape))(gradient), ())
        return ops.where(ops.less(first, first), ops.zeros_like(x), x)

    def reference(self, x: Any, gradient: Any) -> Array:
        return x
