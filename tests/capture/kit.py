"""What the hazard cases are written with."""

import numpy as np

from staticgraph.devices.device import CPU
from staticgraph.support.arrays import is_gpu_array

device = CPU
"""Where the data is made. The GPU tests change it."""

MUST_REPLAY, MUST_COMPILE, MAY_FALL_BACK = "replay", "compile", "fall back"
"""How a case has to run: mostly without its Python; always compiled; in any way."""


def case(way, max_traces=3, max_followed=None):
    """Declare a case: a function of the framework and a decorator that returns what it saw.

    The bounds hold for each function that it decorates. Under `MUST_REPLAY`, the default for
    `max_followed` is half of the calls that compile nothing.
    """

    def declare(function):
        function.way, function.max_traces, function.max_followed = way, max_traces, max_followed
        return function

    return declare


def batches(count, shape=(6, 4), seed=1):
    return device.send(list(np.random.RandomState(seed).randn(count, *shape).astype(np.float32)))


def labels(count, size=6, classes=3, seed=2):
    return device.send(
        list(np.random.RandomState(seed).randint(0, classes, (count, size)).astype(np.int32))
    )


def zeros(shape):
    return device.xp.zeros(shape, np.float32)


def snap(value):
    """Copy a value as it is right now, with Variables turned into arrays."""
    if isinstance(value, dict):
        return {key: snap(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(snap(item) for item in value)
    value = getattr(value, "array", value)
    if is_gpu_array(value):
        return value.get()
    return np.array(value) if isinstance(value, (np.ndarray, np.generic)) else value


def params(model):
    return snap(dict(sorted(model.namedparams())))


def grads(model):
    return snap({name: p.grad for name, p in sorted(model.namedparams())})


def attempt(function, *args):
    """What the call returns, or the name of the exception that it raises."""
    try:
        return snap(function(*args))
    except Exception as error:
        return type(error).__name__


def probe(fw, model, *args, **kwargs):
    """One forward and backward pass; returns the output and the gradients."""
    model.cleargrads()
    y = model(*args, **kwargs)
    fw.functions.sum(fw.functions.sin(y)).backward()
    return [snap(y), grads(model)]


def probes(fw, model, *args, **kwargs):
    """Four passes over different batches: enough to trace, verify and replay."""
    return [probe(fw, model, x, *args, **kwargs) for x in batches(4)]


def mlp(fw):
    """An undecorated 4-5-3 network to derive from; keywords become attributes."""

    class MLP(fw.Chain):
        def __init__(self, **attributes):
            super().__init__()
            with self.init_scope():
                self.l1 = fw.links.Linear(4, 5)
                self.l2 = fw.links.Linear(5, 3)
            for name, value in attributes.items():
                setattr(self, name, value)

        def body(self, x):
            return self.l2(fw.functions.tanh(self.l1(x)))

        def forward(self, x):
            return self.body(x)

    return MLP


def decorated_mlp(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x)

    return Net


def training_step(fw, jit, model, optimizer):
    optimizer.setup(model)

    @jit
    def step(x, t):
        model.cleargrads()
        loss = fw.functions.softmax_cross_entropy(model(x), t)
        loss.backward()
        optimizer.update()
        return loss

    return step


def train(step, model, count=4):
    pairs = zip(batches(count), labels(count), strict=True)
    return [[snap(step(x, t)), params(model)] for x, t in pairs]


def assert_same(expected, seen, where=""):
    """Compare types, shapes and dtypes exactly, and floats to rounding."""
    assert type(seen) is type(expected), where
    if is_gpu_array(expected):
        expected, seen = expected.get(), seen.get()
    if isinstance(expected, dict):
        assert list(seen) == list(expected), where
        for key in expected:
            assert_same(expected[key], seen[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(seen) == len(expected), where
        assert_same(dict(enumerate(expected)), dict(enumerate(seen)), where)
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(seen, expected, 1e-4, 1e-5, err_msg=where, strict=True)
    else:
        np.testing.assert_array_equal(seen, expected, err_msg=where, strict=True)


def calls(function, count=4):
    """Call a function on several batches, and return copies of its results."""
    return [snap(function(x)) for x in batches(count)]
