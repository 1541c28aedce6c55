"""NumPy's operations in terms of the IR, with NumPy's promotion and result types.

A rule gives up by raising one of `NOT_RECORDABLE`, before it has changed anything.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from staticgraph.capture.origins import called_by_user
from staticgraph.capture.tracing import cupy_rules
from staticgraph.capture.tracing.aliasing import reshaping_copies
from staticgraph.capture.tracing.trace import is_traced_dtype
from staticgraph.errors import InvalidType
from staticgraph.ir import elementwise, indexing, movement, ops
from staticgraph.ir.indexed import CheckRange
from staticgraph.ir.op import lift, slot
from staticgraph.ir.spec import BOOL, SCALAR_TYPES
from staticgraph.ir.traced_sizes import as_index, computed
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, is_array, is_gpu_array, is_same_dtype, one_sequence

if TYPE_CHECKING:
    from staticgraph.capture.tracing.array_recorder import ArrayRecording

NOT_RECORDABLE = (InvalidType, TypeError, ValueError, OverflowError, IndexError)
"""An option with no rule shows as a TypeError. Real mistakes are then raised again by NumPy."""

Rule = Callable[..., Any]
_EXACT_INTEGERS = 2**53  # Up to here, a Python int acts as an int64 does, also beside a float.


def current() -> ArrayRecording:
    """Return this thread's recording. Rules run only while there is one."""
    return slot.recorder  # type: ignore[return-value]


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("not recordable")


def _ints(value: Any, sequences: tuple[type, ...] = (tuple,)) -> Any:
    """Return sizes or axes as given. The IR takes forms that NumPy refuses, such as `True`."""
    items: Any = () if value is None else value if isinstance(value, sequences) else (value,)
    _require(all([isinstance(x, int | np.integer) and type(x) is not bool for x in items]))
    return value


def _is_number(x: Any) -> bool:
    """Tell whether `x` is a Python number or stands for one, and so adapts its dtype."""
    return x.__class__ in SCALAR_TYPES


def _operand(x: Any) -> Any:
    if type(x) in SCALAR_TYPES:
        return x
    _require(x.__class__ in SCALAR_TYPES or isinstance(x, np.generic) or _is_plain_array(x))
    return _real_valued(x if hasattr(x, "_recorder") else lift(x))


def _is_plain_array(x: Any) -> bool:
    return is_array(x) and (x.__class__ is np.ndarray or not isinstance(x, np.ndarray))


def _real_valued(x: Array) -> Array:
    _require(is_traced_dtype(x.dtype))
    return x


def _array(x: Any) -> Array:
    _require(not _is_number(x))
    return _operand(x)


def _converted(x: Any, dtype: np.dtype[Any]) -> Any:
    if type(x) not in SCALAR_TYPES:
        if dtype.kind in "iu" and dtype != x.dtype and x.__class__ is int:
            limits = np.iinfo(dtype)  # NumPy does not wrap a Python int that is out of range.
            CheckRange(limits.min, min(limits.max, _EXACT_INTEGERS) + 1)(x)
        return ops.cast(x, dtype)
    return computed(float, x) if dtype.kind == "f" else computed(_integer, x, dtype)


def _integer(x: Any, dtype: np.dtype[Any]) -> Any:
    return np.array(x, dtype).item()


def _fresh(x: Array) -> Array:
    """Return a result that shares no memory. NumPy gives a scalar where it has no axes."""
    return current().copy(x, x.dtype.type if not x.shape else None)


@functools.lru_cache(maxsize=1024)
def _loop_dtype(ufunc: np.ufunc, *kinds: Any) -> np.dtype[Any]:
    """Return the one dtype that NumPy converts all operands to."""
    *operands, _ = ufunc.resolve_dtypes((*(BOOL if kind is bool else kind for kind in kinds), None))
    _require(operands.count(operands[0]) == len(operands) and operands[0].kind in "fiub")
    # NumPy refuses negative powers of integers, which only the values can show.
    _require(ufunc is not unpatched.power or operands[0].kind == "f")
    return operands[0]


