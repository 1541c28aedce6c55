"""Programs that could tell a tracer from an array, or compiled code from NumPy's."""

import collections.abc
import contextlib
import ctypes
import json
import queue
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.capture.kit import (
    MAY_FALL_BACK,
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    calls,
    case,
    grads,
    mlp,
    params,
    snap,
)

# Identity and type


@case(MUST_COMPILE)
def argument_is_a_known_array(fw, jit):
    default, other = batches(2)
    seen = []
    for is_default in [
        lambda x: x is default,
        lambda x: id(x) == id(default),
        lambda x: any(x is known for known in [default]),
    ]:
        f = jit(lambda x, test=is_default: fw.functions.sum(x) * (2 if test(x) else 3))
        seen += [snap(f(x)) for x in [default] * 4 + [other, default.copy(), default]]
    return seen


@case(MUST_COMPILE)
def cache_keyed_by_id(fw, jit):
    arrays, squares = batches(5), {}

    @jit
    def f(x):
        if id(x) not in squares:
            squares[id(x)] = x * x
        return fw.functions.sum(squares[id(x)])

    return [[snap(f(x)) for x in arrays * 3], set(squares) == set(map(id, arrays))]


@case(MUST_COMPILE)
def exact_types_are_asked(fw, jit):
    questions = [
        lambda x: type(x) is np.ndarray,
        lambda x: type(x * 2).__name__,
        lambda x: {np.float32: "scalar"}.get(type(x.sum())),
        lambda x: [kind.__name__ for kind in map(type, [x])],
        lambda x: isinstance(x.sum(), collections.abc.Sized),
        lambda x: hasattr(x.sum(), "__len__"),
    ]
    return [calls(jit(lambda x, ask=ask: (fw.functions.sum(x), ask(x)))) for ask in questions]


@case(MUST_COMPILE)
def libraries_get_real_arrays(fw, jit):
    uses = [
        lambda x: json.dumps(x.astype(np.float64).max()),
        lambda x: memoryview(x * 2).nbytes,
        lambda x: ctypes.c_float.from_buffer(x * 2).value,
        lambda x: x.__array_namespace__().tanh(x),
        lambda x: np.from_dlpack(x * 2),
    ]
    return [calls(jit(lambda x, use=use: (fw.functions.sum(x), use(x)))) for use in uses]


@case(MUST_COMPILE)
def extension_in_a_backward(fw, jit):
    def doubled(array):
        return np.frombuffer(bytes(memoryview(array)), array.dtype).reshape(array.shape) * 2

    class Double(fw.FunctionNode):
        def forward(self, inputs):
            return (doubled(inputs[0]),)

        def backward(self, indexes, grad_outputs):
            return (fw.Variable(doubled(grad_outputs[0].array)),)

    @jit
    def gradient(x):
        x = fw.Variable(x)
        fw.functions.sum(Double().apply((x,))[0] ** 2).backward()
        return x.grad

    return calls(gradient)


@case(MUST_COMPILE)
def argument_shuffled_in_place(fw, jit):
    seen = []
    for shuffle in (np.random.shuffle, np.random.default_rng(0).shuffle, random.shuffle):
        f = jit(lambda x, shuffle=shuffle: shuffle(x) or fw.functions.cumsum(x, 0))
        seen += [snap([f(x), x]) for x in batches(4)]
    return seen


@case(MUST_COMPILE)
def array_changes_its_shape_in_place(fw, jit):
    @jit
    def f(x):
        y = x * 2
        y.resize(4, 6, refcheck=False)
        return fw.functions.sum(y, 0)

    return calls(f)


# Views and copies


@case(MUST_COMPILE)
def lookup_by_a_0d_array_copies(fw, jit):
    F, table, seen = fw.functions, np.zeros((4, 2), np.float32), []

    def bumped(row):
        row += 1
        return F.sum(row)

    seen += calls(jit(lambda x: bumped(table[F.argmax(x[0]).array])))
    given = jit(lambda index: bumped(table[index]))
    return [seen, [snap(given(np.array(k))) for k in range(4)], table]


@case(MAY_FALL_BACK)
def lookup_by_a_computed_0d_array_copies(fw, jit):
    link, rows = fw.Link(), [[0], [1], [2]]
    link.table, link.tables = np.zeros((3, 3)), {"a": np.zeros((2, 3, 3))}
    link.add_persistent("count", np.array(1))
    table = link.table
    holder = type("Holder", (), {"rows": property(lambda _: table)})()
    lookups = [
        lambda self, i: self.table[self.count],
        lambda self, i: table[i.squeeze(axis=0)],
        lambda self, i: table.T[np.where(i[0] > 0, 1, 2), 1 : i[0] + 2],
        lambda self, i: np.ones(table.shape[self.count]),
        lambda self, i: table[1:].swapaxes(0, 1)[self.count],
        lambda self, i: self.tables["a"][1][..., self.count],
        lambda self, i: table[self.count :].copy(),
        lambda self, i: (lambda: table)()[self.count],
        lambda self, i: holder.rows[self.count],
        lambda self, i: (rows if i[0] > 9 else table)[self.count],
        lambda self, i: table[slice(i.squeeze())].copy(),
        lambda self, i: np.array(rows[self.count]),
    ]

    def bumped(link, i, lookup):
        row = lookup(link, i)
        row += 1
        return row

    def local(position):
        zeros = np.zeros((3, 2))
        row = zeros[position]
        row += 1
        return zeros

    functions = [(jit(bumped), lookup) for lookup in lookups]
    seen = [snap(f(link, np.array([k]), lookup)) for f, lookup in functions for k in range(3)]
    return seen, table, link.tables, jit(local)(np.array(1))


