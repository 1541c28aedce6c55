"""Random runs of built-in parts, each stopped at a random iteration and resumed in a new process.

The long mode is `python -m tests.training.mixes --count 500`. It compiles the odd ones.
"""

import argparse
import contextlib
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import datasets, iterators, optimizer_hooks, serializers, training
from staticgraph.dataset import concat_examples
from staticgraph.serializers.table import collect
from staticgraph.training import extensions as E
from staticgraph.training import triggers

ROOT = Path(__file__).parents[2]
WIDTH, BATCH, ITERATIONS, MIXES_FOR_A_PROCESS = 4, 4, 12, 50


def spectral():
    return L.Linear(WIDTH, WIDTH).add_hook(sg.link_hooks.SpectralNormalization())


class Smoothing(sg.Link):
    """A user's link, with state that it has not registered."""

    previous = None

    def forward(self, x):
        self.previous = x if self.previous is None else (x + sg.as_array(self.previous)) / 2
        return self.previous


class Embedding(L.EmbedID):
    """Most of its rows get no gradient in a step."""

    def __init__(self):
        super().__init__(40, WIDTH)

    def forward(self, x):
        return x + super().forward((sg.as_array(x)[:, 0] * 8).astype(np.int32) % 40)


LAYERS = [
    Embedding,
    lambda: L.Linear(None, WIDTH),
    lambda: L.BatchNormalization(WIDTH),
    lambda: L.BatchNormalization(axis=0),
    lambda: L.LSTM(None, WIDTH),
    lambda: L.GRU(WIDTH, WIDTH),
    lambda: L.StatefulZoneoutLSTM(WIDTH, WIDTH),
    L.PReLU,
    spectral,
    Smoothing,
]
HOOKS = [
    lambda: optimizer_hooks.WeightDecay(0.01),
    lambda: optimizer_hooks.Lasso(0.01),
    lambda: optimizer_hooks.GradientClipping(0.5),
    lambda: optimizer_hooks.GradientNoise(0.01),
    lambda: optimizer_hooks.GradientHardClipping(-0.1, 0.1),
]


class Network(sg.ChainList):
    def __init__(self, choose):
        super().__init__(*[make() for make in choose.sample(LAYERS, 2)], L.Linear(WIDTH, 3))
        self.ratio = choose.choice([0, 0.25])

    def forward(self, x):
        for state in (getattr(link, name, None) for link in self for name in "ch"):
            if state is not None:
                state.unchain_backward()
        return self[2](self[1](F.dropout(self[0](x), self.ratio)))


def noisy(example):
    x, t = example
    return x + (np.random.rand(WIDTH) * random.random()).astype(x.dtype), t


def data_of(dtype, seed):
    x = np.random.RandomState(0).randn(20, WIDTH).astype(dtype)
    whole = datasets.TupleDataset(x, np.arange(20, dtype=np.int32) % 3)
    return datasets.split_dataset_random(whole, 12, seed)


def optimizer_of(choose, model, dtype):
    name = choose.choice(sg.optimizers.__all__)
    optimizer = getattr(sg.optimizers, name)()
    if choose.random() < 0.2:
        optimizer = sg.optimizers.AdamW(lr=0.01, weight_decay=0.1)
    optimizer.setup(model)
    for make in choose.sample(HOOKS, choose.randrange(3)):
        optimizer.add_hook(make())
    if dtype == np.float16:
        optimizer.use_fp32_update()
    if choose.random() < (0.7 if dtype == np.float16 else 0.1):
        optimizer.loss_scaling(*choose.choice([(2,), (1000, 8.0)]))
    rates = [name for name in ("alpha", "lr", "rho") if name in optimizer.hyperparam.get_dict()]
    return optimizer, rates[0]


def iterator_of(choose, dataset, repeat):
    kind = choose.choice(["Serial"] * 4 + ["Multithread", "Multiprocess"])
    if kind != "Multithread" and choose.random() < 0.5:
        dataset = datasets.TransformDataset(dataset, noisy)
    options = {"n_processes": 1, "n_prefetch": 2} if kind == "Multiprocess" else {}
    if choose.random() < 0.3:
        options["order_sampler"] = iterators.ShuffleOrderSampler(np.random.RandomState(3))
    return getattr(iterators, f"{kind}Iterator")(dataset, BATCH, repeat, **options)


