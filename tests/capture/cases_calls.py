"""Programs of the kinds that trace-and-replay compilers get wrong: arguments, results, effects."""

import contextlib
import copy
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.capture.kit import (
    MAY_FALL_BACK,
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    case,
    decorated_mlp,
    grads,
    labels,
    mlp,
    probe,
    probes,
    snap,
)

# Buffers and the backward graph


@case(MUST_REPLAY)
def outputs_held_across_calls(fw, jit):
    model, held = decorated_mlp(fw, jit)(), []
    for x in batches(6):
        model.cleargrads()
        y = model(x)
        fw.functions.sum(y).backward()
        held += [y.array[1:], model.l1.W.grad]
        del y
    with fw.using_config("train", False), fw.no_backprop_mode():
        held += [model(x) for x in batches(6, seed=3)]
    return snap(held)


@case(MUST_REPLAY)
def output_is_input_or_parameter(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            return x, self.l1.W, y, y

    model, seen = Net(), []
    for x in map(fw.Variable, batches(6)):
        model.cleargrads()
        outputs = model(x)
        sum(fw.functions.sum(y * y) for y in outputs).backward()
        same = [outputs[0] is x, outputs[1] is model.l1.W, outputs[2] is outputs[3]]
        seen += [snap(outputs), snap(x.grad), grads(model), same]
    return seen


@case(MUST_REPLAY)
def called_twice_before_backward(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    for left, right in zip(batches(6), batches(6, seed=3), strict=True):
        model.cleargrads()
        loss = fw.functions.mean_squared_error(model(left), model(right))
        loss.backward()
        seen += [snap(loss), grads(model)]
    return seen


@case(MUST_REPLAY)
def lstm_truncated_backprop(fw, jit):
    class Net(fw.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.embed = fw.links.EmbedID(3, 4)
                self.lstm = fw.links.LSTM(4, 5)
                self.out = fw.links.Linear(5, 3)

        @jit
        def forward(self, words):
            return self.out(self.lstm(self.embed(words)))

    model, seen = Net(), []
    optimizer = fw.optimizers.SGD(0.5).setup(model)
    for window in range(8):
        if window % 3 == 0:
            model.lstm.reset_state()
        text = labels(5, seed=window)
        loss = sum(
            fw.functions.softmax_cross_entropy(model(text[i]), text[i + 1]) for i in range(4)
        )
        model.cleargrads()
        loss.backward()
        loss.unchain_backward()
        optimizer.update()
        seen += [snap([loss, model.lstm.h, model.lstm.c]), grads(model)]
    return seen


@case(MUST_REPLAY)
def gradient_accumulation(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    for i, x in enumerate(batches(12)):
        if i % 3 == 0:
            model.cleargrads()
        fw.functions.sum(model(x)).backward()
        seen.append(grads(model))
    return seen


@case(MUST_REPLAY)
def double_backward(fw, jit):
    model = decorated_mlp(fw, jit)()
    seen = probes(fw, model)
    for x in map(fw.Variable, batches(5)):
        (slope,) = fw.grad([fw.functions.sum(model(x))], [x], enable_double_backprop=True)
        model.cleargrads()
        fw.functions.sum(slope * slope).backward()
        seen += [snap(slope), snap([model.l1.W.grad, model.l2.W.grad])]
    return seen


# Arguments


@case(MUST_REPLAY)
def last_smaller_batch(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return fw.functions.sum(self.body(x), axis=0) / len(x)

    model, seen = Net(), []
    for last in batches(5, (1, 4)):
        seen += [probes(fw, model), probe(fw, model, last)]
    return seen


@case(MUST_REPLAY)
def dtype_changed(fw, jit):
    class Net(fw.Chain):
        @jit
        def forward(self, x):
            return fw.functions.tanh(x) * 0.3 + x

    model, seen = Net(), []
    for dtype in [np.float32, np.float64, np.float32]:
        for x in batches(4):
            x = fw.Variable(x.astype(dtype))
            seen += [probe(fw, model, x), snap(x.grad)]
    return seen


@case(MUST_REPLAY)
def strided_and_readonly_inputs(fw, jit):
    model, big = decorated_mlp(fw, jit)(), batches(1, (12, 8))[0]
    frozen = big[:6, :4].copy()
    frozen.flags.writeable = False
    views = [big[::2, ::2], big[:4, :6].T, big[5::-1, 3::-1], np.broadcast_to(big[0, :4], (6, 4))]
    return probes(fw, model) + [probe(fw, model, x) for x in [*views, frozen] * 2] + [big]


@case(MUST_REPLAY)
def same_array_as_two_arguments(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, a, b):
            return self.body(a) - 2 * self.body(b)

    seen = []
    for wrap in [lambda array: array, fw.Variable]:
        model = Net()
        for i, (a, b) in enumerate(zip(batches(12), batches(12, seed=3), strict=True)):
            a = wrap(a)
            b = wrap(b) if 4 <= i < 8 else a
            seen += [probe(fw, model, a, b), snap([getattr(v, "grad", None) for v in (a, b)])]
    return seen


@case(MUST_REPLAY, max_traces=4)
def structured_arguments(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, batch, bias=None, *, power=1):
            y = (self.body(batch["x"]) - self.body(batch["rest"][0])) ** power
            return y if bias is None else y + bias

    model, bias, seen = Net(), batches(1, (6, 3))[0], []
    calls = [((), {}), ((bias,), {}), ((), {"bias": -bias, "power": 2}), ((None,), {"power": 3})]
    for args, kwargs in calls:
        for x, z in zip(batches(4), batches(4, seed=3), strict=True):
            seen.append(probe(fw, model, {"x": x, "rest": [z]}, *args, **kwargs))
    return seen + [probe(fw, model, {"rest": [x], "x": z})]


@case(MAY_FALL_BACK, max_traces=20)
def dozens_of_shapes(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            wide = fw.functions.tanh(self.wide(x))
            return fw.functions.mean(wide * wide)

    def peak_megabytes():
        resource = pytest.importorskip("resource")
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

    model, data = Net(), batches(1, (550, 4))[0]
    with model.init_scope():
        model.wide = fw.links.Linear(4, 512)
    seen, before = probes(fw, model), peak_megabytes()
    for rows in range(550, 490, -1):
        seen += [probe(fw, model, data[:rows])[0] for _ in range(3)]
    return seen + ["memory bounded" if peak_megabytes() - before < 200 else "memory grew"]


# Bad data


@case(MUST_REPLAY)
def index_or_label_out_of_range(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, ids, t):
            return fw.functions.softmax_cross_entropy(self.body(self.embed(ids)), t)

    model = Net()
    with model.init_scope():
        model.embed = fw.links.EmbedID(3, 4)
    seen = [probe(fw, model, t, t) for t in labels(4)]
    good = labels(1)[0]
    for value in [3, 2**30, -1, -(2**30)]:
        bad = good.copy()
        bad[2] = value
        for pair in [(bad, good), (good, bad), (good, good)]:
            seen.append(attempt(probe, fw, model, *pair))
    return seen


@case(MUST_REPLAY)
def nan_and_inf_inputs(fw, jit):
    F = fw.functions

    class Net(fw.Chain):
        @jit
        def forward(self, x):
            return F.stack([F.relu(x), F.tanh(x), F.sigmoid(x), F.softmax(x), x * 0, x - x])

    model, data = Net(), batches(8)
    for x, value in zip(data[4:], [np.nan, np.inf, -np.inf, 1e30], strict=True):
        x[1, 2] = value
    with fw.using_config("train", False), fw.no_backprop_mode():
        return [snap(model(x)) for x in data]


@case(MUST_REPLAY)
def empty_batch(fw, jit):
    model = decorated_mlp(fw, jit)()
    seen = probes(fw, model)
    seen += [attempt(probe, fw, model, np.zeros((0, 4), np.float32)) for _ in range(4)]
    return seen + probes(fw, model)


@case(MUST_REPLAY)
def exception_then_recovery(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            y = self.body(x)
            if self.broken:
                raise KeyError("on purpose")
            return y

    model, x, seen = Net(), batches(1)[0], []
    for model.broken in [True] + [False] * 4 + [True] + [False] * 2:
        seen.append(attempt(probe, fw, model, x))
    seen += [attempt(probe, fw, model, bad) for bad in (x[:, :3], x.astype(np.int32))]
    return seen + probes(fw, model) + probes(fw, mlp(fw)())


# Side effects


@case(MUST_REPLAY)
def report_inside_forward(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x, t):
            y = self.body(x)
            loss = fw.functions.softmax_cross_entropy(y, t)
            fw.report({"loss": loss, "accuracy": fw.functions.accuracy(y, t)}, self)
            return loss

    model, reporter, observations = Net(), fw.Reporter(), []
    reporter.add_observer("main", model)
    for x, t in zip(batches(8), labels(8), strict=True):
        observations.append({})
        with reporter.scope(observations[-1]):
            probe(fw, model, x, t)
    return snap(observations)


@case(MUST_COMPILE)
def counter_and_list_append(fw, jit):
    history = []

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            self.calls += 1
            history.append(self.body(x))
            return history[-1]

    model = Net(calls=0)
    return [[probe(fw, model, x), model.calls] for x in batches(30)] + snap(history)


@case(MUST_COMPILE)
def print_inside_forward(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            print("batch of", len(x))
            return self.body(x)

    model = Net()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seen = probes(fw, model) + probes(fw, model)
    return seen + [printed.getvalue().count("batch of 6")]


@case(MUST_COMPILE, max_traces=2)
def static_code_runs_every_call(fw, jit):
    log = []

    @fw.static_code
    def note(word):
        log.append(word)

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            note("before")
            y = self.body(x)
            note("after")
            return y

    model = Net()
    return [[probe(fw, model, x), list(log)] for x in batches(6)]


# Several chains


@case(MUST_REPLAY)
def nested_decorated_chains(fw, jit):
    class Inner(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) * self.gain

    class Outer(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) * self.inner(x)

    model = Outer()
    with model.init_scope():
        model.inner = Inner(gain=1.0)
    seen = probes(fw, model.inner) + probes(fw, model)
    model.inner.gain = 2.0
    return seen + probes(fw, model) + probes(fw, model.inner)


@case(MUST_REPLAY)
def two_instances(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.activation(self.body(x))

    models = [Net(activation=f) for f in (fw.functions.relu, fw.functions.relu, fw.functions.exp)]
    return [probe(fw, model, x) for x in batches(5) for model in models]


@case(MUST_REPLAY)
def copied_and_pickled(fw, jit):
    global Picklable  # pickle finds a class by its name in the module.

    class Picklable(fw.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.layer = fw.links.Linear(4, 3)

        @jit
        def forward(self, x):
            return fw.functions.tanh(self.layer(x))

    model = Picklable()
    seen = probes(fw, model)
    clones = [copy.deepcopy(model), model.copy(), model.copy("copy"), model.copy("init")]
    for clone in [*clones, pickle.loads(pickle.dumps(model))]:
        clone.layer.W.array += 0.25
        model.cleargrads()
        seen += [probes(fw, clone), grads(model), probes(fw, model)]
    return seen


@case(MUST_REPLAY)
def two_threads(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            return self.body(x) * (1.0 if fw.config.train else -1.0)

    model, start = Net(), threading.Barrier(2)

    def work(seed, mode):
        data = batches(60, (2048, 4), seed)
        start.wait()
        with fw.no_backprop_mode():
            with fw.using_config("train", False):
                seen = [snap(model(x)) for x in data[:40]]
            with fw.using_config("train", mode):
                return seen + [snap(model(x)) for x in data[40:]]

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(2) as pool:
        seen = list(pool.map(work, [1, 2], [True, False]))
    # One thread may make all its calls while the other is in the middle of a proof.
    with fw.no_backprop_mode(), fw.using_config("train", False):
        return seen, [snap(model(x)) for x in batches(60, (2048, 4))]
