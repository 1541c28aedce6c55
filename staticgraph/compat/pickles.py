"""What a model that Chainer pickled names, beside its links. The arguments are in its order."""

from __future__ import annotations

from typing import Any

from staticgraph.core.parameter import Parameter
from staticgraph.core.variable import Variable
from staticgraph.support.arrays import Array


class RuleHooks:
    """Takes the hooks of an update rule, which is dropped: `setup` gives a model new ones."""


def variable(data: Array, name: Any, grad: Array, requires_grad: bool, device: Any) -> Variable:
    return Variable(data, name=name, grad=grad, requires_grad=requires_grad)


def parameter(
    data: Array, name: Any, grad: Array, has_grad: bool, initializer: Any, rule: Any, device: Any
) -> Parameter:
    result = Parameter(data, name=name)
    result.initializer = initializer
    result.grad = grad if has_grad else None
    return result