@case(MAY_FALL_BACK)
def method_of_a_real_array_fills_an_argument(fw, jit):
    table = np.arange(4.0).reshape(2, 2)
    uses = [
        lambda x: table.dot(x * 2, out=x) + 1,
        lambda x: (table + 1).cumsum(out=x, axis=-1 if x.ndim else 0) + 1,
        lambda x: table.take([1, 0], 0, out=x[::-1]) + x,
    ]
    return [[snap([f(x), x]) for x in np.ones((4, 2, 2))] for f in map(jit, uses)]


@case(MAY_FALL_BACK)
def flat_is_indexed_by_a_mask(fw, jit):
    def cleared(x):
        x.flat[x.ravel() > 0] = 0
        return x + 1

    def counted(x):
        counts = np.zeros(x.shape)
        counts.flat[x.argmax(0)] += 1
        counts.flat[x.ravel() > 0] += 1
        return counts

    return [calls(jit(f)) for f in (cleared, counted, lambda x: x.flat[x.ravel() > 0] * 2)]


@case(MUST_REPLAY)
def ufunc_fills_an_argument_from_a_method(fw, jit):
    f = jit(lambda x: np.add(x.dot(x.T @ x), 1, out=x))
    return [snap(f(x.copy())) for x in batches(6)]


@case(MAY_FALL_BACK)
def vector_is_stored_as_one_integer(fw, jit):
    @jit
    def store(x):
        counts = np.zeros(2, int)
        counts[0] = x[0]

    return [attempt(f, batches(1)[0]) for f in (store, jit(lambda x: int(x[0])))]


@case(MAY_FALL_BACK)
def numpy_refuses_floats_as_indices(fw, jit):
    table = np.ones((3, 2))
    uses = [
        lambda i: table[i],
        lambda i: table[:, i * 1],
        lambda i: table[[i]],
        lambda i: table.copy().__setitem__(i, 2),
        lambda i: table.take(i),
        lambda i: table.flat[i + 1],
        lambda i: table.compress(i + 1),
        lambda i: table.copy().put(i, 2),
        lambda i: table.repeat(i[:1] + 1),
        lambda i: fw.functions.sin(table)[i],
        lambda i: (np.asarray(i, np.int32), np.array([i], np.int8), i.__array__(np.float32)),
    ]
    functions = [(jit(use), np.zeros(size)) for use in uses for size in (0, 2)]
    return [attempt(f, index) for f, index in functions for _ in range(3)]


@case(MUST_COMPILE)
def captured_array_changes_before_backward(fw, jit):
    seen = []
    for view in (lambda a: a, lambda a: a[:2], lambda a: a.T):
        w, mask = fw.Variable(np.ones((2, 2))), np.ones((2, 2))
        f = jit(lambda w, view=view, mask=mask: fw.functions.sum(w * view(mask)))
        for _ in range(4):
            w.cleargrad()
            mask[...] = 1
            y = f(w)
            mask[0] = 5
            y.backward()
            seen.append(snap([y, w.grad]))
    return seen


@case(MUST_COMPILE)
def memory_order_shows(fw, jit):
    def flattened_then_written(x):
        y = x.T * 2
        flat = y.reshape(-1)
        y += 1
        return flat

    functions = [
        lambda x: (x.T * 2).ravel("K"),
        lambda x: np.exp(x.T).flatten("A"),
        lambda x: (x.T + 1).flags.f_contiguous,
        flattened_then_written,
    ]
    return [calls(jit(f)) for f in functions]


@case(MUST_COMPILE)
def large_array_edited_and_restored(fw, jit):
    image = np.random.rand(300, 300).astype(np.float32)

    @jit
    def occluded(x):
        whole = sum(fw.functions.mean(x[0, 0] * fw.Variable(image)) for _ in range(10))
        kept = image[:100].copy()
        image[:100] = 0
        part = fw.functions.mean(image)
        image[:100] = kept
        return whole, part

    return calls(occluded)


@case(MUST_COMPILE)
def view_of_a_view_a_thousand_deep(fw, jit):
    @jit
    def tail(signal):
        while len(signal) > 2:
            signal = signal[1:]
        return signal * 2

    return [tail(np.arange(1100.0) + k) for k in range(2)]


