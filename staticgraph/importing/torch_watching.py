"""Notes what PyTorch's exporter leaves out: `no_grad` blocks, and branches on sizes."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.overrides import TorchFunctionMode

from staticgraph.errors import UnsupportedModel, explained
from staticgraph.importing.conditions import FUNCTIONS, Applied, Axis, Condition, Term
from staticgraph.support.tree import map_leaves

_TORCH = os.path.dirname(torch.__file__) + os.sep


class _Detaching(TorchFunctionMode):
    """Detaches what is computed under `no_grad`, since the exporter keeps only `detach`."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._constant = {id(x): x for x in module.buffers()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        outer = [x for x in args[:1] if self._may_have_history(x) and not x.is_inference()]
        versions = [x._version for x in outer]
        result = func(*args, **(kwargs or {}))
        if versions != [x._version for x in outer]:  # PyTorch's gradient would ignore the write.
            raise UnsupportedModel("under no_grad, it overwrites a tensor that was made outside.")
        return map_leaves(self._detached, result)

    def _may_have_history(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.is_floating_point() and id(x) not in self._constant

    def _detached(self, x: Any) -> Any:
        if self._may_have_history(x):
            x = x.detach()
            self._constant[id(x)] = x
        return x


@contextlib.contextmanager
def watching(module: Any) -> Iterator[list[Any]]:
    """Yield a list, which gets a true SymPy expression for each branch that the module takes."""
    facts: list[Any] = []
    truth_of, in_forward = torch.SymBool.__bool__, contextlib.ExitStack()

    def noted(symbolic: Any) -> bool:
        asked, frame = symbolic.node.expr, sys._getframe(1)
        is_true = bool(truth_of(symbolic))
        while frame.f_code.co_filename == torch.__file__ and frame.f_back:  # A size's own truth.
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith((_TORCH, __file__)):
            facts.append(asked if is_true else ~asked)
        return is_true

    def enter(*_: Any) -> None:
        facts.clear()  # The exporter may try again, on other symbols.
        in_forward.enter_context(mock.patch.object(torch.SymBool, "__bool__", noted))
        in_forward.enter_context(_Detaching(module))

    with (
        torch.enable_grad(),
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(lambda *_: in_forward.close(), always_call=True),
    ):
        yield facts


def conditions_of(
    facts: list[Any], exported: Any, agrees_at_one: Callable[[frozenset[Axis]], bool]
) -> Iterator[Condition]:
    """Yield the facts in terms of the inputs' axes.

    Libraries are full of shortcuts for a size of 1 that change nothing. So that size is allowed
    if the graph gives the module's results when the axes that have it are cut to 1.
    """
    sizes = {
        Axis(node.name, axis): size.node
        for node in exported.graph.find_nodes(op="placeholder")
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    axes = {size.expr: axis for axis, size in reversed(sizes.items()) if size.expr.is_Symbol}
    names = {each: sympy.Symbol("{}.shape[{}]".format(*axis)) for each, axis in axes.items()}
    known = next(iter(sizes.values())).shape_env if sizes else None
    for fact in dict.fromkeys(map(known.replace, facts)) if known else ():
        if not fact.free_symbols:
            continue
        term, (symbol, *others) = _term_of(fact, axes), fact.free_symbols
        alike = frozenset(axis for axis, size in sizes.items() if size.expr == symbol)
        if not others and not fact.subs(symbol, 1) and agrees_at_one(alike):
            term = Applied("Or", (term, Applied("Equality", (axes[symbol], 1))))
        yield Condition(term, str(fact.xreplace(names)))


def _term_of(expression: Any, axes: dict[Any, Axis]) -> Term:
    if expression in axes:
        return axes[expression]
    if expression.is_number:
        return int(expression) if expression.is_Integer else float(expression)
    if (name := type(expression).__name__) not in FUNCTIONS:
        cause = f"it branches on {expression}, which cannot be checked for other sizes."
        fix = "compare sizes that come of the inputs' by +, -, *, // and % alone."
        raise UnsupportedModel(explained("the module cannot be imported.", cause, fix))
    return Applied(name, tuple([_term_of(each, axes) for each in expression.args]))