def edits_of(choose, optimizer, rate, network):
    """Return what a script might do to its run on the way."""
    layer, last = network[choose.randrange(3)], network[2]
    if starts_frozen := choose.random() < 0.3:
        choose.choice([layer.freeze, layer.disable_update])()
    if choose.random() < 0.2:
        network[1].keep_in_test_mode()
    scaled = "eps" if rate == "rho" else "lr_scale"
    group = optimizer.add_group(last, **{scaled: 0.5}) if choose.random() < 0.5 else None
    optimizer.add_hook(decay := optimizer_hooks.WeightDecay(0.001), "decay")
    edits = [
        lambda *_: setattr(optimizer, rate, getattr(optimizer, rate) * 0.9),
        lambda *_: setattr(last.b.update_rule.hyperparam, rate, 0.02),
        lambda *_: setattr(decay, "rate", decay.rate * 2),
        lambda *_: setattr(network, "ratio", 0.5),
        lambda *_: [link.reset_state() for link in network if hasattr(link, "reset_state")],
        (lambda *_: layer.unfreeze().enable_update())
        if starts_frozen
        else lambda *_: last.freeze(),
        lambda *_: network[0].disable_update(),
        lambda *_: group and setattr(group, scaled, getattr(group, scaled) * 0.8),
        lambda *_: network[0].keep_in_test_mode(),
        lambda *_: network.keep_in_test_mode(False),
    ]
    return choose.sample(edits, choose.randrange(4))


def trigger_of(choose):
    return choose.choice(
        [
            lambda: (choose.randint(1, 4), "iteration"),
            lambda: (choose.choice([0.5, 1, 2]), "epoch"),
            lambda: triggers.ManualScheduleTrigger(choose.sample(range(1, 12), 2), "iteration"),
            lambda: triggers.MinValueTrigger("main/loss", (2, "iteration")),
            triggers.OnceTrigger,
        ]
    )()


def extensions_of(choose, model, rate, valid, static):
    """Return pairs of an extension and its trigger."""
    shifts = [
        E.CosineShift(rate, 10, 3),
        E.ExponentialShift(rate, 0.9),
        E.InverseShift(rate, 0.1, 1),
        E.LinearShift(rate, (0.02, 0.01), (1, 6)),
        E.MultistepShift(rate, 0.5, [2, 4], None),
        E.PolynomialShift(rate, 2, 20),
        E.StepShift(rate, 0.5, 2),
        E.WarmupShift(rate, 0.001, 3, 0.01),
    ]
    others = [
        E.observe_value("rate", lambda t: getattr(t.updater.get_optimizer("main"), rate)),
        E.ParameterStatistics(model.predictor[2], trigger=(5, "iteration")),
        E.MicroAverage("main/loss", "main/accuracy", "micro", (4, "iteration")),
        E.PrintReport(["epoch", "main/loss"], out=io.StringIO()),
        E.ProgressBar(update_interval=2, out=io.StringIO()),
        E.DumpGraph("main/loss"),
    ]
    chosen = [(shift, trigger_of(choose)) for shift in choose.sample(shifts, choose.randrange(3))]
    chosen += [(each, None) for each in choose.sample(others, choose.randrange(4))]
    chosen.append((E.LogReport(trigger=(choose.randint(1, 5), "iteration")), None))
    if choose.random() < 0.6:
        evaluator = E.Evaluator(iterator_of(choose, valid, False), model, static=static)
        best = triggers.MinValueTrigger("validation/main/loss")
        chosen += [(evaluator, None), (E.snapshot_object(model, "best.npz"), best)]
    return chosen


def run_trainer(choose, out, static, dtype, on_iteration):
    train, valid = data_of(dtype, choose.choice([None, 1]))
    model = L.Classifier(Network(choose))
    optimizer, rate = optimizer_of(choose, model, dtype)
    batches = iterator_of(choose, train, True)
    if choose.random() < 0.15:
        fixed = data_of(dtype, 1)[0]  # No snapshot holds what a plain list was made from.
        batches = [concat_examples(fixed[i : i + BATCH]) for i in range(0, len(fixed), BATCH)]
    updater = training.StandardUpdater(batches, optimizer, static=static)
    stop = ITERATIONS, "iteration"
    if choose.random() < 0.3:
        stop = triggers.EarlyStoppingTrigger((2, "iteration"), patience=3, max_trigger=stop)
    trainer = training.Trainer(updater, stop, out)
    parts = extensions_of(choose, model, rate, valid, static)
    parts += [(e, trigger_of(choose)) for e in edits_of(choose, optimizer, rate, model.predictor)]
    save = getattr(serializers, f"save_{choose.choice(['npz', 'npz', 'hdf5', 'safetensors'])}")
    snapshot = E.snapshot(save, n_retains=choose.choice([1, 2]), autoload=True)
    parts.append((snapshot, choose.choice([(1, "epoch"), (2, "iteration")])))
    # Any extension may come before or after the snapshot, and the stop may come between any two.
    parts.append((lambda t: on_iteration(t.updater.iteration), None))
    choose.shuffle(parts)
    for extension, trigger in parts:
        is_free = extension is snapshot or getattr(extension, "priority", 100) == 100
        priority = choose.choice([None, -200, -100, 1000]) if is_free else None
        if isinstance(trigger, triggers.MinValueTrigger) or isinstance(extension, E.LogReport):
            priority = choose.choice([None, -200])
        trainer.extend(extension, trigger=trigger, priority=priority)
    trainer.run()
    return trainer


