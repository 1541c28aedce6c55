"""The whole interface between `core` and `capture`: what `core` tells a call that is recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, cast

from staticgraph.ir import op
from staticgraph.support.arrays import Array

if TYPE_CHECKING:
    from staticgraph.core.forgetting import Forget
    from staticgraph.core.link import Link
    from staticgraph.core.scalars import Setting
    from staticgraph.core.stepping import Stepper
    from staticgraph.core.tape import Application, Creator, VariableNode
    from staticgraph.core.update_rule import UpdateRule
    from staticgraph.core.variable import Variable


class Recorder(op.ArrayRecorder, Protocol):
    """The `note_` methods only observe. The others give tracers in place of arrays.

    A public getter passes what it returns through `hand_out`, since its caller may need it real.
    """

    serial: int  # Identifies the call.
    is_export: bool  # An export computes nothing, and records users' functions with `foreign`.

    def data_of(self, variable: Variable) -> Array: ...
    def grad_of(self, variable: Variable) -> Array: ...
    def hand_out(self, array: Array, is_result: bool = False) -> Array: ...
    def hand_out_state(self, state: dict[str, Any]) -> None: ...
    def advance(self, count: Array) -> None: ...
    def enter_link(self, link: Link) -> None: ...
    def step_rule(self, rule: UpdateRule, step: Callable[..., None], *arrays: Array) -> None: ...
    def gradients_of(
        self, step: Creator, wanted: list[int], gys: list[Any], taped: bool
    ) -> Any: ...
    def foreign(self, name: str, function: Any, operands: Any, run: Callable[..., Any]) -> Any: ...

    def roll(self, stepper: Stepper, is_lean: bool) -> list[Variable] | None: ...

    def note_new(self, variable: Variable) -> None: ...
    def note_use(self, variable: Variable) -> None: ...
    def note_new_array(self, variable: Variable) -> None: ...
    def note_new_node(self, variable: Variable) -> None: ...
    def note_new_grad(self, variable: Variable) -> None: ...
    def note_step(self, step: Application, result: Array) -> None: ...
    def note_retained(self, node: VariableNode, array: Array) -> None: ...
    def note_update(self, is_under_way: bool) -> None: ...  # An optimizer's, which is atomic.
    def note_backward(self, ends: Iterable[VariableNode]) -> None: ...
    def note_forgetting(self, step: Forget) -> None: ...

    def note_tape_walk(self) -> None: ...
    def note_setting(self, setting: Setting) -> None: ...
    def note_report(self, values: Mapping[str, Any], observer: Any) -> None: ...
    def note_container(self, container: Any) -> None: ...


slot = cast("op.Slot[Recorder]", op.slot)


def handed_out(array: Array) -> Array:
    """Return a function's result that is a bare array, which its caller may need real."""
    return array if slot.recorder is None else slot.recorder.hand_out(array, is_result=True)


class Immutable:
    """An object of the runtime that never changes, so that a guard on its identity covers it."""

    def __deepcopy__(self, memo: Any) -> Immutable:
        return self


class Decoration:
    """What `static_graph` leaves on a function, as its `decoration`."""

    def compile_updates(self, updates: Callable[[Any], None]) -> Callable[[Any], None]:
        """Return a compiled form of `updates(optimizer)`, for an optimizer of a decorated link."""
        raise NotImplementedError
