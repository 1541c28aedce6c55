"""The allow-lists: library functions that have no effect, and objects with no hidden state."""

from __future__ import annotations

import abc
import argparse
import builtins
import collections
import contextlib
import functools
import itertools
import operator
import sys
import threading
import types
import typing
from collections.abc import Container
from typing import Any

import numpy as np

from staticgraph.capture.origins import Origin, is_constant, origin_of_class
from staticgraph.capture.wrappers import DecoratedLink
from staticgraph.core import fields
from staticgraph.errors import Site
from staticgraph.ir.traced_sizes import TracedSize
from staticgraph.support import configuration, patches
from staticgraph.support.arrays import is_array, loaded_cupy


class Impure(Exception):
    """Replaying the call cannot be shown to be safe. The message says why."""

    def __init__(self, reason: str, site: Site | None = None) -> None:
        super().__init__(reason)
        self.site = site


PROBES = ("getattr", "hasattr", "setattr", "delattr")
"""Builtins that take a computed name. They are allowed as the watcher sees each of their calls."""

_LISTED = {
    builtins: """abs all any bin bool bytes callable chr complex dict divmod enumerate filter float
        format frozenset hex int isinstance issubclass iter len list map max min next object ord pow
        range repr reversed round set slice sorted str sum super tuple zip""",
    collections: "Counter OrderedDict defaultdict deque",
    contextlib: "ExitStack nullcontext suppress",
    functools: "partial reduce",
    operator: """abs add and_ call concat contains eq floordiv ge getitem gt index invert
        itemgetter le lt matmul mod mul ne neg not_ or_ pos pow sub truediv truth xor""",
    types: "SimpleNamespace",
    typing: "cast",
    np: """all allclose amax amin angle any append apply_along_axis arange argmax argmin
        argpartition argsort argwhere around array array_equal array_split asanyarray asarray
        ascontiguousarray asfortranarray astype atleast_1d atleast_2d atleast_3d average bartlett
        bincount blackman block broadcast_arrays broadcast_shapes broadcast_to can_cast choose clip
        column_stack compress concat concatenate convolve copy copyto corrcoef correlate
        count_nonzero cov cross cumprod cumsum delete diag diag_indices diagflat diagonal diff
        digitize dot dsplit dstack dtype einsum empty empty_like errstate expand_dims eye
        fill_diagonal finfo flatnonzero flip fliplr flipud full full_like geomspace gradient hamming
        hanning histogram hsplit hstack identity iinfo imag indices inner insert interp isclose isin
        isscalar issubdtype iterable ix_ kaiser kron linspace logspace matrix_transpose max mean
        median meshgrid min moveaxis nan_to_num nanmax nanmean nanmin nansum ndarray ndim ndindex
        nonzero ones ones_like outer pad partition percentile permute_dims polyval prod
        promote_types ptp put put_along_axis quantile ravel ravel_multi_index real repeat require
        reshape result_type roll rollaxis rot90 round searchsorted select shape sinc size sort split
        squeeze stack std sum swapaxes take take_along_axis tensordot tile trace transpose tri tril
        tril_indices triu triu_indices unique unravel_index unstack vander var vdot vsplit vstack
        where zeros zeros_like""",
    np.linalg: """cholesky det eig eigh eigvals eigvalsh inv lstsq matrix_power matrix_rank
        multi_dot norm pinv qr slogdet solve svd""",
    np.fft: "fft fft2 fftfreq fftn fftshift ifft ifft2 ifftn ifftshift irfft rfft rfftfreq",
    np.lib.stride_tricks: "sliding_window_view",
}
_PURE = {
    id(function): function
    for module, names in _LISTED.items()
    for name in names.split()
    if (function := getattr(module, name, None)) is not None
}
_PURE_MODULES = {"math", "cmath", "itertools", "_bisect", "numbers", "collections.abc"}


