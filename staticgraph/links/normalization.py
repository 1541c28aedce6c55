"""Normalization layers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.core.link import Link
from staticgraph.core.parameter import Parameter
from staticgraph.core.serializer import Deserializer, optional
from staticgraph.core.variable import Variable, VariableLike, as_variable
from staticgraph.functions.normalization import standardizing, whitening
from staticgraph.initializers import as_initializer
from staticgraph.ir import Array, ops
from staticgraph.support.configuration import config, get_dtype, using_config

__all__ = [
    "BatchNormalization", "BatchRenormalization", "DecorrelatedBatchNormalization",
    "GroupNormalization", "LayerNormalization",
]  # fmt: skip


class _Averaging(Link):
    """A link with running averages. While fine-tuning, `N` counts batches and all weigh alike."""

    decay: float
    N: int

    def start_finetuning(self) -> None:
        """Make the next call with `finetune=True` start the averages afresh."""
        self.N = 0

    def _next_decay(self, finetune: bool) -> float:
        if not finetune:
            return self.decay
        if not config.in_recomputing:
            self.N += 1
        return 1 - 1 / self.N


class BatchNormalization(_Averaging):
    """Normalizes by the batch's statistics while `config.train`, and otherwise by their averages.

    Give `size`, the shape of the axes that follow the batch axis, or give `axis`, the axes to
    average over, to have it inferred on first use.

    Args:
        size: The number of channels, or the shape of the axes that follow the batch axis.
        decay: The share of the averages that each batch leaves in place.
        eps: Added to the variance.
        dtype: That of its arrays, `config.dtype` by default.
        use_gamma: Whether it has the scale `gamma`.
        use_beta: Whether it has the shift `beta`.
        initial_gamma: The first scale: an initializer, a number or an array. By default 1.
        initial_beta: The first shift. By default 0.
        axis: The axes to average over. By default all but those of `size`.
        initial_avg_mean: The first average of the mean. By default 0.
        initial_avg_var: The first average of the variance. By default 1.

    Shapes:
        (batch, size, ...) to the same.

    >>> L.BatchNormalization(3)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    gamma: Any = None
    beta: Any = None

    def __init__(
        self,
        size: Any = None,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        axis: Any = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        super().__init__()
        if size is None and axis is None:
            raise RuntimeError("BatchNormalization needs size, or axis to infer it from")
        self.decay, self.eps = decay, eps
        self.axis = (axis,) if isinstance(axis, int) else axis
        self._dtype = get_dtype(dtype, map_mixed16=np.float32)
        self._initial_avg_mean = 0 if initial_avg_mean is None else initial_avg_mean
        self._initial_avg_var = 1 if initial_avg_var is None else initial_avg_var
        self.avg_mean: Array = None
        self.avg_var: Array = None
        self.N = 0
        for name in ("avg_mean", "avg_var", "N"):
            self.register_persistent(name)
        with self.init_scope():
            if use_gamma:
                self.gamma = self._parameter(1 if initial_gamma is None else initial_gamma)
            if use_beta:
                self.beta = self._parameter(0 if initial_beta is None else initial_beta)
        if size is not None:
            self._initialize_params(size)

    def _adopt_chainers_state(self) -> None:
        super()._adopt_chainers_state()
        self._dtype = vars(self).pop("_highprec_dtype")
        self._initial_avg_mean = 0 if self._initial_avg_mean is None else self._initial_avg_mean
        self._initial_avg_var = 1 if self._initial_avg_var is None else self._initial_avg_var

    def _parameter(self, initial: Any) -> Parameter:
        initializer = copy.copy(as_initializer(initial))
        initializer.dtype = self._dtype
        return Parameter(initializer)

    def _initialize_params(self, shape: Any) -> None:
        mean, var = np.empty(shape, self._dtype), np.empty(shape, self._dtype)
        as_initializer(self._initial_avg_mean)(mean)
        as_initializer(self._initial_avg_var)(var)
        self.avg_mean, self.avg_var = self.device.send((mean, var))
        for parameter in (self.gamma, self.beta):
            if parameter is not None and not parameter.is_initialized:
                parameter.initialize(shape)

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield "size", None if self.avg_mean is None else self.avg_mean.shape[0]
        yield from [("decay", self.decay), ("eps", self.eps), ("dtype", self._dtype)]
        yield from [("use_gamma", self.gamma is not None), ("use_beta", self.beta is not None)]

    def forward(self, x: VariableLike, *, finetune: bool = False) -> Variable:
        """Normalize `x`. With `finetune`, the averages become those of all such batches."""
        x = as_variable(x)
        if self.avg_mean is None:
            axes = ops.normalize_axes(self.axis, x)
            self._initialize_params([size for i, size in enumerate(x.shape) if i not in axes])
        like = self.avg_mean
        gamma = ops.full(like.shape, 1, like) if self.gamma is None else self.gamma
        beta = ops.zeros_like(like) if self.beta is None else self.beta
        if config.train:
            return self._train(x, gamma, beta, self._next_decay(finetune))
        return standardizing.fixed_batch_normalization(
            x, gamma, beta, self.avg_mean, self.avg_var, self.eps, self.axis
        )

    def _train(self, x: Variable, gamma: Any, beta: Any, decay: float) -> Variable:
        averages = {"running_mean": self.avg_mean, "running_var": self.avg_var}
        return standardizing.batch_normalization(
            x, gamma, beta, eps=self.eps, decay=decay, axis=self.axis, **averages
        )


class BatchRenormalization(BatchNormalization):
    """Batch normalization corrected towards the averages, within `rmax` and `dmax`.

    Args:
        size: The number of channels.
        rmax: The correction's scale stays from `1 / rmax` to `rmax`.
        dmax: Its shift stays from `-dmax` to `dmax`.
        decay: The share of the averages that each batch leaves in place.
        eps: Added to the variance.
        dtype: That of its arrays, `config.dtype` by default.
        use_gamma: Whether it has the scale `gamma`.
        use_beta: Whether it has the shift `beta`.
        initial_gamma: The first scale: an initializer, a number or an array. By default 1.
        initial_beta: The first shift. By default 0.
        initial_avg_mean: The first average of the mean. By default 0.
        initial_avg_var: The first average of the variance. By default 1.

    Shapes:
        (batch, size, ...) to the same.

    >>> L.BatchRenormalization(3, rmax=3, dmax=5)(np.ones((2, 3, 8, 8), np.float32)).shape
    (2, 3, 8, 8)
    """

    def __init__(
        self,
        size: Any,
        rmax: float = 1,
        dmax: float = 0,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = None,
        use_gamma: bool = True,
        use_beta: bool = True,
        initial_gamma: Any = None,
        initial_beta: Any = None,
        initial_avg_mean: Any = None,
        initial_avg_var: Any = None,
    ) -> None:
        initial = initial_gamma, initial_beta, None, initial_avg_mean, initial_avg_var
        super().__init__(size, decay, eps, dtype, use_gamma, use_beta, *initial)
        self.rmax, self.dmax = rmax, dmax

    def _train(self, x: Variable, gamma: Any, beta: Any, decay: float) -> Variable:
        settings = self.rmax, self.dmax, self.eps, self.avg_mean, self.avg_var, decay
        return standardizing.batch_renormalization(x, gamma, beta, *settings, True)


class DecorrelatedBatchNormalization(_Averaging):
    """Whitens `size` channels in `groups` equal groups: by the batch while `config.train`.

    Args:
        size: The number of channels.
        groups: The number of groups, which must divide it.
        decay: The share of the averages that each batch leaves in place.
        eps: Added to the diagonal of the covariance.
        dtype: That of the averages.

    Shapes:
        (batch, size, ...) to the same.

    >>> L.DecorrelatedBatchNormalization(4, groups=2)(np.ones((2, 4), np.float32)).shape
    (2, 4)
    """

    def __init__(
        self,
        size: int,
        groups: int = 16,
        decay: float = 0.9,
        eps: float = 2e-5,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__()
        if groups < 1 or size % groups:
            raise ValueError(f"{size} channels do not split into {groups} equal groups")
        self.groups, self.decay, self.eps, self.N = groups, decay, eps, 0
        self.avg_mean = np.zeros((groups, size // groups), dtype)
        self.avg_projection = np.tile(np.eye(size // groups, dtype=dtype), (groups, 1, 1))
        for name in ("avg_mean", "avg_projection", "N"):
            self.register_persistent(name)

    def serialize(self, serializer: Any) -> None:
        """This also loads the statistics of one group, as Chainer once saved them: with no axis."""
        mean, projection = self.avg_mean, self.avg_projection
        loader = getattr(serializer, "rehearsed", serializer)
        is_old = isinstance(loader, Deserializer) and self.groups == 1
        if is_old and np.ndim(optional(loader, "avg_mean", None)) == 1:
            self.avg_mean, self.avg_projection = mean[0], projection[0]  # Views, filled in place.
        try:
            super().serialize(serializer)
        finally:
            self.avg_mean, self.avg_projection = mean, projection

    def forward(self, x: VariableLike, *, finetune: bool = False) -> Variable:
        mean, projection = self.avg_mean, self.avg_projection
        if not config.train:
            return whitening.fixed_decorrelated_batch_normalization(
                x, mean, projection, self.groups
            )
        return whitening.decorrelated_batch_normalization(
            x,
            groups=self.groups,
            eps=self.eps,
            running_mean=mean,
            running_projection=projection,
            decay=self._next_decay(finetune),
        )


class _PerSample(Link):
    """A `gamma` and a `beta` for each channel, sized on first use if `size` is None."""

    _dtype: Any = None  # That of the moment when it is sized, unless a subclass chooses.

    def __init__(
        self,
        size: int | None = None,
        eps: float = 1e-6,
        initial_gamma: Any = None,
        initial_beta: Any = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        with self.init_scope():
            self.gamma = Parameter(as_initializer(1 if initial_gamma is None else initial_gamma))
            self.beta = Parameter(as_initializer(0 if initial_beta is None else initial_beta))
        if size is not None:
            self._initialize_params(size)

    def _initialize_params(self, size: int) -> None:
        with using_config("dtype", get_dtype(self._dtype)):
            self.gamma.initialize(size)
            self.beta.initialize(size)

    def _accept(self, x: VariableLike, axis: int = 1) -> Variable:
        x = as_variable(x)
        if not self.gamma.is_initialized:
            self._initialize_params(x.shape[ops.normalize_axis(axis, x)])
        return x


class LayerNormalization(_PerSample):
    """Normalizes the last axis of a (..., size) input.

    Args:
        size: That of the last axis, or None to take it from the first call.
        eps: Added to the variance.
        initial_gamma: The first scale: an initializer, a number or an array. By default 1.
        initial_beta: The first shift. By default 0.

    Shapes:
        (..., size) to the same.

    >>> L.LayerNormalization(4)(np.ones((2, 5, 4), np.float32)).shape
    (2, 5, 4)
    """

    def forward(self, x: VariableLike) -> Variable:
        return standardizing.layer_normalization(
            self._accept(x, -1), self.gamma, self.beta, self.eps
        )


class GroupNormalization(_PerSample):
    """Normalizes each sample's `size` channels in `groups` equal groups.

    Args:
        groups: The number of groups, which must divide the channels.
        size: The number of channels, or None to take it from the first call.
        eps: Added to the variance.
        initial_gamma: The first scale: an initializer, a number or an array. By default 1.
        initial_beta: The first shift. By default 0.

    Shapes:
        (batch, size, ...) to the same.

    >>> L.GroupNormalization(2, 4)(np.ones((2, 4, 8, 8), np.float32)).shape
    (2, 4, 8, 8)
    """

    def __init__(
        self,
        groups: int,
        size: int | None = None,
        eps: float = 1e-5,
        initial_gamma: Any = None,
        initial_beta: Any = None,
    ) -> None:
        super().__init__(None, eps, initial_gamma, initial_beta)
        self.groups, self._dtype = groups, get_dtype(map_mixed16=np.float32)
        if size is not None:
            self._initialize_params(size)

    def forward(self, x: VariableLike) -> Variable:
        x = self._accept(x)
        return standardizing.group_normalization(x, self.groups, self.gamma, self.beta, self.eps)
