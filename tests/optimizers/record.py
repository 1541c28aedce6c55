"""Record Chainer 7's results for `test_optimizer.py`: run this file where Chainer is installed."""

import json
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("recorded.json")
SETTINGS = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("MomentumSGD", {"lr": 0.1, "momentum": 0.8}),
    "adam": ("Adam", {"alpha": 0.1}),
    "adam_decay": ("AdamW", {"alpha": 0.1, "eta": 0.5, "weight_decay_rate": 0.1}),
    "amsgrad": ("AMSGrad", {"alpha": 0.1, "beta2": 0.5}),
    "adabound": ("AdaBound", {"alpha": 0.1, "gamma": 0.5}),
    "amsbound": ("AMSBound", {"alpha": 0.1, "gamma": 0.5, "beta2": 0.5}),
}


def trajectory(fw, name, decorate=lambda step: step):
    """Return the parameters after eight steps with hooks, a schedule and a missing gradient."""
    kind, settings = SETTINGS[name]
    rng, link = np.random.RandomState(0), fw.Link()
    with link.init_scope():
        link.a, link.b = fw.Parameter(rng.randn(3)), fw.Parameter(rng.randn(2))
    optimizer = getattr(fw.optimizers, kind)(**settings).setup(link)
    optimizer.add_hook(fw.optimizer_hooks.WeightDecay(0.05))
    optimizer.add_hook(fw.optimizer_hooks.GradientClipping(1.5))
    rate = next(iter(settings))

    @decorate
    def step(gradient):
        link.a.grad, link.b.grad = gradient * 1, None
        optimizer.update()

    for _ in range(8):
        step(rng.randn(3))
        setattr(optimizer, rate, getattr(optimizer, rate) * 0.9)
    return [*link.a.array.tolist(), *link.b.array.tolist(), optimizer.t]


if __name__ == "__main__":
    import chainer

    lines = [f'"{name}": {json.dumps(trajectory(chainer, name))}' for name in SETTINGS]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
