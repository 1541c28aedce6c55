"""One function's compiled code, found by a trace's structure and numbers, and kept within bounds.

The first trace of a structure is compiled as it is. When another differs from it only in numbers,
the two become a family, which is compiled once for all sizes, and refined if a trace does not fit.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from staticgraph import compiler
from staticgraph.capture.budget import RECURRENCE, SHORT_COMPILE, Budget, cost_of, saving_of
from staticgraph.capture.differences import difference
from staticgraph.capture.runners import Runner, Spares
from staticgraph.capture.tracing.trace import ScalarInputs, Scalars, Trace
from staticgraph.errors import Site
from staticgraph.ir.families import Family, Numbers, Unsupported, generalize
from staticgraph.ir.gradients import with_gradients_expanded
from staticgraph.ir.graph import Graph, Node
from staticgraph.support.arrays import Array, is_gpu_array, loaded_cupy
from staticgraph.support.forking import RenewedLock
from staticgraph.support.recent import Recent
from staticgraph.support.settings import debugging

MAX_SCHEDULES = 64
MAX_BYTES = 1 << 30
"""What one decorated function may keep in spare outputs."""
MAX_STRUCTURES = 256
MAX_SYMBOLS = 12
"""Settings that vary apart from the inputs' sizes. More are data, and would never settle."""
MAX_INPUT_SYMBOLS = 160
"""Sizes of inputs that vary apart, such as the lengths of a list of sequences."""
_EXAMPLES = 8
_REFINEMENTS = 8  # Of one structure, before each more has to be paid for.
_BOUND_SIZES = 64
_PROVISIONAL_SIGHTINGS = 4

KEEPS_CHANGING = "its graph keeps changing, so only those that recur are compiled"


def whereabouts(arrays: Sequence[Array]) -> tuple[tuple[int, int], ...]:
    """Return the position and the GPU of each array that is on one."""
    if not loaded_cupy():
        return ()
    return tuple([(i, x.device.id) for i, x in enumerate(arrays) if is_gpu_array(x)])


class _TooManySizes(Exception):
    pass


class Found(NamedTuple):
    """What a trace was looked up by, and what is known of its like."""

    form: Hashable
    numbers: Numbers
    scalars: tuple[Any, ...]
    structure: Structure


@dataclass
class Request:
    """A trace that is to be run, and what came of asking for its schedule."""

    trace: Trace
    scalars: Sequence[Any]
    inputs: Sequence[Array]
    labels: Callable[[], Sequence[str]] = tuple
    sites: Sequence[Site | None] = ()
    sightings: int = 0  # Of the arguments' shapes, which are counted even if a call is not traced.
    sizes_change: bool = False  # Whether the call's arguments have shapes that may not come again.
    is_provisional: bool = False  # Cut by a graph break that a proof may yet remove.
    is_first: bool = True  # Of its call.
    is_urgent: bool = False  # Whether it is compiled whatever that costs.
    is_new: bool = False
    refusal: str | None = None
    found: Found | None = None


class Code:
    """What one compile made: a schedule for one set of numbers, or for a family."""

    def __init__(self, graph: Graph, scalars: ScalarInputs, saving: float) -> None:
        self.graph, self.scalars, self.saving = graph, scalars, saving
        self.spares = Spares(len(graph.outputs))
        self.family: Family | None = None
        self.evicted = False
        self.last_use = self.output_bytes = 0
        self.text: Any = None  # Whose `str` is the schedule.

    def release(self) -> None:
        self.evicted = True
        self.spares.forget()


class Structure:
    """What is known of the traces that differ only in their numbers."""

    def __init__(self, scalars: Sequence[Any]) -> None:
        self.scalars = Scalars(scalars)
        self.sightings = self.compiles = 0
        self.unserved: Counter[Numbers] = Counter()  # Since the last compile.
        self.examples: list[Numbers] = []
        self.exact: dict[Numbers, Runner] = {}
        self.families: list[tuple[Code, compiler.Compiled, Recent[Runner]]] = []
        self.settled: set[Numbers] = set()  # They come so often that they get code of their own.
        self.failure: str | None = None  # Why it could not be compiled.

    def find(self, numbers: Numbers, scalars: Sequence[Any]) -> Runner | None:
        runner = self.exact.get(numbers)
        if runner is not None and runner.scalars.admits(scalars):
            return runner
        for code, compiled, bound in () if numbers in self.settled else self.families:
            assert code.family is not None
            if (sizes := code.family.match(numbers)) is not None and code.scalars.admits(scalars):
                with contextlib.suppress(Unsupported):
                    return bound.get(sizes, partial(_bind, code, compiled, sizes, numbers))
        return None

    def codes(self) -> list[Code]:
        return [runner.code for runner in self.exact.values()] + [x[0] for x in self.families]

    def drop(self, code: Code) -> None:
        code.release()
        self.exact = {key: runner for key, runner in self.exact.items() if runner.code is not code}
        self.families = [each for each in self.families if each[0] is not code]

    def release(self) -> None:
        for code in self.codes():
            self.drop(code)


