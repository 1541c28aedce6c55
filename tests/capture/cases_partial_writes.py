"""Programs that write to part of an array."""

import numpy as np

from tests.capture import kit
from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    case,
    grads,
    labels,
    mlp,
    params,
    snap,
    zeros,
)


@case(MUST_REPLAY)
def ring_buffer_in_a_link(fw, jit):
    class Ring(fw.Link):
        def __init__(self):
            super().__init__()
            self.add_persistent("items", zeros((5, 4)))
            self.add_persistent("count", kit.device.xp.zeros(1, np.int64))

        @jit
        def forward(self, x):
            rows = (self.count + self.xp.arange(2)) % 5
            dropped = self.items[rows]
            self.items[rows] = x[:2]
            self.count += 2
            return dropped, self.items.mean(0)

    ring = Ring()
    return [snap([ring(x), ring.items]) for x in batches(8)]


@case(MUST_REPLAY)
def cache_with_a_position_on_the_host(fw, jit):
    @jit
    def attend(cache, x, position):
        cache[:, position] = x
        cache[..., position % 3 : position % 3 + 2] = x[0, :2]
        return (cache * x[:, None]).sum(2)

    cache = zeros((6, 5, 4))
    view = cache[:, 1]
    return [snap([attend(cache, x, np.array(i - 4)), view]) for i, x in enumerate(batches(8))]


@case(MUST_REPLAY)
def one_hot_by_assignment(fw, jit):
    model, xp = mlp(fw)(), kit.device.xp
    optimizer = fw.optimizers.SGD(0.1).setup(model)

    @jit
    def step(x, t):
        wanted = xp.full((len(t), 3), 0.05, np.float32)
        wanted[xp.arange(len(t)), t] = 0.9
        optimizer.update(lambda: fw.functions.mean_squared_error(model(x), wanted))
        return wanted

    return snap([step(x, t) for x, t in zip(batches(8), labels(8), strict=True)]), params(model)


@case(MUST_REPLAY)
def fresh_arrays_filled_in_a_loop(fw, jit):
    xp = kit.device.xp

    @jit
    def scan(x):
        states, ramp = xp.empty((6, 4), np.float32), xp.arange(6, dtype=np.float32)
        state = x[0]
        for t in range(6):
            states[t] = state = state * 0.5 + x[t]
            ramp[t : t + 2] += state[0]
        return states, ramp

    return snap([scan(x) for x in batches(8)])


@case(MUST_COMPILE, max_traces=6)
def fresh_array_with_another_holder(fw, jit):
    @jit
    def fill(x, how):
        made = zeros((6, 4))
        out = made if how == "list" else zeros((6, 4))
        other = [made] if how == "list" else [out[1:]] if how == "view" else [zeros(4)]
        out[2] = x[0]
        other[0][0] += 1
        return out, other

    return [snap(fill(x, how)) for how in ("alone", "list", "view") for x in batches(4)]


@case(MUST_REPLAY)
def backward_sees_a_later_write(fw, jit):
    model = mlp(fw)()

    @jit
    def step(x, t):
        model.cleargrads()
        before = x.copy()
        loss = fw.functions.sum(model(x) * model(before))
        x[t] = 2
        model.l2.W.array[0, :2] *= 0.5
        loss.backward()
        model.l1.W.grad[1:, 0] = 0
        return loss

    pairs = zip(batches(8), labels(8), strict=True)
    return [[snap([step(x, t), x]), grads(model), params(model)] for x, t in pairs]


@case(MUST_REPLAY)
def write_before_a_later_backward(fw, jit):
    model = mlp(fw)()

    @jit
    def forward(x, t):
        hidden = fw.functions.tanh(model.l1(x))
        y = model.l2(hidden)
        hidden.array[t] = 0.5
        return y

    seen = []
    for x, t in zip(batches(8), labels(8), strict=True):
        model.cleargrads()
        fw.functions.sum(forward(x, t)).backward()
        seen.append(grads(model))
    return seen


@case(MUST_COMPILE, max_traces=6)
def bad_index_between_writes(fw, jit):
    @jit
    def write(first, second, t):
        first[0] += 1
        second[t] += first[0]
        first[1] += second[0]

    first, second = zeros((2, 4)), zeros((3, 4))
    shifts = [0, 0, 0, 0, 2, 0, -9, -3, 0]
    pairs = zip(labels(9), shifts, strict=True)
    return [[attempt(write, first, second, t + n), snap([first, second])] for t, n in pairs]


@case(MUST_REPLAY)
def index_that_was_just_written(fw, jit):
    @jit
    def hop(links, table, t):
        links[t[:1]] = t[1:2]
        table[links[:2]] += 1
        return table[links]

    links, table = labels(1)[0], zeros((3, 2))
    return [snap([hop(links, table, t), links, table]) for t in labels(8)]


@case(MUST_COMPILE, max_traces=8)
def arguments_come_to_overlap(fw, jit):
    @jit
    def write(a, b):
        a[1:3] = b[:2] + 1
        return b[1] * 1

    pairs = [(x, x + 1) for x in batches(4)] + [(x, x) for x in batches(3)]
    pairs += [(x, x[...]) for x in batches(3)] + [(x[::-1], x + 1) for x in batches(3)]
    return [snap([write(a, b), a, b]) for a, b in pairs]


@case(MUST_REPLAY)
def one_number_under_a_mask(fw, jit):
    @jit
    def clean(x):
        x[x < -1] = -1
        x[:, x[0] > 0] = 2
        x[x[:, 1] < 0] = 0

    return [[clean(x), snap(x)] for x in batches(8)]


@case(MUST_REPLAY)
def writes_around_a_scan(fw, jit):
    def body(total, row):
        total = total * 0.5 + row
        return total, total

    @jit
    def run(rows, x, t):
        _, before = fw.functions.scan(body, rows[0], rows)
        rows[t[:2]] = x[:2]
        last, after = fw.functions.scan(body, rows[0], rows)
        rows[5] = last.array
        after.array[t[2:]] = 0
        return before, after

    rows = zeros((6, 4))
    return [snap([run(rows, x, t), rows]) for x, t in zip(batches(8), labels(8), strict=True)]


@case(MUST_REPLAY, max_traces=4)
def table_updated_by_rows(fw, jit):
    model = fw.Chain(a=fw.links.EmbedID(1100, 4), b=fw.links.EmbedID(1100, 4))
    plain, lazy = fw.optimizers.SGD(0.1).setup(model.a), fw.optimizers.LazyAdam().setup(model.b)
    plain.add_hook(fw.optimizer_hooks.GradientClipping(1))

    @jit
    def backward(x, t):
        model.cleargrads()
        fw.functions.sum(model.a(t) * model.b(t - 1) * x).backward()
        plain.update()

    update, seen = jit(lazy.update), []
    for step, (x, t) in enumerate(zip(batches(12), labels(12), strict=True)):
        backward(x, t)
        seen.append(grads(model) if step > 7 else None)
        update()
    return seen, params(model)


@case(MUST_COMPILE)
def repeated_indices_are_not_in_c_order(fw, jit):
    @jit
    def put(a, rows, values):
        a[rows, 1] = values
        return a * 2

    rows, values = np.array([[0, 1], [1, 2]]), np.array([[1.0, 2], [3, 4]])
    given = [rows] * 5 + [np.asfortranarray(rows)] * 4
    return [snap(put(np.zeros((3, 2)), each, values.T)) for each in given]
