"""Operations that only the compiler makes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.ir import bfloat16
from staticgraph.ir.elementwise import Elementwise
from staticgraph.ir.op import Kind, Op, operation
from staticgraph.ir.puts import Put
from staticgraph.ir.reductions import Contract, Reduction
from staticgraph.ir.scan import Several
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array, Shape, array_module
from staticgraph_kernels.description import Attention


@operation
class Contiguous(Elementwise):
    """Its operand, in a buffer of its own in C order."""

    def reference(self, x: Any) -> Array:
        return x.copy()


@operation
class MixedContract(Contract):
    """A convolution in which rounding, NaN and infinities may spread to other positions."""


@operation
class RoundToBfloat16(Elementwise):
    accepts = "f"

    def reference(self, x: Any) -> Array:
        return bfloat16.rounded(x)


@operation
class RoundedContract(Contract):
    """Its operands are rounded to bfloat16 already, so narrow instructions lose nothing."""


@operation
class PairInBfloat16(Elementwise):
    """Two float32 values, rounded, in the lower and upper half of a uint32."""

    def infer(self, low: Any, high: Any) -> Spec:
        return Spec(super().infer(low, high).shape, np.dtype(np.uint32))

    def reference(self, low: Any, high: Any) -> Array:
        low, high = (bfloat16.rounded(np.float32(x)).view(np.uint32) for x in (low, high))
        return low >> 16 | high


@operation
class PairedContract(RoundedContract):
    """Its operands hold pairs, and it adds the products of their lower and their upper halves."""

    def infer(self, a: Any, b: Any) -> Spec:
        return Spec(super().infer(a, b).shape, np.dtype(np.float32))

    def reference(self, a: Any, b: Any) -> Array:
        low, high = [x << 16 for x in (a, b)], [x & 0xFFFF0000 for x in (a, b)]
        return sum(Contract.reference(self, x.view("f"), y.view("f")) for x, y in (low, high))


@operation
class PackedContract(Contract):
    """Its right operand is (panels, ..., width), and perhaps of a narrower dtype.

    The last letter of `right` stands for the first `columns` of all the panels' columns.
    """

    columns: int = 0

    def infer(self, a: Any, b: Any) -> Spec:
        return super().infer(a, Spec((*b.shape[1:-1], self.columns), a.dtype))

    def reference(self, a: Any, b: Any) -> Array:
        whole = np.moveaxis(b, 0, -2).reshape(*b.shape[1:-1], -1)
        return super().reference(a, whole[..., : self.columns].astype(a.dtype))


@operation
class PartialReduction(Op):
    """A reduction whose first axis is only reduced in pieces of `chunk`, the last one shorter."""

    whole: Reduction
    chunk: int
    kind = Kind.REDUCTION

    @property
    def axes(self) -> tuple[int, ...]:
        return self.whole.axes

    @property
    def combines_with(self) -> str:
        return self.whole.combines_with

    def infer(self, x: Any) -> Spec:
        shape = list(self.whole.infer(x).shape)
        pieces, rest = divmod(x.shape[self.axes[0]], self.chunk)
        shape[self.axes[0]] = pieces + (rest != 0)  # A symbolic rest may be empty.
        return Spec(tuple(shape), x.dtype)

    def reference(self, x: Any) -> Array:
        xp, axis = array_module(x), self.axes[0]
        pieces = xp.split(x, list(range(self.chunk, x.shape[axis], self.chunk)), axis)
        return xp.concatenate([self.whole.reference(piece) for piece in pieces], axis)


@operation
class PutInPlace(Op):
    """A put that overwrites its first operand, taken in `shape`. It follows any extra operands."""

    put: Put
    shape: Shape
    kind = Kind.PUT

    @property
    def operand_count(self) -> int:
        return 3 if self.put.axes else 2

    def infer(self, memory: Any, *operands: Any) -> Spec:
        return self.put.infer(Spec(self.shape, memory.dtype), *operands[: self.operand_count - 1])


@operation
class FusedAttention(Several):
    """A kernel whose accesses number its operands and then its results, and have no strides yet."""

    kernel: Attention
    outputs: tuple[Spec, ...]
    kind = Kind.ROUTINE
    takes_strides = True

    def results(self, operands: Sequence[Any]) -> list[Spec]:
        return list(self.outputs)

    def infer(self, *operands: Any) -> Spec:
        return Spec((), np.dtype(bool))


@operation
class StopIf(Op):
    """Stops the run if its one-element boolean operand is true."""

    kind = Kind.CHECK

    def infer(self, failed: Any) -> Spec:
        return Spec((), np.dtype(bool))

    def reference(self, failed: Any) -> Array:
        if failed.any():
            raise IndexError("an index is out of range")
        return failed.reshape(())


@operation
class Listed(Op):
    """A vector with these bytes. Its operand is a vector as long, which only says where it goes."""

    bits: bytes
    dtype: np.dtype[Any]
    kind = Kind.OPAQUE
    may_fail = False

    def infer(self, like: Any) -> Spec:
        return Spec(like.shape, self.dtype)

    def reference(self, like: Any) -> Array:
        return array_module(like).asarray(np.frombuffer(self.bits, self.dtype))