def _elementwise(ufunc: np.ufunc, function: Rule, is_operator: bool) -> Rule:
    def rule(*args: Any, out: Any = None) -> Array:
        operands = [_operand(x) for x in args]
        kinds: list[Any] = [
            x.__class__ if x.__class__ in SCALAR_TYPES else x.dtype for x in operands
        ]
        dtype = _loop_dtype(ufunc, *kinds)
        converted = [_converted(x, dtype) for x in operands]
        if ufunc is unpatched.power:
            converted[0] = _base_of_power(converted, args, is_operator)
        by_cupy = dtype.kind == "f" and ufunc in cupy_rules.UFUNCS and any(map(is_gpu_array, args))
        result = (cupy_rules.UFUNCS[ufunc] if by_cupy else function)(*converted)
        if out is not None:
            return _store(result, *out)
        if result.shape or is_gpu_array(result):
            return result
        if is_operator and result.dtype.kind != "b" and all(map(_is_number, operands)):
            _require_python_agrees(ufunc, converted[-1], result)
            _require_exact(ufunc, converted, result)
            result._acts_as = float if result.dtype.kind == "f" else int
        else:
            result._acts_as = result.dtype.type
        return result

    return rule


def _base_of_power(converted: list[Any], given: Any, is_operator: bool) -> Any:
    """Return a base for which our power is NumPy's.

    Ours takes a square root for 0.5. NumPy's often calls `pow`, to which -0 and -inf are positive.
    """
    base, exponent = converted
    if not (_may_be(given[0], (0, -math.inf)) and _may_be(given[1], (0.5,))):
        return base
    on_gpu, is_single = any(map(is_gpu_array, given)), getattr(exponent, "size", 1) == 1
    if is_single and not on_gpu and _takes_root(is_operator, *map(_kind_of, given)):
        return base
    if on_gpu and is_operator and is_gpu_array(given[0]) and _is_number(given[1]):
        return base  # CuPy's operator takes the root too.
    base = ops.full((), base, exponent) if type(base) in SCALAR_TYPES else base
    differs = ops.bitwise_or(ops.equal(base, 0), ops.equal(base, -math.inf))
    if type(exponent) not in SCALAR_TYPES:
        differs = ops.bitwise_and(differs, ops.equal(exponent, 0.5))
    if not (is_single or on_gpu or current().is_export):
        # It goes by the exponent's strides, so NumPy has to run if either value comes up.
        is_negative = ops.bitwise_or(ops.less(base, 0), ops.less(elementwise.divide(1, base), 0))
        CheckRange(0, 1)(ops.cast(ops.bitwise_and(differs, is_negative), np.dtype(np.int32)))
        return base
    return ops.where(differs, elementwise.absolute(base), base)


def _may_be(x: Any, floats: tuple[float, ...]) -> bool:
    return x in floats and x.__class__ is float if type(x) in SCALAR_TYPES else x.dtype.kind == "f"


def _kind_of(x: Any) -> tuple[Any, ...]:
    if _is_number(x) or isinstance(x, np.generic):
        return (x.__class__,)
    return x.dtype, tuple([min(size, 2) for size in x.shape])


@functools.lru_cache(maxsize=256)
def _takes_root(is_operator: bool, *kinds: tuple[Any, ...]) -> bool:
    """Ask NumPy, as the answer varies with its version, the dtypes and what holds the numbers."""
    operands = [
        np.full(shape[0], value, kind) if shape else kind(value)
        for (kind, *shape), value in zip(kinds, (-0.0, 0.5), strict=True)
    ]
    return bool(np.signbit((operator.pow if is_operator else unpatched.power)(*operands)).any())


def _require_python_agrees(ufunc: np.ufunc, right: Any, result: Array) -> None:
    """Python's numbers raise, or turn complex, where NumPy's give infinity or NaN.

    The check fails now or in a later replay, and either way Python then does the arithmetic.
    """
    divides = ufunc in (np.divide, np.floor_divide, np.remainder)
    may_fail = ufunc is unpatched.power or (divides and not (type(right) in SCALAR_TYPES and right))
    if not may_fail or current().is_export or not called_by_user(sys._getframe()):
        return
    if result.dtype.kind == "f":
        agrees = elementwise.less(elementwise.absolute(result), math.inf)
    else:
        _require(type(right) not in SCALAR_TYPES)
        agrees = elementwise.not_equal(right, 0)
    CheckRange(1, 2)(ops.cast(agrees, np.dtype(np.int32)))


