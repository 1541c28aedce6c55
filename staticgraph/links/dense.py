"""Fully connected layers and embeddings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Self

from staticgraph import functions as F
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike, as_array, as_variable
from staticgraph.initializers import Normal, as_initializer
from staticgraph.ir import ShapeError, describe

__all__ = ["EmbedID", "Linear"]


class Linear(Link):
    """A fully connected layer, `x @ W.T + b`.

    `Linear(None, n)` and `Linear(n)` take their input size from the first call.
    """

    b: Parameter | None

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__()
        if out_size is None:
            in_size, out_size = None, in_size
        self.in_size, self.out_size = in_size, out_size
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW))
            if in_size is not None:
                self._initialize_params(in_size)
            bias = as_initializer(0 if initial_bias is None else initial_bias)
            self.b = None if nobias else Parameter(bias, out_size)

    @classmethod
    def from_params(
        cls, W: VariableLike, b: VariableLike | None = None, nobias: bool = False
    ) -> Self:
        """Return a layer that starts from copies of these values."""
        out_size, in_size = W.shape
        if b is not None and b.shape != (out_size,):
            raise ValueError(f"b must have the shape {(out_size,)}, not {b.shape}")
        return cls(in_size, out_size, nobias, as_array(W), as_array(b))

    def _initialize_params(self, in_size: int) -> None:
        self.W.initialize((self.out_size, in_size))

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield "in_size", self.in_size
        yield "out_size", self.out_size
        yield "nobias", self.b is None

    def forward(self, x: VariableLike, n_batch_axes: int = 1) -> Variable:
        """Apply the layer. The axes of `x` after the first `n_batch_axes` are flattened."""
        x = as_variable(x)
        if not self.W.is_initialized and 0 < n_batch_axes < x.ndim:
            self._initialize_params(math.prod(x.shape[n_batch_axes:]))
        try:
            return F.linear(x, self.W, self.b, n_batch_axes)
        except ShapeError as error:
            raise self._reworded(x, n_batch_axes) or error from None

    def _reworded(self, x: Variable, n_batch_axes: int) -> ShapeError | None:
        if x.ndim <= n_batch_axes:
            return None
        name = self.name if self.name and self.name.isidentifier() else "Linear"
        cause = f"x is {describe(x)} and {name}.W is {describe(self.W)}."
        outputs, expected = self.W.shape
        received = math.prod(x.shape[n_batch_axes:])
        if received != expected:
            return ShapeError(
                f"{name} takes {expected} features per sample but received {received}.",
                cause=cause,
                fix=f"declare L.Linear({received}, {outputs}), or L.Linear(None, {outputs}) to "
                "infer the size on first use.",
            )
        if x.dtype != self.W.dtype:
            return ShapeError(
                f"{name} takes {self.W.dtype} but received {x.dtype}.",
                cause=cause,
                fix=f"convert the input with x.astype(numpy.{self.W.dtype}).",
            )
        return None


class EmbedID(Link):
    """A table with one trained vector for each id. `ignore_label` gives a vector of zeros."""

    ignore_label: int | None = None

    def __init__(
        self, in_size: int, out_size: int, initialW: Any = None, ignore_label: int | None = None
    ) -> None:
        super().__init__()
        self.ignore_label = ignore_label
        with self.init_scope():
            self.W = Parameter(Normal(1.0) if initialW is None else initialW, (in_size, out_size))

    @classmethod
    def from_params(cls, W: VariableLike, ignore_label: int | None = None) -> Self:
        """Return a table that starts from a copy of `W`."""
        in_size, out_size = W.shape
        return cls(in_size, out_size, as_array(W), ignore_label)

    def forward(self, x: VariableLike) -> Variable:
        """Return the vectors of the integers `x`, along a new last axis."""
        return F.embed_id(x, self.W, self.ignore_label)
