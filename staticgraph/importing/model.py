"""The chain that an imported graph becomes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from staticgraph.core.link import Chain
from staticgraph.core.parameter import Parameter
from staticgraph.importing.graph import Port
from staticgraph.importing.program import Program
from staticgraph.importing.weights import Weight
from staticgraph.ir import Array


class WeightGroup(Chain):
    """The weights whose names start alike. It computes nothing. `group[3]` is its member "3"."""

    def __getitem__(self, name: Any) -> Any:
        return getattr(self, str(name))

    def __getattr__(self, name: str) -> Any:
        # With this method, one guard on the names stands for a `hasattr` of every other group's.
        return object.__getattribute__(self, name)


class ImportedModel(WeightGroup):
    """A chain that runs an ONNX graph. `staticgraph.onnx.load` and `from_torch` make one.

    Call it with the graph's inputs, in order or by name. It returns a Variable, or a tuple of them.
    """

    def __init__(self, program: Program, weights: list[Weight], tensors: dict[str, Array]) -> None:
        super().__init__()
        self._program = program
        self._paths = tuple([weight.path for weight in weights])
        for name, (*groups, last), is_trained in weights:
            holder: Chain = self
            for part in groups:
                if part not in vars(holder):
                    holder.add_link(part, WeightGroup())
                holder = holder[part]
            if is_trained:
                with holder.init_scope():
                    setattr(holder, last, Parameter(tensors[name]))
            else:
                holder.add_persistent(last, tensors[name])

    @property
    def input_ports(self) -> tuple[Port, ...]:
        """The `name`, `dtype` and `shape` of each input. A size that varies is no integer."""
        return self._program.ports

    @property
    def output_ports(self) -> tuple[Port, ...]:
        """The same for each output."""
        return self._program.graph.output_ports

    @property
    def value_names(self) -> list[str]:
        """The values that are computed from the inputs, in order. `load` takes any as `outputs`."""
        return self._program.value_names()

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        yield "inputs", list(self.input_ports)
        yield "outputs", list(self.output_ports)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        found: dict[tuple[str, ...], Any] = {(): self}
        for path in self._paths:
            for depth in range(len(path)):
                if path[: depth + 1] not in found:
                    found[path[: depth + 1]] = getattr(found[path[:depth]], path[depth])
        return self._program.run(args, kwargs, found)


def is_reserved(name: str) -> bool:
    return any(name in vars(base) for base in ImportedModel.__mro__)
