"""The kinds of object that the walk tells apart."""

from __future__ import annotations

import enum
import functools
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from staticgraph.capture.guards.purity import is_plain
from staticgraph.capture.origins import Origin, origin_of_class, origin_of_module
from staticgraph.capture.wrappers import Decorated, DecoratedLink
from staticgraph.core.distribution import Distribution
from staticgraph.core.link import Chain, Link
from staticgraph.core.recording import Immutable
from staticgraph.core.update_rule import UpdateRule
from staticgraph.core.variable import Variable
from staticgraph.devices.device import Device
from staticgraph.ir.op import Op, slot
from staticgraph.support.arrays import loaded_cupy
from staticgraph.support.configuration import GlobalConfig
from staticgraph.support.spellings import AbsentMember

PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    Decorated: ("__wrapped__",),
}


def sharing_attributes(holder: Any) -> list[Any]:
    """Return an object, and those to which it passes the lookup of an attribute."""
    forwards = {MethodType: "__func__", Decorated: "__wrapped__"}.get(type(holder))
    forwards = "undecorated" if issubclass(type(holder), DecoratedLink) else forwards
    return [holder, *sharing_attributes(getattr(holder, forwards))] if forwards else [holder]


def is_built_in(value: Any) -> bool:
    is_ours = origin_of_class(type(value)) is Origin.FRAMEWORK
    return is_ours and isinstance(value, Link | UpdateRule) and not isinstance(value, Chain)


def is_rebuildable(value: Any) -> bool:
    """Tell whether a new instance with the same attributes could stand for this one."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if origin_of_class(kind) is not Origin.USER and not isinstance(value, Distribution):
        return False
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__") or not is_plain(kind):
        return False
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return bool(kind.__dictoffset__) and not has_slots and not isinstance(value, Variable | Link)


def shows_its_address(kind: type) -> bool:
    """Tell whether instances have the `repr` of a function, or the default one."""
    return kind is FunctionType or all("__repr__" not in vars(base) for base in kind.__mro__[:-1])


def keeps_its_identity(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return value.__closure__ is None  # A closure could hold a model.
    if isinstance(value, ModuleType | type | Op | Device | Immutable | enum.Enum | GlobalConfig):
        return True
    is_librarys = origin_of_class(type(value)) is Origin.LIBRARY
    return is_librarys and callable(value) and type(value) not in PARTS


def is_framework_fixture(value: Any) -> bool:
    if value is slot or value is loaded_cupy or isinstance(value, Op) or value is np:
        return True
    if isinstance(value, ModuleType):
        return origin_of_module(value.__name__) is Origin.FRAMEWORK
    module = getattr(value, "__module__", None) if callable(value) else None
    return origin_of_module(module) is Origin.FRAMEWORK or module in ("typing", "types")


def functions_of(member: Any) -> list[Any]:
    if origin_of_class(type(member)) is Origin.USER:  # A subclass may have state of its own.
        return []
    if isinstance(member, classmethod | staticmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset, member.fdel) if function]
    if isinstance(member, functools.cached_property):
        return [member.func]
    return [member] if isinstance(member, FunctionType) else []


def fields_of(member: Any) -> list[str]:
    """Return where a descriptor holds its functions, which its `__init__` can replace."""
    if isinstance(member, property):
        return [name for name in ("fget", "fset", "fdel") if getattr(member, name)]
    if isinstance(member, functools.cached_property):
        return ["func"]
    return ["__func__"] if isinstance(member, classmethod | staticmethod) else []


def may_be_users(member: Any, owner: type) -> bool:
    """`global_config` holds the user's callables too, as static methods of one of our classes."""
    return isinstance(member, staticmethod) or origin_of_class(owner) is Origin.USER


def is_plumbing(member: Any) -> bool:
    """Tell whether a class member only gives access to an instance's own slot or item, or none."""
    if type(member) is AbsentMember:
        return True
    return type(member).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")
