"""Split a network across two processes: mpiexec -n 2 python examples/model_parallel.py

Rank 0 has the data and the outer layers, and rank 1 the middle. In one process it trains the same
network whole, and prints the same losses.
"""

import argparse
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import distributed


class Layer(sg.Chain):
    def __init__(self, n_in, n_out):
        super().__init__()
        with self.init_scope():
            self.linear = L.Linear(n_in, n_out)

    @sg.static_graph
    def forward(self, x):
        return F.relu(self.linear(x))


def build(comm):
    np.random.seed(0)
    first, middle, last = Layer(784, 128), Layer(128, 128), L.Linear(128, 10)
    if comm.size == 1:
        return sg.Sequential(first, middle, last)
    model = distributed.MultiNodeChainList(comm)
    if comm.rank == 0:
        model.add_link(first, rank_in=None, rank_out=1)
        model.add_link(last, rank_in=1, rank_out=None)
    else:
        model.add_link(middle, rank_in=0, rank_out=0)
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=100)
    args = parser.parse_args(argv)

    comm = distributed.create_communicator()
    if comm.size > 2:
        parser.error("this network is split in two; start it with mpiexec -n 2")
    model = build(comm)
    optimizer = sg.optimizers.MomentumSGD(0.05).setup(model)  # Each rank updates its own layers.
    train, _ = sg.datasets.get_mnist(folder=args.data)
    if comm.rank == 1:
        train = distributed.datasets.create_empty_dataset(train)

    def loss_of(x=None, t=None):
        # On rank 1 the model returns a delegate, whose backward waits for rank 0's gradient.
        return F.softmax_cross_entropy(model(x), t) if comm.rank == 0 else model()

    for epoch in range(1, args.epochs + 1):
        losses = []
        for batch in sg.iterators.SerialIterator(train, args.batch, repeat=False):
            loss = loss_of(*sg.dataset.concat_examples(batch))
            model.cleargrads()
            loss.backward()
            optimizer.update()
            losses.append(loss.item())
        if comm.rank == 0:
            print(f"epoch {epoch}  loss {np.mean(losses):.6f}")


if __name__ == "__main__":
    main()
