"""Checks of hand-written gradients against finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.core import backprop
from staticgraph.core.variable import Variable, as_array
from staticgraph.devices.device import CPU, sent_beside
from staticgraph.ir import ops
from staticgraph.support.arrays import Array, working_on
from staticgraph.support.configuration import force_backprop_mode, using_config

__all__ = ["NondifferentiableError", "check_backward", "check_double_backward", "numerical_grad"]


class NondifferentiableError(Exception):
    """The function has a corner or a jump so near its input that differences mean nothing."""


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _on_host(y: Any) -> Array:
    return None if y is None else np.array(CPU.send(as_array(y)), np.float64)


def _require_smooth(
    samples: Sequence[Sequence[Array]], atol: float, rtol: float, eps: float
) -> None:
    """Raise unless each output, sampled at five even steps, lies on a parabola.

    `eps` is the precision of the outputs.
    """
    basis = np.vander(np.arange(-2.0, 3.0), 3)
    for index, outputs in enumerate(zip(*samples, strict=True)):
        if outputs[0] is None:
            continue
        values = np.reshape(outputs, (5, -1))
        finite = np.isfinite(values)
        smooth = (finite == finite[0]).all()
        values = values[:, finite.all(axis=0)]
        misfit = np.linalg.norm(values - basis @ np.linalg.pinv(basis) @ values, axis=0)
        rounding = max(2 * eps, 1e-12) * np.abs(values).max(axis=0)
        if not smooth or (misfit > atol + rtol * np.ptp(values, axis=0) + rounding).any():
            raise NondifferentiableError(f"output {index} is not smooth near these inputs")


def numerical_grad(
    f: Callable[[], Any],
    inputs: Sequence[Array],
    grad_outputs: Sequence[Array],
    eps: float = 1e-3,
    detect_nondifferentiable: bool = False,
    diff_atol: float = 0,
    diff_rtol: float = 1e-2,
    center_outputs: Sequence[Array] | None = None,
) -> list[Array]:
    """Return the gradient for each input by central differences.

    `f` takes no arguments: each element of `inputs` is moved in place, then put back.
    """
    inputs, gys = _as_tuple(inputs), list(map(_on_host, _as_tuple(grad_outputs)))
    if eps <= 0 or any(x.dtype.kind != "f" for x in inputs):
        raise RuntimeError("numerical_grad needs floating-point inputs and a positive eps")

    precisions = {0.0}

    def outputs_at(x: Array, index: tuple[int, ...], step: float) -> list[Array]:
        if step == 0 and center_outputs is not None:
            return list(map(_on_host, center_outputs))
        with working_on(x):
            original = x[index].copy()
            x[index] = original + step
        try:
            with using_config("type_check", False):
                ys = _as_tuple(f())
            dtypes: list[Any] = [getattr(y, "dtype", np.dtype(float)) for y in ys]
            precisions.update(float(np.finfo(x).eps) for x in dtypes if x.kind == "f")
            return list(map(_on_host, ys))
        finally:
            with working_on(x):
                x[index] = original

    steps = (-1, -0.5, 0, 0.5, 1) if detect_nondifferentiable else (-1, 1)
    gradients = []
    for x in inputs:
        gx = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            samples = [outputs_at(x, index, step * eps) for step in steps]
            if detect_nondifferentiable:
                _require_smooth(samples, diff_atol, diff_rtol, max(precisions))
            for low, high, gy in zip(samples[0], samples[-1], gys, strict=True):
                if gy is not None and low is not None:
                    gx[index] += ((high - low) * gy).sum() / (2 * eps)
        gradients.append(sent_beside(x, gx.astype(x.dtype)))
    return gradients


def _starting_gradients(ys: Sequence[Any], y_grad: Any) -> tuple[Array, ...]:
    if y_grad is None:
        if len(ys) != 1 or ys[0].size != 1:
            raise ValueError("y_grad may be None only if the function returns one number")
        return (ops.full(ys[0].shape, 1, ys[0].array),)
    gys = _as_tuple(y_grad)
    if len(gys) != len(ys):
        raise ValueError(f"the function has {len(ys)} outputs but y_grad has {len(gys)}")
    return gys


def check_backward(
    func: Callable[..., Any],
    x_data: Any,
    y_grad: Any,
    params: Any = (),
    eps: float = 1e-3,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """Raise `AssertionError` unless backprop and finite differences agree in a random direction.

    `func` takes a Variable for each array of `x_data`, and may use the Variables `params`.
    `no_grads` marks inputs to leave out; integer ones always are. The differences are taken in
    `dtype`, for which float64 is the precise choice.
    """
    xs = [None if x is None else Variable(x) for x in _as_tuple(x_data)]
    skipped = [False] * len(xs) if no_grads is None else no_grads
    if len(skipped) != len(xs):
        raise ValueError(f"no_grads needs one entry for each of the {len(xs)} inputs")
    with force_backprop_mode():
        ys = _as_tuple(func(*xs))
    gys = _starting_gradients(ys, y_grad)
    candidates = [*zip(xs, skipped, strict=True), *((p, False) for p in _as_tuple(params))]
    floats = [(x, skip) for x, skip in candidates if x is not None and x.dtype.kind == "f"]
    pairs = [(y, gy) for y, gy in zip(ys, gys, strict=True) if y is not None and gy is not None]
    variables = [x for x, _ in floats]
    gxs = backprop.grad([y for y, _ in pairs], variables, [gy for _, gy in pairs], set_grad=True)
    if any(skip and gx is not None for (_, skip), gx in zip(floats, gxs, strict=True)):
        raise RuntimeError("an input that no_grads leaves out has got a gradient")

    directions = [np.random.normal(size=x.shape) * (not skip) for x, skip in floats]
    length = math.sqrt(sum(np.square(direction).sum() for direction in directions)) or 1
    directions = [direction / length for direction in directions]
    products = [
        (_on_host(g) * d).sum() for g, d in zip(gxs, directions, strict=True) if g is not None
    ]
    distance, starts = np.zeros(()), [x.array for x in variables]

    def moved() -> Any:
        for x, start, direction in zip(variables, starts, directions, strict=True):
            array = np.asarray(_on_host(start) + distance * direction, dtype or start.dtype)
            x.array = sent_beside(start, array)
        with force_backprop_mode():
            return func(*xs)

    try:
        (numeric,) = numerical_grad(moved, [distance], gys, eps, detect_nondifferentiable)
    finally:
        for x, start in zip(variables, starts, strict=True):
            x.array = start
    if not abs(sum(products) - numeric) <= atol + rtol * abs(numeric):
        raise AssertionError(
            f"along a random direction, backprop gives the slope {sum(products)} and finite "
            f"differences give {numeric} (eps={eps}, atol={atol}, rtol={rtol}, dtype={dtype})"
        )


def check_double_backward(
    func: Callable[..., Any],
    x_data: Any,
    y_grad: Any,
    x_grad_grad: Any,
    params: Any = (),
    params_grad_grad: Any = (),
    eps: float = 1e-3,
    atol: float = 1e-4,
    rtol: float = 1e-3,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
    detect_nondifferentiable: bool = False,
) -> None:
    """Apply `check_backward` to the function from inputs and `y_grad` to their gradients.

    `x_grad_grad` has an array for each input that takes a gradient, and `params_grad_grad` for
    each parameter.
    """
    inputs, params = _as_tuple(x_data), _as_tuple(params)
    gys = () if y_grad is None else _as_tuple(y_grad)
    skipped = [False] * len(inputs) if no_grads is None else list(no_grads)[: len(inputs)]

    def gradients(*values: Variable) -> list[Variable | None]:
        xs, starts = values[: len(inputs)], values[len(inputs) :]
        pairs = zip(xs, skipped, strict=True)
        wanted = [x for x, skip in pairs if x is not None and x.dtype.kind == "f" and not skip]
        ys = _as_tuple(func(*xs))
        return backprop.grad(ys, [*wanted, *params], starts or None, enable_double_backprop=True)

    seeds = _as_tuple(x_grad_grad) + _as_tuple(params_grad_grad)
    settings = eps, atol, rtol, skipped + [False] * len(gys), dtype, detect_nondifferentiable
    check_backward(gradients, inputs + gys, seeds, params, *settings)
