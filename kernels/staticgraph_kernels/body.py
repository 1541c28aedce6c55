"""Emits a kernel's terms and stores at a point of its grid, a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from staticgraph_kernels import elementwise
from staticgraph_kernels.arithmetic import Lanes
from staticgraph_kernels.description import Access, Body, Store, itemsize
from staticgraph_kernels.llvm import (
    Function,
    Index,
    Vector,
    constant,
    constants,
    element_type,
    memory_dtype,
    vector_type,
)

_WIDEST_INTERLEAVE = 8


@dataclass
class Point:
    """The indices that enclosing loops have fixed, and the values already computed there."""

    indices: dict[int, Index] = field(default_factory=dict)
    lanes: int = 1
    values: dict[Any, Vector] = field(default_factory=dict)

    def at(self, indices: dict[int, Index], lanes: int | None = None) -> Point:
        return Point(self.indices | indices, lanes or self.lanes, dict(self.values))


def cycles_per_vector(body: Body) -> float:
    """Estimate a body's cost roughly, to decide on threads and unrolling."""
    long = sum(term.op in elementwise.LONG_OPERATIONS for term in body.terms)
    slow = sum(term.op in ("divide", "sqrt") for term in body.terms)
    steps = [access.strides[-1] for access in body.accesses() if access.strides]
    memory = sum(0 if step == 0 else 2 if 0 < step <= 4 else 20 for step in steps)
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
        self.varies: list[frozenset[int]] = []
        for term in body.terms:
            axes = {axis for arg in term.args for axis in self.varies[arg]}
            if term.access is not None:
                axes.update(axis for axis, stride in enumerate(term.access.strides) if stride)
            self.varies.append(frozenset(kept if term.op in ("reduce", "product") else axes))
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

    def value(self, point: Point, number: int) -> Vector:
        if number in point.values:
            return point.values[number]
        term = self.body.terms[number]
        args = [self.value(point, arg) for arg in term.args]
        if term.op == "constant":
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

    def _step(self, access: Access) -> int:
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
        ramp = constants([lane * step for lane in range(point.lanes)], "i8")
        return Lanes(function, function.splat(first, point.lanes)) + Lanes(function, ramp)

    def _family(self, access: Access, present: Iterable[Access | None]) -> list[Access] | None:
        """Return the accesses that, with this strided one, cover a run of memory exactly."""
        step = self._step(access)
        for first in range(step if step <= _WIDEST_INTERLEAVE else 0):
            family = [access._replace(offset=access.offset - first + i) for i in range(step)]
            if all(member in present for member in family):
                return family
        return None

    def _load(self, point: Point, access: Access) -> Vector:
        function, step, dtype = self.function, self._step(access), memory_dtype(access.dtype)
        family = self._family(access, self._loaded) if step > 1 else None
        if family is None:
            return load_strided(function, self.address(point, access), dtype, step, point.lanes)
        if family[0] not in point.values:
            run = function.load(self.address(point, family[0]), dtype, point.lanes * step)
            point.values[family[0]] = run
        picks = range(family.index(access), point.lanes * step, step)
        return function.shuffle(point.values[family[0]], None, picks)

    def _look_up(self, point: Point, access: Access, row: Vector, rows: int, pitch: int) -> Vector:
        function, dtype = self.function, memory_dtype(access.dtype)
        move = clamped_row(function, row, rows) * pitch
        if row.lanes == 1:
            start = function.advance(self.address(point, access), dtype, function.lane(move.vector))
            return load_strided(function, start, dtype, self._step(access), point.lanes)
        positions = function.splat(self._positions(point, access).vector, row.lanes)
        positions = (move + Lanes(function, positions)).vector
        return _gather(function, self.pointers[access.operand], dtype, positions)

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
            family = self._family(access, pending) if step > 1 else None
            if family:
                woven = _interleave(function, [pending.pop(member) for member in family])
                function.store(self.address(point, family[0]), woven)
            elif step in (0, 1) or point.lanes == 1:
                function.store(self.address(point, access), pending.pop(access))
            else:
                _scatter(function, self.address(point, access), pending.pop(access), step)

    def along_vectors(
        self,
        point: Point,
        size: int,
        lanes: int,
        emit: Callable[[Point], None],
        blocks: tuple[Index, Index] | None = None,
        owns_tail: str | None = None,
    ) -> None:
        """Emit whole vectors, all or those numbered in `blocks`, and then the narrower rest."""
        function, (whole, rest) = self.function, divmod(size, lanes)
        if whole:
            with function.loop(*(blocks or (0, whole))) as block:
                emit(point.at({self.vector_axis: function.affine([(block, lanes)])}, lanes))
        if rest:
            with function.when(owns_tail):
                emit(point.at({self.vector_axis: size - rest}, rest))


def clamped_row(function: Function, index: Vector, rows: int) -> Lanes:
    return elementwise.cast(Lanes(function, index), "i8").at_least(0).at_most(rows - 1)


def load_strided(function: Function, start: str, dtype: str, step: int, lanes: int) -> Vector:
    if step in (0, 1) or lanes == 1:
        return function.load(start, dtype, lanes if step else 1)
    return _gather(function, start, dtype, _ramp(step, lanes))


def _ramp(step: int, lanes: int) -> Vector:
    return constants(range(0, step * lanes, step), "i4" if abs(step * lanes) < 2**31 else "i8")


def _addresses(function: Function, start: str, dtype: str, positions: Vector) -> list[str]:
    """Return the arguments that a gather and a scatter share: pointers and a mask."""
    pointers = function.let(f"getelementptr {element_type(dtype)}, ptr {start}, {positions}")
    mask = constant(1, "b1", positions.lanes)
    # LLVM 22 upgrades this older form, in which the alignment is an argument.
    return [f"<{positions.lanes} x ptr> {pointers}", f"i32 {itemsize(dtype)}", str(mask)]


def _gather(function: Function, start: str, dtype: str, positions: Vector) -> Vector:
    blank = Vector("poison", dtype, positions.lanes)
    name = f"llvm.masked.gather.{blank.suffix}.v{blank.lanes}p0"
    arguments = _addresses(function, start, dtype, positions)
    text = function.call(vector_type(dtype, blank.lanes), name, *arguments, blank)
    return blank._replace(text=text)


def _scatter(function: Function, start: str, value: Vector, step: int) -> None:
    arguments = _addresses(function, start, value.dtype, _ramp(step, value.lanes))
    function.call("void", f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0", value, *arguments)


def _interleave(function: Function, values: list[Vector]) -> Vector:
    count, lanes = len(values), values[0].lanes
    while len(values) > 1:
        values += values[-1:] * (len(values) % 2)
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [function.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    picks = [member * lanes + lane for lane in range(lanes) for member in range(count)]
    return function.shuffle(values[0], None, picks)