@case(MUST_REPLAY)
def results_held_in_any_way(fw, jit):
    f, weak = jit(lambda x: x * 2), weakref.WeakValueDictionary()
    seen = [[f(x) for x in batches(6)], [f(x)[1:] for x in batches(6)]]
    buffers = [memoryview(f(x)) for x in batches(6)]
    for k, x in enumerate(batches(6)):
        weak[k] = f(x)
    stale = [k for k, y in weak.items() if not np.array_equal(y, batches(6)[k] * 2)]
    return [seen, list(map(np.array, buffers)), stale]


# What compiled code does not know


@case(MAY_FALL_BACK)
def subclasses_of_arrays(fw, jit):
    class Clipped(np.ndarray):
        def __mul__(self, other):
            return np.asarray(self).clip(0, 1) * other

    total, double = jit(lambda x: fw.functions.sum(x)), jit(lambda x: x * 2)
    x = batches(1)[0]
    seen = [calls(total), calls(double)]
    return seen + [snap(total(np.ma.masked_less(x, 0))), snap(double(x.view(Clipped)))]


@case(MAY_FALL_BACK)
def floating_point_errors_raise(fw, jit):
    @jit
    def guarded(x):
        try:
            with np.errstate(over="raise"):
                return np.exp(x)
        except FloatingPointError:
            return x + 0

    seen = [guarded(np.float32([value])) for value in (1, 2, 3, 100)]
    log = jit(lambda x: fw.functions.log(x * x))
    seen += calls(log)
    with np.errstate(divide="raise"):
        return seen + [attempt(log, np.zeros((6, 4), np.float32))]


@case(MUST_COMPILE)
def failed_factorisation_is_caught_at_its_line(fw, jit):
    seen = []
    for factor in (fw.functions.cholesky, fw.functions.inv):

        @jit
        def f(a, factor=factor):
            with contextlib.suppress(np.linalg.LinAlgError):
                return factor(a)
            return factor(a + np.eye(2) * 4)

        seen += [snap(f(np.eye(2) * k)) for k in (1, 2, 3, 4, 0, 1)]
    return seen


@case(MUST_COMPILE, max_traces=4)
def failed_inverse_keeps_what_came_before(fw, jit):
    model = mlp(fw)()
    optimizer = fw.optimizers.Adam().setup(model)

    @jit
    def step(x, before, after):
        model.cleargrads()
        (fw.functions.sum(model(x)) * fw.functions.sum(fw.functions.inv(before))).backward()
        optimizer.update()
        return fw.functions.inv(after)

    good, bad = np.eye(2, dtype=np.float32), np.ones((2, 2), np.float32)
    pairs = [(good, good)] * 3 + [(bad, good), (good, good), (good, bad), (good, good)]
    return [[attempt(step, batches(1)[0], *pair), params(model), optimizer.t] for pair in pairs]


# Threads


@case(MAY_FALL_BACK)
def layer_runs_in_another_thread(fw, jit):
    model = mlp(fw)()

    def in_a_new_thread(h):
        results = []
        thread = threading.Thread(target=lambda: results.append(model.l2(h)))
        thread.start()
        thread.join()
        return results[0]

    seen = []
    with ThreadPoolExecutor(1) as pool:
        for second in (lambda h: pool.submit(model.l2, h).result(), in_a_new_thread):
            f = jit(lambda x, second=second: fw.functions.sum(second(model.l1(x)) ** 2))
            for x in batches(4):
                model.cleargrads()
                f(x).backward()
                seen.append(grads(model))
    return seen


@case(MAY_FALL_BACK)
def another_thread_reads_during_the_step(fw, jit):
    model, requests, answers = mlp(fw)(), queue.Queue(), queue.Queue()
    optimizer = fw.optimizers.SGD().setup(model)

    def serve():
        while (loss := requests.get()) is not None:
            answers.put(attempt(lambda loss: [loss.array, params(model)], loss))

    @jit
    def step(x):
        model.cleargrads()
        loss = fw.functions.sum(model(x) ** 2)
        loss.backward()
        optimizer.update()
        requests.put(loss)
        return answers.get(timeout=60)

    threading.Thread(target=serve, daemon=True).start()
    try:
        return calls(step)
    finally:
        requests.put(None)


@case(MUST_COMPILE)
def types_of_the_arrays_that_functions_return(fw, jit):
    F, cost = fw.functions, np.eye(4, dtype=np.float32)

    @jit
    def f(x):
        arrays = [
            F.gaussian(x, x, return_eps=True)[1],
            F.dropout(x, return_mask=True)[1],
            F.rrelu(x, return_r=True)[1],
            F.max_pooling_2d(F.reshape(x, (1, 1, 2, -1)), 2, return_indices=True)[1],
            *F.argmax_crf1d(cost, [F.reshape(x, (-1, 4))])[1],
        ]
        return [type(array).__name__ for array in arrays]

    return [f(np.ones((2, 4), np.float32)) for _ in range(6)]
