"""Matrix and tensor products."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from staticgraph.core.coercion import promoted
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.arguments import as_variables, require
from staticgraph.functions.array.selection import diagonal
from staticgraph.functions.array.shapes import as_tuple, expand_dims, swapaxes
from staticgraph.ir import ops
from staticgraph.ir.reductions import Contract
from staticgraph.support.configuration import matmul_precision_for
from staticgraph.utils.sparse import CooMatrix

__all__ = ["batch_matmul", "einsum", "matmul", "sparse_matmul", "tensordot"]

_LETTERS = ascii_uppercase + ascii_lowercase
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


def matmul(
    a: VariableLike, b: VariableLike, transa: bool = False, transb: bool = False
) -> Variable:
    """Return `a @ b`. `transa` and `transb` first swap an operand's last two axes.

    Args:
        a: (..., m, k), or a vector.
        b: (..., k, n), or a vector. The leading axes broadcast.
        transa: Whether `a` is (..., k, m).
        transb: Whether `b` is (..., n, k).

    Shape of the result:
        (..., m, n).

    >>> x = np.ones((2, 5, 4), np.float32)
    >>> F.matmul(x, x, transb=True).shape
    (2, 5, 5)
    """
    a, b = promoted(as_variable(a), as_variable(b))
    return ops.matmul(a, b, transa, transb, matmul_precision_for(a.dtype))


def batch_matmul(
    a: VariableLike, b: VariableLike, transa: bool = False, transb: bool = False
) -> Variable:
    """Multiply two batches of matrices. A two-axis operand is a batch of column vectors."""
    a, b = promoted(as_variable(a), as_variable(b))
    require(
        {a.ndim, b.ndim} <= {2, 3} and len(a) == len(b),
        "batch_matmul takes two equally long batches of vectors or matrices.",
        "use F.matmul, which broadcasts.",
        a=a,
        b=b,
    )
    a, b = (ops.reshape(x, (*x.shape, 1)[:3]) for x in (a, b))
    return ops.matmul(a, b, transa, transb, matmul_precision_for(a.dtype))


def tensordot(a: VariableLike, b: VariableLike, axes: Any = 2) -> Variable:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = promoted(as_variable(a), as_variable(b))
    listed = axes if isinstance(axes, Iterable) else (range(-axes, 0), range(axes))
    ours, theirs = (
        [ops.normalize_axis(axis, x) for axis in as_tuple(named)]
        for x, named in zip((a, b), listed, strict=True)
    )
    if not len(ours) == len(theirs) == len(set(ours)) == len(set(theirs)):
        raise ValueError(f"axes {axes} must name equally many axes of a and b, each once")
    left, right = list(ascii_lowercase[: a.ndim]), list(ascii_uppercase[: b.ndim])
    for our, their in zip(ours, theirs, strict=True):
        right[their] = left[our]
    kept = [axis for axis in left + right if (axis in left) != (axis in right)]
    return Contract("".join(left), "".join(right), "".join(kept), matmul_precision_for(a.dtype))(
        a, b
    )


def einsum(*operands: Any) -> Variable:
    """Sum products as `numpy.einsum` does. Operands are contracted from left to right.

    Args:
        operands: The subscripts as a string, and then the arrays.

    Shape of the result:
        The sizes of the result's subscripts.

    >>> x = np.ones((2, 5, 4), np.float32)
    >>> F.einsum('bik,bjk->bij', x, x).shape
    (2, 5, 5)
    """
    subscripts, arrays = _einsum_arguments(operands)
    xs = list(promoted(*as_variables("einsum", arrays)))
    terms, result = _parse_subscripts(subscripts, xs)
    sizes: dict[str, int] = {}
    for x, term in zip(xs, terms, strict=True):
        for axis, size in zip(term, x.shape, strict=True):
            summary = f"axis {axis!r} of {subscripts!r} has two sizes."
            fits = size == 1 or sizes.get(axis, 1) in (1, size)
            require(fits, summary, f"give it {sizes.get(axis)} everywhere.", operand=x)
            sizes[axis] = sizes.get(axis, 1) if size == 1 else size
    y, axes = None, ""
    for index, (x, term) in enumerate(zip(xs, terms, strict=True)):
        later = "".join([*terms[index + 1 :], result])
        x = ops.broadcast_to(x, [sizes[axis] for axis in term])
        x, term = _without_lone_axes(x, term, axes + later)
        if y is None:
            y, axes = x, term
        else:
            kept = "".join(axis for axis in dict.fromkeys(result + axes + term) if axis in later)
            kept = "".join(axis for axis in kept if axis in axes + term)
            y, axes = Contract(axes, term, kept, matmul_precision_for(x.dtype))(y, x), kept
    return ops.transpose(y, [axes.index(axis) for axis in result])


def _einsum_arguments(operands: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """Return subscripts and arrays, also from the form that has a list of axes after each array."""
    if not operands:
        raise ValueError("einsum needs subscripts and at least one array")
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def spelled(axes: Iterable[Any]) -> str:
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    subscripts = ",".join(map(spelled, operands[1::2]))
    if len(operands) % 2:
        return f"{subscripts}->{spelled(operands[-1])}", operands[:-1:2]
    return subscripts, operands[::2]


def _parse_subscripts(subscripts: str, xs: list[Variable]) -> tuple[list[str], str]:
    """Return one letter for each axis of each operand, and of the result."""
    inputs, arrow, result = subscripts.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(xs) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise ValueError(f"{subscripts!r} are not subscripts for {len(xs)} arrays")
    spare = "".join(letter for letter in _LETTERS if letter not in subscripts)
    dots = ""
    for index, (term, x) in enumerate(zip(terms, xs, strict=True)):
        count = max(x.ndim - len(term) + 3, 0) if "..." in term else 0
        terms[index] = term.replace("...", spare[:count][::-1])
        dots = max(dots, spare[:count][::-1], key=len)
        summary = f"{term!r} does not name each axis of its operand."
        require(len(terms[index]) == x.ndim, summary, "give one letter an axis.", operand=x)
    if not arrow:
        result = "..." + "".join(axis for axis in _LETTERS if inputs.count(axis) == 1)
    result = result.replace("...", dots)
    if len(set(result)) < len(result) or not set(dots) <= set(result) <= set("".join(terms)):
        raise ValueError(f"the result of {subscripts!r} must name axes of the operands, each once")
    return terms, result


def _without_lone_axes(x: Variable, term: str, elsewhere: str) -> tuple[Variable, str]:
    """Take diagonals over repeated letters, and sum the axes that nothing else mentions."""
    while repeated := next((axis for axis in term if term.count(axis) > 1), None):
        first = term.index(repeated)
        x = diagonal(x, 0, first, term.index(repeated, first + 1))
        term = term.replace(repeated, "", 2) + repeated
    lone = [index for index, axis in enumerate(term) if axis not in elsewhere]
    return ops.sum(x, lone) if lone else x, "".join(axis for axis in term if axis in elsewhere)


def sparse_matmul(a: Any, b: Any, transa: bool = False, transb: bool = False) -> Variable:
    """Multiply a `utils.CooMatrix` and a dense matrix, in either order, or batches of them."""
    if isinstance(a, CooMatrix) == isinstance(b, CooMatrix):
        raise ValueError("sparse_matmul takes one utils.CooMatrix and one dense matrix")
    if isinstance(b, CooMatrix):
        return swapaxes(sparse_matmul(b, a, not transb, not transa), -1, -2)
    values, b = promoted(a.data, as_variable(b))
    rows, depth = a.shape[::-1] if transa else a.shape
    require(
        b.ndim == a.data.ndim + 1
        and b.shape[:-2] == a.data.shape[:-1]
        and b.shape[-1 if transb else -2] == depth,
        f"the dense operand does not fit a sparse one of shape {a.shape}.",
        "give both the same batch size and the same inner size.",
        dense=b,
        values=a.data,
    )
    b = swapaxes(b, -1, -2) if transb else b
    batch, width = math.prod(b.shape[:-2]), b.shape[-1]
    row, column, present = a.positions(transa)
    gathered = ops.take(ops.reshape(b, (batch * depth, width)), column)
    terms = ops.where(expand_dims(present, -1), gathered * expand_dims(values, -1), 0)
    return ops.reshape(ops.scatter_add(terms, row, batch * rows), (*b.shape[:-2], rows, width))
