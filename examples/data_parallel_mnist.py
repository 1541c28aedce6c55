"""Train on MNIST in several processes: mpiexec -n 2 python examples/data_parallel_mnist.py

Each takes a share of the data. Run it again after an interruption, and it resumes.
"""

import argparse
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import distributed, training
from staticgraph.training import extensions


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=25, help="examples in each process")
    parser.add_argument("--gpu", action="store_true", help="give each process a GPU")
    parser.add_argument("--out", default="result")
    args = parser.parse_args(argv)

    comm = distributed.create_communicator()
    device = sg.get_device(comm.intra_rank if args.gpu else -1)
    device.use()

    np.random.seed(0)
    model = L.Classifier(sg.Sequential(L.Linear(784, 256), F.relu, L.Linear(256, 10)))
    optimizer = distributed.create_multi_node_optimizer(sg.optimizers.Adam(), comm).setup(model)

    train, test = sg.datasets.get_mnist(folder=args.data) if comm.rank == 0 else (None, None)
    train = distributed.scatter_dataset(train, comm, shuffle=True, seed=0)
    test = distributed.scatter_dataset(test, comm)
    train_batches = sg.iterators.SerialIterator(train, args.batch)
    test_batches = sg.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)

    updater = training.StandardUpdater(train_batches, optimizer, device=device, static=True)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    evaluator = extensions.Evaluator(test_batches, model, device=device)
    trainer.extend(distributed.create_multi_node_evaluator(evaluator, comm))
    if comm.rank == 0:
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.PrintReport(["epoch", "main/loss", "validation/main/accuracy"]))
    checkpointer = distributed.create_multi_node_checkpointer("mnist", comm)
    trainer.extend(checkpointer)
    checkpointer.maybe_load(trainer)
    trainer.run()


if __name__ == "__main__":
    main()
