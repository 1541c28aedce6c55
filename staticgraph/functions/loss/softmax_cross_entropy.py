"""The loss for choosing one class among many."""

from __future__ import annotations

import math
from typing import Any, Never

from staticgraph.core.coercion import promoted
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.activation import Softmax, log_softmax, softmax_terms
from staticgraph.functions.arguments import (
    as_alike,
    as_float,
    as_labels,
    checked_labels,
    mean_over_batch,
    require,
    require_choice,
    widened,
)
from staticgraph.ir import Array, Composite, Spec, Value, operation, ops
from staticgraph.ir.sizes import larger
from staticgraph.support import unpatched
from staticgraph.support.arrays import array_module
from staticgraph.support.spellings import refuse_keywords

__all__ = ["softmax_cross_entropy"]


def _with_class_axis(t: Value) -> Value:
    return ops.reshape(t, (t.shape[0], 1, *t.shape[1:]))


def _is_label(x: Value, t: Value) -> Value:
    """Mark each label's class. A comparison fuses with the softmax, where a gather would not."""
    return ops.equal(ops.iota(x, 1, t.dtype), _with_class_axis(t))


def _label_index(t: Array) -> tuple[Array, ...]:
    xp = array_module(t)
    if t.ndim == 1:  # The usual case, without the microseconds that `ix_` costs.
        return xp.arange(len(t)), t
    samples, *positions = xp.ix_(*map(xp.arange, t.shape))
    return (samples, t, *positions)


@operation
class SoftmaxCrossEntropy(Composite):
    """`-log_softmax(x)` along axis 1, at labels that have been checked."""

    def infer(self, x: Any, t: Any) -> Spec:
        return Spec(t.shape, x.dtype)

    def expand(self, x: Any, t: Any) -> Value:
        shifted, _, total = softmax_terms(x, 1)
        chosen = ops.sum(ops.where(_is_label(x, t), shifted, 0), 1, keepdims=True)
        return ops.reshape(ops.log(total) - chosen, t.shape)

    def reference(self, x: Any, t: Any) -> Array:
        shifted = x - x.max(1, keepdims=True)
        chosen = shifted[_label_index(t)]
        return unpatched.log(ops.sum(unpatched.exp(shifted, out=shifted), 1)) - chosen

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, t: Any) -> Value:
        return SoftmaxCrossEntropyGradient()(x, t, gy)


@operation
class SoftmaxCrossEntropyGradient(Composite):
    """It repeats the loss's own terms, so that a compiled step computes them once."""

    def infer(self, x: Any, t: Any, gy: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any, t: Any, gy: Any) -> Value:
        return (Softmax(1).expand(x) - ops.cast(_is_label(x, t), x.dtype)) * _with_class_axis(gy)

    def reference(self, x: Any, t: Any, gy: Any) -> Array:
        gx = Softmax(1).reference(x)
        gx[_label_index(t)] -= 1
        gx *= gy[:, None]
        return gx


class _Counted:
    """The labels that are not ignored."""

    def __init__(self, t: Value, ignore_label: int | None) -> None:
        self.shape = t.shape
        self.mask = None if ignore_label is None else ops.not_equal(t, ignore_label)

    def number(self, dtype: Any) -> Value:
        """Return how many there are, but at least 1, to divide by."""
        if self.mask is None:
            return larger(math.prod(self.shape), 1)
        return ops.maximum(ops.sum(ops.cast(self.mask, dtype)), 1)

    def mean(self, values: Value) -> Value:
        if self.mask is not None:
            return ops.masked_mean(values, self.mask)
        return ops.sum(values) if 0 in self.shape else ops.mean(values)

    def only(self, values: Value) -> Value:
        """Return a value for each label, with 0 for the ignored ones."""
        if self.mask is None:
            return ops.broadcast_to(values, self.shape)
        return ops.where(self.mask, values, 0)


@operation
class MeanOverLabels(Composite):
    """The usual loss as one step of the tape, which is most of its cost in eager mode."""

    ignore_label: int | None

    def counts_every_label(self, x: Array, t: Array) -> bool:
        if not t.size:
            return False
        low, high = int(t.min()), int(t.max())
        may_ignore = self.ignore_label is not None and low <= self.ignore_label <= high
        return low >= 0 and high < x.shape[1] and not may_ignore


@operation
class MeanSoftmaxCrossEntropy(MeanOverLabels):
    def infer(self, x: Any, t: Any) -> Spec:
        return Spec((), x.dtype)

    def checked(self, x: Any, t: Any) -> Value:
        return checked_labels(t, x.shape[1], self.ignore_label)

    def expand(self, x: Any, t: Any) -> Value:
        losses = SoftmaxCrossEntropy()(x, self.checked(x, t))
        counted = _Counted(t, self.ignore_label)
        return counted.mean(losses)

    def reference(self, x: Any, t: Any) -> Array:
        if not self.counts_every_label(x, t):
            return self.expand(x, t)
        losses = SoftmaxCrossEntropy().reference(x, t)
        return ops.Mean(tuple(range(t.ndim)), keepdims=False).reference(losses)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any, t: Any) -> Value:
        return MeanSoftmaxCrossEntropyGradient(self.ignore_label)(x, t, gy)


