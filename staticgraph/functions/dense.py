"""Fully connected layers and embeddings."""

from __future__ import annotations

import math
from typing import Any

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_labels, require, wrapped_indices
from staticgraph.ir import Array, Composite, Spec, Value, operation, ops
from staticgraph.ir.elementwise import common_dtype
from staticgraph.ir.reductions import Contract, matrix_product
from staticgraph.support.configuration import MATMUL_PRECISIONS, matmul_precision_for

__all__ = ["bilinear", "embed_id", "linear"]

_FORWARD, _INPUT_GRADIENT, _WEIGHT_GRADIENT = (
    {precision: Contract(left, right, result, precision) for precision in MATMUL_PRECISIONS}
    for left, right, result in (("mk", "nk", "mn"), ("mn", "nk", "mk"), ("mn", "mk", "nk"))
)


@operation
class Linear(Composite):
    """`x @ W.T` for a matrix `x`, plus a bias if there is a third operand."""

    precision: str = "float32"

    def infer(self, x: Any, W: Any, *b: Any) -> Spec:
        require(
            len(x.shape) == len(W.shape) == 2 and x.shape[1] == W.shape[1],
            "linear takes a weight with one column for each feature of a sample.",
            "give W the shape (outputs, features).",
            x=x,
            W=W,
        )
        if b and b[0].shape != W.shape[:1]:
            fix = f"give b the shape {W.shape[:1]}."
            require(False, "linear takes one bias for each output.", fix, W=W, b=b[0])
        return Spec((x.shape[0], W.shape[0]), common_dtype("linear", (x, W, *b), "f"))

    def expand(self, x: Any, W: Any, *b: Any) -> Value:
        y = _FORWARD[self.precision](x, W)
        return y + b[0] if b else y

    def reference(self, x: Any, W: Any, *b: Any) -> Array:
        # NumPy has no fast float16 product, so that one takes the contraction's way round.
        is_plain = x.dtype.char != "e" and self.precision == "float32"
        y = matrix_product(x, W.T) if is_plain else _FORWARD[self.precision].reference(x, W)
        if b:
            y += b[0]
        return y

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, W: Any, *b: Any) -> Value:
        if wrt == 0:
            return _INPUT_GRADIENT[self.precision](gy, W)
        return _WEIGHT_GRADIENT[self.precision](gy, x) if wrt == 1 else ops.sum(gy, 0)


_LINEAR = {precision: Linear(precision) for precision in MATMUL_PRECISIONS}


def as_rows(x: Variable, n_batch_axes: int = 1) -> Variable:
    """Return `x` as a matrix with one row for each sample."""
    if n_batch_axes < 1:
        raise ValueError(f"n_batch_axes must be at least 1, not {n_batch_axes}")
    shape = x.shape
    if len(shape) == 2 and n_batch_axes == 1:
        return x
    require(
        len(shape) > n_batch_axes,
        f"the input needs {n_batch_axes} batch axis and then the features.",
        "add a batch axis to a single sample, as in x[None].",
        x=x,
    )
    return ops.reshape(x, (math.prod(shape[:n_batch_axes]), math.prod(shape[n_batch_axes:])))


def linear(
    x: VariableLike, W: VariableLike, b: VariableLike | None = None, n_batch_axes: int = 1
) -> Variable:
    """Return `x @ W.T + b`. The axes of `x` after the first `n_batch_axes` are flattened.

    As in a convolution, `b` must have the dtype of `x`, and `W` is converted to it.

    Args:
        x: (batch, features).
        W: (outputs, features).
        b: (outputs,), or None.
        n_batch_axes: The number of leading axes that are kept.

    Shape of the result:
        (batch, outputs).

    >>> F.linear(np.ones((2, 4), np.float32), np.ones((3, 4), np.float32)).shape
    (2, 3)
    """
    x, W = as_variable(x), as_variable(W)
    if W.stored_array is not None and W.dtype != x.dtype and W.dtype.kind == x.dtype.kind == "f":
        W = ops.cast(W, x.dtype)
    rows = as_rows(x, n_batch_axes)
    op = _LINEAR[matmul_precision_for(x.dtype)]
    y = op(rows, W) if b is None else op(rows, W, b)
    return y if n_batch_axes == 1 else ops.reshape(y, (*x.shape[:n_batch_axes], y.shape[1]))


def bilinear(
    e1: VariableLike,
    e2: VariableLike,
    W: VariableLike,
    V1: VariableLike | None = None,
    V2: VariableLike | None = None,
    b: VariableLike | None = None,
) -> Variable:
    """Return `e1 W e2 + e1 V1 + e2 V2 + b` for each sample. `W` is (left, right, outputs)."""
    if len({V1 is None, V2 is None, b is None}) > 1:
        raise ValueError("bilinear takes all of V1, V2 and b, or none of them")
    left, right = as_rows(as_variable(e1)), as_rows(as_variable(e2))
    y = ops.contract("mjn,mj->mn", ops.contract("mi,ijn->mjn", left, as_variable(W)), right)
    if V1 is None:
        return y
    return y + linear(left, as_variable(V1).T) + linear(right, as_variable(V2).T, b)


def embed_id(x: VariableLike, W: VariableLike, ignore_label: int | None = None) -> Variable:
    """Return the rows of `W` that the integers `x` name, and zeros for `ignore_label`.

    Any other negative id counts from the end. An id outside `W` raises `IndexError`.

    Args:
        x: Integers of any shape.
        W: (ids, features).
        ignore_label: An id that has no row.

    Shape of the result:
        (*x.shape, features).

    >>> F.embed_id(np.array([1, 1, 0]), np.float32([[1, 2], [3, 5]])).array.round(2)
    array([[3., 5.],
           [3., 5.],
           [1., 2.]], dtype=float32)
    """
    x, W = as_labels("embed_id", x), as_variable(W)
    require(W.ndim == 2, "embed_id takes a matrix.", "give W one row for each id.", W=W)
    if ignore_label is None:
        return ops.take(W, wrapped_indices(x, W.shape[0], "id"))
    ignored = ops.equal(x, int(ignore_label))
    rows = ops.take(W, wrapped_indices(ops.where(ignored, 0, x), W.shape[0], "id"))
    return ops.where(ops.reshape(ignored, (*x.shape, 1)), 0, rows)
