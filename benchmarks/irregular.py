"""Time numba's kernels: inside a small step, beside PyTorch's, and at start-up, on one thread.

RACE_PEERS_PYTHON names an interpreter with PyTorch. Its column is left out if there is none.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

THREADS = ("STATICGRAPH_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
START = """
import sys, time
start = time.process_time()
import numpy as np, staticgraph as sg, staticgraph.functions as F
sg.static_graph(lambda x: {})(np.ones((4, 8), "f4"))
print(time.process_time() - start, "numba" in sys.modules)
"""


def best(step, seconds):
    """Return the least time of a call, over batches of a millisecond or more."""
    for _ in range(4):
        start = time.perf_counter()
        step()
    count, times, end = int(1e-3 / (time.perf_counter() - start)) + 1, [], start + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            step()
        times.append((time.perf_counter() - start) / count)
    return min(times)


def arrays():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    corners = rng.uniform(0, 25, (128, 2))
    regions = np.hstack([corners, corners + rng.uniform(4, 25, (128, 2))]).astype("f4")
    square = normal(256, 4, 4)
    return {
        "ctc": (normal(100, 16, 32), rng.integers(1, 32, (16, 25), "i4")),
        "crf": (normal(40, 32, 17), normal(17, 17), rng.integers(0, 17, (40, 32), "i4")),
        "roi_align": (normal(2, 64, 50, 50), regions, rng.integers(0, 2, 128, "i4")),
        "grid_sample": (normal(16, 16, 32, 32), np.tanh(normal(16, 2, 32, 32))),
        "topk": (normal(32, 50257),),
        "sort": (normal(64, 1000),),
        "inv": (square @ square.swapaxes(1, 2) + np.eye(4, dtype="f4"),),
    }


def our_losses():
    import staticgraph.functions as F

    return {
        "ctc": lambda x, t: F.connectionist_temporal_classification(F.separate(x), t, 0),
        "crf": lambda x, cost, t: F.crf1d(cost, F.separate(x), list(t)),
        "roi_align": lambda x, rois, at: F.roi_average_align_2d(x, rois, at, 7, 1.0, 2) ** 2,
        "grid_sample": lambda x, grid: F.spatial_transformer_sampler(x, grid) ** 2,
        "topk": lambda x: F.topk(x, 50)[0] ** 2,
        "sort": lambda x: F.sort(x)[0] ** 2,
        "inv": lambda x: F.batch_inv(x) ** 2,
    }


def torch_losses():
    """PyTorch has no CRF, so that is a loop. ROI align is torchvision's."""
    import importlib.util

    import torch
    import torch.nn.functional as F

    def ctc(x, t):
        lengths = [x.shape[0]] * len(t), [t.shape[1]] * len(t)
        return F.ctc_loss(x.log_softmax(2), t.long(), *lengths, reduction="none").mean()

    def crf(x, cost, t):
        reach, t = x[0], t.long()
        for step in x[1:]:
            reach = (reach[:, :, None] + cost).logsumexp(1) + step
        score = x.gather(2, t[..., None]).sum((0, 2)) + cost[t[:-1], t[1:]].sum(0)
        return (reach.logsumexp(1) - score).mean()

    def roi_align(x, rois, at):
        from torchvision.ops import roi_align

        boxes = torch.cat([at[:, None], rois.detach()[:, [1, 0, 3, 2]]], 1)
        return roi_align(x, boxes, 7, 1.0, 2) ** 2

    losses = {
        "ctc": ctc,
        "crf": crf,
        "grid_sample": lambda x, at: (
            F.grid_sample(x, at.permute(0, 2, 3, 1), align_corners=True) ** 2
        ),
        "topk": lambda x: x.topk(50)[0] ** 2,
        "sort": lambda x: x.sort(stable=True)[0] ** 2,
        "inv": lambda x: torch.linalg.inv(x) ** 2,
    }
    return losses | ({"roi_align": roi_align} if importlib.util.find_spec("torchvision") else {})


