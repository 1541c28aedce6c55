"""NumPy's or CuPy's version of a function that has no differentiable one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph import functions as F
from staticgraph.core.variable import Variable
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.support.arrays import duplicate, is_array
from staticgraph.support.configuration import config
from staticgraph.support.tree import leaves, map_leaves
from staticgraph.x import routines
from staticgraph.x.arrays import as_ndarray, ndarray, promoted_arrays
from staticgraph.x.creation import placed
from staticgraph.x.devices import get_device


def _flip(m: Any, axis: Any = None) -> Any:
    axes = ops.normalize_axes(axis, m)
    return m[tuple([slice(None, None, -1 if i in axes else 1) for i in range(m.ndim)])]


def _arcsinh(x: Any) -> Any:
    direction = ops.where(x < 0, -1, ops.full((), 1, x))  # Unlike `abs`, it has a slope at 0.
    size = x * direction
    small, large = ops.minimum(size, 1), ops.maximum(size, 1)
    near = F.log1p(small + small * small / (1 + F.sqrt(1 + small * small)))
    far = F.log(large) + F.log1p(F.sqrt(1 + 1 / large / large))
    return ops.where(size < 1, near, far) * direction


def _triangle(m: Any, k: int, is_lower: bool) -> Any:
    above = ops.iota(m, -1) - ops.iota(m, -2)
    return ops.where(above <= k if is_lower else above >= k, m, 0)


def _meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    grids = [x.reshape([x.size if i == j else 1 for j in range(len(xi))]) for i, x in enumerate(xi)]
    grids = [F.swapaxes(x, 0, 1) if indexing == "xy" and len(xi) > 1 else x for x in grids]
    shape = np.broadcast_shapes(*[x.shape for x in grids])
    return tuple([routines.broadcast_to(x, shape).copy() for x in grids])


def _solve(a: Any, b: Any) -> Any:
    a, b = promoted_arrays(a, b)
    return F.inv(a) @ b


_DIFFERENTIABLE: dict[str, Callable[..., Any]] = {
    "arctan2": lambda x1, x2: F.arctan2(*F.broadcast(*promoted_arrays(x1, x2))),
    "arcsinh": _arcsinh,
    "arctanh": F.arctanh,
    "atleast_2d": lambda a: a.reshape((1,) * (2 - a.ndim) + a.shape),
    "cholesky": F.cholesky,
    "cumsum": lambda a, axis=None: F.cumsum(a, axis),
    "dsplit": lambda ary, sections: routines.split(ary, sections, 2),
    "dstack": lambda tup: F.dstack(routines.joinable(tup)),
    "fabs": routines.abs,
    "flip": _flip,
    "fliplr": F.fliplr,
    "flipud": F.flipud,
    "fmod": lambda x1, x2: F.fmod(*F.broadcast(*promoted_arrays(x1, x2))),
    "hsplit": lambda ary, sections: routines.split(ary, sections, min(ary.ndim - 1, 1)),
    "hstack": lambda tup: F.hstack(routines.joinable(tup)),
    "inv": F.inv,
    "log10": F.log10,
    "log2": F.log2,
    "meshgrid": _meshgrid,
    "mod": lambda x1, x2: x1 % x2,
    "moveaxis": lambda a, source, destination: F.moveaxis(a, source, destination),
    "nansum": lambda a, axis=None, *, keepdims=False: ops.where(a != a, 0, a).sum(axis, keepdims),
    "prod": lambda a, axis=None, *, keepdims=False: F.prod(a, axis, keepdims),
    "ravel": lambda a: a.ravel(),
    "reciprocal": lambda x: 1 / x,
    "remainder": lambda x1, x2: x1 % x2,
    "repeat": lambda a, repeats, axis=None: F.repeat(a, repeats, axis),
    "rollaxis": F.rollaxis,
    "solve": _solve,
    "std": lambda a, axis=None, *, keepdims=False: routines.sqrt(a.var(axis, keepdims)),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "tile": lambda A, reps: F.tile(A, tuple(reps) if np.iterable(reps) else reps),
    "tril": lambda m, k=0: _triangle(m, k, True),
    "triu": lambda m, k=0: _triangle(m, k, False),
    "true_divide": routines.divide,
    "vsplit": lambda ary, sections: routines.split(ary, sections, 0),
    "vstack": lambda tup: F.vstack(routines.joinable(tup)),
}
"""What stands in for NumPy's function, with its main arguments, when a gradient is tracked."""


