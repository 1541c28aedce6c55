"""Drive training by hand with a Session."""

import argparse
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.training import Session, TrainingConfig, TrainingListener


class PrintEpochs(TrainingListener):
    def on_epoch(self, session):
        epoch, _, evaluations = session.training_result
        print(f"epoch {epoch}:", ", ".join(f"{key} {v:.3f}" for key, v in evaluations.items()))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).with_name("digits"), help="IDX folder")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    train, test = sg.datasets.get_mnist(folder=args.data)
    model = sg.Sequential(L.Linear(None, 200), F.relu, L.Linear(None, 10))
    config = TrainingConfig(
        loss=F.softmax_cross_entropy,
        optimizer=sg.optimizers.Adam(0.003),
        evaluators=[F.accuracy],
        listeners=[PrintEpochs()],
        initializer=sg.initializers.HeNormal(),
        static=args.static,
    )

    with Session(model, config) as session:
        session.initialize((1, 784))
        for _ in range(args.epochs):  # session.fit(train, args.epochs, 100, test) does all this.
            for x, t in session.iterate_dataset(train, 100):
                with session.gradient_collector() as collector:
                    collector.backward(session.loss(session.forward(x), t))
                session.step()
            for x, t in session.iterate_dataset(test, 100, shuffle=False):
                session.validate_batch(x, t)
            session.end_epoch()

        for name in "forward", "backward", "step":
            print(f"{name}: median {session.metrics.percentile(name, 50) * 1000:.2f} ms")
    return session.steps


if __name__ == "__main__":
    main()
