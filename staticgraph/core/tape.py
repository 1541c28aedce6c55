"""The record of how each Variable was made, and the walk back through it."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from staticgraph.core import debugging
from staticgraph.core.hooks import gradients_observed
from staticgraph.core.recording import slot
from staticgraph.core.row_gradients import FEWEST_ROWS, Lookups, RowGradient
from staticgraph.ir import ops
from staticgraph.ir.boxes import Box, box_slices
from staticgraph.ir.indexed import Take
from staticgraph.ir.movement import Slice
from staticgraph.ir.op import Op, lift
from staticgraph.ir.spec import Spec, Value
from staticgraph.support.arrays import (
    Array,
    Shape,
    array_module,
    going_between_gpus,
    is_array,
    is_gpu_array,
    loaded_cupy,
)
from staticgraph.support.configuration import config

if TYPE_CHECKING:
    from staticgraph.core.variable import Variable


class VariableNode:
    """A Variable's place on the tape. It outlives the Variable and, unless retained, its array."""

    __slots__ = (
        "__weakref__", "_requires_grad", "_variable", "creator_node", "data", "dtype", "name",
        "rank", "shape",
    )  # fmt: skip

    def __init__(self, variable: Variable, name: str | None) -> None:
        array = variable._data
        self._variable = weakref.ref(variable)
        self.creator_node: Creator | None = None
        self.data: Array = None
        self.rank = 0
        self.name = name
        self._requires_grad = variable._requires_grad
        self.shape: Shape = None if array is None else array.shape  # type: ignore[assignment]
        self.dtype: Any = None if array is None else array.dtype

    @classmethod
    def bare(cls, spec: Spec, requires_grad: bool) -> VariableNode:
        """Return a node whose Variable is already gone."""
        node = cls.__new__(cls)
        node._variable = _no_variable  # type: ignore[assignment]
        node.creator_node = node.data = node.name = None
        node.rank, node._requires_grad = 0, requires_grad
        node.shape, node.dtype = spec
        return node

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @property
    def creator(self) -> Any:
        """The creator as users know it: an old-style `Function` stands for its adapter."""
        return getattr(self.creator_node, "function", self.creator_node)

    @property
    def label(self) -> str:
        return f"{self.shape}, {self.dtype}" if self.shape else str(self.dtype)

    @property
    def grad(self) -> Array:
        return getattr(self._variable(), "grad", None)

    @property
    def grad_var(self) -> Variable | None:
        return getattr(self._variable(), "grad_var", None)

    def retain_data(self) -> None:
        """Keep the Variable's array here, for after the Variable is gone."""
        if (variable := self._variable()) is None:
            raise RuntimeError("the Variable is already gone, and its array with it")
        variable.retain_data()

    def get_variable_or_none(self) -> Variable | None:
        return self._variable()

    def get_variable(self) -> Variable:
        """Return the Variable, or a new one on this node if it is gone or has left it."""
        variable = self._variable()
        if variable is None or variable._node is not self:
            from staticgraph.core.variable import wrap

            variable = wrap(self.data, self.requires_grad)
            variable._node = self
        return variable

    def set_creator_node(self, creator: Creator) -> None:
        self.creator_node = creator
        self.rank = creator.rank + 1

    def unchain(self) -> None:
        if self.creator_node is not None and self.creator_node.hides_outputs:
            self.creator_node.expand()
        self.creator_node = None


def _no_variable() -> None:
    return None


