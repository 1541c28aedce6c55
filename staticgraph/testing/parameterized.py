"""Test classes that run once for each set of parameters."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def product_dict(*parameters: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return every way to take one dictionary from each list, merged."""
    choices = itertools.product(*parameters)
    return [{key: value for part in parts for key, value in part.items()} for parts in choices]


def product(parameter: Any) -> list[dict[str, Any]]:
    """Return every combination of a dictionary's lists of values, or `product_dict` of a list."""
    if not isinstance(parameter, Mapping):
        return product_dict(*parameter)
    return product_dict(*([{key: value} for value in parameter[key]] for key in sorted(parameter)))


class _Variants(list[type]):
    """Takes the decorated class's name: runners ignore it, and another `parameterize` reads it."""


def parameterize(*params: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Replace a test class, in its module, by a subclass for each dictionary of attributes."""

    def decorate(decorated: Any) -> _Variants:
        variants = _Variants()
        for base in decorated if isinstance(decorated, _Variants) else [decorated]:
            namespace = vars(sys.modules[base.__module__])
            if isinstance(decorated, _Variants):
                del namespace[base.__name__]
            for number, attributes in enumerate(params):
                name = f"{base.__name__}_param_{number}"
                members = {key: staticmethod(value) for key, value in attributes.items()}
                namespace[name] = type(name, (base,), {**members, "__module__": base.__module__})
                variants.append(namespace[name])
        return variants

    return decorate
