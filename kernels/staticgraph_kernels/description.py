"""What a kernel computes, in terms that every backend takes.

A kernel runs over a grid of axes. Its operands are pointers, and every access to one is affine
in the grid's indices. Descriptions hold no addresses, so equal kernels are compiled once.
Dtypes are NumPy's codes: "f4", "i8", "b1".
An extent, a stride, an offset or a constant may be *open*: known only when the kernel is launched.
It is then an object with integer arithmetic and a `typical` value, until `tabulated` puts the name
of a word in the launch's table in its place. Only an open extent may be 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from staticgraph_kernels.snapshot import Snapshot

Shape = tuple[Any, ...]

DTYPES = frozenset(("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1"))

LONGEST_RUN = 4096
"""The most products that a contraction adds one after another. More would drift."""


def itemsize(dtype: str) -> int:
    return int(dtype[1:])


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def is_open(number: Any) -> bool:
    return not isinstance(number, int | bytes)


def typical(number: Any) -> int:
    """Return a number, or a likely value of an open one. Only heuristics may ask."""
    return number if isinstance(number, int) else number.typical


class Access(NamedTuple):
    """Element `offset + sum(index * stride)` of an operand."""

    operand: int
    dtype: str
    strides: Shape
    offset: Any = 0

    def span(self, shape: Shape) -> tuple[int, int]:
        """Return the lowest element reached over a grid, and one past the highest."""
        low, high = self.offset, self.offset + 1
        for size, stride in zip(shape, self.strides, strict=True):
            forwards = (stride + abs(stride)) // 2
            low, high = low + (size - 1) * (stride - forwards), high + (size - 1) * forwards
        return low, high

    def spread(self, shape: Shape) -> int:
        """Return about how many elements lie between those."""
        low, high = self.span(shape)
        return typical(high - low)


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

    def axes(self, kept: Iterable[int]) -> list[frozenset[int]]:
        """Return the axes along which each term varies, given those that are not summed."""
        varies: list[frozenset[int]] = []
        for term in self.terms:
            axes = {axis for arg in term.args for axis in varies[arg]}
            if term.access is not None:
                axes.update(axis for axis, stride in enumerate(term.access.strides) if stride != 0)
            varies.append(frozenset(kept if term.op in ("reduce", "product") else axes))
        return varies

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


class Panels(NamedTuple):
    """Column `c` lies at `c // width * pitch + c % width`. The last panel is whole in memory."""

    width: int
    pitch: int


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
    precision: str = "float32"
    """With "bfloat16", `a` and `b` hold only values of that type, so a backend may narrow them.
    As "u4", which a backend need not take, each holds two, and both products are added."""
    panels: Panels | None = None
    """How the columns of a `b` lie that was packed for this backend. Its dtype may be narrower."""


class ScatterAdd(NamedTuple):
    """Operands: a table [rows, width] to fill, values [updates, width] and indices [updates].

    The table is zeroed, then each update is added to its row. Indices are clamped.
    """

    rows: int
    width: int
    updates: int
    dtype: str
    index_dtype: str


class ScatterMap(NamedTuple):
    """A `ScatterAdd` that computes its updates and their rows. A backend need not have it.

    The first `leading` axes of `shape` count the updates, and the others run along a row. The
    body's one store describes the first row of a dense table, which is zeroed. Its value is added
    to the row that the term `row` names, clamped.
    """

    shape: Shape
    leading: int
    rows: Any
    row: int
    body: Body

    @property
    def updates(self) -> Any:
        return math.prod(self.shape[: self.leading])

    @property
    def width(self) -> Any:
        return math.prod(self.shape[self.leading :])


class Put(NamedTuple):
    """Operands: an array, values for `updates` of its rows, and the rows' numbers as "i8".

    Rows lie on a grid with the extents `rows` and the strides `pitches`. Their numbers count along
    it in C order, and are clamped. `copy` takes one row from operand 1 to operand 0. Which of
    several values for a row stays is up to the backend.
    """

    updates: Any
    rows: Shape
    pitches: Shape
    source_pitch: Any
    copy: Map


class Hash(NamedTuple):
    """Operands: `slots + keys` words, of which the first `slots` hold -1, and `keys` of "i8".

    Each distinct key gets a slot, which is left with the position of its last occurrence. The words
    after the slots get each key's slot. There are more slots than keys.
    """

    keys: Any
    slots: Any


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


class Operand(NamedTuple):
    """An array of a `Routine`, in C order."""

    dtype: str
    shape: Shape
    is_result: bool
    is_split: bool
    """Whether each thread gets only its share of the rows."""


class Routine(NamedTuple):
    """A Python function of its operands, for numba to compile. A backend need not have it.

    Results are zeroed first, and an input with no axes is passed as a number. If the function
    raises, as it does for an index out of range, one more operand, a boolean, is set.
    """

    source: Snapshot
    operands: tuple[Operand, ...]
    cost: int
    """In cycles for each element of the operands that are split."""

    @property
    def is_split(self) -> bool:
        return any(operand.is_split for operand in self.operands)

    @property
    def cycles(self) -> Any:
        return self.cost * sum(math.prod(x.shape) for x in self.operands if x.is_split)


class Attention(NamedTuple):
    """Products with a matrix of weights that is never stored whole. A backend need not have it.

        scores = where(allowed, query @ key.T * scale + bias, hidden)
        weights = softmax(scores)
        factors = where(uniform(counter) >= ratio, gain, 0)
        result = (weights * factors) @ value

    Given the result's `gradient`, it stores those of the operands instead. Each access has strides
    for its grid in `grids`. A number may be bytes instead, and a part that is None is left out.
    """

    batch: Shape
    queries: Any
    keys: Any
    depth: int
    features: int
    dtype: str
    is_causal: bool
    """Whether the keys after a query's own are hidden too. Then `hidden` is -inf."""
    zeroes_empty_rows: bool
    """Whether a row whose scores are all -inf has weights of 0, and not NaN."""
    rounds_to_bfloat16: bool
    """Whether weights and their gradients are rounded before each product."""
    query: Access
    key: Access
    value: Access | None = None
    scale: Access | bytes | None = None
    bias: Access | None = None
    allowed: Access | None = None
    hidden: Access | bytes | None = None
    counter: Access | None = None
    ratio: Access | bytes | None = None
    gain: Access | bytes | None = None
    gradient: Access | None = None
    query_again: Access | None = None
    """What the keys' gradient reads, if not `query`: it may have been updated meanwhile."""
    key_again: Access | None = None
    result: Access | None = None
    query_gradient: Access | None = None
    key_gradient: Access | None = None
    value_gradient: Access | None = None
    statistics: Access | None = None
    """For each query: its peak score, its inverse total, and the mean gradient of its weights."""
    workspace: Access | None = None
    block: int = 1
    """How many queries are taken at once. It is a multiple of `panel`."""
    panel: int = 1
    """The width of the microkernel's tile."""
    pieces: int = 1
    """Into how many tasks a matrix's queries are cut. Each has its own gradients for the keys."""
    slots: int = 0
    """How many threads the workspace has room for."""

    def grids(self) -> dict[str, Shape]:
        """Return the extents of each array that it has."""
        batch, queries, keys, depth, features = self[:5]
        matrices = {
            ("query", "query_again", "query_gradient"): (queries, depth),
            ("key", "key_again"): (keys, depth),
            ("value",): (keys, features),
            ("bias", "allowed"): (queries, keys),
            ("gradient", "result"): (queries, features),
            ("statistics",): (3, queries),
            ("key_gradient",): (self.pieces, keys, depth),
            ("value_gradient",): (self.pieces, keys, features),
        }
        grids = {name: batch + matrix for names, matrix in matrices.items() for name in names}
        grids |= dict.fromkeys(("scale", "hidden", "counter", "ratio", "gain"), ())
        each = sum(per_key * keys + fixed for per_key, fixed in self.regions().values())
        grids["workspace"] = (self.slots, each)
        return {name: grids[name] for name, x in self._asdict().items() if isinstance(x, Access)}

    def padded(self, columns: int) -> int:
        return ceil_div(columns, self.panel) * self.panel

    def regions(self) -> dict[str, tuple[int, int]]:
        """Return the parts of a thread's workspace, each with elements per key and further ones."""
        block, depth, features = self.block, self.padded(self.depth), self.padded(self.features)
        has_slopes, widest = bool(self.query_gradient or self.key_gradient), max(depth, features)
        per_key = {
            "key": depth,
            "key_again": depth * bool(self.key_again),
            "value": features * bool(self.value),
            "key_gradient": depth * bool(self.key_gradient),
            "value_gradient": features * bool(self.value_gradient),
            "weights": block,
            "spare": block * bool(has_slopes or self.bias),
            "dropped": block * bool(has_slopes and self.counter),
            "allowed": block * bool(self.allowed),
        }
        fixed = dict.fromkeys(("query", "gradient", "rows", "columns"), block * widest)
        return {x: (n, 0) for x, n in per_key.items()} | {x: (0, n) for x, n in fixed.items()}

    @property
    def multiplications(self) -> Any:
        """Counted as if nothing were hidden."""
        gradients = (self.query_gradient is not None) + (self.key_gradient is not None)
        mixes = (self.value is not None) + (self.value_gradient is not None)
        each = self.depth * (1 + gradients) + self.features * mixes
        return math.prod(self.batch) * self.queries * self.keys * each