def run_session(choose, out, static, dtype, on_iteration):
    train, valid = data_of(dtype, 1)
    model = Network(choose)
    optimizer, rate = optimizer_of(choose, model, dtype)
    edits, path = edits_of(choose, optimizer, rate, model), os.path.join(out, "session")
    event = choose.choice(["on_training_batch", "on_validation_batch", "on_epoch"])

    class Editing(training.TrainingListener):
        def on_epoch(self, session):
            for edit in edits:
                edit()

    def save(session):
        serializers.save_npz(path, session)
        on_iteration(session.training_result.iteration)

    setattr(saving := training.TrainingListener(), event, save)
    config = training.TrainingConfig(
        F.softmax_cross_entropy, optimizer, [F.accuracy], (), [Editing(), saving], static=static
    )
    session = training.Session(model, config)
    if os.path.exists(path):
        serializers.load_npz(path, session)
    epochs = ITERATIONS * BATCH // len(train) - session.training_result.epoch
    session.fit(datasets.TransformDataset(train, noisy), epochs, BATCH, valid)
    for name in "train_batch", "evaluate":  # They are times.
        session.metrics[name] = [0.0] * len(session.metrics[name])
    return session


def run(number, folder, is_resumed, static):
    """Run a mix to its end, and return all that it has left.

    The first run copies its folder at the chosen iteration, which is what a kill would leave.
    """
    choose, out = random.Random(number), folder / ("stopped" if is_resumed else "whole")
    stop = choose.randint(4, 8)

    def on_iteration(iteration):
        if not is_resumed and iteration >= stop and not (folder / "stopped").exists():
            shutil.copytree(out, folder / "stopped")

    seed = number + 1000 * is_resumed  # The snapshot, not the script, must bring the numbers back.
    np.random.seed(seed), random.seed(seed), sg.seed(seed)
    kind = run_session if choose.random() < 0.2 else run_trainer
    dtype = np.float16 if choose.random() < 0.25 else np.float32
    out.mkdir(parents=True, exist_ok=True)
    with sg.using_config("dtype", dtype), warnings.catch_warnings(action="ignore"):
        finished = kind(choose, out, static, dtype, on_iteration)
    return outcome_of(finished, out)


def outcome_of(finished, out):
    # A snapshot's list of files may name one that has since been pruned. The folder is compared.
    unequal = "elapsed_time", "/files"
    outcome = {key: x for key, x in collect(finished).items() if not key.endswith(unequal)}
    outcome["files"] = sorted(os.listdir(out))
    if isinstance(finished, training.Trainer):
        for name, log in ("log", out / "log"), ("extensions/LogReport/_log", None):
            entries = json.loads(log.read_text() if log else str(outcome[name]))
            outcome[name] = json.dumps([entry | {"elapsed_time": 0} for entry in entries])
    with contextlib.suppress(FileNotFoundError), np.load(out / "best.npz") as best:
        outcome |= {f"best/{key}": best[key] for key in best}
    return {
        key: (np.shape(x), np.asarray(x).tobytes()) for key, x in outcome.items() if x is not None
    }


def compare(mixes):
    """Take each mix's number and whether it compiles. Return the keys that a resume changes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole = {n: run(n, folder / str(n), False, static) for n, static in mixes.items()}
        (folder / "mixes").write_bytes(pickle.dumps(mixes))
        command = [sys.executable, "-m", "tests.training.mixes", "--resume", name]
        subprocess.run(command, cwd=ROOT, check=True, timeout=1200)
        resumed = pickle.loads((folder / "outcomes").read_bytes())
    keys = {n: sorted(dict(whole[n].items() ^ resumed[n].items())) for n in mixes}
    return {n: keys[n] for n in mixes if keys[n]}


def resume_all(folder):
    outcomes = {}
    for number, static in pickle.loads((folder / "mixes").read_bytes()).items():
        left = os.listdir(folder / str(number) / "stopped")
        assert any(name.startswith(("snapshot", "session")) for name in left), (number, left)
        outcomes[number] = run(number, folder / str(number), True, static)
    (folder / "outcomes").write_bytes(pickle.dumps(outcomes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--resume", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.resume:
        return resume_all(args.resume)
    numbers, failed = range(args.first, args.first + args.count), {}
    for start in range(0, args.count, MIXES_FOR_A_PROCESS):
        found = compare({n: n % 2 == 1 for n in numbers[start : start + MIXES_FOR_A_PROCESS]})
        for number, keys in found.items():
            print(f"mix {number} differs in {len(keys)} keys: {', '.join(keys[:4])}", flush=True)
        failed |= found
        done = min(start + MIXES_FOR_A_PROCESS, args.count)
        print(f"{done} done: {len(failed)} failed", flush=True)
    print(f"{args.count - len(failed)} of {args.count} mixes resume bit for bit")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