def time_torch(names, seconds):
    import torch

    found = {}
    for name, loss_of in torch_losses().items():
        xs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays()[name]]

        def step(xs=xs, loss_of=loss_of):
            for x in xs:
                x.grad = None
            (loss := loss_of(*xs).sum()).backward()
            return loss

        if name in names:
            found[name] = best(step, seconds), step().item()
    print(json.dumps(found))


def time_losses(names, seconds):
    import staticgraph as sg

    theirs = {}
    if python := os.environ.get("RACE_PEERS_PYTHON"):
        command = [python, __file__, "--torch", "--seconds", str(seconds), "--only", *names]
        theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"{'Forward and backward, ms':<26}{'eager':>9}{'replayed':>10}{'PyTorch':>9}")
    for name in names:

        def step(*xs, loss_of=our_losses()[name]):  # noqa: B008
            xs = [sg.Variable(x) if x.dtype.kind == "f" else x for x in xs]
            (loss := sg.functions.sum(loss_of(*xs))).backward()
            return loss, [x.grad for x in xs if isinstance(x, sg.Variable)]

        xs, static = arrays()[name], sg.static_graph(step, strict=True)
        times = [best(lambda f=f, xs=xs: f(*xs), seconds) for f in (step, static)]
        if name in theirs:
            times.append(theirs[name][0])
            np.testing.assert_allclose(static(*xs)[0].item(), theirs[name][1], 1e-3)
        print(f"{name:<25}" + "".join(f"{1e3 * x:>10.3f}" for x in times), flush=True)


def time_small_steps(seconds):
    import staticgraph as sg
    import staticgraph.functions as F
    import staticgraph.links as L

    @sg.kernel(out=lambda x: (x.shape, x.dtype))
    def smooth(x, y):
        for i in range(x.shape[0]):
            total = 0.0
            for j in range(x.shape[1]):
                y[i, j] = total = 0.5 * total + x[i, j]

    smooth.defvjp(lambda gy, y, x: (smooth(gy[:, ::-1])[:, ::-1],))
    x, t, steps = np.random.rand(32, 20).astype("f4"), np.zeros(32, "i4"), {}
    for activation in (F.tanh, F.arctan, smooth, F.erfc):
        model = sg.Sequential(L.Linear(20, 64), activation, L.Linear(64, 10))
        optimizer = sg.optimizers.Adam(1e-6).setup(model)

        def step(x, t, model=model, optimizer=optimizer):
            model.cleargrads()
            loss = F.softmax_cross_entropy(model(x), t)
            loss.backward()
            optimizer.update()
            return loss

        steps[activation.__name__] = sg.static_graph(step, strict=True)
    rounds = [[best(lambda f=f: f(x, t), seconds / 5) for f in steps.values()] for _ in range(5)]
    times = np.min(rounds, 0)
    print("A small Adam step; smooth is a user's kernel, and erfc calls SciPy")
    for name, taken in zip(steps, times, strict=True):
        print(f"{name:<10}{1e6 * taken:>8.1f} µs{taken / times[0]:>7.2f}x")


def time_starts():
    print("CPU seconds from import to the first result")
    with tempfile.TemporaryDirectory() as cache:
        for call in ("F.tanh(x)", "F.topk(x, 2)"):
            for state in ("first process", "second process"):
                environment = os.environ | {"STATICGRAPH_CACHE_DIR": cache}
                command = [sys.executable, "-c", START.format(call)]
                seconds, imported = subprocess.check_output(command, env=environment).split()
                note = "imports numba" * (imported == b"True")
                print(f"{call:<14}{state:<16}{float(seconds):>6.2f}  {note}".rstrip())


def main():
    parts = ["small", *arrays(), "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--torch", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if any(os.environ.get(name) != "1" for name in THREADS):  # BLAS has read its own already.
        environment = os.environ | dict.fromkeys(THREADS, "1")
        sys.exit(subprocess.run([sys.executable, *sys.orig_argv[1:]], env=environment).returncode)
    names = [name for name in args.only if name in arrays()]
    if args.torch:
        time_torch(names, args.seconds)
        return
    if "small" in args.only:
        time_small_steps(args.seconds)
    if names:
        time_losses(names, args.seconds)
    if "start" in args.only:
        time_starts()


if __name__ == "__main__":
    main()
