"""What a kernel computes, in terms that every backend takes.

A kernel runs over a grid of axes. Its operands are pointers, and every access to one is affine
in the grid's indices. Descriptions hold no addresses, so equal kernels are compiled once.
Dtypes are NumPy's codes: "f4", "i8", "b1". No axis is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Shape = tuple[int, ...]

DTYPES = frozenset(("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"))

LONGEST_RUN = 4096
"""The most products that a contraction adds one after another. More would drift."""


def itemsize(dtype: str) -> int:
    return int(dtype[1:])


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Access(NamedTuple):
    """Element `offset + sum(index * stride)` of an operand."""

    operand: int
    dtype: str
    strides: Shape
    offset: int = 0

    def span(self, shape: Shape) -> tuple[int, int]:
        """Return the lowest element reached over a grid, and one past the highest."""
        moves = [(size - 1) * stride for size, stride in zip(shape, self.strides, strict=True)]
        low = self.offset + sum(move for move in moves if move < 0)
        return low, self.offset + sum(move for move in moves if move > 0) + 1


class Term(NamedTuple):
    """One value in a kernel's body. `args` are positions of earlier terms.

    `op` is the name of an elementwise primitive, or one of:

    - "constant": `detail` holds its bytes.
    - "load": reads `access`.
    - "index": the element number that `access` would read; its operand is unused.
    - "lookup": reads `access` moved by `args[0]` rows. `detail` is (rows, elements per row), and
      the row is clamped.
    - "reduce": `args[0]` combined over the reduced axes by the primitive that `detail` names.
    - "product": the contraction's sum.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    access: Access | None = None
    detail: Any = None


class Store(NamedTuple):
    access: Access
    term: int


class Body(NamedTuple):
    """Terms, and where they go. A store may overwrite what the same grid point loads."""

    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    def accesses(self) -> Iterator[Access]:
        yield from (term.access for term in self.terms if term.access is not None)
        yield from (store.access for store in self.stores)

    def sweeps(self) -> list[int]:
        """Return how many sweeps over the reduced axes must end before each term is known."""
        counts: list[int] = []
        for term in self.terms:
            earlier = max((counts[arg] for arg in term.args), default=0)
            counts.append(earlier + (term.op == "reduce"))
        return counts

    def with_accesses(self, change: Callable[[Access], Access]) -> Body:
        terms = (t if t.access is None else t._replace(access=change(t.access)) for t in self.terms)
        return Body(tuple(terms), tuple(Store(change(at), term) for at, term in self.stores))


class Map(NamedTuple):
    """Elementwise work. The last axis is the best one to vectorise."""

    shape: Shape
    body: Body


class Reduce(NamedTuple):
    """Elementwise work and reductions over the `reduced` axes, in as many sweeps as it takes.

    A store whose strides are zero on those axes is made once per row. The last axis, reduced
    or not, is the best one to vectorise.
    """

    shape: Shape
    reduced: tuple[int, ...]
    body: Body


class Contract(NamedTuple):
    """The sum of `a * b` over the `depth` axes, then `body` as its epilogue.

    `a` and `b` have strides for `shape + depth`, and the body for `shape`. Along the last axis
    of `shape` only `b` varies, and along at least one other only `a`.
    """

    shape: Shape
    depth: Shape
    a: Access
    b: Access
    body: Body


class ScatterAdd(NamedTuple):
    """Operands: a table [rows, width] to fill, values [updates, width] and indices [updates].

    The table is zeroed, then each update is added to its row. Indices are clamped.
    """

    rows: int
    width: int
    updates: int
    dtype: str
    index_dtype: str


class Cumulative(NamedTuple):
    """Operands: a result and a source, both [rows, length, width].

    Along each line of `length`, elements are combined in order by the primitive that `op` names.
    """

    rows: int
    length: int
    width: int
    op: str
    dtype: str
    carried_in: str


class Check(NamedTuple):
    """Stops the schedule if its one operand, a boolean, is true."""

    dtype: str = "b1"


class Allreduce(NamedTuple):
    """Starts a sum over all ranks, or `waits` for it. A backend need not have it.

    Operands: the result, this rank's part, the library's `handles` as words, and the request.
    """

    elements: int
    dtype: str
    handles: int
    waits: bool


Kernel = Map | Reduce | Contract | Cumulative | ScatterAdd | Check
"""What every backend takes."""


def reaches(kernel: Kernel | Allreduce) -> Iterator[tuple[int, int, int]]:
    """Yield (operand, first byte, end byte) for everything that a kernel may touch."""
    if isinstance(kernel, Check):
        yield 0, 0, 1
        return
    if isinstance(kernel, Allreduce):
        sizes = [kernel.elements * itemsize(kernel.dtype)] * 2 + [8 * kernel.handles, 8]
        yield from ((operand, 0, size) for operand, size in enumerate(sizes))
        return
    if isinstance(kernel, Cumulative):
        size = kernel.rows * kernel.length * kernel.width * itemsize(kernel.dtype)
        yield from ((operand, 0, size) for operand in (0, 1))
        return
    if isinstance(kernel, ScatterAdd):
        yield 0, 0, kernel.rows * kernel.width * itemsize(kernel.dtype)
        yield 1, 0, kernel.updates * kernel.width * itemsize(kernel.dtype)
        yield 2, 0, kernel.updates * itemsize(kernel.index_dtype)
        return
    spans = [(store.access, store.access.span(kernel.shape)) for store in kernel.body.stores]
    for term in kernel.body.terms:
        if term.access is not None and term.op != "index":
            low, high = term.access.span(kernel.shape)
            move = (term.detail[0] - 1) * term.detail[1] if term.op == "lookup" else 0
            spans.append((term.access, (low + min(move, 0), high + max(move, 0))))
    if isinstance(kernel, Contract):
        spans += [(at, at.span(kernel.shape + kernel.depth)) for at in (kernel.a, kernel.b)]
    for access, (low, high) in spans:
        yield access.operand, low * itemsize(access.dtype), high * itemsize(access.dtype)


def operand_count(kernel: Kernel) -> int:
    return 1 + max(operand for operand, _, _ in reaches(kernel))
