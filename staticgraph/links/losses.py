"""Output layers that return a loss: for large vocabularies, and for labelling sequences."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.recording import handed_out
from staticgraph.core.variable import Variable, VariableLike
from staticgraph.functions.arguments import checked_labels, on_device_of
from staticgraph.functions.loss.sampled import as_samples, scores_of
from staticgraph.initializers import Uniform, Zero
from staticgraph.ir import Array, ops
from staticgraph.utils.walker_alias import WalkerAlias

__all__ = ["BinaryHierarchicalSoftmax", "BlackOut", "CRF1d", "NegativeSampling"]


class _Sampled(Link):
    """One vector for each label, and a way to draw labels. Checkpoints hold only the vectors."""

    def __init__(self, in_size: int, weights: Any, sample_size: int, dtype: Any = None) -> None:
        super().__init__()
        self.sample_size, self.sampler = sample_size, WalkerAlias(weights)
        with self.init_scope():
            self.W = Parameter(Zero(dtype), (len(weights), in_size))

    def to_device(self, device: Any) -> Self:
        self.sampler.to_device(device)
        return super().to_device(device)


class NegativeSampling(_Sampled):
    """`F.negative_sampling`, drawing labels in proportion to `counts ** power`.

    Args:
        in_size: The features of the input.
        counts: How often each label occurs.
        sample_size: The labels that are drawn for each example.
        power: Below 1, it draws rare labels more often.
        dtype: That of its arrays, `config.dtype` by default.

    Shapes:
        (batch, in_size) and labels of (batch,) to one number, or with `reduce='no'` to (batch,).

    >>> loss = L.NegativeSampling(4, [5, 2, 1], sample_size=2)
    >>> loss(np.ones((2, 4), np.float32), np.int32([0, 2])).shape
    ()
    """

    def __init__(
        self, in_size: int, counts: Any, sample_size: int, power: float = 0.75, dtype: Any = None
    ) -> None:
        super().__init__(in_size, np.asarray(counts, np.float64) ** power, sample_size, dtype)

    def forward(
        self, x: VariableLike, t: VariableLike, reduce: str = "sum", *, return_samples: bool = False
    ) -> Any:
        draw, count = self.sampler.sample, self.sample_size
        return F.negative_sampling(x, t, self.W, draw, count, reduce, return_samples=return_samples)


class BlackOut(_Sampled):
    """`F.black_out`, drawing labels in proportion to `counts`.

    Args:
        in_size: The features of the input.
        counts: How often each label occurs.
        sample_size: The labels that are drawn for each example.

    Shapes:
        (batch, in_size) and labels of (batch,) to one number.

    >>> L.BlackOut(4, [5, 2, 1], sample_size=2)(np.ones((2, 4), np.float32), np.int32([0, 2])).shape
    ()
    """

    def __init__(self, in_size: int, counts: Any, sample_size: int) -> None:
        super().__init__(in_size, counts, sample_size)

    def forward(self, x: VariableLike, t: VariableLike) -> Variable:
        return F.black_out(x, t, self.W, self.sampler.sample((len(x), self.sample_size)))


class BinaryHierarchicalSoftmax(Link):
    """A softmax as a walk down a binary tree, with one logistic choice at each inner node.

    `tree` is nested pairs whose leaves are the labels, as in `((0, 1), 2)`.

    Args:
        in_size: The features of the input.
        tree: The labels in nested pairs, as `create_huffman_tree` gives.
        dtype: That of its arrays, `config.dtype` by default.

    Shapes:
        (batch, in_size) and labels of (batch,) to one number.

    >>> loss = L.BinaryHierarchicalSoftmax(4, ((0, 1), 2))
    >>> loss(np.ones((2, 4), np.float32), np.int32([0, 2])).shape
    ()
    """

    def __init__(self, in_size: int, tree: Any, dtype: Any = None) -> None:
        super().__init__()
        self._nodes, self._turns, inner_nodes = _paths(tree)
        with self.init_scope():
            self.W = Parameter(Uniform(1.0, dtype), (inner_nodes, in_size))

    @staticmethod
    def create_huffman_tree(word_counts: Mapping[int, float]) -> Any:
        """Return the tree with the shortest paths on average, for labels of these frequencies."""
        if not word_counts:
            raise ValueError("a tree needs at least one label")
        heap: list[Any] = [(n, rank, word) for rank, (word, n) in enumerate(word_counts.items())]
        heapq.heapify(heap)
        while len(heap) > 1:
            counts, ranks, pair = zip(heapq.heappop(heap), heapq.heappop(heap), strict=True)
            heapq.heappush(heap, (sum(counts), min(ranks), pair))
        return heap[0][2]

    def to_device(self, device: Any) -> Self:
        super().to_device(device)
        self._nodes, self._turns = self.device.send((self._nodes, self._turns))
        return self

    def forward(self, x: VariableLike, t: VariableLike) -> Variable:
        """Return the negative log-likelihood of the labels `t`, summed over the batch."""
        x, t, W = as_samples("BinaryHierarchicalSoftmax", x, t, self.W)
        labels = checked_labels(t, len(self._nodes), None)
        turns = ops.cast(ops.take(self._turns, labels), x.dtype)
        scores = scores_of(x, W, ops.take(self._nodes, labels))
        return ops.sum(F.softplus(-turns * scores) * abs(turns))


def _paths(tree: Any) -> tuple[Array, Array, int]:
    """Return each label's inner nodes, its turns (1 left, -1 right, then 0s) and the node count."""
    paths: dict[int, tuple[tuple[int, int], ...]] = {}
    stack: list[Any] = [(tree, ())]
    inner_nodes = 0
    while stack:
        branch, path = stack.pop()
        if isinstance(branch, tuple) and len(branch) == 2:
            left, right = branch
            stack += [(right, (*path, (inner_nodes, -1))), (left, (*path, (inner_nodes, 1)))]
            inner_nodes += 1
        elif isinstance(branch, int | np.integer) and branch >= 0 and branch not in paths:
            paths[int(branch)] = path
        else:
            raise ValueError(f"a tree holds pairs and distinct labels from 0 up, not {branch!r}")
    table = np.zeros((max(paths) + 1, max(map(len, paths.values())), 2), np.int32)
    for label, path in paths.items():
        table[label, : len(path)] = np.reshape(path, (-1, 2))
    return table[..., 0].copy(), table[..., 1].copy(), inner_nodes


