"""Train with snapshots. Stop it at any time and start it again: it goes on, bit for bit."""

import argparse
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.training import extensions


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=10, help="in all, earlier runs included")
    parser.add_argument("--out", type=Path, default="result/resumable")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0), sg.seed(0)
    train, _ = sg.datasets.get_mnist(folder=args.data)
    network = sg.Sequential(L.Linear(784, 200), F.relu, F.dropout, L.Linear(200, 10))
    optimizer = sg.optimizers.Adam().setup(L.Classifier(network))
    batches = sg.iterators.SerialIterator(train, 100)

    updater = training.StandardUpdater(batches, optimizer, static=args.static)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss", "main/accuracy"]))
    # Each epoch's snapshot holds the model, optimizer, data order, log and random generators.
    trainer.extend(extensions.snapshot(n_retains=2, autoload=True))
    trainer.run()

    # For inference, the weights alone are enough: load_npz(path, network) brings them back.
    sg.serializers.save_npz(args.out / "network.npz", network)
    print(f"saved {args.out / 'network.npz'}")
    return updater.step


if __name__ == "__main__":
    main()
