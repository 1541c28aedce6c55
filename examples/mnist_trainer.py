"""Train a small convolutional network on MNIST or Fashion-MNIST with Trainer."""

import argparse
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.training import extensions


class CNN(sg.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.conv1 = L.Convolution2D(1, 16, 3, pad=1)
            self.conv2 = L.Convolution2D(16, 32, 3, pad=1)
            self.hidden = L.Linear(None, 128)
            self.out = L.Linear(128, 10)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.conv1(x)), 2)
        h = F.max_pooling_2d(F.relu(self.conv2(h)), 2)
        return self.out(F.relu(self.hidden(h)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=50)
    parser.add_argument("--device", default="-1", help="-1 for the CPU, 0 for the first GPU")
    parser.add_argument("--out", default="result")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    train, test = sg.datasets.get_mnist(ndim=3, folder=args.data)
    train_batches = sg.iterators.SerialIterator(train, args.batch)
    test_batches = sg.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)
    model = L.Classifier(CNN()).to_device(args.device)
    optimizer = sg.optimizers.Adam().setup(model)

    updater = training.StandardUpdater(
        train_batches, optimizer, device=args.device, static=args.static
    )
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    steps = args.epochs * len(train) / args.batch
    trainer.extend(extensions.LinearShift("alpha", (0.003, 0), (0, steps)))
    trainer.extend(
        extensions.Evaluator(test_batches, model, device=args.device, static=args.static)
    )
    trainer.extend(extensions.LogReport())
    columns = ["epoch", "main/loss", "main/accuracy", "validation/main/accuracy", "elapsed_time"]
    trainer.extend(extensions.PrintReport(columns))
    trainer.extend(extensions.ProgressBar(update_interval=10))
    trainer.run()
    return updater.step


if __name__ == "__main__":
    main()
