import io
import os

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import distributed
from tests.distributed.jobs import assert_close, assert_identical_on_all_ranks, run_named, weights

comm = distributed.create_communicator(os.environ.get("JOB_COMMUNICATOR", "pure_nccl"))
device = sg.get_device(os.environ.get("JOB_DEVICE", -1))
distributed.gradients.BUCKET_BYTES = 200  # Several buckets, even for this model.
STEPS, SHARE = 7, 4
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(STEPS, SHARE * comm.size, 5)).astype("f")
T = RANDOM.integers(3, size=X.shape[:2])
MINE = slice(SHARE * comm.rank, SHARE * (comm.rank + 1))


class Net(sg.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.unused = sg.Parameter(1.0, ())
            self.z = L.Linear(None, 16, nobias=True)
            self.norm = L.BatchNormalization(16)
            self.middle = L.Linear(16, 16)
            self.a = L.Linear(16, 3)

    def forward(self, x):
        return self.a(F.tanh(self.middle(F.tanh(self.norm(self.z(x))))))


class DecoratedNet(Net):
    forward = sg.static_graph(Net.forward)


def optimizer_for(model):
    optimizer = sg.optimizers.MomentumSGD(0.1).setup(model)
    optimizer.add_hook(sg.optimizer_hooks.GradientClipping(0.5))  # It must see the mean gradient.
    optimizer.add_hook(sg.optimizer_hooks.WeightDecay(0.01))
    return optimizer


def step_of(model, optimizer):
    def step(x, t):
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))

    return step


def one_process():
    np.random.seed(0)
    step = step_of(model := Net(), optimizer_for(model))
    for batch in zip(X, T, strict=True):
        step(*batch)
    return model


EXPECTED = one_process()


def train(decorate, net=Net):
    np.random.seed(0)
    model = distributed.links.create_mnbn_model(net(), comm).to_device(device)
    optimizer = distributed.create_multi_node_optimizer(optimizer_for(model), comm)
    step = decorate(step_of(model, optimizer))
    for x, t in zip(X, T, strict=True):
        step(*device.send((x[MINE], t[MINE])))
    assert optimizer.t == STEPS
    assert_close(weights(model), weights(EXPECTED))
    assert_close(model.norm.avg_var, EXPECTED.norm.avg_var)
    return model, step


def check_uneven_batches():
    """Rank 0 has one example, and the last rank all that are left."""
    mine = slice(comm.rank, None if comm.rank == comm.size - 1 else comm.rank + 1)
    found = []
    for layer, part in [
        (L.BatchNormalization(5), slice(None)),
        (distributed.links.MultiNodeBatchNormalization(5, comm), mine),
    ]:
        y = layer.to_device(device)(x := sg.Variable(device.send(X[0, part])))
        (gx,) = sg.grad([(y * device.send(X[1, part])).sum()], [x])
        rows = mine if part is not mine else slice(None)
        found.append(np.concatenate([y[rows], gx[rows], sg.as_variable(layer.avg_var)[None]]))
    np.testing.assert_allclose(*found, atol=1e-5)
    np.random.seed(0)
    model = L.Classifier(L.Linear(5, 3))
    evaluator = sg.training.extensions.Evaluator([(X[0, mine], T[0, mine])], model)
    loss = distributed.create_multi_node_evaluator(evaluator, comm)()["main/loss"]
    np.testing.assert_allclose(loss, float(model(X[0], T[0])), 1e-5)


def eager():
    check_uneven_batches()
    assert_identical_on_all_ranks(comm, weights(train(lambda step: step)[0]))


def compiled():
    model, step = train(sg.static_graph)
    assert_identical_on_all_ranks(comm, weights(model))
    sg.explain(step, text := io.StringIO())
    stats = sg.stats(step)
    assert stats.fallbacks == 0 and stats.replays - stats.followed >= 2, text.getvalue()


