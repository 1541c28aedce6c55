import os

import numpy as np
import pytest
from mpi4py import MPI

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import distributed, training
from staticgraph.distributed import functions as D
from staticgraph.iterators import SerialIterator
from staticgraph_kernels import system
from staticgraph_kernels.cpu import host
from tests.distributed.jobs import assert_close, run_named

comm = distributed.create_communicator("naive")
rank, RANKS = comm.rank, range(3)
assert comm.size == 3


def collectives():
    assert (comm.intra_rank, comm.intra_size, comm.inter_rank, comm.inter_size) == (rank, 3, 0, 1)
    assert host.usable_cores() <= max(1, len(system.allowed_cores()) // 3)
    mine = np.arange(rank + 1.0)
    assert [x.tolist() for x in comm.allgather(mine)] == [[0], [0, 1], [0, 1, 2]]
    assert comm.bcast(mine, root=1).tolist() == [0, 1]
    assert comm.gather_obj(rank, root=2) == ([0, 1, 2] if rank == 2 else None)
    assert comm.scatter([np.array(5 * r) for r in RANKS] if rank == 0 else None) == 5 * rank
    assert comm.alltoall([(rank, r) for r in RANKS]) == tuple((r, rank) for r in RANKS)
    assert comm.allreduce(np.array([[1, 0], [rank, 0]]).T).tolist() == [[3, 3], [0, 0]]
    assert comm.allreduce_obj([rank]) == [0, 1, 2]
    with comm.config_scope():
        status = MPI.Status()
        if rank == 1:
            comm.send_obj("word", 0, 5)
        elif rank == 0:
            assert (comm.recv_obj(1, 5, status=status), status.Get_tag()) == ("word", 5)
    part = comm.split(rank % 2, -rank)
    assert (part.rank, part.allreduce(np.array(rank))) == [(1, 2), (0, 1), (0, 2)][rank]
    with pytest.raises(ValueError, match="no rank 3 among 3"):
        comm.send(mine, 3, 0)
    with pytest.raises(distributed.DataSizeError):
        comm.allreduce(np.broadcast_to(np.float32(0), (2**31,)))


def gradients_of_collectives():
    # Rank r's loss is (r + 1) times the sum of the squares of what it gets.
    cases = [
        (lambda x: D.allgather(comm, x), 6),
        (lambda x: D.alltoall(comm, [x, x * 0, x]), 4),
        (lambda x: [D.bcast(comm, None if rank != 1 else x, 1)], [None, 6, None][rank]),
        (lambda x: D.gather(comm, x, 1), 2),
        (lambda x: [D.scatter(comm, None if rank else [x * 0, x, x])], [5, None, None][rank]),
    ]
    for exchange, factor in cases:
        x = sg.Variable(np.array([1.0, rank], "f"))
        ys = exchange(x)
        loss = ys if isinstance(ys, sg.Variable) else sum(F.sum(y * y) for y in ys) * (rank + 1)
        loss.backward()
        assert x.grad is None if factor is None else (x.grad == 2 * factor * x.array).all()


def a_message_of_constants_and_integers():
    if rank == 0:
        delegate = D.send((np.ones(2, "f"), np.arange(2)), comm, 1)
        y = D.recv(comm, 1, delegate)
        F.sum(y * 3).backward()
    elif rank == 1:
        w, (x, labels) = sg.Variable(np.array([2, 5], "f")), D.recv(comm, 0)
        D.send(x * w, comm, 0).backward()
        assert (labels.array.tolist(), w.grad.tolist()) == ([0, 1], [3, 3])


class Join(L.Linear):
    def forward(self, a, b):
        return super().forward(F.concat([a, b]))


def a_network_that_branches_and_returns():
    np.random.seed(0)
    x = np.random.rand(2, 3).astype("f")
    links = [L.Linear(3, 3), L.Linear(3, 3), L.Linear(3, 3), Join(6, 3), Join(6, 1)]
    stem, left, right, join, head = whole = [link.copy("copy") for link in links]
    h = stem(x)
    F.sum(expected := head(h, join(left(h), right(h)))).backward()
    routes = [(0, None, [1, 2, 0]), (1, 0, 2), (2, 0, 2), (2, [1, 2], 0), (0, [0, 2], None)]
    model = distributed.MultiNodeChainList(comm)
    for link, (owner, rank_in, rank_out) in zip(links, routes, strict=True):
        if owner == rank:
            model.add_link(link, rank_in, rank_out)
    F.sum(y := model(x)).backward()
    assert_close(y, 0 if rank else expected)
    for link, plain, (owner, _, _) in zip(links, whole, routes, strict=True):
        if owner == rank:
            assert_close(link.W.grad, plain.W.grad)


def a_recurrent_state_passes_along():
    np.random.seed(0)
    xs, cells = [np.random.rand(2, 3).astype("f")], [L.NStepLSTM(1, 3, 2, 0) for _ in RANKS]
    link = distributed.links.create_multi_node_n_step_rnn(
        cells[rank].copy("copy"), comm, rank - 1 if rank else None, rank + 1 if rank < 2 else None
    )
    h = c = None
    for cell in cells:
        h, c, _ = cell(h, c, xs)
    F.sum(h).backward()
    h, _, _, delegate = link(xs)
    (F.sum(h) if delegate is None else delegate).backward()
    assert_close(link.actual_rnn[0].w0.grad, cells[rank][0].w0.grad)


def datasets_and_iterators():
    data = list(range(10)) if rank == 0 else None
    assert distributed.scatter_dataset(data, comm)[:] == list(range(3 * rank, 3 * rank + 4))
    share = distributed.scatter_dataset(data, comm, shuffle=True, force_equal_length=False)
    order = comm.allreduce_obj(share[:])
    assert sorted(order) == list(range(10)) != order
    np.random.seed(rank)
    own = SerialIterator(range(10), 4, repeat=False)
    shared = distributed.iterators.create_multi_node_iterator(own, comm, 1)
    for iterator in (shared, shared, None):
        iterator = iterator or distributed.iterators.create_synchronized_iterator(own, comm)
        iterator.reset()
        batches = [(list(batch), iterator.epoch_detail) for batch in iterator]
        assert comm.allgather(batches) == (batches,) * 3
        assert [epoch for _, epoch in batches] == [0.4, 0.8, 1]


def evaluators():
    class Total(distributed.extensions.GenericMultiNodeEvaluator):
        def calc_local(self, x):
            return x.sum()

        def aggregate(self, results):
            return sum(results) * sum(results) / 36  # They can be read twice.

    def measure(x):
        sg.report({"mean": x.mean(), **({"rare": 7} if rank else {})})

    model, batches = L.BatchNormalization(1), SerialIterator(np.full(4, 3.0 * rank), 2, False)
    evaluator = training.extensions.Evaluator(batches, model, eval_func=measure)
    assert distributed.create_multi_node_evaluator(evaluator, comm)() == {"mean": 3, "rare": 7}
    assert Total(comm, batches, model, root=1)() == [None, 36, None][rank]
    listing = distributed.extensions.GenericMultiNodeEvaluator(comm, batches, len)
    assert listing() == [[2] * 6, None, None][rank]
    model.avg_mean[...] = rank
    distributed.extensions.AllreducePersistent(model, comm)()
    assert model.avg_mean.tolist() == [1]


def replicas_share_a_snapshot():
    def run(value, stop):
        model = sg.Link()
        model.add_param("w", (), initializer=value)
        optimizer = sg.optimizers.SGD(1.0).setup(model)
        updater = training.StandardUpdater(
            SerialIterator([0], 1), optimizer, loss_func=lambda _: model.w * 1
        )
        trainer = training.Trainer(updater, (stop, "iteration"), "out")
        snapshot = training.extensions.snapshot(filename=f"rank{rank}", autoload=True)
        trainer.extend(distributed.extensions.multi_node_snapshot(comm, snapshot, [[2, 0]]))
        trainer.run()
        return comm.allgather(model.w.item())

    assert run(10 * rank, 1) == (-1, 9, 19)
    assert sorted(os.listdir("out")) == ["rank1", "rank2"]
    assert run(0, 2) == (18, 8, 18)


def sets_of_replicas_resume_exactly():
    def run(out, stop, resume=None):
        np.random.seed(rank // 2)
        model = L.LSTM(2, 2)
        np.random.seed(rank), sg.seed(rank)
        optimizer = distributed.create_multi_node_optimizer(sg.optimizers.Adam(0.1), replicas)

        def loss(x):
            if model.h is not None:
                model.h.unchain_backward(), model.c.unchain_backward()
            return F.sum(model(F.dropout(x)))

        batches = SerialIterator(np.random.rand(6, 2).astype(np.float32), 2)
        updater = training.StandardUpdater(batches, optimizer.setup(model), loss_func=loss)
        trainer = training.Trainer(updater, (stop, "iteration"), out)
        if rank == 0:
            trainer.extend(training.extensions.LogReport())
        snapshot = training.extensions.snapshot(autoload=True)
        shared = distributed.extensions.multi_node_snapshot(comm, snapshot, [[0, 1]])
        # Rank 1's trigger never fires, as its own clock might not.
        trainer.extend(shared, trigger=lambda t: rank != 1 and t.updater.iteration % 2 == 0)
        if resume:
            sg.serializers.load_npz(resume, trainer)
        trainer.run()
        comm.allgather(None)
        return [each.array.tolist() for each in (*model.params(), model.h)], np.random.rand()

    replicas = comm.split(rank // 2, rank)
    run("resumed", 4)
    names = [f"set{number}_snapshot_iter_{i}" for number in (0, 1) for i in (2, 4)]
    assert sorted(os.listdir("resumed")) == ["log", *names]
    comm.allgather(None)
    if rank == 0:  # The job was killed before the second set had written.
        os.remove("resumed/set1_snapshot_iter_4")
    comm.allgather(None)
    by_hand = run("by_hand", 7, f"resumed/set{rank // 2}_snapshot_iter_2")
    assert run("resumed", 7) == by_hand == run("whole", 7)


def sets_refuse_one_old_file():
    def trainer_with(snapshot):
        optimizer = sg.optimizers.SGD().setup(L.Linear(1, 1))
        batches = SerialIterator(np.ones((1, 1), np.float32), 1)
        updater = training.StandardUpdater(batches, optimizer)
        return training.Trainer(updater, (1, "epoch"), "old", [snapshot])

    if rank == 0:
        trainer_with(training.extensions.snapshot()).run()
    snapshot = training.extensions.snapshot(autoload=True)
    with pytest.raises(RuntimeError, match="would resume from one file"):
        trainer_with(distributed.extensions.multi_node_snapshot(comm, snapshot, [[0]])).run()


def communicators_are_freed():
    if rank == 0:
        alone, kept = comm.split(0, 0), []
        for _ in range(2100):  # MPICH has 2,048.
            alone.split(0, 0)
            kept.append(alone.split(0, 0))
            kept[-1].finalize()
        with pytest.raises(RuntimeError, match="finalized"):
            kept[0].allreduce(np.ones(1))
    else:
        comm.split(1, rank)


def a_checkpointer_keeps_and_refuses():
    checkpointer = distributed.create_multi_node_checkpointer("a", comm, 3, 2, "kept")
    model = L.Linear(1, 1)
    assert checkpointer.maybe_load(model) is None
    for iteration in range(6):
        checkpointer.save(model, iteration)
    comm.allgather(None)
    assert {name[-1] for name in os.listdir("kept")} == {"3", "4", "5"}
    pair = comm.split(rank // 2, rank)
    with pytest.raises(RuntimeError, match="those of 3 ranks"):
        distributed.create_multi_node_checkpointer("a", pair, path="kept").maybe_load(model)
    with pytest.raises(RuntimeError, match="rank 1 has no file for iteration 5"):
        checkpointer.maybe_load(model, path="elsewhere" if rank == 1 else "kept")


def different_models_raise_on_every_rank():
    for other, cause in [(L.Linear(2, 4), r"f32\[4,2\]"), (L.Linear(3), "not initialized")]:
        model = other if rank == 2 else L.Linear(2, 3)
        optimizer = distributed.create_multi_node_optimizer(sg.optimizers.SGD(), comm).setup(model)
        with pytest.raises(
            ValueError, match=rf"rank 0 has /W \(f32\[3,2\]\) where rank 2 .*{cause}"
        ):
            optimizer.update()


run_named(comm, globals())