class CRF1d(Link):
    """A linear-chain CRF with a trained cost for each pair of successive labels.

    Its methods take one array for each time step, as `F.crf1d` does, or with `transpose` one for
    each sequence, in any order of length.

    Args:
        n_label: The number of labels.
        initial_cost: The initializer of `cost`, (n_label, n_label). By default 0.

    Shapes:
        A list of scores, each (batch, n_label), and one of labels, each (batch,), to one number.

    >>> x, t = np.ones((2, 4), np.float32), np.int32([0, 2])
    >>> L.CRF1d(4)([x, x, x], [t, t, t]).shape
    ()
    """

    def __init__(self, n_label: int, initial_cost: Any = None) -> None:
        super().__init__()
        with self.init_scope():
            self.cost = Parameter(0 if initial_cost is None else initial_cost, (n_label, n_label))

    def forward(
        self,
        xs: Sequence[VariableLike],
        ys: Sequence[VariableLike],
        reduce: str = "mean",
        transpose: bool = False,
    ) -> Variable:
        """Return the negative log-likelihood of the labels `ys`."""
        if not transpose:
            return F.crf1d(self.cost, xs, ys, reduce)
        if list(map(len, xs)) != list(map(len, ys)):
            raise ValueError("each sequence of scores needs a sequence of labels of its length")
        order = _longest_first(xs)
        loss = F.crf1d(self.cost, _by_step(xs, order), _by_step(ys, order), reduce)
        return F.permutate(loss, on_device_of(loss, order), inv=True) if loss.shape else loss

    def argmax(
        self, xs: Sequence[VariableLike], transpose: bool = False
    ) -> tuple[Variable, list[Array]]:
        """Return each sequence's best score, and the best labels, arranged like `xs`."""
        if not transpose:
            return F.argmax_crf1d(self.cost, xs)
        order = _longest_first(xs)
        scores, steps = F.argmax_crf1d(self.cost, _by_step(xs, order))
        paths = dict(zip(order, F.transpose_sequence(steps), strict=True))
        scores = F.permutate(scores, on_device_of(scores, order), inv=True)
        return scores, list(map(handed_out, [paths[index].array for index in range(len(xs))]))


def _longest_first(xs: Sequence[VariableLike]) -> list[int]:
    return sorted(range(len(xs)), key=lambda index: -len(xs[index]))


def _by_step(xs: Sequence[VariableLike], order: list[int]) -> tuple[Variable, ...]:
    return F.transpose_sequence([xs[index] for index in order])
