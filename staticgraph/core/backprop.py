"""`backward` and `grad`: where gradients start, and where they are left."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from staticgraph.core import debugging
from staticgraph.core.recording import slot
from staticgraph.core.row_gradients import Lookups, held_gradient, is_updated_by_rows
from staticgraph.core.tape import (
    VariableNode,
    backpropagate,
    nodes_between,
    walking_tape,
)
from staticgraph.core.variable import Variable, as_array, as_variable, wrap
from staticgraph.errors import also, explained
from staticgraph.ir import ops
from staticgraph.ir.op import Operand, lift
from staticgraph.ir.spec import Value, describe
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, is_gpu_array, working_on
from staticgraph.support.configuration import config, using_config


def _flowing(gradient: Any, taped: bool) -> Value:
    """Return a gradient in the form that the tape carries."""
    if taped:
        return gradient if isinstance(gradient, Variable) else Variable(gradient)
    if isinstance(gradient, Variable):
        return gradient.array
    return lift(gradient)


def _ones(like: Variable, scale: float | None) -> Array:
    return ops.full(like.shape, 1 if scale is None else scale, like._data)


def _owners(gradients: Iterable[Value]) -> set[int]:
    """Return the ids of the arrays that own the user's gradients, which stay the user's."""
    arrays = [x for x in gradients if x is not None and not isinstance(x, Operand)]
    return {id(x if x.base is None else x.base) for x in arrays}


def _noting(owners: set[int]) -> Callable[[Iterable[Value]], None]:
    return lambda gradients: owners.update(_owners(gradients))


def _kept(gradient: Value, handed_out: set[int]) -> Value:
    """Return a gradient that its owner may change in place without changing another's."""
    if isinstance(gradient, Variable):
        return gradient
    if isinstance(gradient, Operand) and slot.recorder is not None:
        return slot.recorder.copy(gradient)
    if isinstance(gradient, np.generic):
        return unpatched.asarray(gradient)
    if (on_host := type(gradient) is np.ndarray) or is_gpu_array(gradient):
        owner = id(gradient if gradient.base is None else gradient.base)
        # CuPy has no read-only arrays, so there only the strides show a broadcast.
        is_broadcast = not gradient.flags.writeable if on_host else 0 in gradient.strides
        if owner in handed_out or is_broadcast or not gradient.flags.c_contiguous:
            return gradient.copy()
        handed_out.add(owner)
    return gradient


def _is_stepwise(seeds: dict[VariableNode, Value], retain_grad: bool) -> bool:
    """Tell whether bundles must be expanded. A compiled pass has no gradients of integers."""
    has_integers = any([node.dtype.kind != "f" for node in seeds])
    return retain_grad or has_integers or slot.recorder is not None


def _accumulate(
    seeds: dict[VariableNode, Value], taped: bool, retain_grad: bool, loss_scale: float | None
) -> None:
    handed_out, starts, recorder = _owners(seeds.values()), set(seeds), slot.recorder

    def finished(node: VariableNode, gradient: Value) -> None:
        if recorder is not None and not taped and node.creator_node is not None:
            node.creator_node.spend(node)
        variable = node.get_variable_or_none()
        if variable is None:
            return
        if node.creator_node is not None:
            is_own_seed = node in starts and variable._grad is not None
            if (retain_grad and not is_own_seed) or (node in starts and not retain_grad):
                variable._set_grad(_kept(gradient, handed_out) if retain_grad else None)
            return
        if not variable._requires_grad:  # It has been frozen since the forward pass.
            return
        if (earlier := variable.grad_var if taped else variable.grad) is not None:
            if config.debug:  # On arrays, since a sum of Variables would raise with no advice.
                held = as_array(earlier)
                debugging.check_sum(held + as_array(gradient), held)
            gradient = earlier + gradient
        variable._set_grad(_kept(gradient, handed_out))
        variable._loss_scale = loss_scale

    is_dense = taped or (recorder is not None and recorder.is_export)
    lookups = None if is_dense else Lookups(is_updated_by_rows)
    with using_config("enable_backprop", taped):
        stepwise = _is_stepwise(seeds, retain_grad)
        backpropagate(seeds, taped, finished, None, stepwise, lookups, _noting(handed_out))
    for node, rows in lookups.gradients() if lookups else ():
        variable = node.get_variable_or_none()
        if variable is not None and variable._requires_grad and held_gradient(variable) is None:
            variable._set_grad(rows)
            variable._loss_scale = loss_scale
        else:  # More rows with each pass would be another graph for each.
            with working_on(rows.values):
                finished(node, rows.dense())


def backward_from(
    output: Variable, retain_grad: bool, taped: bool, loss_scale: float | None
) -> None:
    """Do the work of `Variable.backward`."""
    walking_tape()
    if output.node.creator_node is None:
        if output.requires_grad and output.size == 1 and output.grad is None:
            output._set_grad(_ones(output, loss_scale))
        return
    seed = output.grad_var if taped else output.grad
    if seed is None and output.size == 1:
        seed = _ones(output, loss_scale)
    elif seed is None:
        raise ValueError(
            explained(
                "backward has no gradient to start from.",
                cause=f"the output is {describe(output)}, not one number, and its grad is None.",
                fix="reduce it with F.sum or F.mean, or set its .grad first.",
            )
        )
    _accumulate({output.node: _flowing(seed, taped)}, taped, retain_grad, loss_scale)


