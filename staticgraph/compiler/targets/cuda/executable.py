"""Runs a graph on a GPU, or through the same kernels on the host."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticgraph.compiler.executable import Compiled, Executable, Rejected, require_apart
from staticgraph.compiler.schedule.binding import Binding
from staticgraph.compiler.schedule.steps import final_error
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cpu.executable import CpuTarget
from staticgraph.compiler.targets.cuda.partition import split_graph
from staticgraph.compiler.targets.cuda.program import CudaProgram
from staticgraph.ir.families import Unsupported
from staticgraph.ir.graph import Graph
from staticgraph.ir.sizes import Size, is_symbolic
from staticgraph.ir.spec import Spec
from staticgraph.support.arrays import Array, Sighting, is_gpu_array, is_same_dtype
from staticgraph_kernels.cuda.device import Device
from staticgraph_kernels.cuda.thread import ALIGNMENT

_MOST_REMEMBERED = 256
_shape_of = operator.attrgetter("shape")


class CudaTarget(Target):
    """The GPU that holds some `inputs`. If none does, one is emulated."""

    def __init__(self, graph: Graph, inputs: Sequence[Array]) -> None:
        self.on_device = list(map(is_gpu_array, inputs))
        self.on_device += [False] * (len(graph.inputs) - len(inputs))
        self.device: Device
        if any(self.on_device):
            from staticgraph_kernels.cuda.driver import driver_for

            self.device = driver_for(inputs[self.on_device.index(True)].device.id)
        else:
            from staticgraph_kernels.cuda.emulator import Emulator

            # Hyperparameters and counters, which stay on the host, are the arrays with no axes.
            self.device, self.on_device = Emulator(), [bool(node.shape) for node in graph.inputs]

    def compile(self, graph: Graph, symbols: Sequence[Size] = ()) -> Compiled:
        return CudaCode(graph, self.on_device, self.device, symbols)


def _picker(numbers: Sequence[int]) -> Callable[[Sequence[Array]], Sequence[Array]]:
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return lambda arrays: [arrays[number] for number in numbers]


class CudaExecutable(Executable):
    """A run is queued on the caller's CuPy stream. Runs share one arena, so they take turns."""

    def __init__(self, code: CudaCode, binding: Binding, host: Executable | None) -> None:
        super().__init__(code.graph, binding.symbols)
        self.code, self.binding, self.host = code, binding, host
        self.arena_bytes, self.code_bytes = (
            max(code.arena_bytes, binding.plan.total),
            code.code_bytes,
        )
        self.outputs = [Spec(binding.shape(node.shape), node.dtype) for node in code.graph.outputs]

    def allocate(self, index: int) -> Array:
        code = self.code
        if len(code.graph.inputs) + index in code.split.host_arguments:
            return super().allocate(index)
        with code.device.current():
            return code.device.xp.empty(*self.outputs[index])

    def run(self, *arrays: Array) -> None:
        self.code.run(self.binding, self.host, arrays)

    def __str__(self) -> str:
        return str(self.code)


