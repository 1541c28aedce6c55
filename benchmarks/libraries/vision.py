"""One chainercv2 network's results and step time. Plain Chainer code, run by `compare.py`."""

import argparse
import statistics
import time
from pathlib import Path

import chainer
import chainer.functions as F
import numpy as np
from chainercv2.model_provider import get_model


def batches(model, size):
    random = np.random.RandomState(0)
    while True:
        x = random.standard_normal((size, 3, *model.in_size)).astype(chainer.get_dtype())
        yield x, random.randint(10, size=size).astype(np.int32)


def results(model, forward, batch):
    """The outputs and gradients in training, then the outputs with the moved statistics."""
    for x, t in [next(batch) for _ in range(4)]:  # Enough calls to reach replay.
        model.cleargrads()
        y = forward(x)
        F.softmax_cross_entropy(y, t).backward()
    gradients = np.concatenate([param.grad.ravel() for _, param in sorted(model.namedparams())])
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return {"outputs": y.array, "gradients": gradients, "inference": forward(x).array}


def step_time(step, batch, seconds):
    x, t = next(batch)
    for _ in range(4):
        step(x, t)
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        step(x, t)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("weights", type=Path, help="read if it exists, and else written")
    parser.add_argument("out")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="time a training step for this long")
    parser.add_argument("--decorated", action="store_true", help="needs staticgraph")
    args = parser.parse_args()
    np.random.seed(0)
    model = get_model(args.model)
    if args.weights.exists():
        chainer.serializers.load_npz(str(args.weights), model)
    else:
        chainer.serializers.save_npz(str(args.weights), model, compression=False)
    optimizer = chainer.optimizers.MomentumSGD(0.001).setup(model)

    def forward(x):
        return model(x)

    def step(x, t):
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))

    function = step if args.seconds else forward
    function = chainer.static_graph(function) if args.decorated else function
    batch = batches(model, args.batch)
    if args.seconds:
        found = {"seconds": step_time(function, batch, args.seconds)}
    else:
        found = results(model, function, batch)
    if args.decorated:
        counts = chainer.stats(function)
        found["replayed"] = counts.replays > counts.followed and not counts.fallbacks
        if not found["replayed"]:
            chainer.explain(function)
    np.savez(args.out, **found)


if __name__ == "__main__":
    main()