@operation
class MeanSoftmaxCrossEntropyGradient(MeanOverLabels):
    def infer(self, x: Any, t: Any, gy: Any) -> Spec:
        return Spec(x.shape, x.dtype)

    def expand(self, x: Any, t: Any, gy: Any) -> Value:
        counted = _Counted(t, self.ignore_label)
        labels, share = counted.only(t), counted.only(gy / counted.number(x.dtype))
        return SoftmaxCrossEntropyGradient()(x, labels, share)

    def reference(self, x: Any, t: Any, gy: Any) -> Array:
        if not self.counts_every_label(x, t):
            return self.expand(x, t, gy)
        gx = Softmax(1).reference(x)
        gx[_label_index(t)] -= 1
        gx *= gy / t.size
        return gx


def softmax_cross_entropy(
    x: VariableLike,
    t: VariableLike,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Array = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
    soft_target_loss: str = "cross-entropy",
    label_smoothing: float = 0.0,
    **unknown: Never,
) -> Variable:
    """Return the cross entropy between `softmax(x)` along axis 1 and the labels `t`.

    Labels equal to `ignore_label` are skipped; any other outside the classes raises `IndexError`.
    With `reduce="mean"` the sum is divided by the number of labels left, or by the batch size if
    `normalize` is false; `reduce="no"` returns each loss. `class_weight` scales each loss by its
    label's entry. A floating-point `t` shaped like `x` holds probabilities, which get no gradient,
    and `soft_target_loss` is then "cross-entropy" or "kl-divergence". `cache_score` and
    `enable_double_backprop` are accepted and change nothing: the gradient is always differentiable.

    `label_smoothing` moves that share of each target's probability evenly onto all the classes.

    Args:
        x: Scores, (batch, classes, ...).
        t: Integer labels, (batch, ...), or probabilities shaped like `x`.
        normalize: Whether the mean is over the labels that count, and not over the batch.
        cache_score: Has no effect.
        class_weight: An array of (classes,), or None.
        ignore_label: The label to skip, or None.
        reduce: 'mean', or 'no' for each loss.
        enable_double_backprop: Has no effect.
        soft_target_loss: The loss against probabilities.
        label_smoothing: From 0 to 1.

    Shape of the result:
        One number, or (batch, ...) with `reduce='no'`.

    >>> x, t = np.float32([[1, 2], [3, 5]]), np.array([0, 1])
    >>> F.softmax_cross_entropy(x, t, reduce='no').array.round(2)
    array([1.31, 0.13], dtype=float32)
    """
    if unknown:
        refuse_keywords("softmax_cross_entropy", unknown)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is a share from 0 to 1, and not {label_smoothing}")
    require_choice("reduce", reduce, "mean", "no")
    x, t = as_float("softmax_cross_entropy", x), as_variable(t)
    if t.dtype.kind == "f" and t.shape == x.shape:
        x, t = promoted(x, ops.stop_gradient(t))
        if label_smoothing:
            t = t * (1 - label_smoothing) + label_smoothing / x.shape[1]
        loss = _soft_target_loss(x, t, soft_target_loss)
        counted = _Counted(loss, None)
    else:
        t = as_labels("softmax_cross_entropy", t)
        ignore_label = None if ignore_label is None else int(ignore_label)
        require(
            x.ndim >= 2 and t.shape == x.shape[:1] + x.shape[2:],
            "softmax_cross_entropy takes scores with the classes on axis 1, and a label for each.",
            "give x the shape (batch, classes, ...) and t the shape (batch, ...).",
            x=x,
            t=t,
        )
        if reduce == "mean" and normalize and class_weight is None and not label_smoothing:
            return ops.cast(MeanSoftmaxCrossEntropy(ignore_label)(widened(x), t), x.dtype)
        loss = _label_loss(x, t, class_weight, ignore_label)
        if label_smoothing:
            loss = loss * (1 - label_smoothing) + _uniform_loss(x, class_weight) * label_smoothing
        counted = _Counted(t, ignore_label)
        loss = counted.only(loss)
    if reduce == "mean":
        loss = counted.mean(loss) if normalize else mean_over_batch(loss)
    return ops.cast(loss, x.dtype)


def _label_loss(x: Variable, t: Variable, weights: Array, ignore_label: int | None) -> Variable:
    labels = checked_labels(t, x.shape[1], ignore_label)
    loss = SoftmaxCrossEntropy()(widened(x), labels)
    if weights is None:
        return loss
    if isinstance(weights, Variable):
        raise ValueError("class_weight is not trained, so give an array and not a Variable")
    if weights.shape != x.shape[1:2] or weights.dtype.kind != "f":
        raise ValueError(f"class_weight must hold one float for each of the {x.shape[1]} classes")
    return loss * ops.cast(ops.take(weights, labels), loss.dtype)


def _uniform_loss(x: Variable, weights: Array) -> Variable:
    surprise = -log_softmax(widened(x))
    if weights is not None:
        surprise = surprise * ops.reshape(weights, ops.iota(x, 1).shape)
    return ops.mean(surprise, 1)


def _soft_target_loss(x: Variable, t: Variable, kind: str) -> Variable:
    require_choice("soft_target_loss", kind, "cross-entropy", "kl-divergence")
    x, t = map(widened, as_alike("softmax_cross_entropy", x=x, t=t))
    surprise = -log_softmax(x)
    if kind == "kl-divergence":
        surprise = surprise + ops.log(ops.where(ops.greater(t, 0), t, 1))
    return ops.sum(t * surprise, 1)