def _numpys_twin(function: Any) -> Any:
    """CuPy's functions do as NumPy's do, but come from private modules."""
    name = str(getattr(function, "__name__", "")).removeprefix("cupy_")
    for numpys in (np, np.linalg, np.fft):
        cupys = sys.modules.get(numpys.__name__.replace("numpy", "cupy"))
        if name in vars(numpys) and getattr(cupys, name, None) is function:
            return vars(numpys)[name]
    return function


def is_pure(function: Any) -> bool:
    """Tell whether a library's callable depends on its arguments alone, and changes only them."""
    if loaded_cupy():
        function = _numpys_twin(function)
    kind = type(function)
    if id(function) in _PURE:
        return True
    if kind is np.ufunc:  # `frompyfunc` makes others.
        owners = (np, sys.modules.get("scipy.special"))
        return any(getattr(owner, function.__name__, None) is function for owner in owners)
    if isinstance(function, type) and issubclass(function, BaseException | np.generic):
        return not issubclass(function, np.datetime64)  # It can tell the time.
    if isinstance(function, type):
        return _is_from(function, _PURE_MODULES)
    return kind is types.BuiltinFunctionType and function.__module__ in _PURE_MODULES


def _is_where_it_says(cls: type) -> bool:
    """A class can have any `__module__`: one that `type` derives from an ABC has "abc"."""
    return getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__name__) is cls


def _is_from(cls: type, modules: Container[str]) -> bool:
    return cls.__module__ in modules and _is_where_it_says(cls)


_BLIND = {
    builtins: """abs all any bin bool bytes callable chr complex divmod enumerate filter float hex
        int isinstance issubclass len list map max min next object ord pow range reversed round
        slice sorted sum super tuple zip""",
    contextlib: "ExitStack nullcontext suppress",
    functools: "partial reduce",
    itertools: "accumulate chain combinations islice pairwise product repeat starmap zip_longest",
    operator: "abs add call getitem index itemgetter matmul mul neg pow sub truediv",
    types: "SimpleNamespace",
    typing: "cast",
}
_BLIND_IDS = {id(getattr(x, name)) for x, names in _BLIND.items() for name in names.split()}
FORMATTERS = (str, repr, format, bytes, np.str_, np.bytes_, np.character, np.flexible)


def may_compare(function: Any) -> bool:
    """Tell whether a pure callable may compare or hash the objects that it is given."""
    if id(function) in _BLIND_IDS or any(function is each for each in FORMATTERS):
        return False
    if isinstance(function, type) and issubclass(function, BaseException):
        return False
    if type(function) is np.ufunc:
        return function in (np.equal, np.not_equal)
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    is_abstract = isinstance(function, abc.ABCMeta)
    return not is_abstract and package not in ("cmath", "cupy", "math", "numpy")


_CONVERTERS = "array asanyarray asarray ascontiguousarray asfortranarray require"
_CONVERTER_IDS = {id(getattr(np, name)) for name in _CONVERTERS.split()}


def is_converter(function: Any) -> bool:
    """Tell whether a pure callable may return the very array for which it is given a tracer."""
    return id(function) in _CONVERTER_IDS


def may_write(function: Any) -> bool:
    """Tell whether a pure callable may write to an array that it is given, as by `out`."""
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    is_numpys = type(function) is np.ufunc or package in ("cupy", "numpy")
    return is_numpys and not isinstance(function, type)


def inherits_no_effect(cls: type) -> bool:
    """Tell whether all that a class has from libraries is known, as no line of that is watched."""
    return all(
        origin_of_class(base) is not Origin.LIBRARY
        or base
        in (type, *_PLAIN_BASES, contextlib.AbstractContextManager, contextlib.ContextDecorator)
        or _is_from(base, ("abc", "enum", "typing"))
        or is_pure(base)
        for base in cls.__mro__
    )


_UNWATCHED = {
    "abc", "collections", "contextlib", "cupy", "cupyx", "dataclasses", "enum", "functools",
    "numbers", "numpy", "reprlib", "types", "weakref", "_collections_abc", "_weakrefset",
}  # fmt: skip


def may_run_unwatched(module: str, name: str) -> bool:
    """Tell whether a library's Python may run for a special method, or for a listed function."""
    if (module, name) in (("typing", "cast"), ("argparse", "__init__")):
        return True
    return module.partition(".")[0] in _UNWATCHED and not module.endswith("arrayprint")