def _bind(code: Code, compiled: compiler.Compiled, sizes: Numbers, numbers: Numbers) -> Runner:
    runner = Runner(compiled.bind(sizes), numbers, code)
    code.output_bytes = max(code.output_bytes, runner.executable.output_bytes)
    return runner


class Cache:
    def __init__(self, name: str, limit: int | None = None, is_verbose: bool = False) -> None:
        self._name, self._limit, self._is_verbose = name, limit, is_verbose
        self.structures: Recent[Structure] = Recent(MAX_STRUCTURES, Structure.release)
        self.budget = Budget()
        self.recompiles: deque[str] = deque(maxlen=32)
        self.waits = 0  # New graphs that were interpreted, as compiling them was put off.
        self.first_graph: int | None = None
        self._clock = itertools.count()
        self._lock = RenewedLock()

    def codes(self) -> list[Code]:
        return [code for structure in self.structures.values() for code in structure.codes()]

    def runner_for(self, request: Request) -> Runner | None:
        """Return the schedule for a trace, compiling it if that is likely to pay."""
        form, numbers = request.trace.split()
        key = (form, whereabouts(request.inputs))
        with self._lock.current:
            structure = self.structures.get(key, lambda: Structure(request.scalars))
            structure.sightings += 1
            request.found = Found(form, numbers, tuple(request.scalars), structure)
            runner = structure.find(numbers, request.scalars)
            if runner is not None:
                self.budget.earn(runner.code.saving)
            else:
                structure.scalars.observe(request.scalars)
                runner = self._compile_if_it_pays(structure, numbers, request)
                self.waits += runner is None and request.is_new
                self.first_graph = self.first_graph or hash((key, numbers))
            if runner is not None:
                runner.code.last_use = next(self._clock)
            return runner

    def find(self, structure: Structure, numbers: Numbers, scalars: Sequence[Any]) -> Runner | None:
        """Return a schedule that has been compiled already."""
        with self._lock.current:
            if (runner := structure.find(numbers, scalars)) is not None:
                runner.code.last_use = next(self._clock)
            return runner

    def settle(self, runner: Runner) -> None:
        """Have a family's runner give way to a schedule for its sizes alone."""
        for structure in self.structures.values():
            if runner.code in structure.codes():
                structure.settled.add(runner.numbers)

    def _compile_if_it_pays(
        self, structure: Structure, numbers: Numbers, request: Request
    ) -> Runner | None:
        if structure.failure is not None:
            request.refusal = structure.failure
            return None
        if len(structure.unserved) > MAX_STRUCTURES:
            structure.unserved.clear()
        structure.unserved[numbers] += 1
        if (
            request.is_provisional
            and not request.is_urgent
            and structure.sightings < _PROVISIONAL_SIGHTINGS
        ):
            request.is_new = True
            return None
        if request.sizes_change and structure.sightings == 1:
            # A second example will show which sizes vary, and one compile will then do for all.
            structure.examples = [numbers]
            request.is_new = self.budget.allows_waiting(request.trace.entries)
            request.refusal = None if request.is_new else KEEPS_CHANGING
            return None
        is_second = structure.sightings == 2 and numbers not in structure.examples
        is_long = cost_of(request.trace.entries) > SHORT_COMPILE
        if request.sizes_change and is_second and is_long and structure.exact:
            structure.examples.append(numbers)
            request.is_new = True
            return None
        # A structure that keeps compiling has numbers that no family holds, so each stands alone.
        is_promising = structure.compiles < _REFINEMENTS
        sightings = structure.sightings if is_promising else structure.unserved[numbers]
        sightings = max(sightings, request.sightings) if sightings > 1 else sightings
        if not request.is_urgent and not self.budget.allows(request.trace.entries, sightings):
            structure.examples = structure.examples or [numbers]
            request.refusal = KEEPS_CHANGING
            return None
        try:
            runner = self._compile(structure, numbers, request)
        except _TooManySizes:
            request.refusal = KEEPS_CHANGING
            return None
        except Exception as error:
            if debugging("verify"):
                raise
            cause = (
                str(error)
                if isinstance(error, Unsupported)
                else f"the compiler failed with {error!r}"
            )
            request.refusal = structure.failure = cause
            return None
        self.budget.spend(cost_of(request.trace.entries), request.is_first)
        structure.compiles += 1
        structure.unserved.pop(numbers)
        request.is_new = True
        self._trim(runner.code)
        return runner

    def _compile(self, structure: Structure, numbers: Numbers, request: Request) -> Runner:
        trace, varying = request.trace, structure.scalars.varying
        graph, nodes = trace.graph_and_nodes(
            request.scalars, varying, request.labels(), request.sites
        )
        scalars = ScalarInputs(graph, request.scalars, varying)
        code = Code(graph, scalars, saving_of(trace.entries))
        others = [example for example in structure.examples if example != numbers]
        stands_alone = numbers in structure.exact or numbers in structure.settled
        structure.examples = [*others[-_EXAMPLES + 1 :], numbers]
        family, has_all = (None, False) if stands_alone else _generalized(graph, others, nodes)
        if family is not None and _has_too_many_symbols(family):
            if structure.unserved[numbers] < RECURRENCE:
                raise _TooManySizes
            family = None
        self._say_why(structure, numbers, graph, request)
        with contextlib.suppress(Unsupported):
            if family is not None:
                compiled = compiler.compile_family(family, request.inputs)
                runner = _bind(code, compiled, family.match(numbers) or (), numbers)
                code.family, code.text = family, compiled
                for old, _, _ in structure.families if has_all else ():
                    structure.drop(old)
                structure.families.insert(0, (code, compiled, Recent(_BOUND_SIZES)))
                return runner
        code.text = executable = compiler.compile_graph(
            with_gradients_expanded(graph), request.inputs
        )
        if reason := getattr(executable, "reason", None):
            raise Unsupported(reason)
        if numbers in structure.exact:
            structure.drop(structure.exact[numbers].code)
        code.output_bytes = executable.output_bytes
        structure.exact[numbers] = Runner(executable, numbers, code)
        return structure.exact[numbers]

    def _say_why(
        self, structure: Structure, numbers: Numbers, graph: Graph, request: Request
    ) -> None:
        family = structure.families[0][0].family if structure.families else None
        earlier = [code.graph for code in structure.codes() or self.codes()]
        if not earlier or not request.is_first:
            return
        if numbers in structure.settled:
            cause = "one set of sizes has come in most calls"
        elif family is not None and family.match(numbers) is None:
            cause = family.mismatch(numbers)
        else:
            cause = "a number changed" if family is not None else difference(earlier, graph)
        self.recompiles.append(cause)
        if self._is_verbose or debugging("retrace"):
            print(f"{self._name} recompiles: {cause}", file=sys.stderr)

    def _trim(self, newest: Code) -> None:
        """Drop the oldest code past the limit. Spare outputs, which cost no compile, go sooner."""
        newest.last_use = next(self._clock)
        owners = {code: each for each in self.structures.values() for code in each.codes()}
        spare_bytes = 0
        for rank, code in enumerate(sorted(owners, key=lambda code: -code.last_use)):
            spare_bytes += 2 * code.output_bytes * code.spares.are_kept
            if rank >= (self._limit or MAX_SCHEDULES):
                owners[code].drop(code)
                owners[code].sightings = 0
            elif spare_bytes > MAX_BYTES:
                code.spares.are_kept = False
                code.spares.forget()


def _has_too_many_symbols(family: Family) -> bool:
    sizes = {size for node in family.graph.inputs for size in node.shape}
    settings = set(family.symbols) - sizes
    return len(settings) > MAX_SYMBOLS or len(family.symbols) > MAX_INPUT_SYMBOLS


def _generalized(
    graph: Graph, others: list[Numbers], nodes: Sequence[Node]
) -> tuple[Family | None, bool]:
    """Return a family with as many of the other examples as will do, and whether that is all."""
    fewer = [others[:i] + others[i + 1 :] for i in range(len(others))] if len(others) > 2 else []
    single = [[example] for example in reversed(others)] if len(others) > 1 else []
    for chosen in filter(None, [others, *fewer, *single]):
        with contextlib.suppress(Unsupported):
            return generalize(graph, chosen, nodes), chosen is others
    return None, False
