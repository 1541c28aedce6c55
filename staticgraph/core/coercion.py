"""Which dtype an operand takes beside a Variable. It is the Variable's, with few exceptions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.errors import ShapeError
from staticgraph.ir import elementwise, ops
from staticgraph.ir.op import Op, Operand
from staticgraph.ir.spec import SCALAR_TYPES, Value, describe
from staticgraph.ir.traced_sizes import computed
from staticgraph.support.arrays import is_array
from staticgraph.support.configuration import get_dtype


def coerced(other: Any, dtype: np.dtype[Any], variable: Value) -> Value:
    """Return an array or a number in `dtype`, which is that of the Variable beside it."""
    if dtype.kind != "f":
        _refuse_fractions(variable, other)
    if isinstance(other, Operand):  # A tracer, which may pass for a scalar.
        other = ops.cast(other, dtype)
        if isinstance(other, np.generic | int | float):  # The tape needs an array.
            return slot.recorder.copy(other) if slot.recorder else np.asarray(other)
        return other
    if type(other) in SCALAR_TYPES or isinstance(other, np.generic):
        return computed(float, other) if dtype.kind == "f" else computed(_item, other, dtype)
    if is_array(other):
        return ops.cast(other, dtype)
    raise TypeError(f"arithmetic cannot combine a Variable with a {type(other).__name__}")


def promoted(*values: Value) -> Sequence[Value]:
    """Return the values with their floats converted to the widest dtype among those."""
    dtypes = [getattr(x, "dtype", None) for x in values]
    floats = {dtype for dtype in dtypes if dtype is not None and dtype.kind == "f"}
    if len(floats) < 2:
        return values
    widest = np.result_type(*floats)
    pairs = zip(values, dtypes, strict=True)
    return [ops.cast(x, widest) if dtype in floats else x for x, dtype in pairs]


def dtype_beside_mask(other: Any) -> np.dtype[Any] | None:
    """Return the dtype in which numbers stay numbers beside booleans: `1 - mask` is no mask."""
    if isinstance(other, np.generic) or is_array(other):
        return None if other.dtype.kind == "b" else other.dtype
    return None if isinstance(other, bool) or not isinstance(other, int | float) else get_dtype()


def dtype_for_mask(op: Op, operands: Sequence[Value]) -> np.dtype[Any] | None:
    """Return the dtype in which a mask counts as ones and zeros, in arithmetic with numbers."""
    if op not in (elementwise.add, elementwise.subtract, elementwise.multiply, elementwise.divide):
        return None
    dtypes = [x.dtype for x in operands if type(x) not in SCALAR_TYPES]
    numbers = [dtype for dtype in dtypes if dtype.kind != "b"]
    return numbers[0] if len(dtypes) == 2 and len(numbers) == 1 else None


def _item(number: Any, dtype: np.dtype[Any]) -> Any:
    return dtype.type(number).item()


def _refuse_fractions(integers: Value, other: Any) -> None:
    if isinstance(other, float) and not isinstance(other, np.generic):
        is_lost = not float(other).is_integer()
    else:
        is_lost = hasattr(other, "dtype") and other.dtype.kind == "f"
    if is_lost:
        raise ShapeError(
            "arithmetic on a Variable of integers cannot take floats.",
            cause=f"the Variable is {describe(integers)}, so their fractions would be lost.",
            fix="convert the Variable first, as in F.cast(x, numpy.float32).",
        )
