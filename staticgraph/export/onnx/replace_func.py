"""Make a Python function one step of an exported graph, for `external_converters` to translate."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from staticgraph.capture.export import ExportRun, is_tensor
from staticgraph.ir import slot
from staticgraph.support.tree import leaves, map_leaves

__all__ = ["as_funcnode", "fake_as_funcnode"]

Renaming = Iterable[tuple[int | str, str]] | None


def fake_as_funcnode(
    alt_func: Callable[..., Any],
    name: str,
    rename_attributes: Renaming = None,
    experimental_warning: bool = True,
) -> Callable[..., Any]:
    """Return `alt_func`, wrapped so that an export hands it to the converter called `name`.

    Its arrays and Variables are the step's inputs. Its other arguments become attributes of
    `params.func`: keywords by name, positions as `arg0`, `arg1` and so on, unless
    `rename_attributes` pairs the keyword or position with a new name.
    """
    renamed = dict(rename_attributes or ())

    @functools.wraps(alt_func)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(slot.recorder, ExportRun):
            return alt_func(*args, **kwargs)
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        settings = {
            renamed.get(key, f"arg{key}" if isinstance(key, int) else key): value
            for key, value in (_defaults(alt_func, args, kwargs) | given).items()
            if not any(map(is_tensor, leaves(value)))
        }
        function = SimpleNamespace(**settings, custom_function_node_name=name)
        arguments = [args, kwargs]
        tensors = list(filter(is_tensor, leaves(arguments)))

        def run(values: Iterable[Any]) -> Any:
            real = iter(values)
            positional, named = map_leaves(lambda x: next(real) if is_tensor(x) else x, arguments)
            return alt_func(*positional, **named)

        return slot.recorder.foreign(name, function, tensors, run)

    return wrapper


def _defaults(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # A builtin may have no signature.
        return {}
    unset = (p for p in bound.signature.parameters.values() if p.name not in bound.arguments)
    return {p.name: p.default for p in unset if p.default is not p.empty}


def as_funcnode(name: str, rename_attributes: Renaming = None) -> Callable[..., Any]:
    """Return a decorator that applies `fake_as_funcnode`."""
    return functools.partial(fake_as_funcnode, name=name, rename_attributes=rename_attributes)
