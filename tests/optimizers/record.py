"""Record Chainer 7's results for the tests beside it: run this file where Chainer is installed."""

import inspect
import json
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("recorded.json")
OPTIMIZERS = {
    "SGD": {"lr": 0.1},
    "MomentumSGD": {"lr": 0.1, "momentum": 0.8},
    "Adam": {"alpha": 0.1},
    "AdamW": {"alpha": 0.1, "eta": 0.5, "weight_decay_rate": 0.1},
    "AMSGrad": {"alpha": 0.1, "beta2": 0.5},
    "AdaBound": {"alpha": 0.1, "gamma": 0.5},
    "AMSBound": {"alpha": 0.1, "gamma": 0.5, "beta2": 0.5},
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
    "WeightDecay": (0.05,),
    "GradientClipping": (1.5,),
    "Lasso": (0.3,),
    "GradientHardClipping": (-0.2, 0.5),
    "GradientLARS": (1.5, 0.1),
    "GradientNoise": (0.5, lambda xp, shape, dtype, hook, rule: xp.full(shape, hook.eta * rule.t)),
}


def trajectory(fw, name, decorate=lambda step: step):
    """Return the parameters and saved keys after six steps, one parameter having no gradient."""
    rng, link = np.random.RandomState(0), fw.Link()
    with link.init_scope():
        link.a, link.b = fw.Parameter(rng.randn(3)), fw.Parameter(rng.randn(2) / 2)
    if name in HOOKS:
        optimizer, rate = fw.optimizers.SGD(0.1).setup(link), "lr"
        optimizer.add_hook(getattr(fw.optimizer_hooks, name)(*HOOKS[name]))
    else:
        optimizer = getattr(fw.optimizers, name.split()[0])(**OPTIMIZERS[name]).setup(link)
        optimizer.add_hook(fw.optimizer_hooks.WeightDecay(0.05))
        optimizer.add_hook(fw.optimizer_hooks.GradientClipping(1.5))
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


def signature(fw, name):
    """Return an optimizer's arguments in their order, with their defaults."""
    parameters = inspect.signature(getattr(fw.optimizers, name)).parameters.values()
    return [[parameter.name, parameter.default] for parameter in parameters]


if __name__ == "__main__":
    import chainer

    results = {name: trajectory(chainer, name) for name in [*OPTIMIZERS, *HOOKS]}
    results["signatures"] = {
        name: signature(chainer, name) for name in OPTIMIZERS if " " not in name
    }
    lines = [f'"{name}": {json.dumps(result)}' for name, result in results.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
