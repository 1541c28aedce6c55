"""Runs a model at chosen sizes, and keeps one symbolic graph that agrees with every run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from staticgraph.capture.export import Call
from staticgraph.errors import PACKAGE_FOLDER, ExportError, Site, refusal
from staticgraph.export.dynamic.candidate import Candidate, Run, Sizes
from staticgraph.export.dynamic.comparing import Comparison, with_computed_arrays
from staticgraph.export.dynamic.formulas import Unexplained
from staticgraph.export.freezing import Example
from staticgraph.export.frozen import Frozen
from staticgraph.ir.families import Unsupported

Pattern = Sequence[int | str]
"""An argument's shape, with a name for each dynamic axis."""

_FIX = "give that axis a fixed size in input_shapes, or keep to one way with size_ranges."


def depends_on_size(cause: str, site: Site | None, fix: str = _FIX) -> ExportError:
    return refusal("this line cannot be exported with dynamic axes.", cause, fix, site)


class Verifier:
    def __init__(
        self,
        example: Example,
        model: Frozen,
        patterns: Sequence[Pattern],
        sizes: dict[str, int],
        identify: Callable[[Call], Hashable],
    ) -> None:
        self._example, self._patterns, self.names = example, patterns, list(sizes)
        self._places = [
            next((number, list(p).index(name)) for number, p in enumerate(patterns) if name in p)
            for name in sizes
        ]
        self._comparison = Comparison(model, identify)
        self._structures: dict[Any, int] = {}
        self.runs: dict[Sizes, Run] = {}
        self.failures: dict[Sizes, tuple[str, Site | None]] = {}
        """Where the model raises: what it says, and the user's line."""
        self.start = tuple(sizes.values())
        self._note(self.start, with_computed_arrays(model))
        self.candidate: Candidate
        self._unfit: dict[Run, Exception] = {}

    def _record(self, sizes: Sizes) -> Frozen:
        named: dict[Any, Any] = dict(zip(self.names, sizes, strict=True))
        shapes = [tuple([named.get(size, size) for size in p]) for p in self._patterns]
        return with_computed_arrays(self._example.record(shapes))

    def _note(self, sizes: Sizes, model: Frozen) -> None:
        structure = self._comparison.structure(model)
        number = self._structures.setdefault(structure, len(self._structures))
        self.runs[sizes] = Run(sizes, model, number, self._record)

    def runs_at(self, sizes: Sizes) -> bool:
        if sizes not in self.runs and sizes not in self.failures:
            try:
                model = self._record(sizes)
            except ExportError as error:
                error.add_note(f"The model does this with {self.text(sizes)}.")
                raise
            except Exception as error:  # Whatever the user's code raises, it has no result here.
                self.failures[sizes] = f"{type(error).__name__}: {error}", _site_of(error)
            else:
                self._note(sizes, model)
        return sizes in self.runs

    def text(self, sizes: Sizes) -> str:
        return ", ".join(f"{name}={size}" for name, size in zip(self.names, sizes, strict=True))

    def holds_at(self, sizes: Sizes) -> bool:
        """Tell whether the graph is the model's at these sizes. Raise if it would be wrong."""
        return self.runs_at(sizes) and self._settle(self.runs[sizes])

    def begin(self) -> None:
        """Make the graph from the runs so far, with the structure that explains most of them."""
        groups = [self._group(number) for number in range(len(self._structures))]
        candidates, failure = [], None
        for group in sorted(groups, key=len, reverse=True)[:3]:
            try:
                candidates.append(self._candidate_of(group))
            except (Unexplained, Unsupported) as error:
                failure = failure or error
            if candidates and self._score(candidates[-1]) == len(self.runs):
                break
        if not candidates:
            start = self.runs[self.start]
            odd = next(
                (run for run in self.runs.values() if run.structure != start.structure), None
            )
            if odd is None or isinstance(failure, Unexplained):
                raise self._refusal(failure)
            raise self._difference(start.model, odd, self.text(self.start))
        self.candidate = max(candidates, key=self._score)
        self.finish()

    def finish(self) -> None:
        """Hold the graph to every run, until none changes it."""
        before = None
        while self.candidate is not before:
            before = self.candidate
            for run in self.runs.values():
                self._settle(run)
        if self.start in self.failures:
            raise self.failure(self.start, "the example is unlike the other sizes.")
        if not self.candidate.explains(start := self.runs[self.start]):
            raise self._refusal(self._unfit.get(start))

    def _group(self, structure: int) -> list[Run]:
        return [run for run in self.runs.values() if run.structure == structure]

    def _candidate_of(self, group: list[Run]) -> Candidate:
        typical = [run for run in group if run.is_typical]
        is_varied = all(len({run.sizes[i] for run in typical}) > 2 for i in range(len(self.names)))
        return Candidate(typical if is_varied else group, self._places, self._comparison)

    def _score(self, candidate: Candidate) -> int:
        return sum(map(candidate.explains, self.runs.values()))

    def _settle(self, run: Run) -> bool:
        if not self.candidate.explains(run) and run not in self._unfit:
            try:
                self.candidate = self._refined(run)
            except (Unexplained, Unsupported) as error:
                self._unfit[run] = error
        if self.candidate.explains(run):
            return True
        if not self.candidate.accepts(run.sizes):
            return False
        if 1 in run.sizes and self.candidate.giving_same_elements(run):
            # As after `F.squeeze`. The file is then to refuse these sizes, as if the model did.
            self.failures[run.sizes] = (
                "a result has another shape.",
                run.model.graph.outputs[0].site,
            )
            return False
        if isinstance(self._unfit.get(run), Unexplained):
            raise self._refusal(self._unfit[run])
        try:
            ours = self.candidate.at(run.sizes)
        except Exception:  # Any other run shows where this one parts from the graph.
            ours = self.candidate.runs[0].model
        raise self._difference(ours, run, self.text(self.candidate.runs[0].sizes))

    def _refined(self, run: Run) -> Candidate:
        """Return a graph that explains this run as well as all that were explained."""
        wanted = [run, *filter(self.candidate.explains, self.runs.values())]
        # A run of another structure may have a step that did nothing in the others.
        group = self._group(run.structure)
        runs = [
            x
            for x in group
            if x is run or x in self.candidate.runs or (x.is_typical and x in wanted)
        ]
        while True:
            candidate = Candidate(runs, self._places, self._comparison)
            missed = next(itertools.filterfalse(candidate.explains, wanted), None)
            if missed is None:
                return candidate
            if missed in runs or missed.structure != run.structure:
                raise Unsupported(f"no one graph holds for {self.text(missed.sizes)} too")
            runs.append(missed)

    def _difference(self, model: Frozen, run: Run, usual: str) -> ExportError:
        site, is_array = self._comparison.first_difference(model, run.model)
        if is_array:
            cause = "it uses a NumPy array that the model makes anew for each size."
            fix = "make it with np.full or np.arange, or slice a persistent array."
            return depends_on_size(cause, site, fix)
        cause = f"it takes other steps with {self.text(run.sizes)} than with {usual}."
        return depends_on_size(cause, site)

    def _refusal(self, error: Exception | None) -> ExportError:
        if not isinstance(error, Unexplained):
            cause = f"{error or 'it computes with an empty array in the example'}."
            return refusal("the model cannot be exported with dynamic axes.", cause, _FIX)
        values = ", ".join(map(str, list(dict.fromkeys(error.values))[:6]))
        cause = f"a {error.name} follows the sizes by no simple rule: it was {values}."
        return depends_on_size(cause, error.site)

    def unsettled(self) -> ExportError:
        return self._refusal(Unsupported("a size follows the others by no simple rule"))

    def failure(self, sizes: Sizes, cause: str) -> ExportError:
        message, site = self.failures[sizes]
        return refusal(
            "the model cannot be exported with dynamic axes.",
            f"{cause} With {self.text(sizes)}:\n{message}",
            "take sizes from x.shape or use -1, give one name to sizes that must be equal, "
            "or fix or narrow that axis with input_shapes or size_ranges.",
            site,
        )


def _site_of(error: BaseException) -> Site | None:
    sites = [site for site in _sites(error) if not site.file.startswith(PACKAGE_FOLDER)]
    return sites[-1] if sites else None


def _sites(error: BaseException) -> Iterator[Site]:
    step = error.__traceback__
    while step is not None:
        yield Site(step.tb_frame.f_code.co_filename, step.tb_lineno)
        step = step.tb_next
