"""Links: the objects that own parameters, and the trees that they form."""

from __future__ import annotations

import contextlib
import copy
import functools
import textwrap
from collections.abc import Iterator, MutableSequence
from types import MethodType
from typing import Any, Self

import numpy as np

from staticgraph.core.debugging import warn
from staticgraph.core.hooks import Hookable, LinkHook, call_link
from staticgraph.core.parameter import Parameter
from staticgraph.core.recording import Decoration, slot
from staticgraph.core.serializer import Checker, Deserializer
from staticgraph.devices.device import CPU, Device, DeviceResident, GpuDevice, get_device, overwrite
from staticgraph.errors import explained
from staticgraph.initializers import Constant, as_initializer
from staticgraph.support.arrays import is_array
from staticgraph.support.configuration import config, using_config
from staticgraph.support.spellings import advise_on


class _Name:
    """The name of a link that has none of its own: its number in a `Sequential`, or None.

    Appending to a `Sequential` changes nearly every number, so they are computed when read.
    """

    def __get__(self, link: Link | None, owner: type) -> str | None:
        if link is None or link._place is None:
            return None
        (length,), from_end = link._place
        return str(length - from_end)


class Link(Hookable, DeviceResident):
    """A building block with parameters. Subclasses define `forward`."""

    name: str | None = _Name()  # type: ignore[assignment]
    _place: tuple[list[int], int] | None = None
    _within_init_scope = _in_test_mode = False
    _hook_type = LinkHook

    def __init__(self, **params: Any) -> None:
        self._params: set[str] = set()
        self._persistent: set[str] = set()
        for name, spec in params.items():
            has_dtype = isinstance(spec, tuple) and len(spec) == 2
            has_dtype = has_dtype and not isinstance(spec[1], int | np.integer)
            self.add_param(name, *(spec if has_dtype else (spec,)))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        later = cls.__mro__[cls.__mro__.index(Link) + 1 :]
        calls = [vars(base)["__call__"] for base in later if "__call__" in vars(base)]
        if calls and not hasattr(cls, "forward"):  # `Link.__call__` would hide it.
            cls.forward = calls[0]  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if slot.recorder is not None:
            slot.recorder.enter_link(self)
        if self._in_test_mode:
            return self._call_in_test_mode(args, kwargs)
        if self._local_hooks or config.link_hooks:
            return call_link(self, args, kwargs)
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def _call_in_test_mode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with using_config("train", False):
            if self._local_hooks or config.link_hooks:
                return call_link(self, args, kwargs)
            return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def __setstate__(self, state: Any) -> None:
        own, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(own or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        if vars(self).pop("_Link__init_done", False):
            self._adopt_chainers_state()

    def _adopt_chainers_state(self) -> None:
        """Complete the attributes of a link that Chainer pickled."""
        if vars(self).get("_local_link_hooks"):
            raise TypeError("a link that Chainer pickled with hooks cannot be read; use save_npz")

    @classmethod
    def from_params(cls, *args: Any, **kwargs: Any) -> Self:
        """Return a link with the given parameters, in the subclasses that define this."""
        raise NotImplementedError(f"{cls.__name__} cannot be made from parameters")

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        """The names and values of the settings that `str` shows."""
        return iter(())

    def _printed_parts(self) -> list[tuple[str, Any]]:
        return self._named_children()

    def __str__(self) -> str:
        return Link.__repr__(self)

    def __repr__(self) -> str:
        specs = ", ".join(f"{name}={value}" for name, value in self.printable_specs)
        children = "".join(f"({name}): {part},\n" for name, part in self._printed_parts())
        inside = f"{specs}\n{textwrap.indent(children, '  ')}" if children else specs
        return f"{type(self).__name__}({inside})"

    @property
    def within_init_scope(self) -> bool:
        return self._within_init_scope

    @contextlib.contextmanager
    def init_scope(self) -> Iterator[None]:
        """Within this block, parameters and links that are assigned get registered."""
        if "_params" not in vars(self):
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        outer, self._within_init_scope = self._within_init_scope, True
        try:
            yield
        finally:
            self._within_init_scope = outer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._within_init_scope:
            self._register(name, value)
        super().__setattr__(name, value)

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.name = name
            if self._device != CPU:
                value.to_device(self._device)
            self._params.add(name)
            self._persistent.discard(name)

    def __delattr__(self, name: str) -> None:
        self._params.discard(name)
        self._persistent.discard(name)
        super().__delattr__(name)

    def _require_unused(self, name: str) -> None:
        if name in vars(self):
            raise AttributeError(f"{type(self).__name__} already has an attribute {name!r}")

    def add_param(
        self, name: str, shape: Any = None, dtype: Any = np.float32, initializer: Any = None
    ) -> None:
        """Register a new parameter."""
        self._require_unused(name)
        if shape is None and is_array(initializer):
            shape, initializer = initializer.shape, Constant(initializer, initializer.dtype)
        filler = as_initializer(np.nan if initializer is None else initializer)
        if initializer is None:
            filler.dtype = dtype
        with self.init_scope():
            setattr(self, name, Parameter(filler, shape))

    def add_persistent(self, name: str, value: Any) -> None:
        """Register a value that is saved and copied with the link, but not trained."""
        self._require_unused(name)
        setattr(self, name, value)
        self.register_persistent(name)

    def register_persistent(self, name: str) -> None:
        """Make an existing attribute persistent."""
        if not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r} to register")
        self._persistent.add(name)
        self._params.discard(name)

    def _named_children(self) -> list[tuple[str, Link]]:
        return []

    def children(self) -> Iterator[Link]:
        return (child for _, child in self._named_children())

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, Link]]:
        if not skipself:
            yield "/", self
        for name, child in self._named_children():
            for path, link in child.namedlinks():
                yield f"/{name}{path}".rstrip("/"), link

    def links(self, skipself: bool = False) -> Iterator[Link]:
        return (link for _, link in self.namedlinks(skipself))

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Yield paths and parameters: this link's own by name, then its children's."""
        for name in sorted(self._params):
            param = getattr(self, name)
            if include_uninit or param._data is not None:
                yield f"/{name}", param
        for name, child in self._named_children():
            for path, param in child.namedparams(include_uninit):
                yield f"/{name}{path}", param

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        for name in sorted(self._params):
            param = getattr(self, name)
            if include_uninit or param._data is not None:
                yield param
        for _, child in self._named_children():
            yield from child.params(include_uninit)

    def count_params(self) -> int:
        """Return the number of trainable numbers. Uninitialized parameters count as none."""
        if unsized := [path for path, param in self.namedparams() if param._data is None]:
            warn(f"{', '.join(unsized)}: not counted, since the first call gives the size")
        return sum(param.size for param in self.params(include_uninit=False))

    def cleargrads(self) -> None:
        """Set every gradient to None. Call it before each `backward`."""
        for param in self.params():
            param.cleargrad()

    def zerograds(self) -> None:
        for param in self.params():
            param.zerograd()

    def addgrads(self, link: Link) -> None:
        """Add the gradients of a link with the same structure."""
        for name in self._params:
            getattr(self, name).addgrad(getattr(link, name))
        theirs = dict(link._named_children())
        for name, child in self._named_children():
            child.addgrads(theirs[name])

    def copyparams(self, link: Link, copy_persistent: bool = True) -> None:
        """Copy the values of a link with the same structure into this one's arrays."""
        for name in self._params:
            getattr(self, name).copydata(getattr(link, name))
        for name in self._persistent if copy_persistent else ():
            mine, value = getattr(self, name), getattr(link, name)
            if is_array(mine) and is_array(value):
                overwrite(mine, value)
            else:
                setattr(self, name, copy.deepcopy(value))
        theirs = dict(link._named_children())
        for name, child in self._named_children():
            child.copyparams(theirs[name], copy_persistent)

    def copy(self, mode: str = "share") -> Self:
        """Return a copy: with the same arrays ('share'), equal ones ('copy') or new ('init')."""
        if mode == "share":
            clone = copy.copy(self)
            clone._params, clone._persistent = set(self._params), set(self._persistent)
            clone.name = None
            for name in self._params:
                param = vars(clone)[name] = copy.copy(vars(self)[name])
                param.cleargrad()
            for name, value in vars(self).items():  # As after `link.f = static_graph(link.f)`.
                if callable(value) and not isinstance(value, Link) and _owner_of(value) is self:
                    vars(clone)[name] = copy.deepcopy(value, {id(self): clone})
            clone._share_children()
            return clone
        if mode not in ("copy", "init"):
            raise ValueError(f"mode must be 'share', 'copy' or 'init', not {mode!r}")
        clone = copy.deepcopy(self)
        for param in clone.params(include_uninit=False) if mode == "init" else ():
            param.initialize(param.shape)
        for link in clone.links() if mode == "init" else ():
            link._finish_initializing()
        return clone

    def _finish_initializing(self) -> None:
        """Write the first values that the parameters' own initializers cannot give."""

    def _share_children(self) -> None:
        """Replace the children, which a shallow copy left in common, with sharing copies."""

    def repeat(self, n_repeat: int, mode: str = "init") -> Any:
        """Return a `Sequential` of `n_repeat` copies."""
        from staticgraph.core.sequential import Sequential

        return Sequential(*(self.copy(mode) for _ in range(n_repeat)))

    def freeze(self) -> Self:
        """Set `requires_grad` to False on every parameter, here and in every child."""
        for param in self.params():
            param.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad` to True on every parameter, here and in every child."""
        for param in self.params():
            param.requires_grad = True
        return self

    def keep_in_test_mode(self, keep: bool = True) -> Self:
        """Have this link and every child run with `config.train` false, whatever the caller has.

        Dropout is then off, and batch normalization uses its averages and leaves them alone.
        Parameters still train, unless they are frozen. `keep=False` undoes it.
        """
        for link in self.links() if keep else ():
            if not type(link).__call__.__module__.startswith("staticgraph."):
                name = type(link).__name__
                cause = "it defines __call__, which is where a link changes the mode."
                fix = f"rename {name}.__call__ to forward."
                raise TypeError(explained(f"{name} cannot be kept in test mode.", cause, fix))
        for link in self.links():
            link._in_test_mode = bool(keep)
        return self

    def enable_update(self) -> None:
        self._set_updates(True)

    def disable_update(self) -> None:
        """Have optimizers pass over it until `enable_update`. `freeze` also spares the gradient."""
        self._set_updates(False)

    def _set_updates(self, enabled: bool) -> None:
        for param in self.params():
            if param.update_rule is not None:
                param.update_rule.enabled = enabled
            else:
                param._starts_enabled = enabled

    @property
    def update_enabled(self) -> bool:
        return any(p.update_rule is not None and p.update_rule.enabled for p in self.params())

    def to_device(self, device: Any) -> Self:
        """Move parameters and persistent arrays, here and in every child."""
        self._device = get_device(device)
        for name in self._params:
            vars(self)[name].to_device(self._device)
        for name in self._persistent:
            if is_array(value := getattr(self, name)):
                setattr(self, name, self._device.send(value))
        for child in self.children():
            child._follow_to(self._device)
        return self

    def _follow_to(self, device: Device) -> None:
        """Move with the parent. A link from before `to_device` overrides `to_cpu` and `to_gpu`."""
        if device == CPU and type(self).to_cpu is not Link.to_cpu:
            self.to_cpu()
        elif isinstance(device, GpuDevice) and type(self).to_gpu is not Link.to_gpu:
            self.to_gpu(device.index)
        else:
            self.to_device(device)

    def serialize(self, serializer: Any) -> None:
        """Save or load parameters, persistent values and children."""
        for name in sorted(self._params):
            param = getattr(self, name)
            stored = serializer(name, param.array)
            if param._data is None and isinstance(serializer, Checker):
                serializer.require_dtype(name, param.dtype)
                serializer.on_failure(functools.partial(setattr, param, "array", None))
            if param._data is None and stored is not None:
                param.initialize(stored.shape)
                overwrite(param.array, stored)
            if isinstance(serializer, Deserializer) and isinstance(param, Parameter):
                param.note_new_values()
        for name in sorted(self._persistent):
            setattr(self, name, serializer(name, getattr(self, name)))
        for name, child in self._named_children():
            child.serialize(serializer[name])


advise_on(Link, {
    "parameters": "link.params(), or link.count_params() for their number",
    "named_parameters": "link.namedparams()",
    "modules named_modules": "link.links() or link.namedlinks()",
    "eval train": "`with sg.using_config('train', False):` around the call, or "
    "link.keep_in_test_mode()",
    "zero_grad": "link.cleargrads()",
    "state_dict load_state_dict": "sg.serializers.save_npz(path, link) and load_npz(path, link), "
    "or link.copyparams(other)",
    "requires_grad_": "link.freeze() or link.unfreeze()",
    "to cuda cpu": "link.to_device(name)",
    "register_buffer": "link.add_persistent(name, array)",
})  # fmt: skip


class Chain(Link):
    """A link whose children have names."""

    def __init__(self, **links: Link) -> None:
        super().__init__()
        self._children: set[str] = set()
        for name, link in links.items():
            self.add_link(name, link)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def _register(self, name: str, value: Any) -> None:
        super()._register(name, value)
        if isinstance(value, Link):
            if hasattr(self, name):
                raise AttributeError(f"{type(self).__name__} already has an attribute {name!r}")
            value.name = name
            self._children.add(name)

    def __delattr__(self, name: str) -> None:
        self._children.discard(name)
        super().__delattr__(name)

    def add_link(self, name: str, link: Link) -> None:
        """Register a child."""
        if not isinstance(link, Link):
            raise TypeError(f"a child must be a Link, not a {type(link).__name__}")
        with self.init_scope():
            setattr(self, name, link)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(name, getattr(self, name)) for name in sorted(self._children)]

    def _share_children(self) -> None:
        self._children = set(self._children)
        for name, child in self._named_children():
            clone = vars(self)[name] = child.copy()
            clone.name = name


class ChainList(Link, MutableSequence[Any]):
    """A link whose children are numbered."""

    def __init__(self, *links: Link) -> None:
        super().__init__()
        self._children: list[Link] = []
        for link in links:
            self.add_link(link)

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Link):
            raise TypeError("a ChainList's children have no names; add them with add_link")
        super()._register(name, value)

    def _renumber(self, start: int = 0) -> None:
        for index in range(start, len(self._children)):
            self._children[index].name = str(index)

    def __getitem__(self, index: Any) -> Any:
        return self._children[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._children[index] = value
        self._renumber()

    def __delitem__(self, index: Any) -> None:
        del self._children[index]
        self._renumber()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)

    def insert(self, index: int, link: Link) -> None:
        if not isinstance(link, Link):
            raise TypeError(f"a child must be a Link, not a {type(link).__name__}")
        self._children.insert(index, link)
        self._renumber(min(max(index, 0), len(self._children) - 1))

    def add_link(self, link: Link) -> None:
        """Register a child at the end."""
        self.append(link)

    def _named_children(self) -> list[tuple[str, Link]]:
        return [(str(index), child) for index, child in enumerate(self._children)]

    def _share_children(self) -> None:
        self._children = [child.copy() for child in self._children]
        self._renumber()


def _owner_of(method: Any) -> Any:
    return getattr(method, "__self__", None)


def decorations_of(target: Any) -> list[Decoration]:
    """Return the decoration of a function, or those of the methods in a link tree."""
    members = [target.__func__ if isinstance(target, MethodType) else target]
    if isinstance(target, Link):
        classes = dict.fromkeys(cls for link in target.links() for cls in type(link).__mro__)
        members = [x for holder in [*classes, *target.links()] for x in vars(holder).values()]
    found = [getattr(x, "__dict__", {}).get("decoration") for x in members if callable(x)]
    return list(dict.fromkeys(x for x in found if isinstance(x, Decoration)))
