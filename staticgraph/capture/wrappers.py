"""What `static_graph` returns: something that copies and pickles as what it was given does."""

from __future__ import annotations

import copy
import enum
import functools
import sys
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from staticgraph.core.link import Link


class _Miss(enum.Enum):
    MISS = enum.auto()


MISS = _Miss.MISS
"""What a replay returns when a guard fails."""


def wrapper_for(decoration: Any) -> Callable[..., Any]:
    function = decoration.function
    # A function is pickled by its name, which only the `@` form hands over to the wrapper.
    module = sys.modules.get(getattr(function, "__module__", ""))
    if type(function) is not FunctionType or getattr(module, function.__name__, None) is function:
        return Decorated(decoration)

    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        result = decoration.likeliest(args, kwargs)
        return decoration.call(args, kwargs) if result is MISS else result

    decorated.decoration = decoration  # type: ignore[attr-defined]
    return decorated


class Decorated:
    """A bound method or another callable. Its attributes are those of the original."""

    decoration: Any
    __wrapped__: Any

    def __init__(self, decoration: Any) -> None:
        function = decoration.function
        vars(self).update(decoration=decoration, __wrapped__=function, __doc__=function.__doc__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.decoration.likeliest(args, kwargs)
        return self.decoration.call(args, kwargs) if result is MISS else result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and type(self.__wrapped__) is FunctionType
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__setstate__"):  # Copying goes by `__reduce__`.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __copy__(self) -> Decorated:
        return Decorated(self.decoration.applied_to(copy.copy(self.__wrapped__)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Decorated, (self.decoration,)


class DecoratedLink:
    """A link whose calls are compiled. It and the original have one dictionary of attributes."""

    __slots__ = ()
    undecorated: Link
    __call__: Any

    def __copy__(self) -> Link:
        return decorated_link(copy.copy(self.undecorated), self.__call__.decoration)

    def __deepcopy__(self, memo: dict[int, Any]) -> Link:
        link = copy.deepcopy(self.undecorated, memo)
        return memo.get(id(self)) or decorated_link(link, copy.copy(self.__call__.decoration))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return decorated_link, (self.undecorated, self.__call__.decoration)


def decorated_link(link: Any, decoration: Any) -> Link:
    """Return a link of a new subclass. `decoration` takes the original as its first argument."""

    def __call__(self: DecoratedLink, /, *args: Any, **kwargs: Any) -> Any:
        args = (self.undecorated, *args)
        result = decoration.likeliest(args, kwargs)
        return decoration.call(args, kwargs) if result is MISS else result

    __call__.decoration = decoration  # type: ignore[attr-defined]
    base = type(link)
    members = {"__slots__": ("undecorated",), "__call__": __call__, "__doc__": base.__doc__}
    for cls in base.__mro__:
        for name, member in vars(cls).items():
            if type(member) is MemberDescriptorType:
                members.setdefault(name, _forwarding(name))
    metaclass: Any = type(base)
    twin = object.__new__(metaclass(base.__name__, (DecoratedLink, base), members))
    object.__setattr__(twin, "__dict__", vars(link))
    object.__setattr__(twin, "undecorated", link)
    return twin


def _forwarding(name: str) -> property:
    """Slots are not in the dictionary, and so have to be shared one by one."""
    return property(
        lambda self: getattr(self.undecorated, name),
        lambda self, value: setattr(self.undecorated, name, value),
    )
