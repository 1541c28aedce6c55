"""The table of operators. A function's signature says which inputs and attributes it has.

Positional parameters are the inputs, and an omitted one is None. Attributes come by keyword, so
one function serves the opsets before and after an attribute became an input. Three keywords are
not attributes: `opset`, `outputs`, which counts the node's, and `like`, which is any value on the
device that the result belongs on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from staticgraph.core.variable import Variable
from staticgraph.functions.arguments import on_device_of
from staticgraph.importing.sizes import Sizes
from staticgraph.ir import Spec, Value, concrete, ops
from staticgraph.ir.elementwise import broadcast_shape
from staticgraph.ir.spec import INDEX

NEWEST_OPSET = 29
"""A later version of an operator may mean something else, so the table does not stand for it."""

_CODES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2"}
DTYPES = {code: np.dtype(name) for code, name in (_CODES | {11: "f8", 12: "u4", 13: "u8"}).items()}
"""By their numbers in `onnx.TensorProto`."""

Function = TypeVar("Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    signature: inspect.Signature
    settings: frozenset[int]
    """The inputs that come as Python's numbers and lists, since they decide shapes."""
    as_given: frozenset[int]
    """The inputs that stay NumPy arrays if they are known without running the model."""
    on_sizes: bool
    """Whether exporters compute sizes with it, so that it runs at once on small known arrays."""
    most_outputs: int | None
    choices: Mapping[str, Collection[Any]]


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str,
    settings: str = "",
    as_given: str = "",
    on_sizes: bool = False,
    most_outputs: int | None = 1,
    **choices: Collection[Any],
) -> Callable[[Function], Function]:
    """Enter a function in the table. Other keywords list the values that an attribute may have."""

    def enter(function: Function) -> Function:
        signature = inspect.signature(function)
        order = list(signature.parameters)
        places = [frozenset(map(order.index, listed.split())) for listed in (settings, as_given)]
        entry = Operator(function, signature, places[0], places[1], on_sizes, most_outputs, choices)
        OPERATORS.update(dict.fromkeys(names, entry))
        return function

    return enter


def beside(like: Value, x: Value) -> Value:
    """Return a known array as an operand for `like`. Anything else is one already."""
    if type(x) is Sizes:
        if x.size == 1:
            return ops.full(x.shape, x.items[0], like, x.dtype)
        x = x.array()
    if type(x) is not np.ndarray or not isinstance(like, Variable):
        return x
    return ops.full(x.shape, x.item(), like, x.dtype) if x.size == 1 else on_device_of(like, x)


def read(x: Value) -> Any:
    """Return the contents of a value. For a Variable, that is a graph break."""
    return (concrete(x.array) if isinstance(x, Variable) else x).tolist()


def single(setting: Any) -> Any:
    """Exporters write a number with no axes, or with one."""
    while type(setting) is list:
        (setting,) = setting
    return setting


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    """Unlike NumPy's, it takes traced sizes."""
    return broadcast_shape("broadcasting", [Spec(tuple(shape), INDEX) for shape in shapes])


def along(x: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along one axis."""
    return ops.reshape(x, (x.size, *[1] * (rank - axis % rank - 1)))
