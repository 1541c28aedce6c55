"""Extensions that need the graph behind reported Variables."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from staticgraph.computational_graph import build_computational_graph
from staticgraph.core.serializer import optional
from staticgraph.core.variable import Variable
from staticgraph.support.configuration import config, using_config
from staticgraph.support.files import write_text
from staticgraph.training.extensions.base import Extension


class DumpGraph(Extension):
    """Writes the graph behind the reported `root_name` once, in Graphviz's DOT language.

    That one iteration runs eagerly, since a compiled step would be a single box.
    """

    default_name = "dump_graph"  # type: ignore[assignment]

    def __init__(
        self,
        root_name: str,
        filename: str | None = None,
        variable_style: Any = None,
        function_style: Any = None,
        *,
        out_name: str = "cg.dot",
    ) -> None:
        self._root_name, self._filename = root_name, filename or out_name
        self._styles = variable_style or "default", function_style or "default"
        self._done = False
        self._resumed_at: int | None = None
        self._settings = contextlib.ExitStack()

    def trigger(self, trainer: Any) -> bool:
        return not self._done

    def initialize(self, trainer: Any) -> None:
        self._resumed_at = trainer.updater.iteration or None
        if not self._done:
            self._settings.enter_context(using_config("keep_graph_on_report", True))
            self._settings.enter_context(using_config("use_static_graph", False))

    def __call__(self, trainer: Any) -> None:
        path = os.path.join(trainer.out, self._filename)
        # A snapshot keeps no graph. The run that took it has most likely gone on to write this one.
        is_restored = trainer.updater.iteration == self._resumed_at
        if is_restored and not os.path.exists(path):
            return
        self.finalize()
        self._done = True
        if is_restored:
            return
        root = trainer.observation.get(self._root_name)
        if not isinstance(root, Variable):
            reported = list(trainer.observation)
            raise ValueError(f"{self._root_name} is not a reported Variable; there are {reported}")
        graph = build_computational_graph([root], True, *self._styles)
        write_text(path, graph.dump())

    def finalize(self) -> None:
        self._settings.close()

    def serialize(self, serializer: Any) -> None:
        self._done = optional(serializer, "_flag_called", self._done)
        optional(serializer, "_original_flag", config.keep_graph_on_report)  # Chainer reads it.


dump_graph = DumpGraph


class unchain_variables(Extension):
    """Cuts the graph behind every reported Variable after each iteration, which frees it."""

    priority = 0

    def __init__(self) -> None:
        self._settings = contextlib.ExitStack()

    def initialize(self, trainer: Any) -> None:
        self._settings.enter_context(using_config("keep_graph_on_report", True))

    def __call__(self, trainer: Any) -> None:
        for value in trainer.observation.values():
            if isinstance(value, Variable):
                value.unchain_backward()

    def finalize(self) -> None:
        self._settings.close()
