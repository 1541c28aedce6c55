"""`sg.kernel`: a user's own loop, compiled by numba, as a function like any other."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.kernel_gradient import Rule, attached
from staticgraph.core.recording import slot
from staticgraph.core.routine import NumbaRoutine, snapshot
from staticgraph.core.variable import Variable, as_variable, wrap
from staticgraph.devices.device import require_one_device
from staticgraph.errors import ShapeError, explained
from staticgraph.ir import ops
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python
from staticgraph.ir.routines import call
from staticgraph.ir.spec import SCALAR_TYPES, Spec, describe
from staticgraph.support.arrays import Array, is_array, loaded_cupy
from staticgraph.support.configuration import config

_NUMBER_DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}
_CYCLES_PER_ELEMENT = 4  # A guess, which only decides how many threads a small call is worth.


class Parts(NamedTuple):
    body: FunctionType
    out: Callable[..., Any]
    parallel: bool | tuple[str, ...]
    vjp: Callable[..., Any] | None = None
    on_gpu: Callable[..., Any] | None = None


class Kernel:
    """What `kernel` returns. Call it with its inputs; it returns a Variable, or a tuple of them."""

    is_composed = True  # A snapshot of a function that calls it goes on to its `parts`.
    __name__: str
    __qualname__: str

    def __init__(self, parts: Parts) -> None:
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(parts.body, name))
        self._define(parts)

    def _define(self, parts: Parts) -> None:
        keep_python(Obstacle.UNGUARDED, "it defines a kernel")
        self.parts = parts
        self._state: tuple[Any, Rule] | None = None

    def defvjp(self, vjp: Callable[..., Any]) -> Callable[..., Any]:
        """Set the gradient: `vjp(gy, y, *inputs)` returns a gradient or None for each input.

        It is written with Variables, functions and kernels, and so has gradients in its turn. With
        several outputs, `gy` and `y` are tuples.
        """
        self._define(self.parts._replace(vjp=vjp))
        return vjp

    def defgpu(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """Set the body for a GPU, which takes CuPy arrays: the inputs, then the zeroed outputs."""
        self._define(self.parts._replace(on_gpu=body))
        return body

    def current(self) -> tuple[Any, Rule]:
        """Return its body and gradient as they are now: the same pair, until one changes."""
        state = self._state
        if state is None or not (state[0].is_current() and state[1].is_current()):
            vjp = self.parts.vjp
            rule = Rule(self.__name__, vjp, vjp and snapshot(vjp))
            state = self._state = snapshot(self.parts.body), rule
        return state

    def __call__(self, *inputs: Any) -> Any:
        recorder = slot.recorder
        variables = [x if type(x) in SCALAR_TYPES else self._variable(x) for x in inputs]
        like: Any = next((x for x in variables if type(x) not in SCALAR_TYPES), None)
        if like is None:
            self._refuse("takes at least one array", "it was given none", "pass one")
        types = [x if type(x) in SCALAR_TYPES else Spec(x.shape, x.dtype) for x in variables]
        specs, is_single = self._results(types)
        if recorder is None:
            source, rule = self.current()
        else:
            with recorder.unwatched():
                source, rule = self.current()
        split = self._split(types, specs)
        routine = NumbaRoutine(source, self.__name__, split, _CYCLES_PER_ELEMENT, self.parts.on_gpu)
        arrays = [_array(x, like) for x in variables]
        if loaded_cupy():
            stored = [x.stored_array for x in variables if type(x) not in SCALAR_TYPES]
            require_one_device(self.__name__, stored)
        results = call(routine, arrays, *specs, may_fail=True)
        needs_gradient = any([_needs_gradient(x) for x in variables])
        if needs_gradient and config.enable_backprop:
            ys = attached(rule, variables, arrays, results, is_single)
        else:
            ys = [wrap(y, needs_gradient and y.dtype.kind == "f") for y in results]
        return ys[0] if is_single else tuple(ys)

    def _variable(self, x: Any) -> Variable:
        x = np.asarray(x) if isinstance(x, np.generic) else x
        if not (is_array(x) or (isinstance(x, Variable) and x.stored_array is not None)):
            cause = f"it received a {type(x).__name__}"
            self._refuse("takes Variables, arrays and numbers", cause, "convert it to an array")
        self._require_dtype(x.dtype)
        return as_variable(x)

    def _require_dtype(self, dtype: np.dtype[Any]) -> None:
        if dtype.kind not in "fiub" or dtype.char in "eg" or not dtype.isnative:
            summary = "works on float32, float64, integers and booleans"
            self._refuse(summary, f"it has an array of {dtype}", "convert with F.cast")

    def _results(self, types: Sequence[Any]) -> tuple[list[Spec], bool]:
        code = self.parts.body.__code__
        outputs = code.co_argcount - len(types)
        if outputs < 1:
            cause = f"it has {code.co_argcount} parameters, and was given {len(types)} inputs"
            self._refuse("has no parameter left for an output", cause, "pass only the inputs")
        given = self.parts.out(*types)
        try:
            is_single = len(given) == 2 and not isinstance(given[1], tuple | list)
            specs = [_spec(*pair) for pair in ([given] if is_single else given)]
        except (TypeError, ValueError) as error:
            fix = "return (shape, dtype), or a list of such pairs"
            self._refuse("needs `out` to give its outputs' types", f"{given!r}: {error}", fix)
        if len(specs) != outputs:
            cause = f"it was given {len(types)} inputs, and `out` gave {len(specs)} outputs"
            fix = "give it a parameter for each input, and then one for each output"
            self._refuse(f"has {code.co_argcount} parameters", cause, fix)
        for spec in specs:
            self._require_dtype(spec.dtype)
        return specs, is_single

    def _split(self, types: Sequence[Any], specs: Sequence[Spec]) -> tuple[bool, ...]:
        parallel, names = self.parts.parallel, self.parts.body.__code__.co_varnames
        if not parallel:
            return ()
        if parallel is True:
            split = tuple([bool(getattr(x, "shape", ())) for x in types])
        else:
            split = tuple([name in parallel for name in names[: len(types)]])
        shared = [x for x, is_split in zip(types, split, strict=True) if is_split]
        rows = {getattr(x, "shape", ())[:1] for x in (*shared, *specs)}
        if len(rows) > 1 or () in rows or not shared:
            raise ShapeError(
                f"the kernel {self.__name__} shares out rows, so its arrays need equally many.",
                cause=f"it would cut {', '.join(map(describe, (*shared, *specs)))}.",
                fix='name the inputs to cut, as in parallel=["x"]. Every output is cut.',
            )
        return split

    def _refuse(self, summary: str, cause: str, fix: str) -> Any:
        summary = f"the kernel {self.__name__} {summary}."
        raise TypeError(explained(summary, f"{cause}.", f"{fix}.")) from None

    def __reduce__(self) -> str:
        """As a function is, it is copied as itself and pickled by name."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<kernel {self.__qualname__}>"


