"""Train a 784-1000-1000-10 network on MNIST, with the whole step compiled."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from tqdm import trange

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

BATCH = 100


class MLP(sg.Chain):
    def __init__(self, width):
        super().__init__()
        with self.init_scope():
            self.l1 = L.Linear(784, width)
            self.l2 = L.Linear(width, width)
            self.l3 = L.Linear(width, 10)

    def forward(self, x):
        return self.l3(F.relu(self.l2(F.relu(self.l1(x)))))


def milliseconds(step, batch):
    times = []
    for _ in range(30):
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--width", type=int, default=1000)
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    train, test = sg.datasets.get_mnist(folder=args.data)
    batches = sg.iterators.SerialIterator(train, BATCH)
    model = MLP(args.width)
    optimizer = sg.optimizers.Adam().setup(model)

    def eager_step(x, t):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model(x), t)
        loss.backward()
        optimizer.update()
        return loss

    step = sg.static_graph(eager_step) if args.static else eager_step

    print(f"training on {len(train)} images, testing on {len(test)} others", flush=True)
    total = args.epochs * len(train) // BATCH
    for i in (bar := trange(total, unit="step")):
        optimizer.alpha = 0.002 * (1 - i / total)  # Changing it does not recompile.
        loss = step(*sg.dataset.concat_examples(batches.next()))
        bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)

    x, t = sg.dataset.concat_examples(test[:])
    with sg.no_backprop_mode():
        print(f"test accuracy {F.accuracy(model(x), t).item():.3f}")

    if args.static:
        batch = sg.dataset.concat_examples(batches.next())
        static, eager = milliseconds(step, batch), milliseconds(eager_step, batch)
        print(
            f"speed-up over eager {eager / static:.1f}x ({static:.2f} ms a step, not {eager:.2f})"
        )
    return step


if __name__ == "__main__":
    main()
