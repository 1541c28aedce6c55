"""Hyperparameters, and the rule that updates one parameter."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.core.scalars import Counter, Setting
from staticgraph.core.serializer import Checker, Deserializer
from staticgraph.core.variable import Variable
from staticgraph.devices.device import device_of, move_beside
from staticgraph.errors import explained
from staticgraph.ir import ops
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python, suspended
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, working_on


class Hyperparameter:
    """Named settings. One that is not set here is looked up in the parent."""

    __slots__ = ("_settings", "_parent", "_ranges", "_groups", "_late_paths")
    _late_paths: list[str]  # The parameters of a group that was added after training began.
    _groups: tuple[Group, ...]
    _settings: dict[str, Setting]
    _parent: Hyperparameter | None
    _ranges: dict[str, tuple[float, float]]  # Shared with the parent, where values are mostly set.

    def __init__(self, parent: Hyperparameter | None = None) -> None:
        self._settings = {}
        self._parent = parent
        self._groups, self._late_paths = (), []
        self._ranges = {} if parent is None else parent._ranges

    @property
    def parent(self) -> Hyperparameter | None:
        return self._parent

    def _setting(self, name: str) -> Setting:
        owner: Hyperparameter | None = self
        while owner is not None:
            if name in owner._settings:
                return owner._settings[name]
            owner = owner._parent
        raise AttributeError(f"there is no hyperparameter named {name!r}")

    def __getattr__(self, name: str) -> Any:
        if name in Hyperparameter.__slots__:  # Not set yet, while being copied or unpickled.
            raise AttributeError(name)
        return self._setting(name).read()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Hyperparameter.__slots__:
            super().__setattr__(name, value)
        else:
            self._settings[name] = self._checked(name, Setting(value))
            for group in self._groups:
                group._follow_rate()

    def confine(self, name: str, low: float, high: float) -> None:
        """Refuse values outside an open range, now and whenever the setting is assigned."""
        self._ranges[name] = low, high
        self._checked(name, self._setting(name))

    def _checked(self, name: str, setting: Setting) -> Setting:
        if name in self._ranges and setting.array is not None:
            low, high = self._ranges[name]
            if not low < setting.array < high:
                keep_python(Obstacle.UNGUARDED, f"it tries a value that {name} cannot have")
                raise ValueError(
                    explained(
                        f"{name} cannot be {setting.value}.",
                        cause="the update would divide by zero, or have no real value.",
                        fix=f"give a number above {low} and below {high}.",
                    )
                )
        return setting

    def __delattr__(self, name: str) -> None:
        if self._settings.pop(name, None) is None:
            raise AttributeError(f"{name!r} is not set here")

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # Chainer pickled it.
            self.__init__()  # type: ignore[misc]
        for name, value in (state if isinstance(state, dict) else state[1]).items():
            setattr(self, name, value)

    def __copy__(self) -> Hyperparameter:
        clone = Hyperparameter(self._parent)
        clone._settings.update(self._settings)
        clone._ranges = self._ranges
        return clone

    def operand(self, name: str) -> Any:
        """Return a number for use with NumPy's operators and ufuncs.

        Under `static_graph` it is an input of the schedule, so changing it costs nothing.
        """
        return self._setting(name).operand()

    def get_dict(self) -> dict[str, Any]:
        """Return every setting, inherited ones included."""
        inherited = {} if self._parent is None else self._parent.get_dict()
        return inherited | {name: setting.read() for name, setting in self._settings.items()}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in sorted(self.get_dict().items()))
        return f"Hyperparameter({settings})"


class Group(Hyperparameter):
    """The settings of some parameters, between their optimizer's and each one's own.

    Its learning rate is `lr_scale` times the optimizer's, so that any schedule moves both.
    """

    __slots__ = ()

    @property
    def lr(self) -> Any:
        """The learning rate, which Adam calls `alpha`."""
        return self._setting(self._rate_name() or "lr").read()

    def _rate_name(self) -> str | None:
        assert self._parent is not None
        settings = self._parent._settings
        return "lr" if "lr" in settings else "alpha" if "alpha" in settings else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Hyperparameter.__slots__:
            super().__setattr__(name, value)
            return
        assert self._parent is not None
        rate, known = self._rate_name(), self._parent._settings
        if rate is not None and name in ("lr", rate):
            if not (whole := getattr(self._parent, rate)):
                cause = f"it is kept as a multiple of the optimizer's {rate}, which is 0."
                raise ValueError(explained(f"a group cannot take {name}.", cause, "give lr_scale."))
            name, value = "lr_scale", value / whole
        elif name not in known and not (rate and name == "lr_scale"):
            cause, fix = "its optimizer has no such setting.", f"give one of {', '.join(known)}."
            raise TypeError(explained(f"a group cannot take {name}.", cause, fix))
        super().__setattr__(name, value)
        self._follow_rate()

    def __delattr__(self, name: str) -> None:
        is_rate = name in ("lr_scale", "lr", rate := self._rate_name())
        super().__delattr__("lr_scale" if is_rate else name)
        if is_rate:
            super().__delattr__(str(rate))

    def over(self, below: Hyperparameter | None) -> Hyperparameter:
        """Return what has this group's settings, now and later, and otherwise those of `below`."""
        if below is self._parent:
            return self
        view = Hyperparameter(below)
        view._settings = self._settings
        return view

    def _follow_rate(self) -> None:
        if "lr_scale" in self._settings and (rate := self._rate_name()):
            self._settings[rate] = Setting(getattr(self._parent, rate) * self.lr_scale)