def _spec(shape: Any, dtype: Any) -> Spec:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(sizes, default=0) < 0 or dtype is None:
        raise ValueError("a size is negative, or a dtype is missing")
    return Spec(sizes, np.dtype(np.dtype(dtype).str))


def _needs_gradient(x: Any) -> bool:
    return type(x) not in SCALAR_TYPES and x.requires_grad and x.dtype.kind == "f"


def _array(x: Any, like: Variable) -> Array:
    """A number is multiplied in, so that a recorded call takes it as an input once it changes."""
    if type(x) not in SCALAR_TYPES:
        return x.stored_array if slot.recorder is None else slot.recorder.data_of(x)
    return ops.multiply(ops.full((), 1, _array(like, like), _NUMBER_DTYPES[type(x)]), x)


def kernel(
    *, out: Callable[..., Any], parallel: bool | Iterable[str] = False
) -> Callable[[Callable[..., None]], Kernel]:
    """Make a function of a loop that numba can compile, which takes inputs and then outputs.

    `out` takes the inputs, as objects with a `shape` and a `dtype`, and returns `(shape, dtype)`,
    or a list of those for several outputs. Outputs start as zeros. With `parallel`, threads each
    get some rows of the outputs, and of all input arrays or those that it names.
    """
    if not isinstance(parallel, bool):
        parallel = (parallel,) if isinstance(parallel, str) else tuple(parallel)
    return functools.partial(_decorated, out, parallel)


def _decorated(out: Callable[..., Any], parallel: Any, function: Any) -> Kernel:
    body = getattr(function, "py_func", function)  # It may be numba's already.
    plain = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    listed = inspect.signature(body).parameters if type(body) is FunctionType else {}
    if not listed or any(x.kind not in plain or x.default is not x.empty for x in listed.values()):
        cause = f"{function!r} is not one."
        fix = "give it a parameter for each input and output, with no defaults."
        raise TypeError(explained("a kernel is a function of positional parameters.", cause, fix))
    if unknown := [] if isinstance(parallel, bool) else [x for x in parallel if x not in listed]:
        summary = f"the kernel {body.__name__} has no parameter {unknown[0]!r}."
        raise ValueError(explained(summary, "`parallel` names it.", f"choose from {[*listed]}."))
    return Kernel(Parts(body, out, parallel))
