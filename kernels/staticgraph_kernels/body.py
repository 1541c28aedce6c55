"""Emits a kernel's terms and stores at a point of its grid, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.description import Access, Body, Store, is_open, itemsize
from staticgraph_kernels.llvm import (
    Function,
    Index,
    Vector,
    constant,
    constants,
    element_type,
    memory_dtype,
)

_WIDEST_INTERLEAVE = 8


@dataclass
class Point:
    """The indices that enclosing loops have fixed, and the values already computed there."""

    indices: dict[int, Index] = field(default_factory=dict)
    lanes: int = 1
    values: dict[Any, Vector] = field(default_factory=dict)
    mask: Vector | None = None
    """The lanes that lie within an open extent, if some may not."""
    carried: dict[int, Vector] = field(default_factory=dict)
    """Values of an odd width from outside a loop, as `padded` left them."""

    def at(self, indices: dict[int, Index], lanes: int | None = None) -> Point:
        values, carried = dict(self.values), dict(self.carried)
        return Point(self.indices | indices, lanes or self.lanes, values, self.mask, carried)


def cycles_per_vector(body: Body) -> float:
    """Estimate a body's cost roughly, to decide on threads and unrolling."""
    long = sum(term.op in elementwise.LONG_OPERATIONS for term in body.terms)
    slow = sum(term.op in ("divide", "sqrt") for term in body.terms)
    steps = [access.strides[-1] for access in body.accesses() if access.strides]
    memory = sum(0 if step == 0 else 2 if step in (1, 2, 3, 4) else 20 for step in steps)
    return 0.5 * len(body.terms) + 16 * long + 6 * slow + memory


