"""ChainerX's activations, losses and recurrent cells. A loss has a value for each element."""

from __future__ import annotations

from typing import Any

from staticgraph import functions as F
from staticgraph.x.arrays import Axes, as_ndarray, promoted, promoted_arrays

__all__ = [
    "absolute_error", "accuracy", "clipped_relu", "conv_transpose", "crelu", "elu",
    "fixed_batch_norm", "gaussian_kl_divergence", "hinge", "huber_loss", "leaky_relu", "lstm",
    "n_step_bigru", "n_step_bilstm", "n_step_birnn", "n_step_gru", "n_step_lstm", "n_step_rnn",
    "sigmoid_cross_entropy", "slstm", "softplus", "squared_error",
]  # fmt: skip


def _float(x: Any) -> Any:
    return _floats(x)[0]


def _floats(*values: Any) -> list[Any]:
    return promoted_arrays(*values, floating=True)


def clipped_relu(x: Any, z: float = 20.0) -> Any:
    """Return `x`, limited to the range from 0 to `z`."""
    return F.clipped_relu(_float(x), float(z))


def crelu(x: Any, axis: int = 1) -> Any:
    """Return `relu(x)` and `relu(-x)`, joined along `axis`."""
    return F.crelu(_float(x), axis)


def elu(x: Any, alpha: float = 1.0) -> Any:
    """Return `x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    return F.elu(_float(x), alpha)


def leaky_relu(x: Any, slope: float = 0.2) -> Any:
    """Return `x` where it is positive, and `slope * x` elsewhere."""
    return F.leaky_relu(_float(x), slope)


def softplus(x: Any, beta: float = 1.0) -> Any:
    """Return `log(1 + exp(beta * x)) / beta`."""
    return F.softplus(_float(x), beta)


def absolute_error(x1: Any, x2: Any) -> Any:
    """Return `abs(x1 - x2)`."""
    x1, x2 = promoted(x1, x2)
    return abs(x1 - x2)


def squared_error(x1: Any, x2: Any) -> Any:
    """Return `(x1 - x2) ** 2`."""
    x1, x2 = promoted(x1, x2)
    return F.square(x1 - x2)


def huber_loss(x: Any, t: Any, delta: float) -> Any:
    """Return half the squared error up to `delta`, and a straight line beyond it."""
    x, t = F.broadcast(*_floats(x, t))
    return F.huber_loss(x, t, delta, reduce="no")


def hinge(x: Any, t: Any, norm: float = 1.0) -> Any:
    """Return `max(0, 1 - x * t) ** norm`, for labels of -1 and 1."""
    x, t = _floats(x, t)
    return F.relu(1 - x * t) ** norm


def sigmoid_cross_entropy(x1: Any, x2: Any) -> Any:
    """Return the loss of logits for labels of 0 and 1, and 0 for a label of -1."""
    return F.sigmoid_cross_entropy(_float(x1), as_ndarray(x2), reduce="no")


def gaussian_kl_divergence(mean: Any, ln_var: Any) -> Any:
    """Return the divergence of normal distributions from the standard one."""
    mean, ln_var = _floats(mean, ln_var)
    return F.gaussian_kl_divergence(mean, ln_var, reduce="no")


def accuracy(y: Any, t: Any, ignore_label: int | None = None) -> Any:
    """Return the share of rows whose largest score is at their label."""
    return F.accuracy(_float(y), as_ndarray(t), ignore_label)


def conv_transpose(
    x: Any, w: Any, b: Any = None, stride: Any = 1, pad: Any = 0, outsize: Any = None
) -> Any:
    """Apply the transpose of a convolution, whose filters `w` are (channels, out, *window)."""
    x, w, b = [*_floats(x, w), None] if b is None else _floats(x, w, b)
    return F.deconvolution_nd(x, w, b, stride, pad, outsize)


def fixed_batch_norm(
    x: Any, gamma: Any, beta: Any, mean: Any, var: Any, eps: float = 2e-5, axis: Axes = None
) -> Any:
    """Normalize with the given statistics along `axis`, by default the first."""
    x, gamma, beta, mean, var = _floats(x, gamma, beta, mean, var)
    return F.fixed_batch_normalization(x, gamma, beta, mean, var, eps, 0 if axis is None else axis)


def lstm(c_prev: Any, x: Any) -> Any:
    """Return an LSTM's next cell state and its output, as `F.lstm` does."""
    return F.lstm(*_floats(c_prev, x))


def slstm(c_prev1: Any, c_prev2: Any, x1: Any, x2: Any) -> Any:
    """Return the cell state and output of a node with two children, as `F.slstm` does."""
    return F.slstm(*_floats(c_prev1, c_prev2, x1, x2))


def _without_dropout(name: str) -> Any:
    def routine(n_layers: int, *arrays: Any, **options: Any) -> Any:
        return getattr(F, name)(n_layers, 0.0, *arrays, **options)

    routine.__name__ = routine.__qualname__ = name
    routine.__doc__ = f"Do as `F.{name}` does, whose arguments these are, less the dropout ratio."
    return routine


n_step_rnn, n_step_birnn = _without_dropout("n_step_rnn"), _without_dropout("n_step_birnn")
n_step_gru, n_step_bigru = _without_dropout("n_step_gru"), _without_dropout("n_step_bigru")
n_step_lstm, n_step_bilstm = _without_dropout("n_step_lstm"), _without_dropout("n_step_bilstm")