class Creator:
    """One step of the tape. It holds its inputs strongly and its outputs weakly."""

    __slots__ = ()
    inputs: tuple[VariableNode, ...]
    outputs: tuple[Callable[[], VariableNode | None], ...]
    rank: int
    _local_hooks: Any = None  # Only a FunctionNode has any.
    _applied_at: Any = None
    """The user's calls that led to this step, if it was made in debug mode."""
    bundled = False
    """Whether this stands for several steps, which `expand` puts in its place."""
    opaque = False
    """Whether a bundle has to be expanded for any backward pass."""
    tapes_gradients = True
    """Whether a bundle can stay whole for double backprop."""
    hides_errors = False
    """Whether a bundle's gradients would miss an error of `np.errstate`, or a user's change."""

    @property
    def looked_up_inputs(self) -> Sequence[int]:
        """The inputs in which it looks up rows, and that are large enough for a `RowGradient`."""
        return ()

    @property
    def hides_outputs(self) -> bool:
        """Whether gradients may pass through one output on their way from another."""
        return self.bundled and len(self.outputs) > 1

    def expand(self) -> None:
        raise NotImplementedError

    def spend(self, node: VariableNode) -> None:
        """Note that a recorded call has run backward through the output `node`."""

    def cut_behind(self, node: VariableNode) -> Sequence[VariableNode]:
        """Unchain what leads to the output `node`, and return the nodes to go on from."""
        inputs = self.inputs
        self.unchain()
        return inputs

    @property
    def label(self) -> str:
        return type(self).__name__

    def input_gradients(
        self, wanted: list[int], gys: list[Value | None], taped: bool
    ) -> Sequence[Value | None]:
        """Return a gradient, or None, for each input in `wanted`.

        Gradients are Variables if `taped` (for double backprop), and otherwise arrays.
        """
        raise NotImplementedError

    def input_rows(self, wanted: list[int], gys: list[Any], tables: list[int]) -> Sequence[Any]:
        """Do as `input_gradients` does on arrays. For `tables`, it may return `RowGradient`s."""
        raise NotImplementedError

    def unchain(self) -> None:
        """Cut this step out of the tape."""
        for reference in self.outputs:
            if (output := reference()) is not None and output.creator_node is self:
                output.creator_node = None
        self.inputs = ()  # type: ignore[misc]


class Application(Creator):
    """An operation of the IR, as a step of the tape."""

    __slots__ = (
        "__weakref__", "_applied_at", "inputs", "op", "operands", "outputs", "rank", "result",
        "spent",
    )  # fmt: skip

    def __init__(
        self, op: Op, operands: list[Any], inputs: list[VariableNode], output: VariableNode
    ) -> None:
        self.op = op
        self.operands = operands  # The inputs, with Python scalars in their places.
        self.inputs = tuple(inputs)
        self.outputs = (weakref.ref(output),)
        self.result: Array = None  # Set if the gradient reads it.
        self.spent = False  # Set once a recorded call has run backward through it.
        self._applied_at = None
        rank = 0
        for node in inputs:
            if node.rank > rank:
                rank = node.rank
        self.rank = rank

    @property
    def label(self) -> str:
        return type(self.op).__name__

    @property
    def looked_up_inputs(self) -> Sequence[int]:
        return (0,) if type(self.op) is Take and self.inputs[0].shape[0] >= FEWEST_ROWS else ()

    def input_rows(self, wanted: list[int], gys: list[Any], tables: list[int]) -> Sequence[Any]:
        table, indices = self.inputs
        return [RowGradient.of_lookup(table.shape[0], lift(indices.data), gys[0])]

    def spend(self, node: VariableNode) -> None:
        self.spent = True

    def input_gradients(
        self, wanted: list[int], gys: list[Value], taped: bool
    ) -> list[Value | None]:
        op, output = self.op, self.outputs[0]()
        assert output is not None
        saves_inputs = op.saves.inputs
        positions, operands = [], []
        for position, node in enumerate(self.operands):
            if type(node) is not VariableNode:
                operands.append(node)
                continue
            positions.append(position)
            if saves_inputs:
                operands.append(node.get_variable() if taped else lift(node.data))
            else:
                operands.append(Spec(node.shape, node.dtype))
        y: Value
        if self.result is None:
            y = Spec(output.shape, output.dtype)
        elif taped:
            output.data = self.result
            y = output.get_variable()
        else:
            y = lift(self.result)
        if loaded_cupy() and (xp := array_module(gys[0])) is not np:
            # The forward pass took host tables and numbers, which CuPy's operators refuse.
            operands = [xp.asarray(x) if type(x) is np.ndarray else x for x in operands]
        elif taped and saves_inputs and is_gpu_array(getattr(gys[0], "_data", None)):
            operands = list(map(_bare_if_a_table, operands))
        gradients = []
        for index in wanted:
            gx = op.vjp(positions[index], gys[0], y, *operands)
            shape = self.inputs[index].shape
            gradients.append(gx if gx is None or gx.shape == shape else ops.sum_to(gx, shape))
        return gradients


