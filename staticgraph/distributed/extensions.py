"""Trainer extensions that involve every rank, so every rank must register them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core import fields
from staticgraph.core.link import Link
from staticgraph.core.reporter import silenced
from staticgraph.core.summary import DictSummary
from staticgraph.core.variable import as_array
from staticgraph.data.convert import call_converter, call_with, concat_examples
from staticgraph.data.convert import converter as as_converter
from staticgraph.devices.device import CPU
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.distributed.replicas import multi_node_snapshot
from staticgraph.support.arrays import is_array, working_on
from staticgraph.training.extensions import Evaluator
from staticgraph.training.extensions.base import PRIORITY_WRITER, Extension
from staticgraph.training.steps import inference

__all__ = ["AllreducePersistent", "GenericMultiNodeEvaluator", "multi_node_snapshot"]


def create_multi_node_evaluator(actual_evaluator: Any, communicator: CommunicatorBase) -> Any:
    """Make an Evaluator report, for each value, the mean over all ranks' examples.

    With an `evaluate` of your own, the ranks that have a value count equally.
    """
    evaluate_here = actual_evaluator.evaluate

    def evaluate() -> dict[str, Any]:
        actual_evaluator.weights = {}
        means, weights = evaluate_here(), actual_evaluator.weights
        mine = {key: (CPU.send(as_array(x)), weights.get(key, 1)) for key, x in means.items()}
        summary = DictSummary()
        for result in communicator.allgather(mine):
            summary.add(result)
        return summary.compute_mean()

    actual_evaluator.evaluate = evaluate
    return actual_evaluator


class GenericMultiNodeEvaluator(Evaluator):
    """For a measure that is no mean: override `calc_local` and `aggregate`."""

    def __init__(
        self,
        comm: CommunicatorBase,
        iterator: Any,
        target: Any,
        device: Any = None,
        converter: Callable[..., Any] = concat_examples,
        root: int = 0,
        *,
        progress_hook: Callable[[Any], Any] | None = None,
    ) -> None:
        def convert(batch: Any, device: Any) -> Any:
            if progress_hook is not None and comm.rank == root:
                progress_hook(batch)
            return call_converter(converter, batch, device)

        super().__init__(iterator, target, as_converter()(convert), device)
        self.comm, self.root = comm, root

    def calc_local(self, *args: Any, **kwargs: Any) -> Any:
        """Return something that can be pickled for one batch: by default, the target's result."""
        return self._targets["main"](*args, **kwargs)

    def aggregate(self, results: list[Any]) -> Any:
        """Combine every batch's result, on the root, and report what is wanted."""
        return results

    def __call__(self, trainer: Any = None) -> Any:
        """Return what `aggregate` returns on the root, and None elsewhere."""
        with inference(), silenced():
            mine = [call_with(self.calc_local, arrays) for arrays, _ in self._batches()]
        gathered = self.comm.gather_obj(mine, self.root)
        if gathered is None:
            return None
        return self.aggregate([result for results in gathered for result in results])


class AllreducePersistent(Extension):
    """Averages persistent floating-point arrays, such as batch normalization's, over the ranks."""

    trigger = 1, "epoch"
    priority = PRIORITY_WRITER + 1  # Before evaluation.

    def __init__(self, model: Link, comm: CommunicatorBase) -> None:
        self.model, self.comm = model, comm

    def __call__(self, trainer: Any = None) -> None:
        for link in self.model.links():
            for name in sorted(getattr(link, fields.PERSISTENT)):
                array = getattr(link, name)
                if is_array(array) and array.dtype.kind == "f":
                    with working_on(array):
                        wide = array.astype(np.promote_types(array.dtype, np.float32))
                        array[...] = self.comm.allreduce(wide) / self.comm.size
