"""What Trainer, LogReport and ProgressBar add to a compiled step of the race's tiny_mlp."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.tuned import workloads
from staticgraph.training import StandardUpdater, Trainer, extensions

WORKLOAD = workloads.Workload("tiny_mlp", "public")
EPOCH = 1000  # Steps; the log is written once in each.


def make_optimizer():
    layers = [L.Linear(*sizes) for sizes in itertools.pairwise(WORKLOAD.dims)]
    network = sg.Sequential(*[part for layer in layers for part in (layer, F.relu)][:-1])
    return sg.optimizers.Adam().setup(L.Classifier(network))


def bare_epochs(x, t):
    """Return a function that times an epoch of compiled steps on batches made beforehand."""
    optimizer = make_optimizer()
    model = optimizer.target

    @sg.static_graph
    def step(x, t):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model.predictor(x), t)
        loss.backward()
        optimizer.update()
        return loss

    batches = list(zip(np.split(x, EPOCH), np.split(t, EPOCH), strict=True))

    def epoch():
        start = time.perf_counter()
        for batch in batches:
            step(*batch)
        return time.perf_counter() - start

    return epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30, help=f"of {EPOCH} steps")
    args = parser.parse_args()
    x = np.random.randn(EPOCH * WORKLOAD.batch, WORKLOAD.dims[0]).astype(np.float32)
    t = np.random.randint(WORKLOAD.dims[-1], size=len(x)).astype(np.int32)
    bare_epoch, bare, trained = bare_epochs(x, t), [], []
    start = time.perf_counter()

    def take_turns(trainer):
        """The two loops alternate, so that they meet the same state of the machine."""
        nonlocal start
        trained.append(time.perf_counter() - start)
        bare.append(bare_epoch())
        start = time.perf_counter()

    batches = sg.iterators.SerialIterator(sg.datasets.TupleDataset(x, t), WORKLOAD.batch)
    updater = StandardUpdater(batches, make_optimizer(), static=True)
    with tempfile.TemporaryDirectory() as out, open(os.devnull, "w") as nowhere:
        trainer = Trainer(updater, (args.epochs + 1, "epoch"), out)
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.ProgressBar(out=sys.stdout if sys.stdout.isatty() else nowhere))
        trainer.extend(take_turns, trigger=(1, "epoch"), priority=0)
        trainer.run()

    # The first epoch compiles.
    bare_us, trainer_us = (statistics.median(times[1:]) / EPOCH * 1e6 for times in (bare, trained))
    print(f"bare step {bare_us:.1f} us, through Trainer {trainer_us:.1f} us")
    print(f"overhead {trainer_us - bare_us:.1f} us, with shuffling, gathering, accuracy and log")


if __name__ == "__main__":
    main()