class HyperparameterProxy:
    """A class attribute that stands for an entry of the instance's `hyperparam`."""

    def __init__(self, attr_name: str) -> None:
        self._attr_name = attr_name

    def __get__(self, obj: Any, type: Any = None) -> Any:
        return self if obj is None else getattr(obj.hyperparam, self._attr_name)

    def __set__(self, obj: Any, value: Any) -> None:
        setattr(obj.hyperparam, self._attr_name, value)


class Stepping:
    """What optimizers and rules share: a count of updates, and hooks around each."""

    _steps: Counter
    _hooks: dict[str, tuple[str, Any]]

    def _reset(self) -> None:
        self._steps = Counter()
        self._hooks = {}

    @property
    def t(self) -> int:
        """The number of updates so far."""
        return self._steps.read()

    @t.setter
    def t(self, count: int) -> None:
        self._steps = Counter(count)

    def t_operand(self) -> Any:
        """Return `t` for NumPy arithmetic. Under `static_graph` it is an input of the schedule."""
        return self._steps.operand()

    def add_hook(self, hook: Any, name: str | None = None, timing: str = "auto") -> None:
        """Register a callable to run before ('pre') or after ('post') each update."""
        if not callable(hook):
            raise TypeError(f"a hook must be callable, and a {type(hook).__name__} is not")
        if timing not in ("pre", "post", "auto"):
            raise ValueError(f"timing must be 'pre', 'post' or 'auto', not {timing!r}")
        name = name or getattr(hook, "name", None) or getattr(hook, "__name__", None)
        if name is None:
            raise ValueError("this hook has no name of its own; give add_hook one")
        if name in self._hooks:
            raise KeyError(f"there is already a hook named {name!r}")
        self._hooks[name] = (getattr(hook, "timing", "pre") if timing == "auto" else timing, hook)

    def remove_hook(self, name: str) -> None:
        del self._hooks[name]

    def _hooks_at(self, timing: str) -> list[Any]:
        return [hook for when, hook in self._hooks.values() if when == timing]


