"""A model together with its loss and its accuracy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph import functions as F
from staticgraph.core.link import Chain
from staticgraph.core.reporter import report
from staticgraph.core.variable import Variable

__all__ = ["Classifier"]


class Classifier(Chain):
    """Turns a predictor into a loss, and reports `loss` and `accuracy`.

    `label_key` is the position or the keyword of the labels among the arguments of a call; the
    others go to the predictor. The last call's results stay in `y`, `loss` and `accuracy`.

    Args:
        predictor: A link, or any function.
        lossfun: Gives the loss from the predictor's result and the labels.
        accfun: Gives the accuracy from the same, unless `compute_accuracy` is false.
        label_key: Where the labels are among the arguments.

    Shapes:
        The predictor's inputs and the labels, by default (batch,), to one number.

    >>> L.Classifier(L.Linear(4, 3))(np.ones((2, 4), np.float32), np.int32([0, 2])).shape
    ()
    """

    compute_accuracy = True

    def __init__(
        self,
        predictor: Callable[..., Any],
        lossfun: Callable[..., Variable] = F.softmax_cross_entropy,
        accfun: Callable[..., Any] = F.accuracy,
        label_key: int | str = -1,
    ) -> None:
        if not isinstance(label_key, int | str):
            raise TypeError(f"label_key is a position or a keyword, not {label_key!r}")
        super().__init__()
        self.lossfun, self.accfun, self.label_key = lossfun, accfun, label_key
        self.y: Any = None
        self.loss: Any = None
        self.accuracy: Any = None
        with self.init_scope():
            self.predictor = predictor

    def forward(self, *args: Any, **kwargs: Any) -> Variable:
        """Return the loss of the predictor's output against the labels."""
        key, inputs = self.label_key, list(args)
        if isinstance(key, str) and key in kwargs:
            t = kwargs.pop(key)
        elif isinstance(key, int) and -len(inputs) <= key < len(inputs):
            t = inputs.pop(key)
        else:
            raise ValueError(f"the call has no argument {key!r}, where label_key puts the labels")
        # The last call's tape is dropped first, so that two are never in memory together.
        self.y = self.loss = self.accuracy = None
        self.y = self.predictor(*inputs, **kwargs)
        self.loss = self.lossfun(self.y, t)
        report({"loss": self.loss}, self)
        if self.compute_accuracy:
            self.accuracy = self.accfun(self.y, t)
            report({"accuracy": self.accuracy}, self)
        return self.loss
