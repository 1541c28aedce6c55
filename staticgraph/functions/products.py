"""Matrix and tensor products."""

from __future__ import annotations

from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import require
from staticgraph.ir import ops

__all__ = ["batch_matmul", "matmul"]


def matmul(
    a: VariableLike, b: VariableLike, transa: bool = False, transb: bool = False
) -> Variable:
    """Return `a @ b`. `transa` and `transb` first swap an operand's last two axes."""
    return ops.matmul(as_variable(a), as_variable(b), transa, transb)


def batch_matmul(
    a: VariableLike, b: VariableLike, transa: bool = False, transb: bool = False
) -> Variable:
    """Multiply two batches of matrices. A two-axis operand is a batch of column vectors."""
    a, b = as_variable(a), as_variable(b)
    require(
        {a.ndim, b.ndim} <= {2, 3} and len(a) == len(b),
        "batch_matmul takes two equally long batches of vectors or matrices.",
        "use F.matmul, which broadcasts.",
        a=a,
        b=b,
    )
    a, b = (ops.reshape(x, (*x.shape, 1)[:3]) for x in (a, b))
    return ops.matmul(a, b, transa, transb)
