"""The trace: a recorded graph as plain tuples, which are quick to append, hash and compare.

An entry is `(signature, *operands)`. An operand is the index of an earlier entry, or `~n` for the
n-th Python scalar. Graph nodes are built only when a trace has to be compiled.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from staticgraph.errors import Site
from staticgraph.ir.composite import Composite, expansion
from staticgraph.ir.families import Numbers, split_op
from staticgraph.ir.graph import Graph, Node, ancestry, trace
from staticgraph.ir.loops import Loop, bound, copied, pruned
from staticgraph.ir.op import Kind, Op
from staticgraph.ir.scan import Scan
from staticgraph.ir.sources import Constant, Input
from staticgraph.ir.spec import SCALAR_TYPES, Spec
from staticgraph.ir.stacking import can_stack, compute_outside
from staticgraph.support.arrays import Array, Shape

Entry = tuple[Any, ...]
_CALL = 4000  # The elements that NumPy works through in the time of one call.
MAX_SIGNATURES = 1 << 15
# One of each kind and size: a twin such as `longlong` would come back as `int64`.
_TRACED = frozenset(np.dtype(np.dtype(char).str).char for char in "?bBhHiIlLqQefd")


@functools.lru_cache(maxsize=4096)
def type_token(shape: Shape, dtype: np.dtype[Any]) -> str:
    return f"{dtype.str}{shape}"


def is_traced_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.char in _TRACED and dtype.isnative and dtype.metadata is None


def dtype_words(dtype: np.dtype[Any]) -> str:
    """A twin prints as the dtype that has kernels. On Windows, "i" is one."""
    if dtype.kind in "iu" and dtype.char not in _TRACED:
        return f'the dtype "{dtype.char}" in place of np.{dtype.name}'
    return f"the dtype {dtype}"


class Form:
    """An operation without its sizes, on given dtypes and ranks. There is one of each."""

    __slots__ = ("__weakref__", "gradients", "has_checks")

    def __init__(self) -> None:
        self.has_checks: bool | None = None
        self.gradients: dict[int, Any] = {}  # Their forms, by operand.


_forms: WeakValueDictionary[Any, Form] = WeakValueDictionary()


class Signature:
    """An operation on operands of given types. `signatures` keeps one of each."""

    __slots__ = (
        "checks", "dtype", "form", "is_effect", "is_traced", "is_view", "numbers", "op",
        "scalar_dtype", "shape", "size", "type", "work",
    )  # fmt: skip

    def __init__(self, op: Op, operands: Sequence[Any]) -> None:
        self.op, kind = op, op.kind
        self.shape, self.dtype = op.infer(*operands)
        self.type = type_token(self.shape, self.dtype)
        self.is_traced = is_traced_dtype(self.dtype)
        self.is_view = kind is Kind.VIEW
        self.size = math.prod(self.shape)
        self.work = self.size if operands and not self.is_view else 0  # In elements.
        if isinstance(op, Scan):  # Each operation of each step counts as a call of NumPy does.
            self.work = op.length * sum([x.size + _CALL for x in op.graph(operands).nodes])
        if kind is Kind.PUT:
            self.work = math.prod(operands[1].shape)
        sizeless, self.numbers = split_op(op)
        parts = [type(op), *op.settings()] if sizeless is op else [sizeless]
        self.scalar_dtype = self.dtype
        for x in operands:
            if type(x) in SCALAR_TYPES:
                parts.append(x.__class__)
                self.scalar_dtype = op.scalar_dtype(operands)
            else:
                parts += x.dtype, len(x.shape)
        key = tuple(parts)
        self.form = form = _forms.get(key) or _forms.setdefault(key, Form())
        self.checks: Graph | None = None
        if form.has_checks is not False:
            specs = [
                Spec((), self.scalar_dtype) if type(x) in SCALAR_TYPES else Spec(x.shape, x.dtype)
                for x in operands
            ]
            self.checks = _checks(op, specs)
            if self.checks is not None or all([spec.size for spec in specs]):
                form.has_checks = self.checks is not None
        self.is_effect = self.checks is not None or kind in (Kind.OPAQUE, Kind.COLLECTIVE)

    def retyped(self, op: Op, form: Form) -> Signature:
        """Return one for an operation without numbers or effects, whose result has this type."""
        new = Signature.__new__(Signature)
        new.shape, new.dtype, new.type, new.work = self.shape, self.dtype, self.type, self.size
        new.op, new.form, new.numbers, new.checks, new.size = op, form, (), None, self.size
        new.is_traced, new.is_view, new.is_effect = True, False, False
        new.scalar_dtype = self.dtype
        return new


def _checks(op: Op, specs: Sequence[Spec]) -> Graph | None:
    """Return the part of an operation that can raise, as a graph on its operands."""
    if op.kind is Kind.CHECK or (op.kind in (Kind.OPAQUE, Kind.ROUTINE) and op.may_fail):
        inputs = tuple([Node(Input(spec)) for spec in specs])
        return Graph(inputs, (), effects=(Node(op, inputs),))
    if isinstance(op, Scan):
        return _checks_of_steps(op, specs) if op.body.effects else None
    if not isinstance(op, Composite):
        return None
    whole = (
        expansion(op, *specs)
        if type(op).checked is Composite.checked
        else trace(op.checked, *specs)
    )
    raising = [node for node in whole.nodes if _checks(node.op, [x.spec for x in node.inputs])]
    return Graph(whole.inputs, (), effects=tuple(raising)) if raising else None


def _checks_of_steps(scan: Scan, specs: Sequence[Spec]) -> Graph | None:
    inputs = tuple([Node(Input(spec)) for spec in specs])
    loop = Loop.of(scan, inputs)
    effects, loop.effects = loop.effects, []
    for node in effects:
        if (part := _checks(node.op, [x.spec for x in node.inputs])) is not None:
            copies = copied(part.nodes, dict(zip(part.inputs, node.inputs, strict=True)))
            loop.effects += [copies[check] for check in part.effects]
    if not loop.effects:
        return None
    loop = pruned(loop, ())[0]
    varying, outside = loop.depending_on(loop.sliced), loop.sliced | loop.whole
    if loop.carried or not all([can_stack(x, varying) for x in varying if x.inputs]):
        return Graph(inputs, (), effects=(*bound(loop)[1],))
    compute_outside(loop.effects, outside, varying, loop.length)
    return Graph(inputs, (), effects=tuple([outside[node] for node in loop.effects]))


signatures: dict[tuple[Any, ...], Signature] = {}
"""By an operation's class, its settings and its operands' types."""


def new_signature(key: tuple[Any, ...], op: Op, operands: Sequence[Any]) -> Signature:
    if len(signatures) >= MAX_SIGNATURES:
        signatures.clear()
    signature = Signature(op, operands)
    # A dtype that is not traced may share its key with an equal one that is.
    return signatures.setdefault(key, signature) if signature.is_traced else signature


def signature_of(op: Op, operands: Sequence[Any]) -> Signature:
    """Return the one that `record` would find."""
    types = [x.__class__ if type(x) in SCALAR_TYPES else type_token(*x) for x in operands]
    key = (type(op), *op.settings(), *types)
    return signatures.get(key) or new_signature(key, op, operands)


def input_entry(shape: Shape, dtype: np.dtype[Any], token: str) -> Entry:
    key = (token,)
    return (signatures.get(key) or new_signature(key, Input(Spec(shape, dtype)), ()),)


class Trace(NamedTuple):
    """All that decides a schedule, but for the values of its scalars."""

    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]
    writes: tuple[tuple[int, int], ...]

    def split(self) -> tuple[Hashable, Numbers]:
        """Return the trace's structure, and the numbers that it lacks."""
        entries = self.entries
        forms = tuple([entry[0].form for entry in entries])
        numbers = tuple(itertools.chain.from_iterable([entry[0].numbers for entry in entries]))
        return (forms, tuple([entry[1:] for entry in entries]), self.outputs, self.writes), numbers

    def graph(self, *arguments: Any) -> Graph:
        return self.graph_and_nodes(*arguments)[0]

    def graph_and_nodes(
        self,
        scalars: Sequence[Any],
        varying: Sequence[int] = (),
        labels: Sequence[str] = (),
        sites: Sequence[Site | None] = (),
    ) -> tuple[Graph, list[Node]]:
        """Build the graph, and a node for each entry. The `varying` scalars are its last inputs."""
        nodes: list[Node] = []
        inputs: list[Node] = []
        numbers: dict[int, Any] = dict.fromkeys(varying)
        for index, (signature, *operands) in enumerate(self.entries):
            op, sources = signature.op, []
            for operand in operands:
                if operand >= 0:
                    sources.append(nodes[operand])
                elif ~operand in numbers:
                    numbers[~operand] = Node(Input(Spec((), signature.scalar_dtype), "scalar"))
                    sources.append(numbers[~operand])
                else:
                    sources.append(Node(Constant.of(scalars[~operand], signature.scalar_dtype)))
            if type(op) is Input and labels:
                op = Input(op.spec, labels[len(inputs)])
            spec = Spec(signature.shape, signature.dtype)
            nodes.append(Node(op, sources, sites[index] if sites else None, spec))
            if type(op) is Input:
                inputs.append(nodes[-1])
        effects = [
            node for node, entry in zip(nodes, self.entries, strict=True) if entry[0].is_effect
        ]
        graph = Graph(
            (*inputs, *numbers.values()),
            tuple([nodes[index] for index in self.outputs]),
            tuple([(nodes[target], nodes[value]) for target, value in self.writes]),
            tuple(effects),
        )
        return graph, nodes