def _require_exact(ufunc: np.ufunc, operands: list[Any], result: Array) -> None:
    """Python's ints have no limit, so it does the arithmetic on those that grow large."""
    if result.dtype.kind == "f" or current().is_export or not called_by_user(sys._getframe()):
        return
    wide = np.dtype(np.float64)
    if ufunc in (np.add, np.subtract, np.multiply):  # The result itself may have wrapped.
        estimate = _ELEMENTWISE[ufunc](*[_converted(x, wide) for x in operands])
    else:
        estimate = ops.cast(result, wide)
    is_exact = elementwise.less(elementwise.absolute(estimate), float(_EXACT_INTEGERS))
    CheckRange(1, 2)(ops.cast(is_exact, np.dtype(np.int32)))


def _store(value: Array, target: Any, casting: Any = "same_kind") -> Array:
    _require(_is_plain_array(target) and is_gpu_array(target) == is_gpu_array(value))
    if value.dtype != target.dtype:
        _require(np.can_cast(value.dtype, target.dtype, casting))
        value = ops.cast(value, _real_valued(target).dtype)
    current().assign(target, ops.broadcast_to(value, target.shape))
    return target


def _logical(function: Rule) -> Rule:
    def rule(*args: Any) -> Array:
        return _fresh(function(*[ops.cast(_array(x), BOOL) for x in args]))

    return rule


def _matmul(a: Any, b: Any, /) -> Array:
    a, b = _array(a), _array(b)
    dtype = np.promote_types(a.dtype, b.dtype)
    return _fresh(ops.matmul(ops.cast(a, dtype), ops.cast(b, dtype)))


_SAME_NAME = (
    "add subtract multiply divide floor_divide remainder power maximum minimum negative absolute "
    "sign floor rint sqrt exp expm1 log log1p tanh sin cos less less_equal equal not_equal "
    "bitwise_and bitwise_or bitwise_xor invert"
)
_ELEMENTWISE: dict[Any, Rule] = {
    **{getattr(np, name): getattr(elementwise, name) for name in _SAME_NAME.split()},
    np.greater: ops.greater,
    np.greater_equal: ops.greater_equal,
    np.square: lambda x: elementwise.multiply(x, x),
    np.ceil: lambda x: elementwise.negative(ops.floor(elementwise.negative(x))),
    np.isnan: lambda x: ops.not_equal(x, x),
}
COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
OPERATORS: dict[Any, Rule] = {
    **{ufunc: _elementwise(ufunc, rule, True) for ufunc, rule in _ELEMENTWISE.items()},
    np.matmul: _matmul,
}
UFUNCS: dict[Any, Rule] = {
    **{ufunc: _elementwise(ufunc, rule, False) for ufunc, rule in _ELEMENTWISE.items()},
    np.matmul: _matmul,
    np.logical_and: _logical(ops.bitwise_and),
    np.logical_or: _logical(ops.bitwise_or),
    np.logical_not: _logical(ops.invert),
}


def _require_little_drift(a: Array, axis: Any, dtype: np.dtype[Any]) -> None:
    """NumPy adds by pairs only along memory. Its other long sums drift as no kernel's does."""
    axes, longest = list(ops.normalize_axes(axis, a)), 2.0 ** (np.finfo(dtype).nmant - 8)
    if math.prod([a.shape[i] for i in axes]) <= longest:
        return
    if not reshaping_copies(current().lift(a), (a.size,), needs_contiguous=True):
        last_kept = max([i for i in range(a.ndim) if i not in axes and a.shape[i] > 1], default=-1)
        axes = [i for i in axes if i < last_kept]
    _require(math.prod([a.shape[i] for i in axes]) <= longest)


