"""Expressions with which a replay makes anew what its call returned, stored or reported."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from staticgraph.capture.backward.segment import Segment
from staticgraph.capture.backward.tape_template import LONE_SPENT
from staticgraph.capture.guards.builder import Walk
from staticgraph.capture.guards.kinds import is_rebuildable
from staticgraph.capture.guards.purity import Impure
from staticgraph.capture.origins import Origin, is_constant, origin_of_class
from staticgraph.capture.tracing.call_recorder import CallRecording, is_record
from staticgraph.capture.tracing.tracer import Tracer, view_of
from staticgraph.core import fields
from staticgraph.core.fields import CALL, LOSS_SCALE, NAME, NODE
from staticgraph.core.variable import Variable
from staticgraph.ir.op import Op
from staticgraph.support.arrays import Array, duplicate, is_array, is_gpu_array
from staticgraph.support.tree import leaves


class Rebuilder:
    def __init__(
        self,
        walk: Walk,
        recording: CallRecording,
        outputs: Sequence[Tracer],
        segment: Segment | None,
    ) -> None:
        self.walk, self.recording, self.segment = walk, recording, segment
        self.code = walk.code
        self.built: dict[int, str] = {}  # Expressions for what the call made, by id.
        self.copied: list[Array] = []  # Constants of which each replay hands out a copy.
        self.views: set[int] = set()  # Saved views of captured arrays, which are kept as they are.
        self.made_on_gpu = False
        self.constants: list[Any] = []
        self._fetches: list[str] = []  # Lines that have to run before any effect.
        self.outputs = {id(tracer): f"o{index}" for index, tracer in enumerate(outputs)}

    def value(self, value: Any, is_private: bool = False) -> str:
        """Return an expression for something that the call left behind."""
        if is_constant(value):
            self.constants += leaves(value)
            return self._constant(value)
        if id(value) in self.walk.reached:
            return self.walk.name_of(value)
        if id(value) not in self.built:
            self.built[id(value)] = ""
            self.built[id(value)] = self.code.local(self._build(value, is_private)).code
        if not self.built[id(value)]:
            raise Impure("it makes a structure that contains itself")
        return self.built[id(value)]

    def _constant(self, value: Any) -> str:
        """An equal constant may stand for one that the call found, and is then what it leaves."""
        _, source = self.walk.constants.get(id(value), (None, None))
        if source is None or value is None or type(value) is bool:
            return self.code.constant(value).code
        self._fetches.append(f"        found{len(self._fetches)} = {source}")
        return f"found{len(self._fetches) - 1}"

    def _build(self, value: Any, is_private: bool) -> str:
        constant = self.code.constant
        if type(value) is Tracer:
            return self._tracer(value, is_private)
        if is_array(value):
            if is_private and id(value) in self.views:
                return constant(value).code
            if self._viewed_by(value):
                raise Impure("it hands out a view of an array that it did not make")
            if isinstance(value, np.ndarray) and (
                type(value) is not np.ndarray or not is_constant(value.dtype)
            ):
                raise Impure("it hands out a special kind of array")
            if isinstance(value, np.ndarray):
                shares = any(np.may_share_memory(value, x) for x in self.copied)
                if shares or not (is_private or (value.flags.writeable and value.base is None)):
                    raise Impure("it hands out a view of a constant array")
                self.copied += [] if is_private else [value]
            kept = constant(duplicate(value) if is_gpu_array(value) else value.copy("K")).code
            if is_gpu_array(value):
                self.made_on_gpu = True
                return kept if is_private else f"{constant(duplicate)}({kept})"
            return kept if is_private else f"{kept}.copy('K')"
        is_ours = isinstance(value, Variable) and origin_of_class(type(value)) is Origin.FRAMEWORK
        if is_ours and value.made_in == self.recording.serial:
            return self._variable(value)
        if type(value) is dict:
            pairs = [f"{self.value(key)}: {self.value(item)}" for key, item in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if is_rebuildable(value):
            name = self.code.local(f"{constant(type(value).__new__)}({constant(type(value))})").code
            self.code.lines.append(f"{name}.__dict__.update({self.value(vars(value))})")
            return name
        if type(value) is not list and not is_record(value):
            raise Impure(f"it hands out a new {type(value).__name__}")
        items = "".join([f"{self.value(item)}, " for item in value])
        if type(value) in (list, tuple):
            return f"[{items}]" if type(value) is list else f"({items})"
        if getattr(value, "__dict__", None):
            raise Impure("it hands out a named tuple that has attributes")
        return f"tuple.__new__({constant(type(value))}, ({items}))"

    def _viewed_by(self, array: Array) -> list[Array]:
        captured = self.walk.compared.values()
        return [x for x in captured if type(x) is type(array) and np.may_share_memory(array, x)]

    def _tracer(self, tracer: Tracer, is_private: bool) -> str:
        if tracer._base is not None:
            view = self._view(tracer._signature.op, is_gpu_array(tracer))
            return f"{view}({self.value(tracer._base, is_private)})"
        array = self.outputs.get(id(tracer)) or self.value(tracer._real, is_private)
        if is_private or not (
            tracer._acts_as in (int, float) or issubclass(tracer._acts_as, np.generic)
        ):
            return array
        return f"{array}.item()" if tracer._acts_as in (int, float) else f"{array}[()]"

    def _view(self, op: Op, is_on_gpu: bool) -> str:
        return self.code.constant(partial(view_of, op) if is_on_gpu else op.reference).code

    def _variable(self, variable: Variable) -> str:
        lines, name = (
            self.code.lines,
            self.code.local(f"new({self.code.constant(type(variable))})").code,
        )
        self.built[id(variable)] = name
        for key, value in vars(variable).items():
            if key not in (NODE, CALL):
                plain = key in (*fields.RECORDED, NAME, LOSS_SCALE, fields.REQUIRES_GRAD)
                target = f".{key}" if plain else f".__dict__[{self.code.constant(key)}]"
                lines.append(f"{name}{target} = {self.value(value)}")
        creator = variable.creator_node
        if creator is LONE_SPENT:
            lines.append(f"node = {name}.{NODE} = VariableNode({name}, {name}.{NAME})")
            lines.append("node.creator_node = LONE_SPENT; node.rank = 1")
        elif creator is not None and creator is not self.segment:
            raise Impure("it leaves a FunctionNode on the tape")
        else:
            lines.append(f"{name}.{NODE} = None")
        return name