def _bare_if_a_table(operand: Any) -> Value:
    """A host table may meet a GPU's arrays only as a bare array."""
    array = getattr(operand, "_data", None)
    return lift(array) if isinstance(array, np.ndarray) and array.shape else operand


def walking_tape() -> None:
    """Tell a recorded call that what it does depends on how its Variables were made."""
    if slot.recorder is not None:
        slot.recorder.note_tape_walk()


def unchain_behind(start: VariableNode) -> None:
    """Cut every step that leads to `start`."""
    # The latest first, so that a bundle is met at the output that has most of it behind.
    arrivals = itertools.count()
    queue = [(0, next(arrivals), start)]
    while queue:
        node = heapq.heappop(queue)[2]
        if node.creator_node is not None:
            for source in node.creator_node.cut_behind(node):
                if source.creator_node is not None:
                    heapq.heappush(queue, (-source.rank, next(arrivals), source))


def _creator_to_enter(node: VariableNode, stepwise: bool, taped: bool) -> Creator | None:
    creator = node.creator_node
    if creator is None or not creator.bundled:
        return creator
    stays_whole = not creator.opaque and (creator.tapes_gradients or not taped)
    if stepwise or config.function_hooks or config.debug or not stays_whole or creator.hides_errors:
        creator.expand()
    return node.creator_node


def _add_slice_gradient(
    step: Any, gy: Array, gradients: dict[VariableNode, Value], private: dict[VariableNode, Box]
) -> Array:
    """Add `gy` into its box of the input's gradient, or return a whole gradient to be added.

    A whole gradient for each piece of a split would take quadratic time. `private` lists the nodes
    whose gradient so far is an array that nothing else holds: a first slice's, or a sum with it.
    It gives each one's latest box, the only place where a sum of whole gradients could hold -0.
    """
    (node,) = step.inputs
    if node in private and node.shape and is_array(gy) and is_array(gradients[node]):
        whole, box = gradients[node], box_slices(step.op.box)
        total = whole[box] + gy
        whole[box_slices(private[node])] += 0
        whole[box], private[node] = total, step.op.box
        return None
    private[node] = step.op.box
    return step.input_gradients([0], [gy], False)[0]


def _passes_integers(creator: Creator, node: VariableNode, gys: list[Value]) -> bool:
    """Gradients of integers, which only a user starts, pass users' functions and linear steps."""
    is_linear = type(creator) is not Application or not creator.op.saves
    kinds = {x.dtype.kind for x in (node, *gys) if x is not None}
    return is_linear and kinds <= {"i", "u"}


def _gradients_checked(creator: Creator, wanted: list[int], gys: list[Value], taped: bool) -> Any:
    with debugging.blaming(creator):
        if config.function_hooks or creator._local_hooks:
            gxs = gradients_observed(creator, wanted, gys, taped)
        else:
            gxs = creator.input_gradients(wanted, gys, taped)
        debugging.check_gradients(creator, gys, gxs)
    return gxs


def backpropagate(
    gradients: dict[VariableNode, Value],
    taped: bool,
    finished: Callable[[VariableNode, Value], None],
    relevant: set[VariableNode] | None = None,
    stepwise: bool = False,
    lookups: Lookups | None = None,
    lent: Callable[[Sequence[Value]], None] | None = None,
) -> None:
    """Carry `gradients` back to the leaves, calling `finished` once for each node reached.

    If `relevant` is given, only those nodes receive gradients. `gradients` is used up.
    With `stepwise`, bundles are expanded. What `lookups` gathers goes no further.
    `lent` is given what the user's own steps return.
    """
    if not loaded_cupy():
        _carry_back(gradients, taped, finished, relevant, stepwise, lookups, lent, None)
        return
    with going_between_gpus() as turn_to:  # CuPy's operators work on the current GPU.
        _carry_back(gradients, taped, finished, relevant, stepwise, lookups, lent, turn_to)