def _mean(a: Array, axis: Any, keepdims: bool) -> Array:
    """NumPy divides a sum, so its mean overflows with that. It sums float16 in float32."""
    mean = ops.mean(a, axis, keepdims)
    if a.dtype.char == "e" or current().is_export:
        return mean
    total = mean * computed(float, math.prod([a.shape[i] for i in ops.normalize_axes(axis, a)]))
    return ops.where(ops.equal(elementwise.absolute(total), math.inf), total, mean)


def _reduction(name: str) -> Rule:
    def rule(a: Any, axis: Any = None, dtype: Any = ..., *, keepdims: bool = False) -> Array:
        _require(type(keepdims) is bool)
        a = _array(a)
        options = {} if dtype is ... else {"dtype": dtype}
        result = _real_valued(getattr(np.ones(1, a.dtype), name)(**options)).dtype
        _require(result.kind == "f" or name != "mean")
        if result.kind == "f" and name in ("sum", "prod", "mean"):
            _require_little_drift(a, axis, np.promote_types(result, "f" if name == "mean" else "e"))
        # NumPy's own product keeps no zero from an overflow.
        reduce = getattr(ops, {"any": "max", "all": "min", "prod": "ordered_prod"}.get(name, name))
        reduce = _mean if name == "mean" else reduce
        return _fresh(reduce(ops.cast(a, result), _ints(axis), keepdims))

    return rule


def _position(function: Rule) -> Rule:
    return lambda a, axis=None: _fresh(function(_array(a), _ints(axis, ())))