_FLOATING = {
    name for name, x in vars(np).items() if type(x) is np.ufunc and x.types[0].strip("e") == "->"
}
"""The ufuncs that take and give only floats."""


def _promote_parts(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (routines.joinable(args[0]), *args[1:]) if args else args


def _promote_pair(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*promoted_arrays(*args[:2]), *args[2:]) if len(args) > 1 else args


_PROMOTING = {
    **dict.fromkeys(["dstack", "hstack", "vstack"], _promote_parts),
    **dict.fromkeys(["arctan2", "mod", "true_divide"], _promote_pair),
}


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Variable) and value.requires_grad and config.enable_backprop


def _is_discrete(result: Any) -> bool:
    """Tell whether a result is one that has no gradient to lose. None means a write in place."""
    return (
        result.dtype.kind in "biu"
        if hasattr(result, "dtype")
        else isinstance(result, int | np.dtype)
    )


def fallback(name: str, in_linalg: bool = False) -> Callable[..., Any]:
    """Return `numpy.<name>` or `cupy.<name>`, whichever the arrays need, as a function of them."""

    is_floating = name in _FLOATING

    def routine(*args: Any, **kwargs: Any) -> Any:
        named = kwargs.pop("device", None)
        given = leaves((args, kwargs))
        arrays = [value for value in given if isinstance(value, ndarray)]
        places = {array.device.name for array in arrays}
        if len(places) > 1:
            raise TypeError(f"{name} takes arrays on one device, not on {sorted(places)}")
        device, tracked = get_device(*places or [named]), any(map(_is_tracked, given))

        def converted(value: Any) -> Any:
            return as_ndarray(value, *arrays[:1]) if isinstance(value, Variable) else value

        def bare(value: Any) -> Any:
            if not isinstance(value, Variable):
                return value
            if is_floating and value.dtype.itemsize == 1:  # NumPy would choose float16.
                return ops.cast(value.array, np.float32)
            return duplicate(value.array) if _is_tracked(value) else value.array  # It may change.

        def dressed(value: Any) -> Any:
            if isinstance(value, np.generic):
                value = np.asarray(value)
            return placed(value, device) if is_array(value) else value

        if tracked and name in _DIFFERENTIABLE:
            args, kwargs = map_leaves(converted, (args, kwargs))
            return _DIFFERENTIABLE[name](*args, **kwargs)
        if arrays and name in _PROMOTING:  # NumPy's own rules would give another dtype.
            args, kwargs = map_leaves(converted, (args, kwargs))
            args = _PROMOTING[name](args)
        if not arrays:  # Otherwise their tracers tell a recorded call what happens.
            keep_python(Obstacle.REAL_ARRAYS, f"NumPy's {name}")
        args, kwargs = map_leaves(bare, (args, kwargs))
        with device.create_context():
            result = getattr(device.xp.linalg if in_linalg else device.xp, name)(*args, **kwargs)
            if tracked and not all(map(_is_discrete, leaves(result))):
                raise TypeError(
                    explained(
                        f"{name} has no gradient.",
                        cause="NumPy or CuPy computes it, and an argument requires a gradient.",
                        fix="pass array.as_grad_stopped(), or look in staticgraph.functions.",
                    )
                )
            result = map_leaves(dressed, result)
            return result if named is None else result.to_device(named)

    routine.__name__ = routine.__qualname__ = name
    routine.__doc__ = f"Return `numpy.{name}` or `cupy.{name}` of arrays, on their device."
    return routine
