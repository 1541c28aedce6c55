"""NumPy lays a result out as its operands lie, which decides whether a later reshape copies.

The trace's values are all in C order, so such a result is recorded as a transposed view of one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.ir import ops
from staticgraph.ir.movement import inverse_axes
from staticgraph.ir.numbering import map_op
from staticgraph.ir.op import suspended
from staticgraph.ir.traced_sizes import example_of
from staticgraph.support.tree import leaves, map_leaves


def laid_out(tracer: Any) -> Any:
    """Return an array with a tracer's shape and strides, and note that those have mattered.

    Traced sizes take their example. They are at least 2, so they cannot reorder the strides.
    """
    views = []
    while tracer._base is not None:
        views.append(tracer._signature.op)
        tracer = tracer._base
    shape = tuple(map(example_of, tracer.shape))
    array = np.zeros(shape, tracer.dtype) if tracer._real is None else tracer._real
    tracer._recorder.reshaped.add(id(array))
    for view in reversed(views):
        array = map_op(view, example_of).reference(array)
    return array


def _at_example(value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(example_of, (value.start, value.stop, value.step)))
    return example_of(value)


def as_numpy_lays_it(result: Any, on_real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return a tracer that equals `result`, with the strides of `on_real(*args, **kwargs)`."""
    kind, recorder = type(result), result._recorder
    operands = [x for x in leaves([args, kwargs]) if type(x) in (kind, np.ndarray)]
    if result._base is not None or result.ndim < 2 or any(x is result for x in operands):
        return result

    def example(value: Any) -> Any:
        if type(value) is not kind or value.__class__ in (int, float):
            return value.__class__(0) if type(value) is kind else _at_example(value)
        return laid_out(value)

    def is_in_c_order(value: Any) -> bool:
        if type(value) is not kind or value._base is not None:
            return example(value).flags.c_contiguous
        if value._real is not None:
            recorder.reshaped.add(id(value._real))
        return value._real is None or value._real.flags.c_contiguous

    is_lookup = on_real.__name__ == "getitem"  # Its index axes come first in memory.
    if all([is_in_c_order(x) for x in operands if x.ndim > 1]) and not is_lookup:
        return result
    with suspended(), np.errstate(all="ignore"):
        expected = on_real(*map_leaves(example, args), **map_leaves(example, kwargs))
    if expected.flags.c_contiguous:
        return result
    order = tuple(sorted(range(result.ndim), key=lambda axis: -abs(expected.strides[axis])))
    return ops.transpose(recorder.copy(ops.transpose(result, order)), inverse_axes(order))