class BodyEmitter:
    """Vectors run along the grid's last axis. A term that is constant along it has one lane."""

    def __init__(
        self, function: Function, body: Body, pointers: list[str], kept: Iterable[int], rank: int
    ) -> None:
        self.function = function
        self.body = body
        self.pointers = pointers
        self.vector_axis = rank - 1
        self.masks_are_free = False
        self.varies = body.axes(kept)
        self._loaded = {term.access for term in body.terms if term.op == "load"}

    def hoist(self, point: Point, roots: Iterable[int]) -> None:
        """Compute now whatever `roots` need that no inner loop changes."""
        needed = set(roots)
        for number in range(max(needed, default=-1), -1, -1):
            term = self.body.terms[number]
            if number in needed and number not in point.values and term.op != "reduce":
                needed.update(term.args)
        for number in sorted(needed):
            term = self.body.terms[number]
            ready = all(arg in point.values for arg in term.args)
            given = term.op in ("reduce", "product")
            if ready and not given and self.varies[number] <= point.indices.keys():
                self.value(point, number)

    def carry(self, point: Point) -> None:
        """Keep what has been computed in vector registers through the loop that follows."""
        for number, value in point.values.items():
            if isinstance(number, int) and number not in point.carried:
                point.carried[number] = padded(self.function, value)

    def value(self, point: Point, number: int) -> Vector:
        if number in point.carried:
            return narrowed(self.function, point.carried[number], point.values[number].lanes)
        if number in point.values:
            return point.values[number]
        term = self.body.terms[number]
        args = [self.value(point, arg) for arg in term.args]
        if term.op == "constant" and is_open(term.detail):
            word = Lanes(self.function, self.function.from_scalar(term.detail, "u8"))
            bits = elementwise.cast(word, f"u{itemsize(term.dtype)}")
            result = bits.convert("bitcast", memory_dtype(term.dtype)).vector
        elif term.op == "constant":
            result = constant(np.frombuffer(term.detail, term.dtype)[0].item(), term.dtype, 1)
        elif term.access is None:
            result = elementwise.apply(self.function, term.op, term.dtype, args)
        elif term.op == "index":
            result = self._positions(point, term.access).vector
        elif term.op == "lookup":
            result = self._look_up(point, term.access, args[0], *term.detail)
        else:
            result = self._load(point, term.access)
        point.values[number] = result = self._cast(result, term.dtype)
        return result

    def _cast(self, raw: Vector, dtype: str) -> Vector:
        return elementwise.cast(Lanes(self.function, raw), dtype).vector

    def _step(self, access: Access) -> Any:
        return access.strides[-1] if access.strides else 0

    def offset(self, point: Point, access: Access) -> Index:
        moves = [(point.indices[axis], step) for axis, step in enumerate(access.strides) if step]
        return self.function.affine(moves, access.offset)

    def address(self, point: Point, access: Access) -> str:
        start = self.pointers[access.operand]
        return self.function.advance(start, access.dtype, self.offset(point, access))

    def _positions(self, point: Point, access: Access) -> Lanes:
        function, step = self.function, self._step(access)
        first = function.from_scalar(self.offset(point, access), "i8")
        if not step:
            return Lanes(function, first)
        ramp = _ramp(function, step, point.lanes, "i8")
        return Lanes(function, function.splat(first, point.lanes)) + Lanes(function, ramp)

    def _family(self, point: Point, access: Access, present: Container[Any]) -> list[Access] | None:
        """Return the accesses that, with this strided one, cover a run of memory exactly."""
        step = self._step(access)
        if point.mask or is_open(access.offset) or step not in range(2, _WIDEST_INTERLEAVE + 1):
            return None
        for first in range(step):
            family = [access._replace(offset=access.offset - first + i) for i in range(step)]
            if all(member in present for member in family):
                return family
        return None

    def _load(self, point: Point, access: Access) -> Vector:
        function, step, dtype = self.function, self._step(access), memory_dtype(access.dtype)
        family = self._family(point, access, self._loaded)
        if family is None:
            start = self.address(point, access)
            return load_strided(function, start, dtype, step, point.lanes, point.mask)
        if family[0] not in point.values:
            run = function.load(self.address(point, family[0]), dtype, point.lanes * step)
            point.values[family[0]] = run
        picks = range(family.index(access), point.lanes * step, step)
        return function.shuffle(point.values[family[0]], None, picks)

    def _look_up(self, point: Point, access: Access, row: Vector, rows: Any, pitch: Any) -> Vector:
        function, dtype = self.function, memory_dtype(access.dtype)
        move = clamped_row(function, row, rows) * _repeated(function, pitch, row.lanes)
        if row.lanes == 1:
            start = function.advance(self.address(point, access), dtype, function.lane(move.vector))
            return load_strided(function, start, dtype, self._step(access), point.lanes, point.mask)
        positions = function.splat(self._positions(point, access).vector, row.lanes)
        positions = (move + Lanes(function, positions)).vector
        return _gather(function, self.pointers[access.operand], dtype, positions, point.mask)

    def store(self, point: Point, stores: list[Store]) -> None:
        """Compute all the values first, since a store may overwrite what another loads."""
        function = self.function
        pending = {}
        for access, term in stores:
            value = self._cast(self.value(point, term), memory_dtype(access.dtype))
            pending[access] = function.splat(value, point.lanes if self._step(access) else 1)
        while pending:
            access = next(iter(pending))
            step = self._step(access)
            family = self._family(point, access, pending)
            if family:
                woven = _interleave(function, [pending.pop(member) for member in family])
                function.store(self.address(point, family[0]), woven)
            elif step in (0, 1) or point.lanes == 1:
                mask = point.mask if step else None
                function.store_where(mask, self.address(point, access), pending.pop(access))
            else:
                _scatter(
                    function, self.address(point, access), pending.pop(access), step, point.mask
                )

    def along_vectors(
        self,
        point: Point,
        size: Index,
        lanes: int,
        emit: Callable[[Point], None],
        blocks: tuple[Index, Index] | None = None,
        owns_tail: str | None = None,
    ) -> None:
        """Emit whole vectors, all or those numbered in `blocks`, and then the narrower rest."""
        function = self.function
        whole, rest = function.divide(size, lanes)

        def emit_masked(start: Index) -> None:
            masked = point.at({self.vector_axis: start}, lanes)
            masked.mask = function.first_lanes(function.minus(size, start), lanes)
            emit(masked)

        if is_open(size) and self.masks_are_free:  # One loop is half the code to compile.
            start, end = (function.affine([(block, lanes)]) for block in blocks or (0, whole))
            with function.loop(start, function.choose(owns_tail, size, end), lanes) as index:
                emit_masked(index)
            return
        if whole:
            with function.loop(*(blocks or (0, whole))) as block:
                emit(point.at({self.vector_axis: function.affine([(block, lanes)])}, lanes))
        if isinstance(rest, str):
            with function.when(function.both(owns_tail, function.compare("ne", rest, 0))):
                emit_masked(function.minus(size, rest))
        elif rest:
            with function.when(owns_tail):
                emit(point.at({self.vector_axis: function.minus(size, rest)}, rest))


