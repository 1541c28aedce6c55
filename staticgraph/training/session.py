"""A trainer that the caller drives, step by step."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from staticgraph.core.followed import note_first_update
from staticgraph.core.link import Link
from staticgraph.core.serializer import Deserializer, serialize_if_able
from staticgraph.core.stored_values import serialize_values
from staticgraph.core.summary import DictSummary
from staticgraph.core.variable import Variable, as_array
from staticgraph.data.convert import call_with, concat_examples
from staticgraph.data.iterators.serial import next_converted
from staticgraph.devices.device import get_device
from staticgraph.initializers import as_initializer
from staticgraph.serializers.random_state import serialize_global_state
from staticgraph.support.configuration import get_dtype, using_config
from staticgraph.training.metrics import Metrics
from staticgraph.training.model_state import LinkAttributes, serialize_gradients
from staticgraph.training.passes import Passes
from staticgraph.training.steps import compiled, inference


class TrainingListener:
    """Override the events that you want to hear of."""

    def on_training_begin(self, session: Session) -> None:
        """The session has been made."""

    def on_training_batch(self, session: Session) -> None:
        """The parameters have been updated."""

    def on_validation_batch(self, session: Session) -> None:
        """A batch has been validated."""

    def on_epoch(self, session: Session) -> None:
        """An epoch has ended, and `session.training_result` describes it."""

    def on_training_end(self, session: Session) -> None:
        """The session is being closed."""


@dataclass
class TrainingConfig:
    """How a `Session` trains.

    `loss` and each evaluator are functions of the model's output and the labels; evaluators are a
    list, or a dictionary by name. `initializer` fills the weights in `Session.initialize`.
    `static` is as in `StandardUpdater`.
    """

    loss: Callable[..., Variable]
    optimizer: Any
    evaluators: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = ()
    devices: Sequence[Any] = ()
    listeners: Sequence[TrainingListener] = ()
    initializer: Any = None
    static: bool | None = True


class TrainingResult(NamedTuple):
    """Counts, and means per example under keys such as 'train_loss' and 'validate_accuracy'."""

    epoch: int
    iteration: int
    evaluations: dict[str, float]


class GradientCollector:
    """What `Session.gradient_collector` yields."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def backward(self, loss: Variable) -> None:
        """Add the gradients of `loss` to those collected since the last `step`."""
        with self._session._timing("backward"):
            loss.backward(loss_scale=self._session.optimizer._loss_scale)
        self._session._has_gradients = True


class _Steps(NamedTuple):
    """A session's arithmetic, as functions that hold no reference to the session."""

    forward: Callable[..., Any]
    measure: Callable[..., Any]
    update: Callable[..., Any]
    train: Callable[..., Any]


def _make_steps(
    model: Link, optimizer: Any, measures: dict[str, Any], static: bool | None
) -> _Steps:
    def forward(inputs: Any) -> Any:
        return call_with(model, inputs)

    def measure(outputs: Any, labels: Any) -> dict[str, Any]:
        return {name: function(outputs, labels) for name, function in measures.items()}

    def update() -> None:
        optimizer.update()
        model.cleargrads()

    def train(inputs: Any, labels: Any) -> dict[str, Any]:
        values = measure(forward(inputs), labels)
        values["loss"].backward(loss_scale=optimizer._loss_scale)
        update()
        return values

    return _Steps(*[compiled(step, static, model) for step in (forward, measure, update, train)])


