"""Validation."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from staticgraph.core.debugging import warn
from staticgraph.core.reporter import Reporter, report, report_scope
from staticgraph.core.summary import DictSummary
from staticgraph.data.convert import call_converter, call_with, concat_examples
from staticgraph.data.iterators.cursor import CursorIterator
from staticgraph.data.iterators.iterable import collated, is_plain_iterable
from staticgraph.data.iterators.serial import next_counted
from staticgraph.devices.device import get_device
from staticgraph.support.configuration import no_backprop_mode, using_config
from staticgraph.training.extensions.base import PRIORITY_WRITER, Extension
from staticgraph.training.steps import by_name, compiled, finalize_all, observe_links


class Evaluator(Extension):
    """Runs `target` or `eval_func` over one pass in test mode, and reports the mean of its reports.

    Each batch counts by its number of examples, unless it reports `(value, weight)`. `iterator`
    may be any iterable of batches. `static` is as in `StandardUpdater`.
    """

    trigger = 1, "epoch"
    default_name = "validation"  # type: ignore[assignment]
    priority = PRIORITY_WRITER
    weights: dict[str, float]
    """The total weight behind each mean of the last pass."""

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Callable[..., Any] = concat_examples,
        device: Any = None,
        eval_hook: Callable[[Any], Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
        static: bool | None = False,
    ) -> None:
        self._iterators, self._targets = by_name(iterator), by_name(target)
        self.converter, self.eval_hook, self.eval_func = converter, eval_hook, eval_func
        self.device = None if device is None else get_device(device)
        self._progress_bar = progress_bar
        self._call = compiled(_call, static, *self._targets.values())

    def get_iterator(self, name: str) -> Any:
        return self._iterators[name]

    def get_all_iterators(self) -> dict[str, Any]:
        return dict(self._iterators)

    def get_target(self, name: str) -> Any:
        return self._targets[name]

    def get_all_targets(self) -> dict[str, Any]:
        return dict(getattr(self, "_targets", {}))  # A subclass may have its own __init__.

    def __call__(self, trainer: Any = None) -> dict[str, Any]:
        reporter, prefix = Reporter(), "" if self.name is None else f"{self.name}/"
        for name, target in self._targets.items():
            observe_links(reporter, prefix + name, target)
        with reporter, using_config("train", False):
            result = self.evaluate()
        report(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """Return the means over one pass. This is the method to override."""
        function = self._targets["main"] if self.eval_func is None else self.eval_func
        if self.eval_hook is not None:
            self.eval_hook(self)
        summary, batches = DictSummary(), self._batches()
        if self._progress_bar:
            batches = tqdm(batches, self.name, leave=False, unit="batch", disable=None)
        with no_backprop_mode():
            for arrays, count in batches:
                with report_scope(observation := {}):  # type: ignore[var-annotated]
                    self._call(function, arrays)
                summary.add(
                    {k: x if isinstance(x, tuple) else (x, count) for k, x in observation.items()}
                )
        self.weights = summary.total_weights()
        return summary.compute_mean()

    def _batches(self) -> Iterator[Any]:
        """Yield each batch as arrays, with its number of examples."""
        iterator = self._iterators["main"]
        if getattr(iterator, "repeat", False) is True:
            if type(iterator).__module__.startswith("staticgraph."):
                raise ValueError(
                    "this Evaluator would never finish; give its iterator repeat=False"
                )
            warn("an Evaluator's iterator repeats, so it has to stop itself")
        if is_plain_iterable(iterator):
            for batch in copy.copy(iterator) if isinstance(iterator, Iterator) else iterator:
                marked = collated(batch)
                given = marked if self.converter is concat_examples else batch
                yield call_converter(self.converter, given, self.device), len(marked)
            return
        if hasattr(iterator, "reset"):
            iterator.reset()
        else:
            iterator = iter(copy.copy(iterator))
        while True:
            try:
                yield next_counted(iterator, self.converter, self.device)
            except StopIteration:
                return

    def serialize(self, serializer: Any) -> None:
        for name, iterator in getattr(self, "_iterators", {}).items():
            if isinstance(iterator, CursorIterator):
                iterator.serialize_randomness(serializer[f"iterator:{name}"])

    def finalize(self) -> None:
        finalize_all(self._iterators.values())


def _call(function: Callable[..., Any], arrays: Any) -> None:
    call_with(function, arrays)