class Callback(NamedTuple):
    """Calls the Python object at the address `function` with that of the bases. It may raise."""

    function: Any


class Allreduce(NamedTuple):
    """Starts a sum over all ranks, or `waits` for it. A backend need not have it.

    Operands: the result, this rank's part, the library's `handles` as words, and the request.
    """

    elements: int
    dtype: str
    handles: int
    waits: bool


Kernel = Map | Reduce | Contract | Cumulative | ScatterAdd | Put | Hash | Check
"""What every backend takes."""


def kept_axes(kernel: Map | Reduce | Contract | ScatterMap) -> list[int]:
    reduced = kernel.reduced if isinstance(kernel, Reduce) else ()
    return [axis for axis in range(len(kernel.shape)) if axis not in reduced]


def results_of(kernel: Kernel | ScatterMap | Attention | Routine | Callback | Allreduce) -> Shape:
    """Return the extents of what a kernel stores. If one is 0, the kernel is not launched."""
    if isinstance(kernel, Map | Reduce | Contract):
        return tuple([kernel.shape[axis] for axis in kept_axes(kernel)])
    if isinstance(kernel, Cumulative):
        return kernel.rows, kernel.length, kernel.width
    if isinstance(kernel, Put):
        return kernel.updates, *kernel.copy.shape
    if isinstance(kernel, Hash):
        return (kernel.keys,)
    if isinstance(kernel, Attention):
        return kernel.batch
    return (kernel.rows, kernel.width) if isinstance(kernel, ScatterAdd | ScatterMap) else ()


def operand_count(kernel: Map | Reduce | Contract | ScatterMap) -> int:
    factors = (kernel.a, kernel.b) if isinstance(kernel, Contract) else ()
    return 1 + max(access.operand for access in (*kernel.body.accesses(), *factors))
