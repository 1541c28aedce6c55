"""Hooks: callbacks around functions and links.

Those entered with `with` are kept in `config`, so they belong to one thread.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import Op, evaluate, keep_python, lift
from staticgraph.ir.spec import SCALAR_TYPES
from staticgraph.support.arrays import Array
from staticgraph.support.configuration import config


class Hook:
    name: str
    _setting: ClassVar[str]

    def __enter__(self) -> Self:
        entered = getattr(config, self._setting)
        if any(hook.name == self.name for hook in entered):
            raise KeyError(f"a hook named {self.name} is already active")
        keep_python(Obstacle.HOOK)
        setattr(config, self._setting, (*entered, self))
        self.added(None)
        return self

    def __exit__(self, *exception: object) -> None:
        others = tuple(hook for hook in getattr(config, self._setting) if hook is not self)
        if others:
            setattr(config, self._setting, others)
        else:
            delattr(config, self._setting)
        self.deleted(None)

    def added(self, owner: Any) -> None:
        raise NotImplementedError

    def deleted(self, owner: Any) -> None:
        raise NotImplementedError


class FunctionHook(Hook):
    """Sees each function inside a `with` block, or the one that it was added to."""

    name = "FunctionHook"
    _setting = "function_hooks"

    def added(self, function: Any) -> None:
        """Called on `add_hook`, or with None on entering a block."""

    def deleted(self, function: Any) -> None:
        """Called on `delete_hook`, or with None on leaving a block."""

    def forward_preprocess(self, function: Any, in_data: tuple[Array, ...]) -> None:
        """Called before the function runs."""

    def forward_postprocess(self, function: Any, in_data: tuple[Array, ...]) -> None:
        """Called after the function has run."""

    def backward_preprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        """Called before its gradients are computed. An input that was not retained is None."""

    def backward_postprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        """Called after its gradients are computed."""


class LinkHook(Hook):
    """Sees each call of a link's `forward` in a `with` block, or of the link it was added to.

    The callbacks' `args` has `link`, `forward_name`, `args`, `kwargs` and, afterwards, `out`.
    """

    name = "LinkHook"
    _setting = "link_hooks"

    def added(self, link: Any) -> None:
        """Called on `add_hook`, or with None on entering a block."""

    def deleted(self, link: Any) -> None:
        """Called on `delete_hook`, or with None on leaving a block."""

    def forward_preprocess(self, args: Any) -> None:
        """Called before `forward`."""

    def forward_postprocess(self, args: Any) -> None:
        """Called after `forward`."""

    def _forward_failed(self, link: Any) -> None:
        """Undo `forward_preprocess`, since `forward_postprocess` will not be called."""


class Hookable:
    """Has hooks of its own. Their table is replaced, never changed, so copies may share it."""

    __slots__ = ()
    _local_hooks: Any = None
    _hook_type: ClassVar[type[Hook]]

    def add_hook(self, hook: Any, name: str | None = None) -> Self:
        """Register a hook under `name`, or else its own."""
        if not isinstance(hook, self._hook_type):
            raise TypeError(f"a hook here is a {self._hook_type.__name__}, not {hook!r}")
        name = hook.name if name is None else name
        if name in (self._local_hooks or ()):
            raise KeyError(f"there is already a hook named {name}")
        hook.added(self)
        self._local_hooks = {**(self._local_hooks or {}), name: hook}  # type: ignore[misc]
        return self

    def delete_hook(self, name: str) -> None:
        if name not in (self._local_hooks or ()):
            raise KeyError(f"there is no hook named {name}")
        self._local_hooks[name].deleted(self)
        self._local_hooks = {key: hook for key, hook in self._local_hooks.items() if key != name}  # type: ignore[misc]

    def _active_hooks(self) -> list[Any]:
        """Return the entered hooks and its own, which replace those of the same name."""
        entered = getattr(config, self._hook_type._setting)
        return list(({hook.name: hook for hook in entered} | (self._local_hooks or {})).values())


@dataclass
class LinkCall:
    link: Any
    forward_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any = None


def call_link(link: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `link.forward` between its hooks."""
    hooks, call = link._active_hooks(), LinkCall(link, "forward", args, kwargs)
    if config.link_hooks:  # A link's own hooks are state, and are examined like the rest of it.
        keep_python(Obstacle.HOOK)
    with contextlib.ExitStack() as undo:
        for hook in hooks:
            hook.forward_preprocess(call)
            undo.callback(hook._forward_failed, link)
        call.out = link.forward(*args, **kwargs)
        undo.pop_all()
    for hook in hooks:
        hook.forward_postprocess(call)
    return call.out


@contextlib.contextmanager
def observed(
    hooks: Sequence[Any], stage: str, function: Any, *groups: Iterable[Any]
) -> Iterator[None]:
    """Call function hooks around a block. `stage` is 'forward' or 'backward'."""
    keep_python(Obstacle.HOOK)
    arrays = [
        tuple([None if x is None else lift(getattr(x, "_data", x)) for x in group])
        for group in groups
    ]
    for hook in hooks:
        getattr(hook, f"{stage}_preprocess")(function, *arrays)
    yield
    for hook in hooks:
        getattr(hook, f"{stage}_postprocess")(function, *arrays)


class BuiltinFunction(NamedTuple):
    """What a function hook is shown for an operation of the IR."""

    op: Op
    label: str


def evaluate_observed(op: Op, arrays: Sequence[Array]) -> Array:
    inputs = [x for x in arrays if type(x) not in SCALAR_TYPES]
    with observed(config.function_hooks, "forward", BuiltinFunction(op, type(op).__name__), inputs):
        return evaluate(op, arrays)


def gradients_observed(creator: Any, wanted: list[int], gys: list[Any], taped: bool) -> Any:
    hooks = creator._active_hooks() if isinstance(creator, Hookable) else config.function_hooks
    with observed(hooks, "backward", creator, [node.data for node in creator.inputs], gys):
        return creator.input_gradients(wanted, gys, taped)
