"""Checks that numba lacks: of `.flat`, of a ufunc's output, and of writes to read-only arrays.

It has no extension point for its own functions, so its compiler is patched while it compiles a
routine, under its lock.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from numba.core import cgutils, config, errors, types, utils
from numba.core.cpu import CPUContext
from numba.core.typing.context import BaseContext
from numba.np import npyimpl

_WRITES = "it writes to an input, or to a global array"
_RETURN_WRITABLE_VIEWS = (np.ascontiguousarray, np.asfortranarray)

_plain_resolve: Any = BaseContext.resolve_function_type
_plain_lowering: Any = CPUContext.get_function
_plain_ufunc: Any = npyimpl.numpy_ufunc_kernel


@contextlib.contextmanager
def all_checks() -> Iterator[None]:
    with (
        mock.patch.object(config, "BOUNDSCHECK", 1),  # This reaches into `@overload`s.
        mock.patch.object(BaseContext, "resolve_function_type", _resolve),
        mock.patch.object(CPUContext, "get_function", _lowering),
        mock.patch.object(npyimpl, "numpy_ufunc_kernel", _ufunc),
        mock.patch.object(types.NumpyNdIterType, "views", property(_element_views)),
    ):
        yield


def _is_read_only(kind: Any) -> bool:
    return isinstance(kind, types.Array) and not kind.mutable


def _python_function(function: Any) -> Any:
    return function.typing_key if isinstance(function, types.Function) else function


def _resolve(context: Any, function: Any, args: Any, kws: Any) -> Any:
    called, written = _python_function(function), []
    if called in utils.INPLACE_BINOPS_TO_OPERATORS.values():
        written = args[:1]
    elif called is np.dot:
        written = [*args[2:], dict(kws).get("out")]
    if any(map(_is_read_only, written)):
        raise errors.TypingError(_WRITES)
    return _plain_resolve(context, function, args, kws)


def _element_views(nditer: Any) -> list[Any]:
    return [types.Array(x.dtype, 0, "C", readonly=_is_read_only(x)) for x in nditer.arrays]


def _lowering(context: Any, function: Any, signature: Any, *more: Any, **named: Any) -> Any:
    lower = _plain_lowering(context, function, signature, *more, **named)
    if more or named or not signature.args:  # numba calls itself so, for a second try.
        return lower
    called, first = _python_function(function), signature.args[0]

    def on_checked_index(builder: Any, args: Any, loc: Any = None) -> Any:
        index = _flat_index(context, builder, signature, *args[:2])
        widened = signature.replace(args=(first, types.intp, *signature.args[2:]))
        return _plain_lowering(context, called, widened)(builder, [args[0], index, *args[2:]], loc)

    def on_copy(builder: Any, args: Any, loc: Any = None) -> Any:
        copying = first.copy(layout="C", readonly=False)(first)
        copy = context.compile_internal(builder, _copied, copying, args[:1])
        result = context.compile_internal(
            builder, lambda x: called(x), signature.return_type(copying.return_type), [copy]
        )
        context.nrt.decref(builder, copying.return_type, copy)
        return result

    if isinstance(first, types.NumpyFlatType) and called in (operator.getitem, operator.setitem):
        if called is operator.setitem and _is_read_only(first.array_type):
            raise errors.TypingError(_WRITES)
        return on_checked_index
    return on_copy if _is_read_only(first) and called in _RETURN_WRITABLE_VIEWS else lower


def _copied(x: np.ndarray) -> np.ndarray:
    return x.copy()


def _flat_index(context: Any, builder: Any, signature: Any, flat: Any, index: Any) -> Any:
    """Return the index counted from the start, or raise."""
    flat_type, index_type = signature.args[:2]
    size = _plain_lowering(context, len, types.intp(flat_type))(builder, [flat])
    index = context.cast(builder, index, index_type, types.intp)
    if index_type.signed:
        index = builder.select(cgutils.is_neg_int(builder, index), builder.add(index, size), index)
    cgutils.do_boundscheck(context, builder, index, size)
    return index


def _ufunc(context: Any, builder: Any, signature: Any, args: Any, ufunc: Any, kernel: Any) -> Any:
    """numba loops over the first output that it is given, whatever the other shapes are."""
    shapes = [
        list(npyimpl._prepare_argument(context, builder, x, kind).shape)
        for x, kind in zip(args, signature.args, strict=False)
    ]
    for output in shapes[ufunc.nin :]:
        for number, shape in enumerate(shapes):
            for size, wanted in zip(shape[::-1], output[::-1], strict=False):
                differs = builder.icmp_signed("!=", size, wanted)
                if number < ufunc.nin:
                    differs = builder.and_(differs, builder.icmp_signed("!=", size, size.type(1)))
                with cgutils.if_unlikely(builder, differs):
                    message = f"an operand of {ufunc.__name__} does not broadcast to its output"
                    context.call_conv.return_user_exc(builder, ValueError, (message,))
    return _plain_ufunc(context, builder, signature, args, ufunc, kernel)