_SETTERS_AND_GETTERS = {
    "__getattr__", "__setattr__", "force_backprop_mode", "get_dtype", "is_debug",
    "no_backprop_mode", "set_debug", "using_config",
}  # fmt: skip


def may_call_runtime(module: str, name: str) -> bool:
    """Tell whether all that a function of the runtime does is recorded, or shows in `config`."""
    if module == configuration.__name__:
        return name in _SETTERS_AND_GETTERS
    return not module.startswith("staticgraph.compiler.")


def is_inert(value: Any) -> bool:
    """Tell whether NumPy can learn nothing from a value but what the guards on it cover."""
    if type(value) in (list, tuple, dict):
        return all(map(is_inert, value.values() if type(value) is dict else value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return all(map(is_inert, value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    if type(value) is TracedSize:
        return True
    kind = value if isinstance(value, type) else type(value)
    is_librarys = origin_of_class(kind) is Origin.LIBRARY and kind not in _NAMESPACES
    return is_librarys or is_constant(value) or is_array(value) or isinstance(value, np.generic)


READ_BY_C = frozenset(
    {"dtype", "keys", "__array_interface__", "__array_priority__", "__array_struct__"}
)
"""What the C code of NumPy and of `dict` looks for on any object that it is given."""

ARRAY_PROTOCOL = frozenset(
    {"__array__", "__array_wrap__", "__numpy_dtype__", *READ_BY_C - {"keys"}}
)


def looked_up_by(function: Any) -> frozenset[str]:
    """Return the attributes that a pure callable may take from an instance, not only its class."""
    if type(function) is np.ufunc:  # On an object, it calls the method of its own name.
        return ARRAY_PROTOCOL | {function.__name__}
    if isinstance(function, type) and issubclass(function, dict):
        return frozenset({"items", "keys"})
    if function is issubclass:
        return frozenset({"__bases__"})
    is_numpys = str(getattr(function, "__module__", None)).startswith("numpy")
    return ARRAY_PROTOCOL if is_numpys else frozenset()


_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_PLAIN_BASES = (
    object, dict, list, tuple, collections.OrderedDict, collections.defaultdict, typing.Generic,
    *_NAMESPACES, *argparse.Namespace.__bases__,
)  # fmt: skip


def is_plain(cls: type) -> bool:
    """Tell whether all the state of an instance is in its attributes and items."""
    for base in cls.__mro__:
        if base in _PLAIN_BASES or base in patches.classes:
            continue
        if (origin := origin_of_class(base)) is Origin.LIBRARY:
            if not _is_from(base, ("abc", "collections.abc")):
                return False
        elif "__getattribute__" in vars(base) or (origin is Origin.FRAMEWORK and _poses(base)):
            return False
    return True


def _poses(cls: type) -> bool:
    return not _is_where_it_says(cls) and not issubclass(cls, DecoratedLink)


_OF_INTERPRETER = {
    name
    for kind in (
        types.GeneratorType,
        types.CoroutineType,
        types.AsyncGeneratorType,
        types.TracebackType,
    )
    for name, member in vars(kind).items()
    if not callable(member) and not name.startswith("_")
}
_OPAQUE_NAMES = frozenset({
    "ctypes", "dump", "resize", "setflags", "stored_array", "stored_grad", "stored_grad_var",
    "tofile", "mro", *_OF_INTERPRETER, *fields.RECORDED,
})  # fmt: skip
_SPECIAL = """add bool call class contains enter eq exit func getattr getitem init iter len matmul
    mul name neg new next post_init radd rmul self setitem sub truediv wrapped"""
_SPECIAL_NAMES = {f"__{name}__" for name in _SPECIAL.split()}


def is_opaque_name(name: str) -> bool:
    """Tell whether user code could reach or change what is not guarded through this attribute."""
    is_special = name.startswith("__") and name.endswith("__")
    return name not in _SPECIAL_NAMES if is_special else name in _OPAQUE_NAMES