class UpdateRule(Stepping):
    """Updates one parameter. Subclasses define `update_core`, and `init_state` if they have any.

    Write them with NumPy's in-place operators on `param.array`, `param.grad` and `self.state`.
    """

    _use_fp32_update = False
    _came_late = False  # Whether its parameter joined the target after `setup`.
    _fp32_param: Variable | None = None
    _loaded_fp32: Array = None  # A stored copy, until the parameter has been loaded too.

    def __init__(self, parent_hyperparam: Hyperparameter | None = None) -> None:
        self._reset()
        self._state: dict[str, Any] | None = None
        self.enabled = True
        self.hyperparam = Hyperparameter(parent_hyperparam)

    @property
    def state(self) -> Any:
        """The dictionary that `init_state` filled, or None before the first update."""
        if slot.recorder is not None and self._state is not None:
            slot.recorder.hand_out_state(self._state)
        return self._state

    def init_state(self, param: Variable) -> None:
        """Put the arrays that the rule keeps between updates into `self.state`."""

    def use_fp32_update(self, flag: bool = True) -> None:
        """Update a float16 parameter through a float32 copy, so that small steps add up."""
        self._use_fp32_update = flag

    def follow(self, param: Variable) -> None:
        """Bring the float32 copy up to a parameter that has been set, or it would undo that."""
        if self._fp32_param is None or param._data is None:
            return
        master, loaded = self._fp32_param, self._loaded_fp32
        if loaded is not None:
            self._loaded_fp32 = None
        if master.shape != param.shape:
            self._fp32_param = None
            return
        if device_of(master._data) is not device_of(param._data):
            master.to_device(param.device)
        with working_on(param):
            exact = master.array if loaded is None else param.device.send(loaded)
            is_current = exact.astype(np.float16) == param.array
            master.array[...] = unpatched.where(is_current, exact, param.array)

    def update(self, param: Variable) -> None:
        if not self.enabled:
            return
        self._steps.advance()
        if param._data is not None:
            with working_on(param):
                self._update_in_its_precision(param)
        else:
            self._run_with_hooks(param)

    def _update_in_its_precision(self, param: Variable) -> None:
        if self._use_fp32_update and param.dtype == np.float16:
            self.follow(param)  # Nothing tells of a write to its array.
            if self._fp32_param is None:
                self._fp32_param = Variable(param.array.astype(np.float32), name=param.name)
            master = self._fp32_param
            master.grad = None if param.grad is None else param.grad.astype(np.float32)
            self._update(master, param._loss_scale)
            param.array[...] = master.array
        else:
            self._update(param, param._loss_scale)

    def _update(self, param: Variable, loss_scale: float | None) -> None:
        self._prepare(param)
        if loss_scale is not None and param.grad is not None:
            param.grad /= loss_scale
            param._loss_scale = None  # Later hooks and optimizers must not allow for it again.
        self._run_with_hooks(param)

    def _run_with_hooks(self, param: Variable) -> None:
        for hook in self._hooks_at("pre") if self._hooks else ():
            hook(self, param)
        self.update_core(param)
        for hook in self._hooks_at("post") if self._hooks else ():
            hook(self, param)

    def _prepare(self, param: Variable) -> None:
        if self._state is None:
            try:
                self._state = {}
                self.init_state(param)
            except BaseException:
                self._state = None  # Half a state would break every later update.
                raise
        move_beside(param, self._state)  # The state was loaded, or the model has moved.

    def _zeros(self, param: Variable, dtype: Any = None) -> Any:
        """Return a state array. It is real, so the first step records what later steps do."""
        with suspended():
            return ops.full(param.shape, 0, param._data, dtype)

    def update_core(self, param: Variable) -> None:
        """Change `param.array` in place."""
        if param.xp is np:
            self.update_core_cpu(param)
        else:
            self.update_core_gpu(param)

    def update_core_cpu(self, param: Variable) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update_core")

    def update_core_gpu(self, param: Variable) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update_core")

    def update_core_chainerx(self, param: Variable) -> None:
        """ChainerX's devices hold NumPy's and CuPy's arrays, so nothing here calls this."""
        UpdateRule.update_core(self, param)

    def serialize(self, serializer: Any) -> None:
        """Save or load the count and the state. The optimizer looks after the settings."""
        self.t = serializer("t", self.t)
        if self._state is not None:
            try:
                for name, value in self.state.items():
                    self._state[name] = serializer(name, value)
            except KeyError:
                if getattr(serializer, "rehearsed", serializer)("t", self.t):
                    raise
                if isinstance(serializer, Deserializer):  # It was saved before its first update.
                    self._state = None
        elif isinstance(serializer, Deserializer):
            self._state = self._load_state(serializer)

    def _load_state(self, serializer: Deserializer) -> dict[str, Any] | None:
        # Only init_state knows the names, so it runs on a dummy.
        names = self._state = {}
        try:
            self.init_state(Variable(np.zeros(1, np.float32)))
        finally:
            self._state = None
        if isinstance(serializer, Checker):
            serializer.on_failure(lambda: setattr(self, "_state", None))
        state, missing = {}, None
        for name in names:
            try:
                state[name] = serializer(name, None)
            except KeyError as error:
                missing = missing or error
        if missing and self.enabled and self.t:
            raise missing if state else NoStoredState(*missing.args)
        if missing:
            return None  # The rule had not run when it was saved.
        return None if any(value is None for value in state.values()) else state


class NoStoredState(KeyError):
    """A file holds a rule's count of steps, and none of its arrays."""


class BuiltInRule(UpdateRule):
    """A rule whose settings are keywords, with class-level defaults and zero-filled state."""

    defaults: ClassVar[dict[str, Any]] = {}  # Its optimizer's class fills these in.
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, parent_hyperparam: Hyperparameter | None = None, **settings: Any) -> None:
        super().__init__(parent_hyperparam)
        if unknown := settings.keys() - self.defaults.keys():
            raise TypeError(f"{type(self).__name__} has no setting named {min(unknown)!r}")
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in (self.defaults | given if parent_hyperparam is None else given).items():
            setattr(self.hyperparam, name, value)

    def init_state(self, param: Variable) -> None:
        self.state.update({name: self._zeros(param) for name in self.state_names})

    def update_core_cpu(self, param: Variable) -> None:
        if (grad := param.grad) is None:
            return
        if slot.recorder is None:
            self._step(param.array, grad)
        else:
            slot.recorder.step_rule(self, self._step, param.array, grad)

    update_core_gpu = update_core_cpu

    def _step(self, data: Array, grad: Array) -> None:
        """Change `data` and the state in place, reading numbers with `hyperparam.operand`."""
        raise NotImplementedError
