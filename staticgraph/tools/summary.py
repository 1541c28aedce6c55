"""A table of a model's links, with what each gives and holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from staticgraph.core.followed import distinct
from staticgraph.core.hooks import LinkHook
from staticgraph.core.link import Link
from staticgraph.core.optimizer import is_updated
from staticgraph.core.parameter import Parameter
from staticgraph.core.reporter import silenced
from staticgraph.core.variable import Variable
from staticgraph.support.configuration import no_backprop_mode, using_config
from staticgraph.support.tree import leaves


class Row(NamedTuple):
    path: str
    kind: str
    shapes: list[tuple[int, ...]]
    """Those of the arrays that its first call returned; none if it was not called."""
    parameters: int
    """With those of its children."""


@dataclass(frozen=True, repr=False)
class ModelSummary:
    """Prints as a table. A parameter that several links hold counts once in the totals."""

    rows: list[Row]
    parameters: int
    trainable: int

    def __repr__(self) -> str:
        cells = [("link", "class", "output", "parameters")]
        for path, kind, shapes, count in self.rows:
            cells.append((path, kind, " ".join(map(str, shapes)) or "-", f"{count:,}"))
        a, b, c, d = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = [f"{w:<{a}}  {x:<{b}}  {y:<{c}}  {z:>{d}}" for w, x, y, z in cells]
        return "\n".join([*lines, f"{self.parameters:,} parameters, {self.trainable:,} trainable"])


class _Outputs(LinkHook):
    name = "summary"

    def __init__(self) -> None:
        self.shapes: dict[int, list[tuple[int, ...]]] = {}
        self.order: dict[int, int] = {}

    def forward_preprocess(self, args: Any) -> None:
        self.order.setdefault(_identity(args.link), len(self.order))

    def forward_postprocess(self, args: Any) -> None:
        self.note(args.link, args.out)

    def note(self, link: Link, out: Any) -> None:
        shapes = [tuple(y.shape) for y in leaves(out) if hasattr(y, "shape")]
        self.shapes.setdefault(_identity(link), shapes)


def _identity(link: Link) -> int:
    """A decorated link and the original have one dictionary."""
    return id(vars(link))


def _distinct(link: Link) -> list[Parameter]:
    return distinct(link.params(include_uninit=False))


def _is_state(value: Any) -> bool:
    return isinstance(value, Variable) and not isinstance(value, Parameter)


def summary(model: Link, *args: Any, **kwargs: Any) -> ModelSummary:
    """Call `model(*args, **kwargs)` once, and return each link's output shapes and size.

    The call is eager and in test mode. It gives sizes to parameters that have none, and leaves
    averages and recurrent states as they were. Links are listed as they are first called.

    >>> model = sg.Sequential(L.Linear(4, 16), F.relu, L.Linear(None, 3))
    >>> sg.summary(model, np.ones((8, 4), np.float32))
    link  class       output   parameters
    /     Sequential  (8, 3)          131
    /0    Linear      (8, 16)          80
    /1    Linear      (8, 3)           51
    131 parameters, 131 trainable
    """
    if not isinstance(model, Link):
        raise TypeError(f"summary takes a link and its inputs, not a {type(model).__name__}")
    before = [(vars(link), dict(vars(link))) for link in model.links()]
    try:
        with (
            using_config("train", False),
            using_config("use_static_graph", False),
            no_backprop_mode(),
            silenced(),
            _Outputs() as outputs,
        ):
            outputs.note(model, model(*args, **kwargs))
    finally:
        for attributes, earlier in before:
            for name in [name for name, value in attributes.items() if _is_state(value)]:
                if name in earlier:
                    attributes[name] = earlier[name]
                else:
                    del attributes[name]

    def first_call(link: Link) -> float:
        return min(outputs.order.get(_identity(each), float("inf")) for each in link.links())

    def rows_of(link: Link, path: str) -> list[Row]:
        size = sum(param.size for param in _distinct(link))
        rows = [
            Row(path or "/", type(link).__name__, outputs.shapes.get(_identity(link), []), size)
        ]
        children = [pair for pair in link.namedlinks(skipself=True) if pair[0].count("/") == 1]
        for name, child in sorted(children, key=lambda pair: first_call(pair[1])):
            rows += rows_of(child, path + name)
        return rows

    rows = rows_of(model, "")
    trainable = sum(param.size for param in _distinct(model) if is_updated(param))
    return ModelSummary(rows, rows[0].parameters, trainable)