def _variance(a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    _require(_array(a).dtype.char in "fd" and type(keepdims) is bool)
    _require_little_drift(_array(a), axis, a.dtype)
    centered = _array(a) - _mean(_array(a), _ints(axis), keepdims=True)
    return _fresh(_mean(centered * centered, axis, keepdims))


def _norm(x: Any, *, axis: int | None = None, keepdims: bool = False) -> Array:
    _require(_array(x).dtype.char in "fd" and (type(axis) is not tuple or len(axis) in (1, 2)))
    _require(type(keepdims) is bool)
    _require_little_drift(_array(x), axis, x.dtype)
    return _fresh(ops.sqrt(ops.sum(_array(x) * x, _ints(axis), keepdims)))


def _viewable(a: Any) -> Array:
    _require(_is_plain_array(a))
    return _array(a)


def _view(a: Any, result: Array) -> Array:
    """NumPy makes a new array even of a view that changes nothing."""
    return movement.Reshape(a.shape)(result) if result is a else result


def _transpose(a: Any, axes: Any = None) -> Array:
    _require(_ints(axes, (tuple, list)) is None or len(axes) == a.ndim)
    return _view(a, ops.transpose(_viewable(a), axes))


def _reshape(a: Any, /, shape: Any) -> Array:
    _require(hasattr(shape, "__len__") or _is_integer(shape))
    sizes = _ints(tuple(shape) if np.iterable(shape) else (shape,))
    return _view(a, ops.reshape(_viewable(a), sizes))


def _ravel(a: Any) -> Array:
    """Unlike reshaping, this copies all that is not contiguous."""
    a = current().lift(_viewable(a))  # It may be left over from another call.
    copies = reshaping_copies(a, (a.size,), needs_contiguous=True)
    return _reshape(current().copy(a) if copies else a, a.size)


def _expand_dims(a: Any, axis: int) -> Array:
    axis = ops.normalize_axis(axis, a, extra=1)
    return _reshape(a, (*a.shape[:axis], 1, *a.shape[axis:]))


def _broadcast_to(array: Any, shape: Any) -> Array:
    # Even to the same shape it is a new view, since NumPy's is read-only.
    return movement.Broadcast(tuple(map(as_index, _ints(tuple(shape)))))(_viewable(array))


def _squeeze(a: Any, axis: Any = None) -> Array:
    axes = ops.normalize_axes(_ints(axis), _viewable(a))
    _require(axis is None or all(a.shape[i] == 1 for i in axes))
    shape = [size for i, size in enumerate(a.shape) if size != 1 or i not in axes]
    return a if len(shape) == a.ndim else _reshape(a, shape)


def _swapaxes(a: Any, axis1: int, axis2: int, /) -> Array:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


def _astype(a: Any, dtype: Any, *, copy: bool = True) -> Array:
    if not copy and is_same_dtype(a.dtype, np.dtype(dtype)):
        return a
    converted = _real_valued(ops.cast(_array(a), _real_valued(np.empty(0, dtype)).dtype))
    return current().copy(converted) if is_array(a) else _fresh(converted)


def _promoted(*values: Any) -> list[Any]:
    operands = [_operand(x) for x in values]
    dtype = np.result_type(*[x.__class__(0) if _is_number(x) else x.dtype for x in operands])
    return [_converted(x, dtype) for x in operands]


def _where(condition: Any, x: Any, y: Any, /) -> Array:
    condition, (x, y) = ops.cast(_array(condition), BOOL), _promoted(x, y)
    if type(x) in SCALAR_TYPES and type(y) in SCALAR_TYPES:
        x = ops.full((), x, condition, np.result_type(x, y))
    return ops.where(condition, x, y)


@functools.cache
def _clip_keeps_zeros(dtype: np.dtype[Any], bounds_are_scalars: bool) -> bool:
    """Tell whether a zero beats a bound of the other sign, which varies with NumPy's version."""
    low = unpatched.zeros(() if bounds_are_scalars else 2, dtype)
    return bool(unpatched.signbit(unpatched.clip(-unpatched.zeros(2, dtype), low, low + 1)[0]))


def _clip(a: Any, a_min: Any, a_max: Any, out: Any = None) -> Array:
    _require(not _is_number(a) and (a_min is not None or a_max is not None))
    _require(out is None or is_array(a))  # A scalar's method returns a scalar, and not `out`.
    # All three are promoted together: two at a time, they may come to a wider dtype.
    a = _promoted(*[x for x in (a, a_min, a_max) if x is not None])[0]
    if is_gpu_array(a) and a.dtype.kind == "f":
        low, high = -math.inf if a_min is None else a_min, math.inf if a_max is None else a_max
        clipped = cupy_rules.clip(*_promoted(a, low, high))
        return clipped if out is None else _store(clipped, out)
    clipped = a if a_min is None else UFUNCS[np.maximum](a, a_min)
    clipped = clipped if a_max is None else UFUNCS[np.minimum](clipped, a_max)
    if a_min is not None and a_max is not None and clipped.dtype.kind == "f":
        are_scalars = all([_is_number(x) or x.size == 1 for x in (a_min, a_max)])
        for winner in [a] if _clip_keeps_zeros(clipped.dtype, are_scalars) else [a_min, a_max]:
            clipped = _fresh(_where(UFUNCS[np.equal](clipped, winner), winner, clipped))
    return clipped if out is None else _store(clipped, out)


def _concatenate(arrays: Any, /, axis: int = 0) -> Array:
    _require(hasattr(arrays, "__getitem__") and len(arrays) > 0)
    return ops.concat(_promoted(*map(_array, arrays)), _ints(axis, ()))


def _stack(arrays: Any, axis: int = 0) -> Array:
    return _concatenate([_expand_dims(_array(a), axis) for a in arrays], axis)


def _dot(a: Any, b: Any, /) -> Array:
    _require(_array(a).ndim <= 2 and _array(b).ndim <= 2)
    return _matmul(a, b)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Array:
    _require(type(fill_value) in SCALAR_TYPES)
    dtype = _real_valued(np.empty(0, a.dtype if dtype is None else dtype)).dtype
    _require(dtype != BOOL or fill_value in (0, 1))  # NumPy refuses the truth of a large int.
    return ops.full(a.shape, fill_value, _array(a), dtype)


def _is_integer(item: Any) -> bool:
    return type(item) is int or isinstance(item, np.integer)


def _is_traced_scalar(item: Any) -> bool:
    return isinstance(item, np.integer) and hasattr(item, "_recorder")


def get_item(a: Any, key: Any) -> Array:
    items = key if isinstance(key, tuple) else (key,)
    _require(not any(getattr(item, "dtype", None) == BOOL for item in items))
    copies = any(is_array(item) or isinstance(item, list | tuple | range) for item in items)
    is_element = len(items) == a.ndim and not is_gpu_array(a) and all(map(_is_integer, items))
    if copies or is_element:  # Otherwise a scalar gives a view, and so has to be read.
        key = tuple([current().copy(x) if _is_traced_scalar(x) else x for x in items])
    result = indexing.get_item(_viewable(a), key)
    # NumPy gives a scalar for one element, and CuPy a view.
    if not (result.shape or is_gpu_array(result) or any(item is ... for item in items)):
        return _fresh(result)
    return current().copy(result) if copies else result


def stored_as(a: Any, value: Any) -> Array:
    """Return a value as assigning it to items of `a` converts it."""
    if type(value) in SCALAR_TYPES:
        return ops.full((), value, a)
    if type(value) in (list, tuple) and all([type(x) in SCALAR_TYPES for x in value]):
        _require(not is_gpu_array(a))
        return lift(np.array(value, a.dtype))
    value = _operand(value)
    _require(is_gpu_array(a) == is_gpu_array(value))
    is_single = not (value.shape or is_gpu_array(a))
    if is_single and a.dtype.kind in "iu" and not np.can_cast(value.dtype, a.dtype):
        _require(value.dtype.kind in "iu")  # NumPy may check that a single number fits.
        own, limits = np.iinfo(value.dtype), np.iinfo(a.dtype)
        CheckRange(max(limits.min, own.min), min(limits.max, own.max) + 1)(value)
    return ops.cast(value, _real_valued(a).dtype)


def set_item(a: Any, key: Any, value: Any) -> None:
    if not (key is ... or (type(key) is slice and key == slice(None) and a.ndim > 0)):
        current().set_item(_viewable(a), key, value)
        return
    if isinstance(value, np.generic) and a.dtype.kind in "iu":  # NumPy checks that it fits.
        _require(np.can_cast(value.dtype, a.dtype))
    if _is_number(value) and type(value) not in SCALAR_TYPES:
        value = stored_as(a, value)
    value = _full_like(a, value) if type(value) in SCALAR_TYPES else _operand(value)
    _store(value, a, "unsafe")


def _fill(a: Any, value: Any, /) -> None:
    _require(_is_number(value) or isinstance(value, np.generic))
    set_item(a, ..., value)


_BOTH: dict[str, Rule] = {
    **{name: _reduction(name) for name in ("sum", "prod", "mean", "max", "min", "any", "all")},
    "argmax": _position(ops.argmax),
    "argmin": _position(ops.argmin),
    "astype": _astype,
    "clip": _clip,
    "dot": _dot,
    "ravel": _ravel,
    "squeeze": _squeeze,
    "std": lambda *args, **kwargs: UFUNCS[np.sqrt](_variance(*args, **kwargs)),
    "swapaxes": _swapaxes,
    "var": _variance,
}
METHODS: dict[str, Rule] = {
    **_BOTH,
    "clip": lambda a, min=None, max=None, out=None: _clip(a, min, max, out),
    "copy": lambda a: _astype(a, a.dtype),
    "fill": _fill,
    "flatten": lambda a: current().copy(_reshape(a, a.size)),
    "reshape": lambda a, *shape: _reshape(a, one_sequence(shape)),
    "transpose": lambda a, *axes: _transpose(a, one_sequence(axes) if axes else None),
}
FUNCTIONS: dict[Any, Rule] = {
    **{getattr(np, name): rule for name, rule in _BOTH.items()},
    np.amax: _BOTH["max"],
    np.amin: _BOTH["min"],
    np.astype: lambda a, dtype, /, *, copy=True: _astype(a, dtype, copy=copy),
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    np.copy: lambda a: current().copy(_array(a)),
    np.expand_dims: _expand_dims,
    np.full_like: _full_like,
    np.linalg.norm: _norm,
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.reshape: _reshape,
    np.stack: _stack,
    np.transpose: _transpose,
    np.where: _where,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
}
NEED_NO_VALUES = {np.shape, np.ndim, np.size}