def _carry_back(
    gradients: dict[VariableNode, Value],
    taped: bool,
    finished: Callable[[VariableNode, Value], None],
    relevant: set[VariableNode] | None,
    stepwise: bool,
    lookups: Lookups | None,
    lent: Callable[[Sequence[Value]], None] | None,
    turn_to: Callable[[Value], None] | None,
) -> None:
    queue: list[tuple[int, int, Creator]] = []
    queued: set[Creator] = set()
    arrivals = itertools.count()
    debug = config.debug
    hooked = config.function_hooks or debug
    recorder = slot.recorder
    in_place = not taped and recorder is None
    private: dict[VariableNode, Box] = {}
    walking_tape()
    if recorder is not None:
        recorder.note_backward(gradients)

    def enqueue(node: VariableNode) -> None:
        creator = _creator_to_enter(node, stepwise, taped)
        if creator is not None and creator not in queued:
            queued.add(creator)
            heapq.heappush(queue, (-creator.rank, next(arrivals), creator))

    for node in gradients:
        enqueue(node)
    while queue:
        creator = heapq.heappop(queue)[2]
        # An output that was unchained is a leaf now, and its gradient stops there.
        outputs = [
            node if (node := reference()) and node.creator_node is creator else None  # type: ignore[assignment]
            for reference in creator.outputs
        ]
        gys = [gradients.pop(node, None) for node in outputs]  # type: ignore[arg-type]
        if turn_to:
            turn_to(next((gy for gy in gys if gy is not None), None))
        inputs = creator.inputs
        wanted = [
            index
            for index, node in enumerate(inputs)
            if node._requires_grad
            and (
                node.dtype is None or node.dtype.kind == "f" or _passes_integers(creator, node, gys)
            )
            and (relevant is None or node in relevant)
        ]
        if wanted and (hooked or creator._local_hooks):
            gxs = (_gradients_checked if debug else gradients_observed)(creator, wanted, gys, taped)
        elif wanted and lookups and (rest := lookups.gather(creator, wanted, gys)):
            gxs = rest
        elif wanted and in_place and type(creator) is Application and type(creator.op) is Slice:
            gxs = (_add_slice_gradient(creator, gys[0], gradients, private),)
        elif wanted and recorder is not None:
            gxs = recorder.gradients_of(creator, wanted, gys, taped)
        else:
            gxs = creator.input_gradients(wanted, gys, taped) if wanted else ()
        if type(creator) is not Application and lent and not creator.bundled:
            lent(gxs)
        for output, gy in zip(outputs, gys, strict=True):
            if output is not None and gy is not None:
                finished(output, gy)
        for index, gx in zip(wanted, gxs, strict=True):
            if gx is not None:
                node = inputs[index]
                earlier = gradients.get(node)
                if turn_to:
                    turn_to(gx)
                gradients[node] = gx if earlier is None else earlier + gx
                if debug and earlier is not None:
                    debugging.check_sum(gradients[node], earlier, creator)
                enqueue(node)
    for node, gradient in gradients.items():
        if turn_to:
            turn_to(gradient)
        finished(node, gradient)


def nodes_between(
    outputs: Sequence[VariableNode], inputs: Sequence[VariableNode], stepwise: bool, taped: bool
) -> set[VariableNode]:
    """Return the inputs, and every node through which an output depends on one of them.

    Bundles are expanded where `backpropagate` would, since that makes new nodes.
    """
    for node in inputs:
        if node.creator_node is not None and node.creator_node.hides_outputs:
            node.creator_node.expand()
    creators: set[Creator] = set()
    stack = list(outputs)
    while stack:
        node = stack.pop()
        creator = _creator_to_enter(node, stepwise, taped)
        if creator is not None and creator not in creators:
            creators.add(creator)
            stack += creator.inputs
    between = set(inputs)
    for creator in sorted(creators, key=lambda creator: creator.rank):
        results = creator.outputs  # Raises for a creator that has forgotten its inputs.
        if not between.isdisjoint(creator.inputs):
            between.update(filter(None, (reference() for reference in results)))
    return between
