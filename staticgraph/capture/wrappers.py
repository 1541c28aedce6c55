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
from staticgraph.errors import explained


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

    def decorated(*args: Any, **kwargs: Any) -> Any:
        if len(args) < complete:
            share_defaults()
        result = decoration.likeliest(args, kwargs)
        return decoration.call(args, kwargs) if result is MISS else result

    def padded(*args: Any, **kwargs: Any) -> Any:
        nonlocal module  # One more free variable.
        if len(args) < complete:
            share_defaults()
        result = decoration.likeliest(args, kwargs)
        return decoration.call(args, kwargs) if result is MISS else result

    # Code for the function must not fit the wrapper: Python then refuses it as its `__code__`.
    code = function.__code__
    fits = len(code.co_freevars) == len(decorated.__code__.co_freevars)
    wrapper = functools.wraps(function)(padded if fits else decorated)
    wrapper.decoration = decoration  # type: ignore[attr-defined]
    complete = sys.maxsize if code.co_kwonlyargcount else code.co_argcount
    share_defaults = _SharedDefaults(wrapper, function).update
    return wrapper


class _SharedDefaults:
    """Nothing is told of an assignment to a function, so calls that need a default look for one."""

    def __init__(self, wrapper: Any, function: Any) -> None:
        self.wrapper, self.function = wrapper, function
        self._copy()

    def _copy(self) -> None:
        self.positional = self.wrapper.__defaults__ = self.function.__defaults__
        self.keyword = self.wrapper.__kwdefaults__ = self.function.__kwdefaults__

    def update(self) -> None:
        wrapper, function = self.wrapper, self.function
        positional, keyword = wrapper.__defaults__, wrapper.__kwdefaults__
        if positional is not self.positional:
            function.__defaults__ = self.positional = positional
        if keyword is not self.keyword:
            function.__kwdefaults__ = self.keyword = keyword
        if positional is not function.__defaults__ or keyword is not function.__kwdefaults__:
            self._copy()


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
        """Bind as the original does."""
        wrapped = self.__wrapped__
        if isinstance(wrapped, staticmethod | MethodType) or not hasattr(type(wrapped), "__get__"):
            return self
        bound = wrapped.__get__(instance, owner)
        if bound is wrapped or instance is None:
            return self
        if type(bound) is MethodType and bound.__func__ is wrapped:
            return MethodType(self, bound.__self__)
        if type(bound) is functools.partial and bound.func in (wrapped, wrapped.__call__):
            return functools.partial(self, *bound.args, **bound.keywords)
        raise TypeError(
            explained(
                f"static_graph cannot make a method of a {type(wrapped).__name__}.",
                cause=f"that binds an instance with a {type(bound).__name__} of its own.",
                fix="put @static_graph below the other decorator.",
            )
        )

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

    def __init_subclass__(cls) -> None:
        """The user's class is not told of a subclass that the user did not write."""

    def __eq__(self, other: object) -> Any:
        """`forward` gets the original, which has to find what is filed under this."""
        return self.undecorated == getattr(other, "undecorated", other)

    def __hash__(self) -> int:
        return hash(self.undecorated)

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
    if hasattr(base, "__del__"):  # The original's runs, once.
        members["__del__"] = lambda self: None
    metaclass: Any = type(base)
    cls = _forwarding_metaclass(metaclass)(base.__name__, (DecoratedLink, base), members)
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(link))
    object.__setattr__(twin, "undecorated", link)
    return twin


@functools.cache
def _forwarding_metaclass(metaclass: Any) -> Any:
    """What is assigned to `type(link)` has to reach the original's class."""

    class Forwarding(metaclass):
        def __setattr__(cls, name: str, value: Any) -> None:
            if name in ("_abc_impl", "__abstractmethods__"):  # `ABCMeta` is making this class.
                super().__setattr__(name, value)
            else:
                setattr(cls.__bases__[-1], name, value)

        def __delattr__(cls, name: str) -> None:
            delattr(cls.__bases__[-1], name)

    return Forwarding


def _forwarding(name: str) -> property:
    """Slots are not in the dictionary, and so have to be shared one by one."""
    return property(
        lambda self: getattr(self.undecorated, name),
        lambda self, value: setattr(self.undecorated, name, value),
    )