def buckets_start_during_backward():
    model = sg.Sequential(*[L.Linear(16, 16) for _ in range(3)])
    optimizer = distributed.create_multi_node_optimizer(sg.optimizers.SGD().setup(model), comm)
    comm.bcast_data(model)
    step = sg.static_graph(step_of(model, optimizer))
    step(np.ones((8, 16), "f"), np.zeros(8, "i"))
    sg.explain(step, text := io.StringIO())
    words = "check", "contract", "start allreduce", "wait for", "reference"
    marks = dict(zip(words, "icswr", strict=True))
    order = "".join(marks[w] for line in text.getvalue().splitlines() for w in words if w in line)
    # The index check, forward, then each layer's products and its bucket; all in one schedule.
    assert order.startswith("iccc") and order.endswith("cswww"), text.getvalue()
    assert order.count("cs") == 3 and "r" not in order, text.getvalue()


def decorated_chain():
    assert_identical_on_all_ranks(comm, weights(train(lambda step: step, DecoratedNet)[0]))


def following(step):
    return sg.static_graph(sg.static_code(step))


def compiling_each_time(step):
    return lambda x, t: sg.static_graph(step)(x, t)


def ranks_run_in_different_ways():
    ways = [sg.static_graph, following, compiling_each_time, sg.static_graph]
    assert_identical_on_all_ranks(comm, weights(train(ways[comm.rank])[0]))
    train(sg.static_graph if comm.rank else lambda step: step)


def first_update_broadcasts_different_weights():
    np.random.seed(comm.rank)
    model = L.Linear(5, 3)
    first = comm.bcast(weights(model))
    optimizer = distributed.create_multi_node_optimizer(sg.optimizers.SGD(), comm).setup(model)
    optimizer.lr = 0.5
    step = sg.static_graph(step_of(model, optimizer))
    step(X[0, MINE], T[0, MINE])
    assert optimizer.t == 0 and (weights(model) == first).all()
    step(X[0, MINE], T[0, MINE])
    assert optimizer.t == 1 and optimizer.actual_optimizer.lr == 0.5
    assert (weights(model) != first).all()
    assert_identical_on_all_ranks(comm, weights(model))


def gradients_of_any_dtype_or_none():
    model = sg.Link(half=(2, np.float16), wide=((), np.float64), idle=1)
    for with_idle in (False, True):  # All ranks change alike.
        for param in (model.half, model.wide, model.idle)[: 2 + with_idle]:
            param.grad = np.full(param.shape, 2 * comm.rank, param.dtype)
        comm.multi_node_mean_grad(model)
        assert (model.idle.grad is not None) == with_idle
        assert model.half.grad.tolist() == [model.wide.grad.item()] * 2 == [comm.size - 1] * 2
    model.idle.grad = None if comm.rank else np.array([comm.size], "f")
    comm.multi_node_mean_grad(model, zero_fill=True)
    assert_close(model.idle.grad, [1])


def sums_are_never_merged_dropped_or_repeated():
    def sums(x, labels):
        comm.allreduce(x)
        twice = comm.allreduce(x) + comm.allreduce(x)
        rows = comm.allreduce(labels)  # Its index check has to follow a sum.
        return F.embed_id(rows, twice).array, comm.bcast(twice)

    function = sg.static_graph(sums) if comm.rank else sums
    x, labels = np.ones((comm.size + 1, 2), "f").T.copy().T, np.ones(1, "i")
    for _ in range(3):
        row, twice = function(x, labels)
        assert row.tolist() == [[2 * comm.size] * 2] and (twice == 2 * comm.size).all()
    try:
        function(x, labels * 2)
    except IndexError:
        assert comm.allreduce(np.array(1)) == comm.size
    else:
        raise AssertionError("the index was not checked")


def a_refused_step_has_not_communicated():
    np.random.seed(0)
    model = L.Linear(5, 3)
    optimizer = distributed.create_multi_node_optimizer(sg.optimizers.SGD(), comm).setup(model)
    step = sg.static_graph(step_of(model, optimizer))
    for number, (x, t) in enumerate(zip(X, T, strict=True)):
        if number == STEPS - 1 and comm.rank == 1:
            try:
                step(x[MINE], t[MINE] + 3)
            except IndexError:
                assert optimizer.t == number
        step(x[MINE], t[MINE])
    assert_identical_on_all_ranks(comm, weights(model))


run_named(comm, globals())
