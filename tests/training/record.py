"""Programs written once against the API. To record them, run this where Chainer is installed."""

import json
import tempfile
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("recorded.json")

SHIFTS = {
    "ExponentialShift": (0.5, None, 0.03),
    "ExponentialShift up": (1.2, 0.1, 0.4),
    "InverseShift": (0.5, 2, None, 0.05),
    "InverseShift up": (0.5, -1, 0.1, 0.3),
    "LinearShift": ((1, 0.1), (2, 5)),
    "MultistepShift": (0.5, [2, 5], None),
    "PolynomialShift": (2, 8),
    "StepShift": (0.5, 3, None, 0.1),
    "WarmupShift": (0.1, 4, 1.0),
}
TRIGGERS = {
    "IntervalTrigger": (0.5, "epoch"),
    "IntervalTrigger iterations": (2.5, "iteration"),
    "ManualScheduleTrigger": ([1, 2.5], "epoch"),
    "ManualScheduleTrigger iterations": (3, "iteration"),
    "OnceTrigger": (),
    "MinValueTrigger": ("main/loss", (2, "iteration")),
    "MaxValueTrigger": ("main/accuracy",),
    "EarlyStoppingTrigger": ((2, "iteration"), "main/accuracy", 2),
}


def make(module, name, *args, **kwargs):
    return getattr(module, name.split()[0])(*args, **kwargs)


def small_trainer(fw, out, iterations=12, **options):
    np.random.seed(0)
    model = fw.links.Classifier(fw.links.Linear(2, 2))
    data = fw.datasets.TupleDataset(np.random.randn(5, 2).astype("f"), np.int32([0, 1, 1, 0, 1]))
    optimizer = fw.optimizers.SGD(0.5).setup(model)
    updater = fw.training.StandardUpdater(
        fw.iterators.SerialIterator(data, 2), optimizer, **options
    )
    return fw.training.Trainer(updater, (iterations, "iteration"), str(out)), optimizer


def schedule(fw, name, out):
    trainer, optimizer = small_trainer(fw, out)
    rates = []
    trainer.extend(lambda _: rates.append(optimizer.lr), priority=1000)
    trainer.extend(make(fw.training.extensions, name, "lr", *SHIFTS[name]))
    trainer.run()
    return {"lr": rates}


def firings(fw, name, out):
    trainer, _ = small_trainer(fw, out)
    fired, trigger = [], make(fw.training.triggers, name, *TRIGGERS[name])
    trainer.extend(lambda t: fired.append(t.updater.iteration), trigger=trigger)
    trainer.run()
    return {"iterations": fired}


def log(fw, name, out, **options):
    """Return each column of the log of a run with every extension that reports."""
    (trainer, optimizer), E = small_trainer(fw, out, 8, **options), fw.training.extensions
    # Batches of one size, since Chainer would count a short one as a whole one.
    valid = fw.iterators.SerialIterator(trainer.updater.get_iterator("main").dataset, 1, False)
    for extension in (
        E.Evaluator(valid, optimizer.target, **options),
        E.Evaluator(valid, optimizer.target),
        E.ExponentialShift("lr", 0.9),
        E.observe_lr(),
        E.observe_value("epochs", lambda _: optimizer.epoch),
        E.ParameterStatistics(optimizer.target.predictor, prefix="p"),
        E.MicroAverage("square", "count", "micro"),
        E.LogReport(),
    ):
        trainer.extend(extension)
    trainer.extend(
        lambda t: fw.report({"square": t.updater.iteration**2, "count": t.updater.iteration}),
        priority=fw.training.PRIORITY_WRITER,
    )
    trainer.run()
    entries = json.loads(Path(out, "log").read_text())
    return {key: [entry[key] for entry in entries] for key in entries[0] if key != "elapsed_time"}


PROGRAMS = {**dict.fromkeys(SHIFTS, schedule), **dict.fromkeys(TRIGGERS, firings), "log": log}

if __name__ == "__main__":
    import chainer

    with tempfile.TemporaryDirectory() as folder:
        results = {name: run(chainer, name, folder) for name, run in PROGRAMS.items()}
    lines = [f'"{name}": {json.dumps(result)}' for name, result in results.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
