"""Layers that train one number for each channel or feature."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Chain, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike

__all__ = ["Bias", "PReLU", "Scale", "Swish"]


class PReLU(Link):
    """A leaky relu with trained slopes. `shape` matches the axes after the batch axis.

    Args:
        shape: That of the slopes `W`: `()` for one, or `(channels,)`.
        init: Their first value.

    Shapes:
        (batch, *shape, ...) to the same.

    >>> L.PReLU((3,))(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    def __init__(self, shape: Any = (), init: Any = 0.25) -> None:
        super().__init__()
        with self.init_scope():
            self.W = Parameter(init, shape)

    def forward(self, x: VariableLike) -> Variable:
        return F.prelu(x, self.W)


class Swish(Link):
    """`x * sigmoid(beta * x)` with a trained `beta`. A shape of None means that of a sample.

    Args:
        beta_shape: That of `beta`, which matches the axes after the batch axis.
        beta_init: Its first value.

    Shapes:
        (batch, *beta_shape, ...) to the same.

    >>> L.Swish((3,))(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    def __init__(self, beta_shape: Any, beta_init: Any = 1.0) -> None:
        super().__init__()
        with self.init_scope():
            self.beta = Parameter(beta_init, beta_shape)

    def forward(self, x: VariableLike) -> Variable:
        if not self.beta.is_initialized:
            self.beta.initialize(x.shape[1:])
        return F.swish(x, self.beta)


def _operands(link: Link, name: str, xs: tuple[VariableLike, ...]) -> tuple[VariableLike, ...]:
    """Return the input, then the link's parameter or else the second argument."""
    own = (getattr(link, name),) if hasattr(link, name) else ()
    if len(xs) + len(own) != 2:
        has = "its own" if own else "no"
        raise TypeError(
            f"this {type(link).__name__} has {has} {name}, so it takes {2 - len(own)} "
            f"arguments and not {len(xs)}"
        )
    return xs + own


class Bias(Link):
    """Adds a trained `b` from `axis` on. Without a `shape`, it adds its second argument.

    Args:
        axis: The axis of the input at which the bias starts.
        shape: That of `b`, which starts at 0.

    Shapes:
        Any that has `shape` from `axis` on, to the same.

    >>> L.Bias(1, (3,))(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    def __init__(self, axis: int = 1, shape: Any = None) -> None:
        super().__init__()
        self.axis = axis
        if shape is not None:
            with self.init_scope():
                self.b = Parameter(0, shape)

    def forward(self, *xs: VariableLike) -> Variable:
        x, b = _operands(self, "b", xs)
        return F.bias(x, b, self.axis)


class Scale(Chain):
    """Multiplies by a trained `W` from `axis` on, or without `W_shape` by its second argument.

    `bias_term` then adds a trained bias, shaped like `W` or else as `bias_shape`.

    Args:
        axis: The axis of the input at which the factors start.
        W_shape: That of `W`, which starts at 1.
        bias_term: Whether to add a bias.
        bias_shape: Its shape, if there is no `W_shape`.

    Shapes:
        Any that has `W_shape` from `axis` on, to the same.

    >>> L.Scale(1, (3,), bias_term=True)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    def __init__(
        self, axis: int = 1, W_shape: Any = None, bias_term: bool = False, bias_shape: Any = None
    ) -> None:
        if bias_term and W_shape is None and bias_shape is None:
            raise ValueError("a bias term needs W_shape or bias_shape")
        super().__init__()
        self.axis = axis
        with self.init_scope():
            if W_shape is not None:
                self.W = Parameter(1, W_shape)
            if bias_term:
                self.bias = Bias(axis, bias_shape if W_shape is None else W_shape)

    def forward(self, *xs: VariableLike) -> Variable:
        x, W = _operands(self, "W", xs)
        y = F.scale(x, W, self.axis)
        return self.bias(y) if "bias" in self._children else y
