"""Primitives that make a value from nothing.

They are bound with one operand, `like`, which only says where the result belongs: on which
device, or in which graph. A node drops it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from staticgraph.ir.op import Kind, Op, operation
from staticgraph.ir.spec import Spec
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, Shape, array_module


class Nullary(Op):
    kind = Kind.SOURCE
    differentiable = False


@operation
class Input(Nullary):
    """An array that the graph is given when it runs."""

    spec: Spec
    label: str = ""
    sized = ("spec",)

    def infer(self) -> Spec:
        return self.spec


@operation
class Constant(Nullary):
    """An array filled with one number, kept as bytes so that NaN and -0.0 compare exactly."""

    bits: bytes
    dtype: np.dtype[Any]
    shape: Shape = ()
    sized = ("bits", "shape")

    @classmethod
    def of(cls, value: Any, dtype: Any, shape: Shape = ()) -> Constant:
        with np.errstate(over="ignore"):
            return cls(unpatched.array(value, dtype).tobytes(), np.dtype(dtype), shape)

    @property
    def value(self) -> Any:
        return unpatched.frombuffer(self.bits, self.dtype)[0]

    def infer(self, *like: Any) -> Spec:
        return Spec(self.shape, self.dtype)

    def reference(self, *like: Any) -> Array:
        return array_module(*like).full(self.shape, self.value, self.dtype)


@dataclass(frozen=True, repr=False, eq=False)
class Scalar(Nullary):
    """A number that follows from symbolic sizes. Once they are known, it is a `Constant`."""

    value: Any
    dtype: np.dtype[Any]
    name = "scalar"

    def infer(self, *like: Any) -> Spec:
        return Spec((), self.dtype)


@operation
class Iota(Nullary):
    """0, 1, ..., size - 1."""

    size: int
    dtype: np.dtype[Any]
    sized = ("size",)

    def infer(self, *like: Any) -> Spec:
        return Spec((self.size,), self.dtype)

    def reference(self, *like: Any) -> Array:
        return array_module(*like).arange(self.size).astype(self.dtype, copy=False)
