"""Fully connected layers and embeddings."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Never, Self

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import Chain, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike, as_array, as_variable
from staticgraph.errors import ShapeError
from staticgraph.initializers import Initializer, Normal, as_initializer
from staticgraph.ir import describe
from staticgraph.support.spellings import refuse_keywords

__all__ = ["Bilinear", "EmbedID", "Highway", "Linear", "Maxout", "SimplifiedDropconnect"]


class Linear(Link):
    """A fully connected layer, `x @ W.T + b`.

    `Linear(None, n)` and `Linear(n)` take their input size from the first call.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, ...) with `in_size` elements in a sample, to (batch, out_size). `W` is (out_size,
        in_size). `Dense` acts on the last axis alone.

    >>> L.Linear(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    b: Parameter | None

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        **unknown: Never,
    ) -> None:
        refuse_keywords(type(self).__name__, unknown)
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
        if received != expected and x.shape[-1] == expected:
            return ShapeError(
                f"{name} takes {expected} features per sample but received {received}.",
                cause=f"{cause} It flattens all axes after the first {n_batch_axes}.",
                fix="to act on the last axis alone, declare it as L.Dense, or call it with "
                f"n_batch_axes={x.ndim - 1}.",
            )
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
    """A table with one trained vector for each id. `ignore_label` gives a vector of zeros.

    Args:
        in_size: The number of ids.
        out_size: The size of a vector.
        initialW: The first table: an initializer, a number or an array. By default `Normal(1)`.
        ignore_label: An id, such as that of padding, that has no vector.

    Shapes:
        Integers of any shape to (..., out_size).

    >>> L.EmbedID(10, 4)(np.array([[1, 2, 9]])).shape
    (1, 3, 4)
    """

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

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield from zip(("in_size", "out_size"), self.W.shape, strict=True)

    def forward(self, x: VariableLike) -> Variable:
        """Return the vectors of the integers `x`, along a new last axis."""
        return F.embed_id(x, self.W, self.ignore_label)


class Bilinear(Link):
    """`F.bilinear` with its parameters. `initial_bias` is a tuple for `V1`, `V2` and `b`.

    Args:
        left_size: The features of the first input.
        right_size: Those of the second.
        out_size: The features of the result.
        nobias: Whether to leave out `V1`, `V2` and `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: None, or their three initializers.

    Shapes:
        (batch, left_size) and (batch, right_size) to (batch, out_size).

    >>> x = np.ones((2, 4), np.float32)
    >>> L.Bilinear(4, 4, 3)(x, x).shape
    (2, 3)
    """

    def __init__(
        self,
        left_size: int,
        right_size: int,
        out_size: int,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        if initial_bias is not None and not isinstance(initial_bias, tuple):
            raise ValueError("initial_bias is None, or a tuple of initializers for V1, V2 and b")
        super().__init__()
        self.in_sizes, self.nobias = (left_size, right_size), nobias
        with self.init_scope():
            self.W = Parameter(as_initializer(initialW), (left_size, right_size, out_size))
            if not nobias:
                left, right, bias = initial_bias or (None, None, None)
                self.V1 = Parameter(as_initializer(left), (left_size, out_size))
                self.V2 = Parameter(as_initializer(right), (right_size, out_size))
                self.b = Parameter(0 if bias is None else bias, out_size)

    def forward(self, e1: VariableLike, e2: VariableLike) -> Variable:
        return F.bilinear(e1, e2, self.W, *(() if self.nobias else (self.V1, self.V2, self.b)))


class SimplifiedDropconnect(Linear):
    """A `Linear` that drops each weight with probability `ratio`, unless `train` is false.

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        ratio: The share of the weights that is dropped.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.SimplifiedDropconnect(4, 3)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        ratio: float = 0.5,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        super().__init__(in_size, out_size, nobias, initialW, initial_bias)
        self.ratio = ratio

    def forward(
        self,
        x: VariableLike,
        train: bool = True,
        mask: VariableLike | None = None,
        use_batchwise_mask: bool = True,
    ) -> Variable:
        if not self.W.is_initialized:
            self._initialize_params(math.prod(x.shape[1:]))
        return F.simplified_dropconnect(
            x, self.W, self.b, self.ratio, train, mask, use_batchwise_mask
        )


def _fill_as(shape: tuple[int, ...], fill: Callable[[Any], None], array: Any) -> None:
    fill(array.reshape(shape))


class Maxout(Chain):
    """Each output is the largest of `pool_size` linear units. `initial_bias=None` means no bias.

    Initial arrays have the shapes (out_size, pool_size, in_size) and (out_size, pool_size).

    Args:
        in_size: The features of the input, or None to take them from the first call.
        out_size: The features of the result.
        pool_size: The number of units behind each result.
        initialW: The first weights: an initializer, a number or an array. By default `LeCunNormal`.
        initial_bias: The same for the bias. By default 0.

    Shapes:
        (batch, in_size) to (batch, out_size).

    >>> L.Maxout(4, 3, pool_size=2)(np.ones((2, 4), np.float32)).shape
    (2, 3)
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int,
        pool_size: int,
        initialW: Any = None,
        initial_bias: Any = 0,
    ) -> None:
        super().__init__()
        self.out_size, self.pool_size = out_size, pool_size
        units = out_size * pool_size
        if np.ndim(initialW):
            initialW = initialW.reshape(units, -1)
        if np.ndim(initial_bias):
            initial_bias = initial_bias.reshape(units)
        if callable(initialW) and not isinstance(initialW, Initializer):
            initialW = functools.partial(_fill_as, (out_size, pool_size, -1), initialW)
        if callable(initial_bias) and not isinstance(initial_bias, Initializer):
            initial_bias = functools.partial(_fill_as, (out_size, pool_size), initial_bias)
        with self.init_scope():
            self.linear = Linear(in_size, units, initial_bias is None, initialW, initial_bias)

    def forward(self, x: VariableLike) -> Variable:
        return F.maxout(self.linear(x), self.pool_size)


class Highway(Chain):
    """A layer whose trained gate mixes `activate(plain(x))` with `x` itself.

    Args:
        in_out_size: The features of the input and of the result.
        nobias: Whether both layers have no bias.
        activate: The function that follows `plain`.
        init_Wh: The initializer of the weights of `plain`.
        init_Wt: That of the gate's weights.
        init_bh: That of the bias of `plain`.
        init_bt: That of the gate's bias. Below 0, it favours passing `x` on.

    Shapes:
        (batch, in_out_size) to the same.

    >>> L.Highway(4)(np.ones((2, 4), np.float32)).shape
    (2, 4)
    """

    def __init__(
        self,
        in_out_size: int,
        nobias: bool = False,
        activate: Callable[[Variable], Variable] = F.relu,
        init_Wh: Any = None,
        init_Wt: Any = None,
        init_bh: Any = None,
        init_bt: Any = -1,
    ) -> None:
        super().__init__()
        self.activate = activate
        with self.init_scope():
            self.plain = Linear(in_out_size, in_out_size, nobias, init_Wh, init_bh)
            self.transform = Linear(in_out_size, in_out_size, nobias, init_Wt, init_bt)

    def forward(self, x: VariableLike) -> Variable:
        gate = F.sigmoid(self.transform(x))
        return self.activate(self.plain(x)) * gate + (1 - gate) * x
