"""Notes what PyTorch's exporter leaves out: what changes gradients, and branches on sizes."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from staticgraph.errors import UnsupportedModel, explained
from staticgraph.importing.conditions import FUNCTIONS, Applied, Axis, Condition, Term, holds
from staticgraph.importing.torch_rewriting import REWRITTEN
from staticgraph.support.tree import map_leaves

_TORCH = os.path.dirname(torch.__file__) + os.sep
_IGNORED_ARGUMENTS = ("label_smoothing", "scale_grad_by_freq")
_HOOK = "a backward hook: remove it"
_IGNORED_CALLS = {
    torch.Tensor.register_hook: _HOOK,
    torch.Tensor.detach_: "detach_(): write x = x.detach()",
}


class Notes(NamedTuple):
    facts: list[Any]
    """A true SymPy expression for each branch that the module takes."""
    losses: set[str]
    """What the exported graph would lack, each with a way around it."""


class _Detaching(TorchFunctionMode):
    """Detaches what is computed under `no_grad`, since the exporter keeps only `detach`."""

    def __init__(self, module: Any, losses: set[str]) -> None:
        super().__init__()
        self._losses = losses
        self._constant = {id(x): x for x in module.buffers()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._losses.update(
            [f"{key}: leave it out" for key in _IGNORED_ARGUMENTS if kwargs.get(key)]
        )
        if func in _IGNORED_CALLS and self._may_have_history(args[0]):
            self._losses.add(_IGNORED_CALLS[func])
        func = REWRITTEN.get(func, func)
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        outer = [x for x in args[:1] if self._may_have_history(x) and not x.is_inference()]
        versions = [x._version for x in outer]
        result = func(*args, **kwargs)
        if versions != [x._version for x in outer]:  # PyTorch's gradient would ignore the write.
            self._losses.add("a write under no_grad to a tensor from outside: write to a clone")
        return map_leaves(self._detached, result)

    def _may_have_history(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.is_floating_point() and id(x) not in self._constant

    def _detached(self, x: Any) -> Any:
        if self._may_have_history(x):
            x = x.detach()
            self._constant[id(x)] = x
        return x


@contextlib.contextmanager
def watching(module: Any) -> Iterator[Notes]:
    """Yield the notes, which fill as the module runs."""
    facts, losses = notes = Notes([], set())
    hooks = [x._backward_hooks for x in (*module.modules(), *module.parameters())]
    if any(hooks) or any(each._backward_pre_hooks for each in module.modules()):
        losses.add(_HOOK)
    # Below `Function.apply`, since modules keep that under names of their own.
    base: Any = torch.autograd.Function.__base__
    truth_of, in_forward = torch.SymBool.__bool__, contextlib.ExitStack()

    def noted(symbolic: Any) -> bool:
        asked, frame = symbolic.node.expr, sys._getframe(1)
        is_true = bool(truth_of(symbolic))
        while frame.f_code.co_filename == torch.__file__ and frame.f_back:  # A size's own truth.
            frame = frame.f_back
        if not frame.f_code.co_filename.startswith((_TORCH, __file__)):
            facts.append(asked if is_true else ~asked)
        return is_true

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:  # It only saves memory.
            run, _, *inputs = args
            return run(*inputs)
        if torch.is_grad_enabled() and not function.__module__.startswith("torch."):
            fix = "use plain operations and detach(), or call it under torch.no_grad()"
            losses.add(f"the backward of {function.__name__}: {fix}")
        return super(base, function).apply(*args, **kwargs)

    def enter(*_: Any) -> None:
        facts.clear()  # The exporter may try again, on other symbols.
        in_forward.enter_context(mock.patch.object(torch.SymBool, "__bool__", noted))
        in_forward.enter_context(mock.patch.object(base, "apply", classmethod(apply), create=True))
        in_forward.enter_context(_Detaching(module, losses))

    with (
        torch.enable_grad(),
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(lambda *_: in_forward.close(), always_call=True),
    ):
        yield notes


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
    ones = {axis.port: (1,) * (axis.axis + 1) for axis in sizes}
    known = next(iter(sizes.values())).shape_env if sizes else None
    for fact in dict.fromkeys(
        [*map(known.replace, facts), *_assumed(known, axes)] if known else ()
    ):
        if not fact.free_symbols:
            continue
        term, (symbol, *others) = _term_of(fact, axes), fact.free_symbols
        alike = frozenset(axis for axis, size in sizes.items() if size.expr == symbol)
        if not others and not holds(term, ones) and agrees_at_one(alike):
            term = Applied("Or", (term, Applied("Equality", (axes[symbol], 1))))
        yield Condition(term, str(fact.xreplace(names)))


def _assumed(known: Any, axes: dict[Any, Axis]) -> Iterator[Any]:
    """Yield what PyTorch's own functions took for granted, and what `int(size // 2)` did.

    That two sizes differ is asked only for the sake of strides, and of broadcasting.
    """
    for check in itertools.chain(*known.deferred_runtime_asserts.values()):
        fact = known.replace(check.expr)
        is_of_layout = isinstance(fact, sympy.Ne) and "Mod" not in str(fact)
        if fact.free_symbols <= axes.keys() and not is_of_layout:
            yield fact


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