def _seeds(
    outputs: Sequence[Variable], gradients: Sequence[Any], taped: bool
) -> dict[VariableNode, Value]:
    seeds: dict[VariableNode, Value] = {}
    for output, gradient in zip(outputs, gradients, strict=True):
        if gradient is not None:
            output._check_grad(gradient)
            seed, earlier = _flowing(gradient, taped), seeds.get(output.node)
            seeds[output.node] = seed if earlier is None else ops.add(earlier, seed)
    return seeds


def _require_variables(name: str, values: Any) -> None:
    if not isinstance(values, list | tuple) or not all(isinstance(v, Variable) for v in values):
        raise TypeError(f"{name} must be a list or tuple of Variables")


def _one_each(name: str, gradients: Any, variables: Sequence[Variable]) -> list[Any]:
    if gradients is None:
        return [None] * len(variables)
    if isinstance(gradients, Variable):
        raise also(TypeError, ValueError)(f"{name} must be a list or tuple, not one Variable")
    if len(gradients := list(gradients)) != len(variables):
        raise ValueError(f"{name} needs {len(variables)} gradients, not {len(gradients)}")
    return gradients


def _own_gradients(outputs: Sequence[Variable]) -> list[Variable | None]:
    """Return each output's `grad_var` once. A leaf's is already where it would be left."""
    if len({y.node for y in outputs}) < len(outputs):
        debugging.warn("an output is listed twice, and its gradient counts once", RuntimeWarning)
    if any([y.grad_var is None for y in outputs]):
        debugging.warn("an output's grad is None, so nothing flows from it", RuntimeWarning)
    last = {y.node: index for index, y in enumerate(outputs) if y.creator_node is not None}
    return [y.grad_var if last.get(y.node) == index else None for index, y in enumerate(outputs)]


def backward(
    outputs: Sequence[Variable],
    grad_outputs: Sequence[Any] | None = None,
    *,
    enable_double_backprop: bool = False,
) -> None:
    """Backpropagate from several outputs at once, adding to the gradients of the leaves."""
    _require_variables("outputs", outputs)
    walking_tape()
    gradients = _own_gradients(outputs) if grad_outputs is None else grad_outputs
    seeds = _seeds(outputs, _one_each("grad_outputs", gradients, outputs), enable_double_backprop)
    _accumulate(seeds, enable_double_backprop, retain_grad=False, loss_scale=None)


def _is_aside(x: Variable, outputs: Sequence[Variable]) -> bool:
    """Tell whether no output depends on an intermediate, so that nothing flows through it."""
    ends = [y.node for y in outputs]
    return x.creator_node is not None and nodes_between(ends, [x.node], True, False).isdisjoint(
        ends
    )


def grad(
    outputs: Sequence[Variable],
    inputs: Sequence[Variable],
    grad_outputs: Sequence[Any] | None = None,
    grad_inputs: Sequence[Any] | None = None,
    set_grad: bool = False,
    retain_grad: bool = False,
    enable_double_backprop: bool = False,
    loss_scale: float | None = None,
) -> list[Variable | None]:
    """Return the gradient of the outputs' sum for each input, or None where there is no path.

    `grad_inputs` are gradients that the inputs start with, and that flow on from them.
    No `.grad` changes unless `set_grad` or `retain_grad` asks for it.
    """
    _require_variables("outputs", outputs)
    _require_variables("inputs", inputs)
    taped = enable_double_backprop
    starts = _one_each("grad_outputs", grad_outputs, outputs)
    extras = _one_each("grad_inputs", grad_inputs, inputs)
    for index, output in enumerate(outputs):
        if starts[index] is None:
            starts[index] = _ones(output, loss_scale)
    found: dict[VariableNode, Variable | None] = {x.node: None for x in inputs}
    handed_out: set[int] = set()

    def finished(node: VariableNode, gradient: Value) -> None:
        retained = retain_grad and node.get_variable_or_none()
        if node in found or isinstance(retained, Variable):
            result = gradient if taped else wrap(_kept(gradient, handed_out), True)
            if node in found:
                found[node] = result
            if isinstance(retained, Variable):
                retained._set_grad(result)

    with using_config("enable_backprop", taped):
        aside = {
            i: x for i, x in enumerate(extras) if x is not None and _is_aside(inputs[i], outputs)
        }
        flowing = [None if index in aside else extra for index, extra in enumerate(extras)]
        seeds = _seeds([*outputs, *inputs], starts + flowing, taped)
        handed_out |= _owners(seeds.values())
        stepwise = _is_stepwise(seeds, retain_grad)
        relevant = nodes_between(list(seeds), list(found), stepwise, taped)
        backpropagate(seeds, taped, finished, relevant, stepwise, lent=_noting(handed_out))
        results = [found[x.node] for x in inputs]
        for index, extra in aside.items():
            results[index] = as_variable(extra)
    if set_grad:
        for x, result in zip(inputs, results, strict=True):
            x._set_grad(result)
    return results
