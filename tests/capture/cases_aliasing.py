"""Hazards that come from arrays which share memory, or which are written in place."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    calls,
    case,
    labels,
    mlp,
    params,
    snap,
    train,
    training_step,
    zeros,
)


@case(MUST_REPLAY)
def argument_written_in_place(fw, jit):
    @jit
    def f(x):
        row, before = x[0], x * 1
        x *= 2
        return before, row + 0

    return [snap([f(x), x]) for x in batches(5)]


@case(MUST_COMPILE)
def write_through_a_view(fw, jit):
    @jit
    def f(x):
        y = x * 2
        before = y.sum()
        y.T[1] = 7
        y[y > 1] -= 1
        x[:, 0] += 1
        return y, before, y.sum()

    return [snap([f(x), x]) for x in batches(5)]


@case(MUST_REPLAY)
def result_is_a_view_of_the_argument(fw, jit):
    f, seen = jit(lambda x: (x[1:], fw.functions.transpose(x))), []
    for x in batches(5):
        tail, transposed = f(x)
        x += 1
        seen += [snap([tail, transposed])]
    return seen


@case(MUST_REPLAY)
def results_are_new_each_time(fw, jit):
    @jit
    def f(x):
        y = x * 2
        return [y, y.copy(), np.zeros(3), fw.Variable(np.ones(2)), {"n": len(x)}]

    seen = []
    for x in batches(6):
        result = f(x)
        result[0] += 1
        seen.append(snap(result))
        result[2] += 1
        result[3].array += 1
        result[4]["n"] = 0
        result[1].shape = (-1,)
        result[0].flags.writeable = False
    return seen


@case(MUST_COMPILE)
def buffer_reused_within_a_call(fw, jit):
    buffer = zeros(4)

    @jit
    def f(x):
        for step in range(3):
            buffer[:] = step + len(x)
            x = x * buffer
        buffer[:] = 0
        return x

    return calls(f, 5)


@case(MUST_COMPILE)
def argument_overwritten_under_another_name(fw, jit):
    buffer = np.ones((6, 4), np.float32)

    @jit
    def f(x):
        before = x * 1
        buffer[...] += 1
        return before, x * 1

    return [snap(f(buffer)) for _ in range(5)]


@case(MUST_COMPILE)
def parameter_read_through_an_alias(fw, jit):
    model = mlp(fw)()
    weights, row = model.l1.W.array, model.l2.W.array[0]
    inner = training_step(fw, lambda f: f, model, fw.optimizers.SGD(0.5))

    @jit
    def step(x, t):
        before = float(weights.sum())
        inner(x, t)
        return before, float(weights.sum()), float(row.sum())

    return train(step, model, 8)


@case(MUST_REPLAY, max_traces=2)
def parameter_held_but_not_read(fw, jit):
    model = mlp(fw)()
    twin = model.copy()
    return [train(training_step(fw, jit, model, fw.optimizers.Adam()), model, 6), params(twin)]


@case(MUST_REPLAY)
def parameters_share_a_buffer(fw, jit):
    model = mlp(fw)()
    step = training_step(fw, jit, model, fw.optimizers.SGD(0.1))
    seen, flat = train(step, model), zeros(8)
    model.l1.b.array, model.l2.b.array = flat[:5], flat[5:]
    seen += train(step, model)
    model.l2.b.array = flat[3:6]
    return [seen, train(step, model), flat]


@case(MUST_REPLAY)
def update_written_by_hand(fw, jit):
    model, target = mlp(fw)(), mlp(fw)()

    @jit
    def step(x, t):
        model.cleargrads()
        fw.functions.softmax_cross_entropy(model(x), t).backward()
        model.l1.W.array -= 0.1 * model.l1.W.grad
        model.l2.W.array = model.l2.W.array - 0.1 * np.clip(model.l2.W.grad, -0.1, 0.1)
        for mine, theirs in zip(target.params(), model.params(), strict=True):
            mine.array[...] = 0.9 * mine.array + 0.1 * theirs.array
        return model(x)

    held = model.l2.W.array
    return [train(step, model, 7), params(target), held]


@case(MUST_COMPILE)
def running_average_read_by_the_user(fw, jit):
    norm = fw.links.BatchNormalization(4)

    @jit
    def f(x):
        before = norm.avg_mean * 1
        return before, norm(x), norm.avg_mean * 1, np.median(norm.avg_var)

    return calls(f, 6)


@case(MUST_COMPILE)
def arrays_kept_by_the_call(fw, jit):
    kept = {}

    @jit
    def f(x, out):
        kept["last"] = (x * 2).sum(0)
        out.append(x + 1)

    seen = []
    for x in batches(5):
        out = []
        f(x, out)
        seen += [type(out[0]).__name__, snap(out), np.copy(kept["last"]), kept["last"] @ x.T]
    return seen


@case(MUST_REPLAY)
def numpy_promotes_and_returns_scalars(fw, jit):
    @jit
    def f(x, t):
        pixels = (abs(x) * 50).astype(np.uint8)
        results = [pixels / 255, pixels + t[:, None], x * np.float64(2), t.mean(), (t > 0).sum()]
        results += [x[0, 1], x[t, t], x.argmax(1) == t, np.where(x > 0, 1, 0.5), x.std(0), t // 2]
        return [*results, np.concatenate([t, x[0]]), np.linalg.norm(x), x.T @ x, 2 ** x.max()]

    results = [f(x, t) for x, t in zip(batches(5), labels(5), strict=True)]
    return [[type(value).__name__ for value in results[-1]], snap(results)]


@case(MUST_REPLAY)
def computed_index_out_of_range(fw, jit):
    table, count = np.arange(3.0), fw.Variable(np.zeros(1))

    @jit
    def f(x):
        count.array += 1
        found = fw.Variable(table)[(x * 2).argmax(1)]
        count.array += 10
        return found

    good, bad = np.eye(4, dtype=np.float32)[:3], np.eye(4, dtype=np.float32)[1:]
    return [[attempt(f, x), snap(count)] for x in [good] * 4 + [bad, good, bad]]


@case(MUST_REPLAY)
def seeded_inside(fw, jit):
    @jit
    def f(x):
        first = fw.functions.dropout(x)
        fw.seed(3)
        return first, fw.functions.dropout(x)

    return [calls(f, 5), snap(fw.functions.dropout(batches(1)[0]))]


@case(MUST_COMPILE)
def arrays_inside_objects(fw, jit):
    state = SimpleNamespace(last=None)

    @jit
    def f(x):
        state.last = x * 2
        return SimpleNamespace(y=x + 1)

    results = [f(x).y for x in batches(5)]
    return [type(results[0]).__name__, snap([results, state.last])]


@case(MUST_COMPILE)
def threads_share_persistent_arrays(fw, jit):
    norm, ticks = fw.links.BatchNormalization(4), itertools.count()
    f = jit(lambda x: [norm(norm(x)), next(ticks)][0])

    def work(function):
        with fw.using_config("train", False):
            return calls(function, 150)

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        return [list(pool.map(work, [f, f, norm])), type(norm.avg_mean).__name__]


@case(MUST_REPLAY)
def new_shape_meets_a_pending_update(fw, jit):
    norm = fw.links.BatchNormalization(4)
    f, twin = (jit(lambda x: fw.functions.linear(norm(x), x)) for _ in range(2))
    calls(twin)  # Shape rules run once for each shape, so `f` first meets them at 37 rows.
    return [snap([f(x), norm.avg_var]) for rows in (6, 37, 41) for x in batches(4, (rows, 4))]


@case(MUST_REPLAY)
def reshape_that_copies_misses_later_writes(fw, jit):
    F = fw.functions

    @jit
    def f(x):
        h = fw.Variable(x * 2)
        copied, viewed = F.reshape(F.transpose(h), (-1,)), F.reshape(h[1:], (-1,))
        part = copied[2:]
        h.array += 1
        return copied.array, viewed.array, (part * 2).array

    return calls(f, 5)


@case(MUST_REPLAY)
def reshape_that_copies_misses_an_update(fw, jit):
    F, model = fw.functions, mlp(fw)()
    optimizer = fw.optimizers.SGD(0.1).setup(model)

    @jit
    def step(x, t):
        before = F.reshape(F.transpose(model.l1.W), (-1,)).array
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))
        return before

    return train(step, model, 6)


@case(MUST_COMPILE)
def reshape_that_copies_is_apart_from_its_source(fw, jit):
    F = fw.functions

    @jit
    def f(x):
        h = fw.Variable(x * 2)
        first, second, third = (F.reshape(F.transpose(h), (-1,)).array for _ in range(3))
        first += 1
        second[:2] = 0
        h.array[0] = 7
        fourth = F.reshape(F.transpose(h), (-1,)).array
        fourth += float(fourth[0])
        return h.array, first, second, third, fourth

    return calls(f, 5)


@case(MUST_COMPILE, max_traces=4)
def write_after_a_real_array_was_handed_out(fw, jit):
    @jit
    def f(x):
        real = x.view()
        x *= 2
        return real + 1

    return calls(f, 8)


@case(MUST_REPLAY)
def written_argument_turns_out_to_be_a_captured_array(fw, jit):
    table = zeros((6, 4))

    @jit
    def f(x):
        x += 1
        return x + table * 2

    return [calls(f), snap(f(table[::-1]))]


@case(MUST_REPLAY)
def written_persistent_turns_out_to_be_a_captured_array(fw, jit):
    table = zeros((6, 4))
    link = fw.Link()
    link.add_persistent("state", zeros((6, 4)))

    @jit
    def f(x):
        link.state += 1
        return x + link.state + table * 2

    before = calls(f)
    link.state = table
    return [before, calls(f, 2)]


@case(MUST_REPLAY)
def reshaped_argument_comes_with_other_strides(fw, jit):
    @jit
    def f(x):
        flat, reshaped = x.ravel(), fw.functions.reshape(x, (-1,))
        x += 1
        return flat * 1, reshaped.array * 1

    return [calls(f), calls(lambda x: f(x[::-1]), 6), calls(f)]


@case(MUST_COMPILE)
def array_that_a_generator_kept_is_reshaped_by_a_later_call(fw, jit):
    kept = jit(lambda x: (a for a in [x * 2, (x * 3)[::-1]]))(zeros((6, 4)) + 1)
    whole, reversed_rows = kept

    @jit
    def f(x):
        return x.ravel() + whole.reshape(-1) + np.ravel(reversed_rows)

    return calls(f)


@case(MUST_REPLAY)
def reshape_that_copies_is_saved_apart_from_its_source(fw, jit):
    F, link = fw.functions, fw.links.Linear(4, 6)

    @jit
    def of_a_parameter(x):
        return None, link.W.T.reshape(-1)[::-1] * x.reshape(-1)

    @jit
    def of_a_result(x):
        hidden = x * 2
        return hidden, F.sin(hidden.T.reshape(-1))

    @jit
    def returned_itself(x):
        flat = (x * 2).T.reshape(-1)
        return flat, F.sin(flat[1:])

    def gradient(function, array):
        x = fw.Variable(array)
        edited, y = function(x)
        (link.W if edited is None else edited).array[...] *= -0.5
        F.sum(y).backward()
        return snap(x.grad)

    functions = of_a_parameter, of_a_result, returned_itself
    return [[gradient(function, x) for x in batches(5)] for function in functions]


@case(MUST_REPLAY)
def reshape_in_a_scan_copies_what_is_later_written(fw, jit):
    F, link = fw.functions, fw.links.Linear(2, 2)

    def body(h, x):
        return F.tanh(h * link.W.T.reshape(-1) + 1) * x.reshape(2, 2).T.reshape(-1), None

    @jit
    def last(xs):
        return F.scan(body, xs[0] * 1, xs)[0]

    def gradients(array):
        xs = fw.Variable(array)
        link.cleargrads()
        loss = F.sum(last(xs))
        link.W.array *= -1.25
        xs.array *= 2
        loss.backward()
        return snap([xs.grad, link.W.grad])

    return [gradients(x) for x in batches(5)]