class CudaCode(Compiled):
    def __init__(
        self, graph: Graph, on_device: Sequence[bool], device: Device, symbols: Sequence[Size]
    ) -> None:
        self.graph, self.device, self._lock = graph, device, threading.Lock()
        self._nodes = nodes = (*graph.inputs, *graph.outputs)
        self.split = split = split_graph(graph, on_device)
        sent = len(split.device.inputs) - len(split.device_inputs)
        crossing = [*split.device.inputs[len(split.device_inputs) :]]
        crossing += [nodes[number] for number in (*split.undone, *split.fetched)]
        if any(is_symbolic(node.size) for node in crossing):
            raise Unsupported("an array whose size changes goes between the host and the GPU")
        self.program = program = CudaProgram(split.device, sent, device, symbols)
        self._host = CpuTarget(1).compile(split.host, symbols) if split.host.inputs else None
        self.arena_bytes, self.code_bytes = program.arena_bytes, program.code_bytes

        self._bound = [*split.device_inputs, *split.device_outputs]
        self._pick_bound, self._pick_host = _picker(self._bound), _picker(split.host_arguments)
        self._shapes = [nodes[number].shape for number in self._bound]
        targets = {target for target, _ in graph.writes}
        self._written = [n >= len(graph.inputs) or nodes[n] in targets for n in self._bound]
        self._backups = [np.empty(*nodes[number].spec) for number in split.undone]
        self._host_results = (*program.sent, *self._backups)
        with device.current():
            self._fetched = [device.xp.empty(*nodes[number].spec) for number in split.fetched]
        for slot, array in enumerate(self._fetched, len(self._bound)):
            program.addresses[slot] = device.address(array)
        self._seen: list[Callable[[], Any]] = [lambda: None] * len(self._bound)
        self._apart: set[bytes] = set()  # Tables of addresses that are known not to overlap.
        self._is_uploaded = False
        self._open_slots = [
            i for i, shape in enumerate(self._shapes) if any(map(is_symbolic, shape))
        ]
        self._binding: Binding | None = None

    def bind(self, sizes: Sequence[int]) -> Executable:
        host = None if self._host is None else self._host.bind(sizes)
        return CudaExecutable(self, self.program.binder(sizes), host)

    def run(self, binding: Binding, host: Executable | None, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self._nodes):
            raise TypeError(f"the schedule takes {len(self._nodes)} arrays, not {len(arrays)}")
        bound = self._pick_bound(arrays)
        with self._lock:
            if binding is not self._binding:
                self._select(binding, host)
            if self._take_addresses(bound):
                self._start(arrays, bound)
            else:
                self._run_on_copies(arrays, bound)

    def _select(self, binding: Binding, host: Executable | None) -> None:
        self._binding, self._host_at_sizes, self._is_uploaded = None, host, False
        self.program.select(binding)
        for slot in self._open_slots:
            self._shapes[slot] = binding.shape(self._nodes[self._bound[slot]].shape)
            self._seen[slot] = lambda: None
        self._apart.clear()
        self._binding, self.arena_bytes = binding, self.program.arena_bytes

    def _take_addresses(self, bound: Sequence[Array]) -> bool:
        """Put the arrays' addresses in the call block. False: kernels cannot use some array."""
        device, seen, addresses = self.device, self._seen, self.program.addresses
        # An array's memory never moves, so only one that was not in the last run needs a look.
        others = map(operator.is_not, map(operator.call, seen), bound)
        for slot in list(itertools.compress(itertools.count(), others)):
            array, self._is_uploaded = bound[slot], False
            self._check(slot, array)
            if not self._is_dense(array):
                return False
            addresses[slot], seen[slot] = device.address(array), Sighting(array)
        if list(map(_shape_of, bound)) != self._shapes:
            raise Rejected("an array does not have the shape that was compiled for")
        if not self._is_uploaded and (table := addresses.tobytes()) not in self._apart:
            require_apart(bound, self._written)
            if len(self._apart) >= _MOST_REMEMBERED:
                self._apart.clear()
            self._apart.add(table)
        return True

    def _check(self, slot: int, array: Array) -> None:
        number = self._bound[slot]
        spec = Spec(self._shapes[slot], self._nodes[number].dtype)
        fits = self.device.holds(array) and array.shape == spec.shape
        if not fits or not is_same_dtype(array.dtype, spec.dtype):
            raise Rejected(f"argument {number} is not an array of {spec} on this GPU")
        if self._written[slot] and isinstance(array, np.ndarray) and not array.flags.writeable:
            raise Rejected(f"argument {number} is read-only")

    def _is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous and not self.device.address(array) % ALIGNMENT

    def _run_on_copies(self, arrays: Sequence[Array], bound: Sequence[Array]) -> None:
        for slot, array in enumerate(bound):
            self._check(slot, array)
        require_apart(bound, self._written)
        with self.device.current():
            dense = [array if self._is_dense(array) else array.copy("C") for array in bound]
            if not self._take_addresses(dense):
                raise Rejected(f"the allocator does not align arrays to {ALIGNMENT} bytes")
            self._start(arrays, dense)
            for array, copy, written in zip(bound, dense, self._written, strict=True):
                if written and copy is not array:
                    array[...] = copy

    def _start(self, arrays: Sequence[Array], bound: Sequence[Array]) -> None:
        split, program = self.split, self.program
        if self._fetched and not all(arrays[n].flags.writeable for n in split.fetched):
            raise Rejected("a host array that is overwritten is read-only")
        if self._host_at_sizes is not None:
            self._host_at_sizes.run(*self._pick_host(arrays), *self._host_results)
        try:
            program.run(bound, not self._is_uploaded or bool(program.sent))
        except Rejected as refusal:
            for number, backup in zip(split.undone, self._backups, strict=True):
                arrays[number][...] = backup
            if program.can_repeat:
                raise
            raise final_error(refusal) from None
        self._is_uploaded = True
        for number, array in zip(split.fetched, self._fetched, strict=True):
            arrays[number][...] = self.device.to_host(array)

    def __str__(self) -> str:
        host = f"\nand on the host: {self._host}" if self._host else ""
        return f"{self.program}{host}"
