"""`Parameter`: a Variable that a link owns and an optimizer updates."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.core.variable import Variable
from staticgraph.devices.device import BUILT_IN_DEVICES, CPU, Device, get_device
from staticgraph.initializers import as_initializer
from staticgraph.support.aligned import aligned_empty
from staticgraph.support.arrays import is_array
from staticgraph.support.configuration import get_dtype


class Parameter(Variable):
    """A trainable array. Without a shape it stays empty until `initialize` gives it one."""

    update_rule: Any = None
    initializer: Any = None
    _initial_device: Device = CPU  # Afterwards too, if the user has defined its class.
    _starts_with_zeros = False  # Whether `zerograd` came before the array.
    _has_had_rule = False  # If so, an `update_rule` of None is the user's way to spare it.
    _starts_enabled = True  # What `disable_update` leaves for a rule that is yet to come.

    def __init__(
        self,
        initializer: Any = None,
        shape: Any = None,
        name: str | None = None,
        *,
        layout: Any = None,
    ) -> None:
        if layout is not None:
            raise ValueError("parameters keep Chainer's layout; the compiler chooses its own")
        # Recording uses `vars`, after which attributes are slow unless the table is unshared.
        self.__dict__ = dict(vars(self))
        if shape is None and is_array(initializer):
            super().__init__(initializer, name=name)
            self.initializer = initializer
            return
        super().__init__(name=name)
        self.initializer = as_initializer(np.nan if initializer is None else initializer)
        if shape is not None:
            self.initialize(shape)

    def initialize(self, shape: Any) -> None:
        """Make the array, fill it with the initializer and clear the gradient."""
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        array = aligned_empty(sizes, get_dtype(getattr(self.initializer, "dtype", None)))
        device = self.device
        as_initializer(self.initializer)(array)
        self.array = device.send(array)
        self.cleargrad()
        if self._starts_with_zeros:
            self._starts_with_zeros = False
            self.zerograd()

    @property
    def requires_grad(self) -> bool:
        """False freezes the parameter: it gets no gradient, and optimizers pass over it."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if not isinstance(required, bool | np.bool_):
            raise TypeError(f"requires_grad is True or False, not a {type(required).__name__}")
        if required != self._requires_grad:
            if slot.recorder is not None:
                slot.recorder.note_new_node(self)
            # The steps that have used it keep the old node, since they saved only what it needed.
            self._requires_grad, self._node = bool(required), None

    @property
    def dtype(self) -> np.dtype[Any]:
        if self._data is None:
            return get_dtype(getattr(self.initializer, "dtype", None))
        return self._data.dtype

    @property
    def device(self) -> Device:
        is_kept = self._data is None or not isinstance(self._initial_device, BUILT_IN_DEVICES)
        return self._initial_device if is_kept else super().device

    def to_device(self, device: Any) -> None:
        target = get_device(device)
        if self._data is None or not isinstance(target, BUILT_IN_DEVICES):
            self._initial_device = target
        elif not isinstance(self._initial_device, BUILT_IN_DEVICES):
            self._initial_device = CPU
        super().to_device(target)

    def copydata(self, var: Variable) -> None:
        if self._data is None and var._data is not None:
            self.initialize(var.shape)
        if self._data is not None:
            super().copydata(var)
            self.note_new_values()

    def note_new_values(self) -> None:
        """Bring the copy of `use_fp32_update` up to date now, since a save may come next."""
        if self.dtype == np.float16 and hasattr(self.update_rule, "follow"):
            self.update_rule.follow(self)

    def addgrad(self, var: Variable) -> None:
        if self._data is None and var.grad is not None:
            self.initialize(var.shape)
        super().addgrad(var)

    def cleargrad(self) -> None:
        if self._data is None and self._starts_with_zeros:
            self._starts_with_zeros = False
        self._set_grad(None)

    def zerograd(self) -> None:
        if not self._requires_grad:
            self.cleargrad()
        elif self._data is None:
            self._starts_with_zeros = True
        else:
            super().zerograd()

    def update(self) -> None:
        """Apply this parameter's update rule to its gradient, unless it is frozen."""
        rule = self.update_rule
        if rule is not None and self._requires_grad:
            if self._data is not None:
                rule.update(self)
            elif rule.enabled:  # An optimizer spares rules and hooks what has no array yet.
                rule._steps.advance()
