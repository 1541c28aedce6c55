"""The base of the built-in optimizers, each of which states a hyperparameter once."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, ClassVar, Self, dataclass_transform

from staticgraph.core.link import Link
from staticgraph.core.optimizer import GradientMethod
from staticgraph.core.update_rule import BuiltInRule, HyperparameterProxy
from staticgraph.errors import explained
from staticgraph.support.spellings import refuse_keywords


@dataclass_transform(eq_default=False)
class BuiltInOptimizer(GradientMethod):
    """A subclass names its `rule`, and lists its hyperparameters as a dataclass lists fields.

    They become its arguments, its attributes, and the defaults of a rule that is made alone.
    Where several share a rule, it takes those of the first.
    """

    _rule: ClassVar[type[BuiltInRule]]

    def __init_subclass__(cls, rule: type[BuiltInRule] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if rule is not None:  # Any other subclass is an ordinary one.
            made: Any = dataclasses.dataclass(cls, eq=False, repr=False)
            defaults = {field.name: field.default for field in dataclasses.fields(made)}
            cls._rule, rule.defaults = rule, vars(rule).get("defaults", defaults)
            for name in defaults:
                setattr(cls, name, HyperparameterProxy(name))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls.__module__.startswith("staticgraph."):  # Another class has arguments of its own.
            cls._check_arguments(args, kwargs)
        optimizer = super().__new__(cls)
        GradientMethod.__init__(optimizer)  # A dataclass's own __init__ calls no other.
        return optimizer

    @classmethod
    def _check_arguments(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and isinstance(args[0], Link | Iterator | list):
            raise TypeError(
                explained(
                    f"{cls.__name__} takes only hyperparameters.",
                    cause=f"it was given a {type(args[0]).__name__}.",
                    fix=f"give it the model afterwards: {cls.__name__}(...).setup(model).",
                )
            )
        known = inspect.signature(cls.__init__).parameters
        refuse_keywords(cls.__name__, {k: v for k, v in kwargs.items() if k not in known})

    def create_update_rule(self) -> BuiltInRule:
        return self._rule(self.hyperparam)
