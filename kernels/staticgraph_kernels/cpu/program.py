"""A list of kernel launches, linked into the tables that native code walks."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from staticgraph_kernels.body import cycles_per_vector
from staticgraph_kernels.cpu.frame import parts_for_each
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.jit import Compiled, Library, compile_kernels, text_of
from staticgraph_kernels.cpu.library import put_cycles
from staticgraph_kernels.cpu.native import Argument, Header, Moved, Repetition, Step
from staticgraph_kernels.cpu.runtime import runtime
from staticgraph_kernels.cpu.scatter import scatter_cycles
from staticgraph_kernels.cpu.small_kernels import shared_forms
from staticgraph_kernels.description import (
    Attention,
    Callback,
    Contract,
    Cumulative,
    Hash,
    Kernel,
    Map,
    Put,
    Reduce,
    Routine,
    ScatterMap,
    is_open,
    itemsize,
    results_of,
)
from staticgraph_kernels.tabulating import tabulated

ARENA = 0
"""The base that stands for the arena. Argument i is base i + 1."""


class Loop(NamedTuple):
    """Launches that run `length` times. Their arguments are the operands of the loop's own launch.

    Each is moved by a start, and by a stride after every pass. All these numbers may be open.
    """

    length: Any
    launches: Sequence[Launch]
    moves: Sequence[tuple[Any, Any]]


class Launch(NamedTuple):
    kernel: Kernel | Routine | Callback | Loop
    operands: Sequence[tuple[int, Any, int]]
    """For each a base, and two byte offsets that are added. The first may be open."""


class Parameter(NamedTuple):
    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    written: bool


def kernels_of(launches: Sequence[Launch]) -> Iterator[Any]:
    for kernel, _ in launches:
        yield from kernels_of(kernel.launches) if isinstance(kernel, Loop) else [kernel]


def _runs(launches: Sequence[Launch]) -> Any:
    """Count how many kernels run."""
    return sum(k.length * _runs(k.launches) if isinstance(k, Loop) else 1 for k, _ in launches)


def _cycles(kernel: Any, cpu: Cpu) -> Any:
    """Estimate the work of a kernel with open numbers, by integer arithmetic on them."""
    if isinstance(kernel, Contract):
        grid = kernel.shape + kernel.depth
        packed = math.prod([n for n, step in zip(grid, kernel.b.strides, strict=True) if step != 0])
        return (math.prod(grid) + 8 * packed) // cpu.lanes(itemsize(kernel.a.dtype))
    if isinstance(kernel, Map | Reduce):
        return math.prod(kernel.shape) * math.ceil(cycles_per_vector(kernel.body)) // cpu.lanes(4)
    if isinstance(kernel, Attention):
        return kernel.multiplications // cpu.lanes(itemsize(kernel.dtype))
    if isinstance(kernel, Routine):
        return kernel.cycles
    if isinstance(kernel, Callback):
        return 0
    if isinstance(kernel, ScatterMap):
        return scatter_cycles(kernel, cpu)
    if isinstance(kernel, Put):
        return put_cycles(kernel, cpu)
    if isinstance(kernel, Cumulative | Hash):
        return math.prod(results_of(kernel))
    return (kernel.rows + 3 * kernel.updates) * kernel.width // cpu.lanes(4)


class Generator:
    """Makes vector code of descriptions. A subclass may make other code."""

    fixes_sizes = True
    """Whether the sizes that are not open are part of the code."""

    def tabulated(self, kernel: Any) -> tuple[Any, list[Any]]:
        """Return what is to be compiled, and the numbers that it reads from its table."""
        return tabulated(kernel)

    def forms(self, launches: Sequence[Launch], cpu: Cpu) -> dict[Any, tuple[Any, list[Any]]]:
        """Return the same for each kernel of a program. Its smallest may share their code."""
        forms = {kernel: self.tabulated(kernel) for kernel in dict.fromkeys(kernels_of(launches))}
        if not self.fixes_sizes:
            return forms
        looped = set(kernels_of([launch for launch in launches if isinstance(launch.kernel, Loop)]))
        runs = Counter(k for k, _ in launches if isinstance(k, Map | Reduce | Contract))
        fixed = [kernel for kernel in runs if not forms[kernel][1] and kernel not in looped]
        return forms | shared_forms({k: runs[k] * _cycles(k, cpu) for k in fixed})

    def text(self, form: Any, cpu: Cpu) -> str:
        if isinstance(form, Routine):
            return f"; {form.source.name}"
        source = text_of(form, cpu)
        return "\n".join([source.text, *source.subroutines.values()])

    def compile(self, forms: Sequence[Any], cpu: Cpu) -> dict[Any, Compiled]:
        code = compile_kernels([form for form in forms if not isinstance(form, Routine)], cpu)
        if routines := [form for form in forms if isinstance(form, Routine)]:
            from staticgraph_kernels.numba.routines import compile_routine

            code |= {form: compile_routine(form, cpu) for form in routines}
        return code


class CpuProgram:
    """Machine code, and a table that lacks only the values of `unknowns`.

    Scratch memory follows the `buffer_bytes` that the launches address in the arena.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        parameters: Sequence[Parameter],
        buffer_bytes: Hashable,
        cpu: Cpu,
        margin: int = 0,
        generator: Generator | None = None,
    ) -> None:
        self.runtime = runtime()
        generator = generator or Generator()
        forms = generator.forms(launches, cpu)
        kernels = generator.compile([*dict.fromkeys(form for form, _ in forms.values())], cpu)
        self._library = Library({code.symbol: code for code in kernels.values()}.values())
        addresses = {code: self._library.address(code.symbol) for code in kernels.values()}
        self.code_bytes = self._library.code_bytes
        scratch = max((code.parts * code.scratch_bytes for code in addresses), default=0)
        most_parts = max((code.parts for code in addresses), default=1)

        steps = Header.WORDS
        arguments = steps + len(launches) * Step.WORDS
        words = [0] * (arguments + len(parameters) * Argument.WORDS)
        unknowns: dict[Hashable, int] = {}
        opened: list[tuple[int, int]] = []  # Words to which an unknown is added.
        pointers: list[int] = []  # Words to which the table's address is added.
        time_words = itertools.count(len(launches) + 1)  # No closure may hold `self`.
        cuts: list[tuple[int, ...]] = []

        def unknown(number: Any) -> int:
            return unknowns.setdefault(number, len(unknowns))

        def put(place: int, number: Any, extra: int = 0) -> None:
            if is_open(number):
                opened.append((place, unknown(number)))
            words[place] = extra if is_open(number) else number + extra

        def append(number: Any, extra: int = 0) -> None:
            words.append(0)
            put(len(words) - 1, number, extra)

        def point(place: int, at: int) -> None:
            words[place] = 8 * at
            pointers.append(place)

        def reserve(count: int) -> int:
            words.extend([0] * count)
            return len(words) - count

        def link_loop(row: int, loop: Loop, operands: Sequence[tuple[int, Any, int]]) -> None:
            point(row + Step.REFERENCES, head := reserve(Repetition.WORDS))
            for (base, start, offset), (move, stride) in zip(operands, loop.moves, strict=True):
                at = reserve(Moved.WORDS)
                words[at + Moved.BASE] = base
                put(at + Moved.OFFSET, start, offset)
                put(at + Moved.START, move)
                put(at + Moved.STRIDE, stride)
            put(head + Repetition.LENGTH, loop.length)
            words[head + Repetition.ARGUMENTS] = len(operands)
            words[head + Repetition.STEP_COUNT] = len(loop.launches)
            point(head + Repetition.STEPS, first := reserve(len(loop.launches) * Step.WORDS))
            link(first, loop.launches, True)

        def link(first: int, launches: Sequence[Launch], is_repeated: bool = False) -> None:
            for number, (kernel, operands) in enumerate(launches):
                row = first + number * Step.WORDS
                if is_repeated:
                    words[row + Step.TOTAL] = next(time_words)
                if isinstance(kernel, Loop):
                    link_loop(row, kernel, operands)
                    continue
                form, numbers = forms[kernel]
                code = kernels[form]
                words[row + Step.FUNCTION], words[row + Step.PARTS] = addresses[code], code.parts
                for number in (*reversed(numbers), code.parts):
                    append(number)
                if numbers:
                    work = unknown(_cycles(kernel, cpu)), unknown(math.prod(results_of(kernel)))
                    cuts.append((row + Step.PARTS, len(words) - 1, code.parts, *work))
                point(row + Step.REFERENCES, len(words))
                for base, start, offset in (*operands, (ARENA, buffer_bytes, 0)):
                    words.append(base)
                    append(start, offset)

        link(steps, launches)
        self.time_words = next(time_words)
        """What `walk` needs for times: the clock at each boundary, then a total for each launch
        that is in a loop, in the order in which they first start."""
        put(Header.KERNEL_RUNS, _runs(launches))
        for number, (shape, dtype, written) in enumerate(parameters):
            row = arguments + number * Argument.WORDS
            words[row : row + Argument.SHAPE] = ord(dtype.char), dtype.itemsize, len(shape)
            words[row + Argument.WRITTEN] = written
            put(row + Argument.BYTES, math.prod(shape) * dtype.itemsize)
            point(row + Argument.SHAPE, len(words))
            for size in shape:
                append(size)
        words[Header.ARGUMENTS], words[Header.STEP_COUNT] = len(parameters), len(launches)
        words[Header.MOST_PARTS], words[Header.SHARED] = most_parts, self.runtime.shared.ctypes.data
        point(Header.DESCRIPTIONS, arguments)
        point(Header.STEPS, steps)
        put(Header.ARENA_BYTES, buffer_bytes, scratch + margin)

        self.unknowns = list(unknowns)
        self._words, self._pointers = np.array(words, np.int64), np.array(pointers)
        self._opened = np.array(opened, np.int64).reshape(-1, 2).T.copy()
        self._cuts = np.array(cuts, np.int64).reshape(-1, 5).T.copy()
        self.runtime.grow_team(most_parts)

    def table(self, values: Sequence[int]) -> Table:
        """Return the table for these values of the unknowns. The caller has proved them safe."""
        words, given = self._words.copy(), np.array(values, np.int64)
        words[self._pointers] += words.ctypes.data
        words[self._opened[0]] += given[self._opened[1]]
        in_step, in_references, most, cycles, results = self._cuts
        parts = parts_for_each(given[cycles], most) * (given[results] != 0)
        words[in_step] = words[in_references] = parts
        table = Table(self, words)
        if table.arena_bytes > self.runtime.needs.get(self, -1):
            self.runtime.needs[self] = table.arena_bytes
            self.runtime.release_oversized_arenas()
        return table


class Table:
    """All that native code needs to run a program at one set of sizes."""

    def __init__(self, program: CpuProgram, words: np.ndarray) -> None:
        self.program, self._words = program, words
        self.kept: Any = None
        """Objects whose addresses are among its words."""
        self.arena_bytes = int(words[Header.ARENA_BYTES])

    def builtin(self, otherwise: Callable[..., None]) -> Callable[..., None]:
        """Return a function of the arrays that runs every launch in one native call.

        It hands the call to `otherwise`, having written nothing, if an array is not exactly as
        compiled for, if no arena is free, or if an index check stops it.
        """
        return self.program.runtime.builtin(self._words, otherwise, self)

    def walk(
        self, bases: Sequence[np.ndarray], first: int, end: int, times: np.ndarray | None = None
    ) -> bool:
        """Run some launches on arrays that the caller has checked. False: an index is bad."""
        table = np.array([base.ctypes.data for base in bases], np.uint64)
        stamps = None if times is None else times.ctypes.data
        return not self.program.runtime.walk(
            self._words.ctypes.data, table.ctypes.data, first, end, stamps, False
        )
