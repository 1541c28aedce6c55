"""Losses that shape an embedding: margins between points, and covariances between features."""

from __future__ import annotations

from staticgraph.core.variable import Variable, VariableLike
from staticgraph.errors import also
from staticgraph.functions.activation import relu
from staticgraph.functions.arguments import (
    as_alike,
    as_float,
    as_labels,
    checked_labels,
    reduced,
    require,
    require_choice,
)
from staticgraph.functions.math.elementwise import safe_sqrt, square
from staticgraph.ir import ops

__all__ = [
    "contrastive", "cross_covariance", "decov", "discriminative_margin_based_clustering_loss",
    "hinge", "triplet",
]  # fmt: skip


def _require_batch(function: str, x: Variable, **others: Variable) -> None:
    require(
        x.ndim == 2 and all(other.shape[:1] == x.shape[:1] for other in others.values()),
        f"{function} takes a batch of vectors, and equally many of everything else.",
        "give the vectors the shape (batch, features).",
        vectors=x,
        **others,
    )


def _require_margin(margin: float) -> None:
    if not margin > 0:
        raise ValueError(f"the margin must be positive, not {margin}")


def hinge(x: VariableLike, t: VariableLike, norm: str = "L1", reduce: str = "mean") -> Variable:
    """Return the one-against-all hinge loss, squared for "L2". The mean is over samples."""
    if norm not in ("L1", "L2"):
        raise also(ValueError, NotImplementedError)(f"norm cannot be {norm!r}; give 'L1' or 'L2'")
    require_choice("reduce", reduce, "mean", "no")
    x, t = as_float("hinge", x), as_labels("hinge", t)
    _require_batch("hinge", x, t=t)
    labels = ops.reshape(checked_labels(t, x.shape[1], None), (len(x), 1))
    loss = relu(1 + ops.where(ops.equal(ops.iota(x, 1, t.dtype), labels), -x, x))
    loss = loss if norm == "L1" else loss * loss
    return loss if reduce == "no" else ops.mean(ops.sum(loss, 1))


def contrastive(
    x0: VariableLike, x1: VariableLike, y: VariableLike, margin: float = 1, reduce: str = "mean"
) -> Variable:
    """Pull pairs together where `y` is 1, and push them `margin` apart where it is 0."""
    _require_margin(margin)
    (x0, x1), y = as_alike("contrastive", x0=x0, x1=x1), as_labels("contrastive", y)
    _require_batch("contrastive", x0, y=y)
    squared, similar = ops.sum(square(x0 - x1), 1), ops.reshape(ops.cast(y, x0.dtype), (len(x0),))
    loss = similar * squared + (1 - similar) * square(relu(margin - safe_sqrt(squared)))
    return reduced(loss * 0.5, reduce, "mean", "no")


def triplet(
    anchor: VariableLike,
    positive: VariableLike,
    negative: VariableLike,
    margin: float = 0.2,
    reduce: str = "mean",
) -> Variable:
    """Make the squared distance to `negative` exceed that to `positive` by `margin`."""
    _require_margin(margin)
    anchor, near, far = as_alike("triplet", anchor=anchor, positive=positive, negative=negative)
    require(
        anchor.ndim > 1, "triplet takes batches of vectors.", "add a batch axis.", anchor=anchor
    )
    loss = relu(ops.sum(square(anchor - near) - square(anchor - far), 1) + margin)
    if reduce == "mean" and loss.ndim > 1:  # The mean is over samples alone.
        loss = ops.sum(loss, range(1, loss.ndim))
    return reduced(loss, reduce, "mean", "no")


def _covariance(function: str, y: VariableLike, z: VariableLike) -> Variable:
    y, z = as_float(function, y), as_float(function, z)
    _require_batch(function, y, z=z)
    return ops.contract("bi,bj->ij", y - ops.mean(y, 0), z - ops.mean(z, 0)) / len(y)


def _penalty(covariance: Variable, reduce: str) -> Variable:
    require_choice("reduce", reduce, "half_squared_sum", "no")
    return covariance if reduce == "no" else ops.sum(square(covariance)) * 0.5


def cross_covariance(
    y: VariableLike, z: VariableLike, reduce: str = "half_squared_sum"
) -> Variable:
    """Penalise covariance between the features of `y` and `z`; `reduce="no"` returns it."""
    return _penalty(_covariance("cross_covariance", y, z), reduce)


def decov(h: VariableLike, reduce: str = "half_squared_sum") -> Variable:
    """Penalise covariance between different features of `h`; `reduce="no"` returns it."""
    covariance = _covariance("decov", h, h)
    diagonal = ops.equal(ops.iota(covariance, 0), ops.iota(covariance, 1))
    return _penalty(ops.where(diagonal, 0, covariance), reduce)


def discriminative_margin_based_clustering_loss(
    embeddings: VariableLike,
    labels: VariableLike,
    delta_v: float,
    delta_d: float,
    max_embedding_dim: int,
    norm: int = 1,
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 0.001,
) -> tuple[Variable, Variable, Variable]:
    """Return three losses for instance segmentation, weighted by `alpha`, `beta` and `gamma`.

    They pull pixels within `delta_v` of their instance's mean, push means `2 * delta_d` apart,
    and keep means small. `embeddings` is (batch, max_embedding_dim, height, width), and `labels`
    numbers instances from 1 to `max_embedding_dim`; other pixels are background. An absent
    instance has its mean at the origin. The first and the last loss take the instances of one
    number together, over the whole batch.
    """
    require_choice("norm", norm, 1, 2)
    x, t = as_float("the clustering loss", embeddings), as_labels("the clustering loss", labels)
    require(
        x.ndim == 4 and x.shape[1] == max_embedding_dim > 1 and t.shape == (len(x), *x.shape[2:]),
        f"the clustering loss takes {max_embedding_dim} channels, and a label for each pixel.",
        "give embeddings (batch, max_embedding_dim, height, width), with at least 2 channels.",
        embeddings=x,
        labels=t,
    )

    def length(vectors: Variable) -> Variable:
        return ops.sum(abs(vectors), -1) if norm == 1 else safe_sqrt(ops.sum(square(vectors), -1))

    pixels = ops.transpose(ops.reshape(x, (*x.shape[:2], -1)), (0, 2, 1))
    instance = ops.iota(pixels, 2, t.dtype) + 1
    member = ops.cast(ops.equal(ops.reshape(t, (len(x), -1, 1)), instance), x.dtype)
    share = member / ops.maximum(ops.sum(member, 1, keepdims=True), 1)
    means = ops.contract("bpk,bpc->bkc", share, pixels)
    stray = relu(length(pixels - ops.contract("bpk,bkc->bpc", member, means)) - delta_v)
    counts = ops.maximum(ops.sum(member, (0, 1)), 1)
    pull = ops.mean(ops.contract("bpk,bp->k", member, square(stray)) / counts)
    crowding = square(relu(2 * delta_d - length(means[:, :, None] - means[:, None])))
    pairs = ops.where(ops.equal(ops.iota(crowding, 1), ops.iota(crowding, 2)), 0, crowding)
    push = ops.mean(ops.sum(pairs, 2)) / (max_embedding_dim - 1)
    sizes = length(ops.reshape(ops.transpose(means, (1, 0, 2)), (max_embedding_dim, -1)))
    return pull * alpha, push * beta, ops.mean(sizes) / len(x) * gamma
