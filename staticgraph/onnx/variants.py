"""The exporters as `onnx_chainer` offers them: models and functions get Variables, not arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from staticgraph.core.variable import as_variable
from staticgraph.export.onnx import exporting, replace_func
from staticgraph.support.arrays import is_array
from staticgraph.support.tree import map_leaves


def _as_variables(tree: Any) -> Any:
    return map_leaves(lambda x: as_variable(x) if is_array(x) else x, tree)


def _with_variables(exporter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(exporter)
    def export(model: Any, args: Any, *rest: Any, **options: Any) -> Any:
        return exporter(model, _as_variables(args), *rest, **options)

    return export


export = _with_variables(exporting.export)
export_testcase = _with_variables(exporting.export_testcase)


def fake_as_funcnode(alt_func: Callable[..., Any], *rest: Any, **options: Any) -> Any:
    """As `staticgraph.onnx.replace_func`'s, but `alt_func` gets Variables in place of arrays."""

    @functools.wraps(alt_func)
    def on_variables(*args: Any, **kwargs: Any) -> Any:
        return alt_func(*_as_variables(args), **_as_variables(kwargs))

    return replace_func.fake_as_funcnode(on_variables, *rest, **options)


def as_funcnode(name: str, rename_attributes: Any = None) -> Callable[..., Any]:
    return functools.partial(fake_as_funcnode, name=name, rename_attributes=rename_attributes)
