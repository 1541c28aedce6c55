"""Caffe's losses and its accuracy. Labels may be floats of any shape, as Caffe's are."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.variable import Variable
from staticgraph.export.caffe.settings import given


def _rows(axis: int, x: Variable, t: Variable) -> tuple[Variable, Variable]:
    """Return a row of scores for each label, and the labels."""
    scores = F.reshape(F.moveaxis(x, axis, -1), (-1, x.shape[axis]))
    return scores, F.reshape(Variable(t.array.astype(np.int32), requires_grad=False), (-1,))


def softmax_loss(layer: Any, blobs: Any) -> Any:
    settings = layer.loss_param
    older = settings.VALID if given(settings, "normalize", True) else settings.BATCH_SIZE
    divisor = settings.Choice.Name(given(settings, "normalization", older))
    ignored, axis = given(settings, "ignore_label", -1), layer.softmax_param.axis
    return partial(_softmax_loss, axis, ignored, divisor, len(layer.top) > 1)


def _softmax_loss(
    axis: int, ignored: int, divisor: str, with_probabilities: bool, x: Variable, t: Variable
) -> Any:
    scores, labels = _rows(axis, x, t)
    if divisor == "VALID":
        loss = F.softmax_cross_entropy(scores, labels, ignore_label=ignored)
    else:
        counts = {"FULL": len(labels), "BATCH_SIZE": int(np.prod(x.shape[:axis])), "NONE": 1}
        losses = F.softmax_cross_entropy(scores, labels, ignore_label=ignored, reduce="no")
        loss = F.sum(losses) / counts[divisor]
    return (loss, F.softmax(x, axis)) if with_probabilities else loss


def euclidean_loss(x: Variable, t: Variable) -> Variable:
    return F.sum(F.square(x - F.reshape(t, x.shape))) / (2 * len(x))


def accuracy(layer: Any, blobs: Any) -> Any:
    if len(layer.top) > 1:
        raise NotImplementedError("it gives the accuracy of each class")
    settings = layer.accuracy_param
    return partial(_accuracy, settings.axis, given(settings, "ignore_label", -1), settings.top_k)


def _accuracy(axis: int, ignored: int, top_k: int, x: Variable, t: Variable) -> Variable:
    scores, labels = _rows(axis, x, t)
    counts = labels.array != ignored
    own = F.select_item(scores, labels.array * counts).array[:, None]
    hits = ((scores.array >= own).sum(1) <= top_k) & counts  # A tie counts against the label.
    total, valid = (F.sum(flags.astype(x.dtype)) for flags in (hits, counts))
    return total / F.clip(valid, 1.0, np.inf)