class Session(contextlib.AbstractContextManager["Session"]):
    """Trains `model` by `fit`, or by hand with `forward`, `loss`, `backward` and `step`.

    `metrics` gets the seconds that each call took, under its name, and each epoch's evaluations.
    `steps` holds the compiled functions, for `staticgraph.stats` and `staticgraph.explain`.
    """

    def __init__(self, model: Link, config: TrainingConfig) -> None:
        if len(config.devices) > 1:
            raise ValueError("a Session runs on one device; for several, use a ParallelUpdater")
        self.model, self.config, self.optimizer = model, config, config.optimizer
        self.devices = [get_device(device) for device in config.devices] or [model.device]
        self.evaluators = _named_evaluators(config.evaluators)
        self.metrics = Metrics()
        model.to_device(self.devices[0]).cleargrads()
        if self.optimizer.target is not model:  # Setting it up again would drop its hooks.
            self.optimizer.setup(model)
        measures = {"loss": config.loss, **self.evaluators}
        self.steps = _make_steps(model, self.optimizer, measures, config.static)
        self._epoch = self._iteration = 0
        self._summary = DictSummary()
        self._last_epoch: dict[str, float] = {}
        self._has_gradients = self._has_begun = self._closed = False
        self._awaits_initializer = config.initializer is not None
        self._links, self._passes = LinkAttributes(), Passes()
        self._is_validating = False
        self.notify_listeners("on_training_begin")

    def initialize(self, *shapes: Any) -> None:
        """Size every parameter, and redraw the weights if the config has an initializer.

        Give each input's shape, batch axis included, or a pair of a shape and a dtype.
        """
        specs = [s if s and np.iterable(s[0]) else (s, get_dtype()) for s in shapes]
        with inference(), self.devices[0].create_context():
            self.model(*[self.devices[0].xp.zeros(shape, dtype) for shape, dtype in specs])
        for link in self.model.links():
            if hasattr(link, "reset_state"):
                link.reset_state()
        for param in self.model.params(False) if self.config.initializer is not None else ():
            if param.ndim > 1:
                as_initializer(self.config.initializer)(
                    values := np.empty(param.shape, param.dtype)
                )
                param.copydata(Variable(values))
        self._awaits_initializer = False

    def iterate_dataset(
        self, dataset: Any, batch_size: int, shuffle: bool = True
    ) -> Iterator[tuple[Any, Any]]:
        """Yield one pass of `(inputs, labels)`. Labels are each example's last field."""
        with self._passes.over(dataset, batch_size, shuffle) as iterator:
            while len(dataset) and iterator.epoch == 0:
                arrays = next_converted(iterator, concat_examples, self.devices[0])
                if not isinstance(arrays, tuple) or len(arrays) < 2:
                    raise TypeError(
                        "each example must be a tuple of one or more inputs and a label"
                    )
                yield arrays[0] if len(arrays) == 2 else arrays[:-1], arrays[-1]

    def forward(self, inputs: Any) -> Any:
        """Run the model for training, on an array or a tuple of arrays."""
        with self._timing("forward"):
            return self.steps.forward(inputs)

    def loss(self, outputs: Any, labels: Any) -> Variable:
        """Return the loss, and count it and the evaluators towards this epoch's means."""
        with self._timing("loss"):
            return self._count("train", self.steps.measure(outputs, labels), labels)

    @contextlib.contextmanager
    def gradient_collector(self) -> Iterator[GradientCollector]:
        """Within this block, the model is in training mode and its results have gradients."""
        with using_config("train", True), using_config("enable_backprop", True):
            yield GradientCollector(self)

    def step(self) -> None:
        """Update the parameters from the collected gradients, and clear those."""
        with self._timing("step"):
            if not self._has_gradients and all(p.grad is None for p in self.model.params()):
                raise RuntimeError("there are no gradients; call a collector's backward first")
            self.steps.update()
        self._count_update()

    def train_batch(self, inputs: Any, labels: Any) -> Variable:
        """Do `forward`, `loss`, `backward` and `step` as one schedule, and return the loss."""
        with self._timing("train_batch"), self.gradient_collector():
            loss = self._count("train", self.steps.train(inputs, labels), labels)
        self._count_update()
        return loss

    def evaluate(self, inputs: Any) -> Any:
        """Return the model's output in test mode."""
        with self._timing("evaluate"), inference():
            return self.steps.forward(inputs)

    def validate_batch(self, inputs: Any, labels: Any) -> Variable:
        """Return the loss in test mode, and count it and the evaluators as validation."""
        outputs = self.evaluate(inputs)
        with inference():
            loss = self._count("validate", self.steps.measure(outputs, labels), labels)
        self.notify_listeners("on_validation_batch")
        return loss

    def end_epoch(self) -> None:
        """Close this epoch's means, add them to `metrics` and tell the listeners."""
        self._begin()
        self._last_epoch, self._summary = self._summary.float_means(), DictSummary()
        self._epoch += 1
        self._passes.forget_loaded()
        self._is_validating = False
        self.optimizer.new_epoch(auto=self.optimizer.use_auto_new_epoch)
        for name, mean in self._last_epoch.items():
            self.add_metric(name, mean)
        self.notify_listeners("on_epoch")

    def fit(
        self, dataset: Any, epochs: int, batch_size: int, validation: Any = None
    ) -> TrainingResult:
        """Train for whole epochs, validating after each. A resumed epoch counts as the first."""
        for _ in range(epochs):
            if not (self._is_validating and self._passes.are_loaded):
                self._is_validating = False
                for batch in self.iterate_dataset(dataset, batch_size):
                    self.train_batch(*batch)
            if validation is not None:
                self._is_validating = True
                for batch in self.iterate_dataset(validation, batch_size, shuffle=False):
                    self.validate_batch(*batch)
            self.end_epoch()
        return self.training_result

    @property
    def training_result(self) -> TrainingResult:
        """The means of the epoch under way, or of the last one if none is."""
        return TrainingResult(
            self._epoch, self._iteration, self._summary.float_means() or dict(self._last_epoch)
        )

    def add_metric(self, name: str, value: Any) -> None:
        self.metrics.add_metric(name, as_array(value))

    def notify_listeners(self, event: str | Callable[[Any], Any]) -> None:
        """Call `event(listener)` for each listener, or each one's method of that name."""
        for listener in self.config.listeners:
            if callable(event):
                event(listener)
            elif hasattr(listener, event):
                getattr(listener, event)(self)

    def serialize(self, serializer: Any) -> None:
        """Save or load all that the session needs to go on, even in the midst of an epoch."""
        models = {"model": self.model}
        if is_loading := isinstance(serializer, Deserializer):
            self._links.note(models)
        self.optimizer.serialize(serializer["optimizer"])
        self.model.serialize(serializer["model"])
        self._links.serialize(serializer["links"], models)
        self._epoch = serializer("epoch", self._epoch)
        self._iteration = serializer("iteration", self._iteration)
        self._is_validating = serializer("is_validating", self._is_validating)
        self._has_gradients = serializer("has_gradients", self._has_gradients)
        self._summary.serialize(serializer["summary"])
        self._passes.serialize(serializer["passes"])
        last_epoch = serialize_values(serializer["last_epoch"], self._last_epoch)
        self._last_epoch = self._last_epoch if last_epoch is None else last_epoch
        self.metrics.serialize(serializer["metrics"])
        for number, listener in enumerate(self.config.listeners):
            serialize_if_able(listener, serializer["listeners"], str(number))
        if is_loading:
            self.model.cleargrads()
        has_gradients = any(param.grad is not None for param in self.model.params())
        serialize_gradients(serializer["gradients"], models, has_gradients)
        self._awaits_initializer = serializer("awaits_initializer", self._awaits_initializer)
        # Last, because sizing a parameter from the file draws numbers.
        serialize_global_state(serializer["random"])

    def close(self) -> None:
        """Tell the listeners, and drop uncommitted gradients. The model keeps its parameters."""
        if not self._closed:
            self.notify_listeners("on_training_end")
            self.model.cleargrads()
            self._closed = True

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self) -> None:
        """From here on, what changes is part of the run, and no longer of the script."""
        if not self._has_begun:
            note_first_update(self.optimizer)
            self._links.note({"model": self.model})
            self._has_begun = True

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        if self._closed:
            raise RuntimeError("this Session is closed; make another to go on")
        if self._awaits_initializer:
            raise RuntimeError("the config has an initializer; call initialize(shape) to apply it")
        self._begin()
        start = time.perf_counter()
        yield
        self.metrics.add_duration(name, time.perf_counter() - start)

    def _count(self, stage: str, values: dict[str, Any], labels: Any) -> Variable:
        examples = len(labels)
        self._summary.add({f"{stage}_{name}": (v, examples) for name, v in values.items()})
        return values["loss"]

    def _count_update(self) -> None:
        self._has_gradients = False
        self._iteration += 1
        self.notify_listeners("on_training_batch")


def _named_evaluators(evaluators: Any) -> dict[str, Callable[..., Any]]:
    if isinstance(evaluators, Mapping):
        named = dict(evaluators)
    else:
        named = {getattr(each, "__name__", type(each).__name__): each for each in evaluators}
    if len(named) < len(evaluators) or "loss" in named:
        raise ValueError("evaluators need distinct names other than 'loss'; give a dictionary")
    return named
