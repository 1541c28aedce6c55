"""Programs written once against the API. To record them, run this where Chainer is installed."""

import json
import tempfile
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("recorded.json")

OPTIMIZERS = {
    "AdaGrad": {"lr": 0.1},
    "AdaDelta": {"rho": 0.8, "eps": 0.01},
    "RMSprop": {"lr": 0.1, "eps": 0.01},
    "RMSprop inside": {"lr": 0.1, "eps": 0.01, "eps_inside_sqrt": True},
    "RMSpropGraves": {"lr": 0.1},
    "SMORMS3": {"lr": 0.3},
    "MSVAG": {"lr": 0.3, "eta": 0.5, "weight_decay_rate": 0.1},
    "NesterovAG": {"lr": 0.1},
    "CorrectedMomentumSGD": {"lr": 0.1},
}
HOOKS = {
    "Lasso": (0.3,),
    "GradientHardClipping": (-0.2, 0.5),
    "GradientLARS": (1.5, 0.1),
    "GradientNoise": (0.5, lambda xp, shape, dtype, hook, rule: xp.full(shape, hook.eta * rule.t)),
}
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


def trajectory(fw, name, decorate=lambda step: step):
    """Return the parameters and saved keys after six steps, one parameter having no gradient."""
    rng, link = np.random.RandomState(0), fw.Link()
    with link.init_scope():
        link.a, link.b = fw.Parameter(rng.randn(3)), fw.Parameter(rng.randn(2) / 2)
    if name in HOOKS:
        optimizer, rate = fw.optimizers.SGD(0.1).setup(link), "lr"
        optimizer.add_hook(make(fw.optimizer_hooks, name, *HOOKS[name]))
    else:
        optimizer = make(fw.optimizers, name, **OPTIMIZERS[name]).setup(link)
        rate = next(iter(OPTIMIZERS[name]))

    @decorate
    def step(gradient):
        link.a.grad, link.b.grad = gradient * 1, None
        optimizer.update()

    for _ in range(6):
        step(rng.randn(3))
        setattr(optimizer, rate, getattr(optimizer, rate) * 0.9)
    (serializer := fw.serializers.DictionarySerializer()).save(optimizer)
    state = {key: value.tolist() for key, value in serializer.target.items()}
    return {"a": link.a.array.tolist(), "b": link.b.array.tolist(), **state}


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
    valid = fw.iterators.SerialIterator(trainer.updater.get_iterator("main").dataset, 3, False)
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

    results = {name: trajectory(chainer, name) for name in [*OPTIMIZERS, *HOOKS]}
    with tempfile.TemporaryDirectory() as folder:
        results.update({name: run(chainer, name, folder) for name, run in PROGRAMS.items()})
    lines = [f'"{name}": {json.dumps(result)}' for name, result in results.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
