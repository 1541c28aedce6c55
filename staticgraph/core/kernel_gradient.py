"""Puts a user's kernel on the tape, in the way of a scan: its results are attached to one tie."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from staticgraph.core.variable import Variable, as_variable, wrap
from staticgraph.errors import ShapeError, explained
from staticgraph.ir import ops
from staticgraph.ir.elementwise import Cast
from staticgraph.ir.graph import Node
from staticgraph.ir.op import Op, bind, recording_with, slot
from staticgraph.ir.scan_gradient import Attach, Knot
from staticgraph.ir.sources import Input
from staticgraph.ir.spec import SCALAR_TYPES, Spec, Value, describe
from staticgraph.support.arrays import Array, is_array
from staticgraph.support.configuration import using_config

_FORMATS = {float: "d", int: "q", bool: "?"}


@dataclass(frozen=True)
class Rule:
    name: str
    vjp: Callable[..., Any] | None
    source: Any
    """The snapshot of `vjp`."""

    def is_current(self) -> bool:
        return self.source is None or self.source.is_current()


@dataclass(frozen=True, repr=False, eq=False)
class KernelTie(Knot):
    """Takes a kernel's inputs, and then its results."""

    rule: Rule
    is_single: bool
    formats: tuple[str, ...]
    """For each input, how `struct` packs it if it is a Python number."""
    numbers: tuple[bytes, ...]
    sized = ("numbers",)
    name = "kernel_tie"
    runs_users_code = True

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value | None:
        if gy.found is None:
            first = next(iter(gy.given.values()))
            if isinstance(first, Variable):
                found = self._gradients(gy.given, operands, is_taped=True)
            else:
                found = self._bare_gradients(gy.given, operands, type(first) is Node)
            gy.found = dict(enumerate(found))
        return gy.found.get(wrt)

    def _bare_gradients(self, given: dict[int, Any], operands: Any, on_nodes: bool) -> list[Any]:
        """The user's function always gets Variables."""
        recorder: Any = _OnNodes() if on_nodes else slot.recorder
        if on_nodes and not self._is_settled():
            raise NotImplementedError("this gradient has to run each time")
        with recording_with(recorder), using_config("enable_backprop", False):
            seeds = {index: wrap(x, False) for index, x in given.items()}
            found = self._gradients(seeds, [wrap(x, False) for x in operands], on_nodes)
            data_of = recorder.data_of if recorder else lambda x: x.stored_array
            return [None if x is None else data_of(x) for x in found]

    def _gradients(self, given: dict[int, Any], operands: Any, is_taped: bool) -> list[Any]:
        name, vjp, count = self.rule.name, self.rule.vjp, len(self.formats)
        if vjp is None:
            fix = f"give it one with {name}.defvjp, or pass it arrays that need none."
            summary = f"the kernel {name} has no gradient."
            raise NotImplementedError(explained(summary, "backward has reached it.", fix))
        xs, ys = operands[:count], operands[count:]
        gys = [given[i] if i in given else ops.zeros_like(y) for i, y in enumerate(ys)]
        if is_taped:
            ys = _attached(self(*operands), ys)
        numbers = iter(self.numbers)
        pairs = zip(self.formats, xs, strict=True)
        inputs = [struct.unpack(code, next(numbers))[0] if code else x for code, x in pairs]
        results = (gys[0], ys[0]) if self.is_single else (tuple(gys), tuple(ys))
        gxs = vjp(*results, *inputs)
        gxs = list(gxs) if isinstance(gxs, tuple | list) else [gxs]
        if len(gxs) != count or not all(x is None or _is_tensor(x) for x in gxs):
            summary = f"the gradient of {name} returns a Variable or None for each input."
            cause = f"it has {count} inputs, and returned {[type(x).__name__ for x in gxs]}."
            raise TypeError(explained(summary, cause, "return a tuple of that length."))
        for gx, x in zip(gxs, xs, strict=True):
            if gx is not None and (gx.shape, gx.dtype) != (x.shape, x.dtype):
                raise ShapeError(
                    f"a gradient of {name} does not have its input's type.",
                    cause=f"the input is {describe(x)}, and the gradient {describe(gx)}.",
                    fix=f"correct the function that was given to {name}.defvjp.",
                )
        return [None if gx is None else as_variable(gx) for gx in gxs]

    def _is_settled(self) -> bool:
        source = self.rule.source
        return source is not None and source.is_closed and source.is_current()

    def vjp_repeats(self, *operands: Spec) -> bool:
        return self._is_settled() and _reads_no_values(self, operands)


@functools.lru_cache(maxsize=256)
def _reads_no_values(tie: KernelTie, specs: tuple[Spec, ...]) -> bool:
    nodes = [Node(Input(spec)) for spec in specs]
    try:
        tie._bare_gradients(dict(enumerate(nodes[len(tie.formats) :])), nodes, on_nodes=True)
    except Exception:  # If it is a real error, it rises when the gradient runs on arrays.
        return False
    return True


class _OnNodes:
    """A recorder for Variables that hold graph nodes. Whatever needs a value raises."""

    serial, plain, is_export = -1, False, False

    def record(self, op: Op, operands: Sequence[Any]) -> Node:
        if not all(type(x) is Node or type(x) in SCALAR_TYPES for x in operands):
            self._refuse()
        return bind(op, *operands)

    def data_of(self, variable: Variable) -> Array:
        return variable.stored_array

    def unwatched(self) -> recording_with:
        return recording_with(None)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("this gradient needs values")

    def __getattr__(self, name: str) -> Any:
        return (lambda *arguments: None) if name.startswith("note_") else self._refuse


def _is_tensor(x: Any) -> bool:
    return isinstance(x, Variable) or is_array(x)


def _attached(token: Variable, results: Sequence[Variable]) -> list[Variable]:
    return [Attach(i)(token, y) if y.dtype.kind == "f" else y for i, y in enumerate(results)]


def attached(
    rule: Rule,
    inputs: Sequence[Any],
    arrays: Sequence[Array],
    results: list[Array],
    is_single: bool,
) -> list[Variable]:
    """Return a call's results with their history. `arrays` stand for its `inputs`."""
    formats = tuple([_FORMATS.get(type(x), "") for x in inputs])
    numbers = tuple([struct.pack(code, x) for code, x in zip(formats, inputs, strict=True) if code])
    given = zip(formats, inputs, arrays, strict=True)
    operands = [wrap(array, False) if code else x for code, x, array in given]
    # The gradient reads copies, so that it is the same in both modes if a result is written to.
    saved = [wrap(Cast(y.dtype)(y), False) for y in results]
    token = KernelTie(rule, is_single, formats, numbers)(*operands, *saved)
    return _attached(token, [wrap(y, False) for y in results])
