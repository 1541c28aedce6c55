"""Writes LLVM IR as text, which is several times quicker than building llvmlite's objects.

Data is always a `Vector`, perhaps of one lane. Indices, conditions and pointers are plain
strings of IR, or Python ints.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from staticgraph_kernels.description import itemsize

Index = str | int

_FLOATS = {"f2": "half", "f4": "float", "f8": "double"}


def element_type(dtype: str) -> str:
    return _FLOATS.get(dtype) or ("i1" if dtype == "b1" else f"i{itemsize(dtype) * 8}")


def memory_dtype(dtype: str) -> str:
    return "u1" if dtype == "b1" else dtype


def vector_type(dtype: str, lanes: int) -> str:
    return f"<{lanes} x {element_type(dtype)}>"


class Vector(NamedTuple):
    text: str
    dtype: str
    lanes: int
    known: Any = None  # Every lane's value, if this is a constant.

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        return f"v{self.lanes}{'f' if self.dtype[0] == 'f' else 'i'}{itemsize(self.dtype) * 8}"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def _literal(value: Any, dtype: str) -> str:
    if dtype == "f2":
        return f"0xH{struct.pack('>e', value).hex()}"
    if dtype[0] == "f":
        exact = struct.unpack("f", struct.pack("f", value))[0] if dtype == "f4" else value
        return f"0x{struct.pack('>d', exact).hex()}"
    bits = itemsize(dtype) * 8
    return str((int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))


def constant(value: Any, dtype: str, lanes: int) -> Vector:
    return Vector(f"splat ({element_type(dtype)} {_literal(value, dtype)})", dtype, lanes, value)


def constants(values: Sequence[Any], dtype: str) -> Vector:
    listed = ", ".join(f"{element_type(dtype)} {_literal(value, dtype)}" for value in values)
    return Vector(f"<{listed}>", dtype, len(values))


class Function:
    """One function's text, and the declarations that it needs."""

    follows_cupy = False
    """Whether eager mode is CuPy, whose casts saturate and whose maximum puts 0 above -0."""

    def __init__(self, header: str) -> None:
        self.header = header
        self.declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "entry"

    def text(self) -> str:
        body = "\n".join([*self._entry, *self._lines])
        return f"define {self.header} {{\nentry:\n{body}\n}}\n"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        name = f"%{self._fresh()}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    def call(self, result: str, name: str, *arguments: object) -> str:
        """Call an external function or an intrinsic. Arguments are written with their types."""
        typed = [str(argument) for argument in arguments]
        types = [a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in typed]
        self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        instruction = f"call {result} @{name}({', '.join(typed)})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def variable(self, type_: str) -> str:
        """Return a stack slot. Those that are only loaded and stored end up in registers."""
        name = f"%{self._fresh()}"
        self._entry.append(f"{name} = alloca {type_}, align 64")
        return name

    # Control flow

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Run the block for each index of `range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        label, before = self._fresh(), self._block
        self.do(f"br i1 {self.compare('slt', start, stop)}, label %{label}, label %{label}.end")
        self._start(label)
        phi_at, index = len(self._lines), f"%{label}.i"
        self._lines.append("")
        yield index
        after = self.let(f"add nsw i64 {index}, {step}")
        self._lines[phi_at] = f"{index} = phi i64 [{start}, %{before}], [{after}, %{self._block}]"
        self.do(f"br i1 {self.compare('slt', after, stop)}, label %{label}, label %{label}.end")
        self._start(f"{label}.end")

    @contextlib.contextmanager
    def when(self, condition: str | None) -> Iterator[None]:
        """Run the block if the condition holds. None stands for one that always does."""
        if condition is None:
            yield
            return
        label = self._fresh()
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._start(label)
        yield
        self.do(f"br label %{label}.end")
        self._start(f"{label}.end")

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the block. It yields the label to give to `leave_if`."""
        label = self._fresh()
        self.do(f"br label %{label}")
        self._start(label)
        yield f"{label}.end"
        self.do(f"br label %{label}")
        self._start(f"{label}.end")

    def leave_if(self, condition: str, label: str) -> None:
        stay = self._fresh()
        self.do(f"br i1 {condition}, label %{label}, label %{stay}")
        self._start(stay)

    def return_if(self, condition: str, value: str) -> None:
        with self.when(condition):
            self.do(f"ret {value}")
            self._start(self._fresh())

    # Indices and addresses

    def compare(self, predicate: str, a: Index, b: Index) -> str:
        return self.let(f"icmp {predicate} i64 {a}, {b}")

    def affine(self, terms: Iterable[tuple[Index, Index]], offset: Index = 0) -> Index:
        """Return `offset + sum(index * factor)`."""
        total, known = (None, offset) if isinstance(offset, int) else (offset, 0)
        for index, factor in terms:
            if isinstance(index, int) and isinstance(factor, int):
                known += index * factor
            elif factor != 0 and index != 0:
                scaled = index if factor == 1 else factor if index == 1 else None
                scaled = scaled or self.let(f"mul nsw i64 {index}, {factor}")
                total = f"{scaled}" if total is None else self.let(f"add nsw i64 {total}, {scaled}")
        if total is None:
            return known
        return self.let(f"add nsw i64 {total}, {known}") if known else total

    def product(self, factors: Iterable[Index]) -> Index:
        total: Index = 1
        for factor in factors:
            total = self.affine([(total, factor)])
        return total

    def minus(self, a: Index, b: Index) -> Index:
        return self.affine([(b, -1)], a)

    def divide(self, index: Index, divisor: Index) -> tuple[Index, Index]:
        """Return the quotient and remainder of an index that is not negative."""
        if isinstance(index, int) and isinstance(divisor, int):
            return divmod(index, divisor)
        if divisor == 1 or index == 0:
            return index, 0
        return self.let(f"udiv i64 {index}, {divisor}"), self.let(f"urem i64 {index}, {divisor}")

    def divide_up(self, count: Index, size: Index) -> Index:
        return self.divide(self.affine([(count, 1), (size, 1)], -1), size)[0]

    def unflatten(self, flat: Index, sizes: Sequence[Index]) -> list[Index]:
        indices = []
        for size in reversed(sizes[1:]):
            flat, index = self.divide(flat, size)
            indices.append(index)
        return [0 if sizes[0] == 1 else flat, *reversed(indices)] if sizes else []

    def share(self, part: Index, parts: Index, count: Index) -> tuple[Index, Index]:
        """Return the start and end of one of `parts` even shares of `range(count)`."""
        if parts == 1:
            return 0, count
        start, end = (self.affine([(part, count)], extra) for extra in (0, count))
        return self.divide(start, parts)[0], self.divide(end, parts)[0]

    def smaller(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.call("i64", "llvm.smin.i64", f"i64 {a}", f"i64 {b}")

    def larger(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.call("i64", "llvm.smax.i64", f"i64 {a}", f"i64 {b}")

    def choose(self, condition: str | None, a: Index, b: Index) -> Index:
        return a if condition is None else self.let(f"select i1 {condition}, i64 {a}, i64 {b}")

    def both(self, first: str | None, second: str | None) -> str | None:
        return self.let(f"and i1 {first}, {second}") if first and second else first or second

    def advance(self, pointer: str, dtype: str, elements: Index) -> str:
        if elements == 0:
            return pointer
        element = element_type(memory_dtype(dtype))
        return self.let(f"getelementptr {element}, ptr {pointer}, i64 {elements}")

    # Vectors

    def load(self, pointer: str, dtype: str, lanes: int) -> Vector:
        text = self.let(f"load {vector_type(dtype, lanes)}, ptr {pointer}, align {itemsize(dtype)}")
        return Vector(text, dtype, lanes)

    def store(self, pointer: str, value: Vector) -> None:
        self.do(f"store {value}, ptr {pointer}, align {itemsize(value.dtype)}")

    def first_lanes(self, count: Index, lanes: int) -> Vector:
        """Return the mask of the first `count` lanes."""
        limit = self.let(f"trunc i64 {self.smaller(count, lanes)} to i32")
        limits = self.splat(self.from_scalar(limit, "i4"), lanes)
        text = self.let(f"icmp slt {constants(range(lanes), 'i4')}, {limits.text}")
        return Vector(text, "b1", lanes)

    def load_where(self, mask: Vector | None, pointer: str, dtype: str, lanes: int) -> Vector:
        """The lanes that a mask leaves out are not read, and hold 0."""
        if mask is None:
            return self.load(pointer, dtype, lanes)
        zeros = constant(0, dtype, lanes)
        name, alignment = f"llvm.masked.load.{zeros.suffix}.p0", f"i32 {itemsize(dtype)}"
        text = self.call(zeros.type, name, f"ptr {pointer}", alignment, mask, zeros)
        return Vector(text, dtype, lanes)

    def store_where(self, mask: Vector | None, pointer: str, value: Vector) -> None:
        if mask is None:
            self.store(pointer, value)
            return
        name, alignment = f"llvm.masked.store.{value.suffix}.p0", f"i32 {itemsize(value.dtype)}"
        self.call("void", name, value, f"ptr {pointer}", alignment, mask)

    def shuffle(self, a: Vector, b: Vector | None, picks: Sequence[int]) -> Vector:
        other = f"{a.type} poison" if b is None else b
        text = self.let(f"shufflevector {a}, {other}, {constants(picks, 'i4')}")
        return Vector(text, a.dtype, len(picks))

    def widen(self, value: Vector, lanes: int, fill: Any) -> Vector:
        """Append lanes that hold `fill`."""
        if value.lanes == lanes:
            return value
        picks = [min(lane, value.lanes) for lane in range(lanes)]
        return self.shuffle(value, constant(fill, value.dtype, value.lanes), picks)

    def splat(self, value: Vector, lanes: int) -> Vector:
        """Repeat a one-lane vector; return a wider one as it is."""
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.dtype, lanes)
        mask = f"<{lanes} x i32> zeroinitializer"
        text = self.let(f"shufflevector {value}, {value.type} poison, {mask}")
        return Vector(text, value.dtype, lanes)

    def from_scalar(self, scalar: Index, dtype: str) -> Vector:
        type_ = vector_type(dtype, 1)
        text = self.let(f"insertelement {type_} poison, {element_type(dtype)} {scalar}, i32 0")
        return Vector(text, dtype, 1)

    def lane(self, value: Vector, lane: Index = 0) -> str:
        return self.let(f"extractelement {value}, i64 {lane}")

    def saturate(self, x: Vector, dtype: str) -> Vector:
        """Convert floats to the nearest integers towards zero that `dtype` has."""
        result = Vector("", dtype, x.lanes)
        name = f"llvm.fpto{'s' if dtype[0] == 'i' else 'u'}i.sat.{result.suffix}.{x.suffix}"
        return Vector(self.call(result.type, name, x), dtype, x.lanes)

    def library_call(self, name: str, *operands: Vector) -> Vector:
        """Apply a C maths function, such as "pow", to each lane."""
        first = operands[0]
        element, symbol = element_type(first.dtype), name + "f" * (first.dtype == "f4")
        result = self.variable(first.type)
        with self.loop(0, first.lanes) as lane:
            arguments = [f"{element} {self.lane(operand, lane)}" for operand in operands]
            value = self.call(element, symbol, *arguments)
            self.do(f"store {element} {value}, ptr {self.advance(result, first.dtype, lane)}")
        return self.load(result, first.dtype, first.lanes)


def module_text(*functions: Function) -> str:
    declarations = {name: text for f in functions for name, text in f.declarations.items()}
    defined = "".join(function.header for function in functions)
    external = [text for name, text in declarations.items() if f"@{name}(" not in defined]
    return "\n".join([*(function.text() for function in functions), *external, ""])