class Scalars:
    """The Python scalars of one structure. One that is seen to change is an input from then on."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.first = list(values)
        self.bits = _bits(self.first)
        self.varying: tuple[int, ...] = ()

    def observe(self, values: Sequence[Any]) -> tuple[int, ...]:
        """Return the positions that have to be inputs."""
        varying, fixed = self.varying, list(values)
        for position in varying:
            fixed[position] = self.first[position]
        if _bits(fixed) != self.bits:
            pairs = enumerate(zip(fixed, self.first, strict=True))
            changed = [position for position, (a, b) in pairs if _bits(a) != _bits(b)]
            varying = self.varying = tuple(sorted([*varying, *changed]))
        return varying


def _bits(value: Any) -> bytes:
    """Tell apart what `==` does not, such as the two zeros, and let NaN equal itself."""
    return marshal.dumps(value, 2)


def scalar_array(value: Any, dtype: np.dtype[Any]) -> Array:
    is_ordinary = type(value) is float and abs(value) < 6e4  # No dtype overflows on it.
    return np.array(value if is_ordinary else Constant.of(value, dtype).value, dtype)


class ScalarInputs:
    """Which of a trace's scalars are a graph's last inputs, and what the others have to be."""

    def __init__(self, graph: Graph, values: Sequence[Any], varying: tuple[int, ...]) -> None:
        nodes = graph.inputs[len(graph.inputs) - len(varying) :]
        self.varying = [(position, x.dtype) for position, x in zip(varying, nodes, strict=True)]
        self._bits = self._fixed_bits(values)

    def _fixed_bits(self, values: Sequence[Any]) -> bytes:
        fixed = list(values)
        for position, _ in self.varying:
            fixed[position] = None
        return _bits(fixed)

    def admits(self, values: Sequence[Any]) -> bool:
        return self._fixed_bits(values) == self._bits

    def arrays(self, values: Sequence[Any]) -> list[Array]:
        return [scalar_array(values[position], dtype) for position, dtype in self.varying]


def needed_by(entries: Sequence[Entry], wanted: Iterable[int], known: Any) -> list[int]:
    """Return the entries that `wanted` depends on, in order, without going past `known` ones."""
    stack, found = list(wanted), set()
    while stack:
        index = stack.pop()
        if index >= 0 and index not in found and index not in known:
            found.add(index)
            stack += entries[index][1:]
    return sorted(found)


def used_inputs(graph: Graph) -> list[bool]:
    used = set(ancestry(graph.roots))
    return [node in used for node in graph.inputs]
