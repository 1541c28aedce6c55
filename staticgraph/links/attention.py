"""The layers of a transformer, which Chainer does not have."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.link import Chain, Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.errors import explained
from staticgraph.functions.arguments import require
from staticgraph.initializers import as_initializer
from staticgraph.ir import Array, assign, lift, ops
from staticgraph.links.dense import Linear
from staticgraph.support.configuration import config

__all__ = ["Dense", "KeyValueCache", "MultiHeadAttention", "RMSNormalization"]


class Dense(Linear):
    """A `Linear` that acts on the last axis, and keeps all the others, as PyTorch's does.

    Args:
        in_size: That of the input's last axis, or None to take it from the first call.
        out_size: That of the result's.
        nobias: Whether to leave out the bias `b`.
        initialW: The first weights, (out_size, in_size): an initializer, a number or an array.
        initial_bias: The same for the bias. By default 0.

    >>> L.Dense(8, 3)(np.ones((2, 5, 8), np.float32)).shape
    (2, 5, 3)
    """

    def forward(self, x: VariableLike) -> Variable:  # type: ignore[override]
        x = as_variable(x)
        if x.ndim == 1:
            return super().forward(x[None])[0]
        return super().forward(x, max(x.ndim - 1, 1))


class RMSNormalization(Link):
    """Divides the last axis by its root mean square, and multiplies by the parameter `gamma`.

    Args:
        size: That of the last axis, or None to take it from the first call.
        eps: Added to the mean square.
        initial_gamma: An initializer, a number or an array; 1 by default.

    >>> L.RMSNormalization(2)(np.float32([[3, 4]])).array.round(2)
    array([[0.85, 1.13]], dtype=float32)
    """

    def __init__(
        self, size: int | None = None, eps: float = 1e-6, initial_gamma: Any = None
    ) -> None:
        super().__init__()
        self.eps = eps
        with self.init_scope():
            initializer = as_initializer(1 if initial_gamma is None else initial_gamma)
            self.gamma = Parameter(initializer, size)

    def forward(self, x: VariableLike) -> Variable:
        x = as_variable(x)
        if not self.gamma.is_initialized:
            self.gamma.initialize(x.shape[ops.normalize_axis(-1, x)])
        return F.rms_norm(x, self.gamma, self.eps)


class KeyValueCache(Link):
    """The keys and values of the positions that one attention layer has seen, for generating.

    `MultiHeadAttention.new_cache` makes one. Its arrays keep their size and change in place, so
    that every step of a decorated function replays one schedule.

    Args:
        shape: (batch, heads, capacity, depth).
        dtype: That of the layer's inputs.

    >>> attention = L.MultiHeadAttention(8, 2)
    >>> cache = attention.new_cache(batch_size=1, capacity=16)
    >>> y = attention(np.ones((1, 3, 8), np.float32), causal=True, cache=cache)
    >>> int(cache.length[0])
    3
    """

    keys: Array
    values: Array
    length: Array

    def __init__(self, shape: tuple[int, int, int, int], dtype: Any = np.float32) -> None:
        super().__init__()
        self.add_persistent("keys", np.zeros(shape, dtype))
        self.add_persistent("values", np.zeros(shape, dtype))
        self.add_persistent("length", np.zeros(1, np.int64))

    def reset_state(self) -> None:
        """Start a new sequence."""
        for array in self.keys, self.values, self.length:
            assign(array, ops.zeros_like(array))

    def positions(self, x: Variable) -> Variable:
        """Return where the rows of `x`, (..., length, depth), are about to go."""
        offsets = ops.reshape(ops.iota(x, -2, np.int64), x.shape[-2:-1])
        places = offsets + as_variable(lift(self.length))
        return ops.check_range(places, 0, self.keys.shape[2], "position in the cache")

    def forward(self, key: Variable, value: Variable, positions: Variable) -> list[Variable]:
        """Store keys and values, and return all that there is room for."""
        if config.in_recomputing:
            cause, fix = "it would be filled twice.", "train without the cache."
            raise RuntimeError(explained("a cache cannot be used under F.forget.", cause, fix))
        held, count = self.keys, key.shape[2]
        require(
            (*key.shape[:2], key.shape[3], key.dtype)
            == (*held.shape[:2], held.shape[3], held.dtype),
            "this cache was made for another batch size, layer or dtype.",
            "make one for each layer, with its new_cache(batch_size, capacity).",
            key=key,
            cache=held,
        )
        rows = ops.reshape(ops.iota(held, 2, np.int64), held.shape[2:3]) - positions[:1]
        is_new = ops.reshape((rows >= 0) & (rows < count), (held.shape[2], 1))
        rows = ops.minimum(ops.maximum(rows, 0), count - 1)
        wholes = [
            ops.where(is_new, new[:, :, rows], as_variable(lift(old)))
            for new, old in ((key, self.keys), (value, self.values))
        ]
        for array, whole in zip((self.keys, self.values), wholes, strict=True):
            assign(array, whole.detach().stored_array)
        assign(self.length, (positions[-1:] + 1).stored_array)
        return wholes


class MultiHeadAttention(Chain):
    """Self-attention or cross-attention, with the `Dense` layers `query`, `key`, `value` and `out`.

    Args:
        width: The features of the input and of the result. The heads share them equally.
        heads: The number of heads.
        memory_width: The features of the `memory` that is attended to, if not `width`.
        dropout_ratio: The share of attention weights that is dropped while `config.train`.
        rotary: Whether queries and keys get `F.rotary_embedding`.
        rotary_base: Its `base`.
        nobias: Whether the four layers have no bias.
        initialW: The initializer of their weights.

    >>> attention = L.MultiHeadAttention(8, 2)
    >>> attention(np.ones((3, 5, 8), np.float32), causal=True).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        memory_width: int | None = None,
        dropout_ratio: float = 0.0,
        rotary: bool = False,
        rotary_base: float = 10000.0,
        nobias: bool = False,
        initialW: Any = None,
    ) -> None:
        if operator.index(heads) < 1 or width < 1 or width % (heads * 2 if rotary else heads):
            cause = f"the width is {width}, and there are {heads} heads."
            fix = f"give a width that is a multiple of {'twice ' * rotary}the number of heads."
            raise ValueError(explained("the heads cannot share the width.", cause, fix))
        super().__init__()
        self.width, self.heads, self.dropout_ratio = width, heads, dropout_ratio
        self.rotary, self.rotary_base = rotary, rotary_base
        with self.init_scope():
            self.query = Dense(width, width, nobias, initialW)
            self.key = Dense(memory_width or width, width, nobias, initialW)
            self.value = Dense(memory_width or width, width, nobias, initialW)
            self.out = Dense(width, width, nobias, initialW)

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield from [("width", self.width), ("heads", self.heads)]

    def new_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        """Return an empty cache for `capacity` positions. One more raises `IndexError`."""
        shape = batch_size, self.heads, capacity, self.width // self.heads
        return KeyValueCache(shape, self.key.W.dtype).to_device(self.device)

    def forward(
        self,
        x: VariableLike,
        memory: VariableLike | None = None,
        *,
        mask: VariableLike | None = None,
        key_mask: VariableLike | None = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Variable:
        """Return what each position of `x` gathers, shaped like `x`.

        Args:
            x: (batch, queries, width).
            memory: (batch, keys, memory_width) to attend to, in place of `x`.
            mask: (queries, keys), (batch, queries, keys) or (batch, heads, queries, keys).
                Booleans are true where a query may attend, and floats are added to the scores.
            key_mask: Booleans, (batch, keys), that are false at padding.
            causal: Whether a query sees no later position.
            cache: Holds the earlier positions, which `x` continues. A mask then has a column for
                each position that the cache has room for. Gradients do not reach earlier calls.
        """
        x = as_variable(x)
        source = x if memory is None else as_variable(memory)
        require(
            x.ndim == source.ndim == 3 and len(x) == len(source),
            "attention takes sequences of (batch, length, width), in batches of one size.",
            "add a batch axis to a single sequence, as in x[None].",
            x=x,
            **({} if memory is None else {"memory": source}),
        )
        if memory is not None and cache is not None:
            cause, fix = "it was given a memory too.", "leave the cache out of cross-attention."
            raise ValueError(explained("a cache is for self-attention.", cause, fix))
        query, key = self._split(self.query(x)), self._split(self.key(source))
        value = self._split(self.value(source))
        positions = None if cache is None else cache.positions(query)
        if self.rotary:
            query = F.rotary_embedding(query, positions, base=self.rotary_base)
            key = F.rotary_embedding(key, positions, base=self.rotary_base)
        n_keys = key.shape[2] if cache is None else cache.keys.shape[2]
        mask = _joined(mask, key_mask, (*query.shape[:3], n_keys))
        if cache is not None and positions is not None:
            key, value = cache(key, value, positions)
            last = positions[:, None] if causal else positions[-1:, None]
            slots = ops.reshape(ops.iota(key, 2, np.int64), (n_keys,))
            mask, causal = _only_where(slots <= last, mask), False
        y = F.scaled_dot_product_attention(
            query, key, value, mask, causal=causal, dropout_ratio=self.dropout_ratio
        )
        return self.out(y.swapaxes(1, 2).reshape(*x.shape[:2], self.width))

    def _split(self, x: Variable) -> Variable:
        return x.reshape(*x.shape[:2], self.heads, self.width // self.heads).swapaxes(1, 2)


def _joined(mask: Any, key_mask: Any, shape: tuple[int, ...]) -> Variable | None:
    """Return one mask that broadcasts to `shape`: (batch, heads, queries, keys)."""
    if mask is not None:
        given = as_variable(mask)
        mask = given[:, None] if given.ndim == 3 else given
        sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
        require(
            2 <= mask.ndim <= 4 and all([size in (1, full) for size, full in sizes]),
            f"a mask has to fit {shape[2]} queries and {shape[3]} keys.",
            "give (queries, keys) or (batch, queries, keys); padding goes in key_mask.",
            mask=given,
        )
    if key_mask is None:
        return mask
    key_mask = as_variable(key_mask)
    require(
        key_mask.shape == (shape[0], shape[3]) and key_mask.dtype.kind == "b",
        f"key_mask holds booleans of the shape {(shape[0], shape[3])}.",
        "give true for each real position, as in `ids != padding_id`.",
        key_mask=key_mask,
    )
    return _only_where(key_mask[:, None, None], mask)


def _only_where(allowed: Variable, mask: Variable | None) -> Variable:
    if mask is None or mask.dtype.kind == "b":
        return allowed if mask is None else allowed & mask
    fix = "compare it first, as in `mask != 0`."
    require(mask.dtype.kind == "f", "a mask holds booleans or floats.", fix, mask=mask)
    return ops.where(allowed, mask, -np.inf)
