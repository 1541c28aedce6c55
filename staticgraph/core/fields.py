"""How Variables, links and rules keep their state, for the guards and replays of `capture`.

Generated code reads these fields directly, for speed. Nothing here tells a recorder anything, or
runs any of the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from staticgraph.core.link import Link
from staticgraph.core.row_gradients import RowGradient
from staticgraph.core.scalars import Counter, Setting
from staticgraph.core.variable import Variable
from staticgraph.support.arrays import Array, is_array

ARRAY, GRAD, GRAD_VAR, NODE, CALL = "_data", "_grad", "_grad_var", "_node", "_made_in"
RECORDED = frozenset({ARRAY, GRAD, GRAD_VAR, NODE, CALL})
"""The fields of a Variable whose uses a recorder is told of."""
NAME, REQUIRES_GRAD, LOSS_SCALE = "_name", "_requires_grad", "_loss_scale"
IS_SHARED = "_is_shared"
PERSISTENT, RULE_STATE, SETTINGS, RANGES = "_persistent", "_state", "_settings", "_ranges"
TABLES = frozenset(
    {SETTINGS, RULE_STATE, "_children", "_hooks", "_params", "_parent", "hyperparam"}
)
"""Fields whose type the framework never changes."""
FIXED_DEFAULTS = (
    "_in_test_mode", "_initial_device", "_local_hooks", "_set_aside", "_use_fp32_update",
    "_within_init_scope",
)  # fmt: skip
"""Fields that only instances override: their class defaults never change."""


def own_references(variable: Variable) -> int:
    """Count the references to its array that a Variable keeps, and that no code writes through."""
    array, node = variable._data, variable._node
    initializer = vars(variable).get("initializer")
    return 1 + (node is not None and node.data is array) + (initializer is array)


def replace_arrays(variable: Variable, kind: type, replacement: Callable[[Any], Array]) -> None:
    """Replace those of a Variable's arrays that are of one type."""
    if type(variable._data) is kind:
        variable._data = replacement(variable._data)
    if type(variable._grad) is kind:
        variable._grad = replacement(variable._grad)
        variable._grad_var = None if variable._grad is None else variable._grad_var
    elif type(rows := variable._grad) is RowGradient:
        arrays = [replacement(x) if type(x) is kind else x for x in (rows.indices, rows.values)]
        is_lost = any([array is None for array in arrays])
        variable._grad = None if is_lost else RowGradient(rows.rows, *arrays)
    if variable._node is not None and type(variable._node.data) is kind:
        variable._node.data = replacement(variable._node.data)


def named_arrays(link: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a link tree's arrays by path, however broken the tree is."""
    if not isinstance(link, Link) or id(link) in seen:
        return
    seen.add(id(link))
    for name, value in list(vars(link).items()):
        if isinstance(value, Variable):
            yield prefix + name, value._data
            yield f"{prefix}{name}.grad", value._grad
            state = getattr(vars(value).get("update_rule"), RULE_STATE, None) or {}
            yield from ((f"{prefix}{name}.{key}", array) for key, array in state.items())
        elif name == "_children" and type(value) is list:
            for index, child in enumerate(value):
                yield from named_arrays(child, f"{prefix}{index}/", seen)
        elif is_array(value):
            yield prefix + name, value
        else:
            yield from named_arrays(value, f"{prefix}{name}/", seen)


def state_of(rule: Any) -> tuple[dict[str, Any], Counter, dict[str, Setting]]:
    """Return a rule's arrays, its count, and its hyperparameters with the settings it holds."""
    settings = {f".{name}": value for name, value in vars(rule).items() if type(value) is Setting}
    owner = rule.hyperparam
    while owner is not None:
        settings, owner = owner._settings | settings, owner._parent
    return rule._state or {}, rule._steps, settings


def lookup_counts(optimizer: Any) -> list[int]:
    """Return how many rows there are in each of the target's gradients that has that form."""
    gradients = [param._grad for param in optimizer.target.params()]
    return [len(x.indices) for x in gradients if type(x) is RowGradient]


def parts_of(optimizer: Any) -> list[Any]:
    """Return all whose code an update runs: the optimizer, its rules and their hooks."""
    rules = [param.update_rule for param in optimizer.target.params()]
    steppers = [optimizer, *filter(None, rules + [rule for _, rule in optimizer._set_aside])]
    return steppers + [hook for stepper in steppers for _, hook in stepper._hooks.values()]
