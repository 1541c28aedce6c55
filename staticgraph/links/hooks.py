"""Ready-made hooks for links."""

from __future__ import annotations

import math
from typing import Any, NoReturn, Protocol

import numpy as np

from staticgraph.core.hooks import LinkHook
from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable
from staticgraph.devices.device import CPU, overwrite
from staticgraph.functions.normalization.standardizing import inverse_deviation, moments
from staticgraph.functions.recomputation import as_first_seen
from staticgraph.ir import Value, assign, concrete, ops
from staticgraph.links.convolution import DeconvolutionND
from staticgraph.links.dense import Linear
from staticgraph.support.arrays import Shape, working_on
from staticgraph.support.configuration import config
from staticgraph.tools.timing import Stopwatch

__all__ = ["SpectralNormalization", "TimerHook", "WeightStandardization"]


class TimerHook(Stopwatch, LinkHook):
    """Times each link's `forward`, in undecorated code."""

    name = "TimerHook"
    _heading = "LinkName"

    def forward_preprocess(self, args: Any) -> None:
        self._start(args.link.device)

    def forward_postprocess(self, args: Any) -> None:
        self._stop(type(args.link).__name__)

    def _forward_failed(self, link: Any) -> None:
        self._running.pop()


class SizedOnFirstUse(Protocol):
    """A link that shapes its weight once it knows its input's features or channels.

    The method has Chainer's name, since users' links define it for these hooks.
    """

    def _initialize_params(self, in_size: int, /) -> None: ...


def _size_for(link: SizedOnFirstUse, shape: Shape) -> None:
    link._initialize_params(math.prod(shape[1:]) if isinstance(link, Linear) else shape[1])


class _Reparameterization(LinkHook):
    """Has `forward` see a function of the weight in the weight's place."""

    def __init__(self, eps: float, weight_name: str, name: str | None) -> None:
        self.eps, self.weight_name = eps, weight_name
        self._originals: list[Parameter] = []
        if name is not None:
            self.name = name

    def __enter__(self) -> NoReturn:
        raise NotImplementedError(f"{self.name} belongs to one link; use link.add_hook(hook)")

    def added(self, link: Any) -> None:
        if not isinstance(getattr(link, self.weight_name, None), Parameter):
            raise ValueError(f"{type(link).__name__} has no parameter named {self.weight_name}")

    def _transformed(self, link: Any, weight: Variable) -> Variable:
        raise NotImplementedError

    def forward_preprocess(self, args: Any) -> None:
        link = args.link
        weight = getattr(link, self.weight_name)
        if not weight.is_initialized:
            _size_for(link, [*args.args, *args.kwargs.values()][0].shape)
        stand_in = self._transformed(link, weight)
        self._originals.append(weight)
        setattr(link, self.weight_name, stand_in)

    def forward_postprocess(self, args: Any) -> None:
        self._forward_failed(args.link)

    def _forward_failed(self, link: Any) -> None:
        setattr(link, self.weight_name, self._originals.pop())


class WeightStandardization(_Reparameterization):
    """Gives the weights of each output channel mean 0 and variance 1."""

    name = "WeightStandardization"

    def __init__(
        self, *, eps: float = 1e-5, weight_name: str = "W", name: str | None = None
    ) -> None:
        super().__init__(eps, weight_name, name)

    def _transformed(self, link: Any, weight: Variable) -> Variable:
        mean, var = moments(weight, ops.Mean(tuple(range(1, weight.ndim))))
        return (weight - mean) * inverse_deviation(var, self.eps)


class SpectralNormalization(_Reparameterization):
    """Divides the weight by its largest singular value, as estimated by power iteration.

    The iteration's vector is the link's persistent `W_u`, and advances while `config.train`. The
    result is scaled by `factor`, and with `use_gamma` by a new parameter `gamma`.
    """

    name = "SpectralNormalization"

    def __init__(
        self,
        n_power_iteration: int = 1,
        eps: float = 1e-6,
        use_gamma: bool = False,
        factor: float | None = None,
        weight_name: str = "W",
        name: str | None = None,
    ) -> None:
        if n_power_iteration < 1:
            raise ValueError(f"n_power_iteration must be at least 1, not {n_power_iteration}")
        super().__init__(eps, weight_name, name)
        self.n_power_iteration, self.use_gamma, self.factor = n_power_iteration, use_gamma, factor
        self.vector_name = f"{weight_name}_u"

    def added(self, link: Any) -> None:
        super().added(link)
        # Registered at once, so that an optimizer and a checkpoint know them before the first call.
        link.add_persistent(self.vector_name, None)
        weight = getattr(link, self.weight_name)
        if self.use_gamma:
            link.add_param("gamma", dtype=weight.dtype)
        if weight.is_initialized:
            self._initialize(link, weight)

    def deleted(self, link: Any) -> None:
        delattr(link, self.vector_name)
        if self.use_gamma:
            del link.gamma

    def _initialize(self, link: Any, weight: Variable) -> None:
        matrix = _as_matrix(link, CPU.send(concrete(weight.array)))
        vector = np.random.normal(size=len(matrix)).astype(matrix.dtype)
        setattr(link, self.vector_name, link.device.send(vector))
        if self.use_gamma:
            largest = np.linalg.norm(np.asarray(matrix, np.float64), 2)
            link.gamma.initialize(())
            overwrite(link.gamma.array, largest)

    def _vector(self, link: Any) -> Any:
        # A decorated call cannot replay an update of state that it reaches by a computed name.
        return link.W_u if self.vector_name == "W_u" else getattr(link, self.vector_name)

    def _unit(self, vector: Value) -> Value:
        with working_on(vector):
            return vector / (ops.sqrt(ops.sum(vector * vector)) + float(self.eps))

    def _transformed(self, link: Any, weight: Variable) -> Variable:
        if self._vector(link) is None:
            self._initialize(link, weight)
        stored = self._vector(link)
        matrix, u = _as_matrix(link, weight), as_first_seen(stored)
        for _ in range(self.n_power_iteration):
            v = self._unit(ops.matmul(u, matrix.array))
            u = self._unit(ops.matmul(matrix.array, v))
        if config.train and not config.in_recomputing:
            assign(stored, u)
        sigma = ops.matmul(ops.matmul(u, matrix), v)
        scale = (link.gamma if self.use_gamma else 1) / sigma
        return weight * (scale if self.factor is None else scale * self.factor)


def _as_matrix(link: Any, weight: Value) -> Value:
    """Return the weight with one row for each output."""
    if isinstance(link, DeconvolutionND):
        weight = ops.transpose(weight, (1, 0, *range(2, len(weight.shape))))
    return ops.reshape(weight, (weight.shape[0], -1))
