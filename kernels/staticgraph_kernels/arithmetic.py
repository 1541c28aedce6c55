"""Vector arithmetic that reads like arithmetic, for writing the maths functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staticgraph_kernels.llvm import Function, Vector, constant, vector_type


class Lanes:
    """A vector in a function under construction. Operators emit one instruction each.

    No fast-math flag is ever set, and only `fma` fuses: a value that two kernels both compute
    must come out the same in each.
    """

    def __init__(self, function: Function, vector: Vector) -> None:
        self.function = function
        self.vector = vector
        self.dtype = vector.dtype

    def like(self, value: Any) -> Lanes:
        """Return a number as a constant of this type, and `Lanes` as they are."""
        if isinstance(value, Lanes):
            return value
        return Lanes(self.function, constant(value, self.dtype, self.vector.lanes))

    def _result(self, instruction: str, dtype: str | None = None) -> Lanes:
        text = self.function.let(instruction)
        return Lanes(self.function, Vector(text, dtype or self.dtype, self.vector.lanes))

    def binary(self, instruction: str, other: Any, dtype: str | None = None) -> Lanes:
        return self._result(f"{instruction} {self.vector}, {self.like(other).vector.text}", dtype)

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return {"f": floating, "i": signed}.get(self.dtype[0], unsigned)

    def __add__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fadd", "add", "add"), other)

    def __sub__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fsub", "sub", "sub"), other)

    def __mul__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fmul", "mul", "mul"), other)

    def __truediv__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __mod__(self, other: Any) -> Lanes:
        if self.dtype[0] == "f":
            return self.library("fmod", other)
        return self.binary(self._by_kind("", "srem", "urem"), other)

    def __neg__(self) -> Lanes:
        return self._result(f"fneg {self.vector}") if self.dtype[0] == "f" else self.like(0) - self

    def __and__(self, other: Any) -> Lanes:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Lanes:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Lanes:
        return self.binary("xor", other)

    def __lshift__(self, bits: int) -> Lanes:
        return self.binary("shl", bits)

    def __rshift__(self, bits: int) -> Lanes:
        return self.binary(self._by_kind("", "ashr", "lshr"), bits)

    def __lt__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other, "b1")

    def __le__(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other, "b1")

    def __gt__(self, other: Any) -> Lanes:
        return self.like(other) < self

    def equals(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other, "b1")

    def differs(self, other: Any) -> Lanes:
        return self.binary(self._by_kind("fcmp une", "icmp ne", "icmp ne"), other, "b1")

    def choose(self, if_true: Any, if_false: Any) -> Lanes:
        typed = if_true if isinstance(if_true, Lanes) else if_false
        a, b = typed.like(if_true), typed.like(if_false)
        return self._result(f"select {self.vector}, {a.vector}, {b.vector}", typed.dtype)

    def at_most(self, limit: Any) -> Lanes:
        """NaN passes through."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Any) -> Lanes:
        return (self < limit).choose(limit, self)

    def intrinsic(self, name: str, *others: Any) -> Lanes:
        vector = self.vector
        operands = [vector, *(self.like(other).vector for other in others)]
        text = self.function.call(vector.type, f"llvm.{name}.{vector.suffix}", *operands)
        return Lanes(self.function, Vector(text, self.dtype, vector.lanes))

    def library(self, name: str, *others: Any) -> Lanes:
        operands = [self.vector, *(self.like(other).vector for other in others)]
        return Lanes(self.function, self.function.library_call(name, *operands))

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    def fma(self, factor: Any, addend: Any) -> Lanes:
        return self.intrinsic("fmuladd", factor, addend)

    def as_sum(self) -> Lanes:
        """A sum is never -0, which `fma` gives when a negative product underflows."""
        return self + 0 if self.dtype[0] == "f" else self

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        """Evaluate `sum(c * self**i)` by Horner's rule."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total

    def convert(self, instruction: str, dtype: str) -> Lanes:
        target = vector_type(dtype, self.vector.lanes)
        if target == self.vector.type:
            return Lanes(self.function, Vector(self.vector.text, dtype, self.vector.lanes))
        return self._result(f"{instruction} {self.vector} to {target}", dtype)

    def freeze(self) -> Lanes:
        return self._result(f"freeze {self.vector}")

    def any(self) -> str:
        """Return a condition: whether any lane of a boolean vector is true."""
        name = f"llvm.vector.reduce.or.v{self.vector.lanes}i1"
        return self.function.call("i1", name, self.vector)