def padded_lanes(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def padded(function: Function, value: Vector) -> Vector:
    """From block to block, LLVM passes a long vector as scalars unless it is a power of two."""
    spare = padded_lanes(value.lanes) - value.lanes
    if not spare or value.known is not None:
        return value
    return function.shuffle(value, None, [*range(value.lanes), *[value.lanes] * spare])


def narrowed(function: Function, value: Vector, lanes: int) -> Vector:
    return value if value.lanes == lanes else function.shuffle(value, None, range(lanes))


def _repeated(function: Function, number: Index, lanes: int) -> Lanes:
    if isinstance(number, int):
        return Lanes(function, constant(number, "i8", lanes))
    return Lanes(function, function.splat(function.from_scalar(number, "i8"), lanes))


def clamped_row(function: Function, index: Vector, rows: Index) -> Lanes:
    last = _repeated(function, function.minus(rows, 1), index.lanes)
    return elementwise.cast(Lanes(function, index), "i8").at_least(0).at_most(last)


def load_strided(
    function: Function, start: str, dtype: str, step: Index, lanes: int, mask: Vector | None = None
) -> Vector:
    if step == 0:
        return function.load(start, dtype, 1)
    if step == 1 or lanes == 1:
        return function.load_where(mask, start, dtype, lanes)
    return _gather(function, start, dtype, _ramp(function, step, lanes), mask)


def _ramp(function: Function, step: Index, lanes: int, dtype: str | None = None) -> Vector:
    if isinstance(step, str):
        return (
            _repeated(function, step, lanes) * Lanes(function, constants(range(lanes), "i8"))
        ).vector
    dtype = dtype or ("i4" if abs(step * lanes) < 2**31 else "i8")
    return constants(range(0, step * lanes, step), dtype)


def _addresses(
    function: Function, start: str, dtype: str, positions: Vector, mask: Vector | None
) -> list[str]:
    """Return the arguments that a gather and a scatter share: pointers and a mask."""
    pointers = function.let(f"getelementptr {element_type(dtype)}, ptr {start}, {positions}")
    mask = mask or constant(1, "b1", positions.lanes)
    # LLVM 22 upgrades this older form, in which the alignment is an argument.
    return [f"<{positions.lanes} x ptr> {pointers}", f"i32 {itemsize(dtype)}", str(mask)]


def _gather(
    function: Function, start: str, dtype: str, positions: Vector, mask: Vector | None
) -> Vector:
    blank = (
        constant(0, dtype, positions.lanes) if mask else Vector("poison", dtype, positions.lanes)
    )
    name = f"llvm.masked.gather.{blank.suffix}.v{blank.lanes}p0"
    arguments = _addresses(function, start, dtype, positions, mask)
    return Vector(function.call(blank.type, name, *arguments, blank), dtype, blank.lanes)


def _scatter(
    function: Function, start: str, value: Vector, step: Index, mask: Vector | None
) -> None:
    arguments = _addresses(function, start, value.dtype, _ramp(function, step, value.lanes), mask)
    function.call("void", f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0", value, *arguments)


def _interleave(function: Function, values: list[Vector]) -> Vector:
    count, lanes = len(values), values[0].lanes
    while len(values) > 1:
        values += values[-1:] * (len(values) % 2)
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [function.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    picks = [member * lanes + lane for lane in range(lanes) for member in range(count)]
    return function.shuffle(values[0], None, picks)
