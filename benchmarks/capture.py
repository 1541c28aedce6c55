"""What `static_graph` itself costs: memory over long runs, and following a call."""

import argparse
import gc
import math
import statistics
import subprocess
import sys
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.tuned import in_chainer, workloads
from benchmarks.race.worker import peak_megabytes
from staticgraph.capture import budget


def print_growth(count, work):
    peaks = []
    for index in range(count):
        work(index)
        if (index + 1) % (count // 5) == 0:
            gc.collect()
            peaks.append(f"{peak_megabytes():.0f}")
    print(f"peak MB after each fifth of {count}: {', '.join(peaks)}")


def trainer():
    model = L.Classifier(sg.Sequential(L.Linear(32, 64), F.relu, L.Linear(64, 10)))
    optimizer = sg.optimizers.Adam().setup(model)
    return sg.static_graph(lambda x, t: optimizer.update(model, x, t))


def batch(rows):
    return np.ones((rows, 32), np.float32), np.zeros(rows, np.int32)


def steps():
    step, data = trainer(), batch(32)
    print_growth(100_000, lambda _: step(*data))


def shapes():
    """20,000 batches of sequences, no two of one shape, in random order."""
    embed, head = L.EmbedID(50, 8), L.Linear(8, 3)
    optimizer = sg.optimizers.Adam().setup(sg.ChainList(embed, head))
    sizes = np.random.RandomState(0).permutation(list(np.ndindex(100, 200))) + 1

    @sg.static_graph
    def step(text, t):
        optimizer.update(lambda: F.softmax_cross_entropy(head(F.mean(F.tanh(embed(text)), 1)), t))

    budget.MAX_LOSS = math.inf  # These arrays are so small that it would soon stop tracing.
    print_growth(len(sizes), lambda i: step(np.ones(sizes[i], "i4"), np.ones(sizes[i, 0], "i4")))
    print(f"{'':<14}{sg.stats(step)}")


def models():
    def make_and_drop(_):
        step = trainer()
        for _ in range(3):
            step(*batch(32))

    print_growth(1000, make_and_drop)


def race_step(name, mode, **sizes):
    workload = workloads.Workload(name, "public")
    vars(workload).update(sizes)
    return in_chainer.make_step(sg, workload, workload.weights(), mode), workload.batches()[0]


def seconds(function, arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def followed():
    (eager, data), calls = race_step("transformer", "eager"), [0]
    inner = eager.__closure__[-1].cell_contents  # The step, without the conversion of its loss.

    def counting(*arrays):
        calls[0] += 1
        return inner(*arrays)

    ways = [sg.static_graph(inner), sg.static_graph(counting)]
    times = [[seconds(way, data) for way in ways] for _ in range(80)][20:]
    replay, follow = map(statistics.median, zip(*times, strict=True))
    print(f"{replay * 1e3:.1f} ms replayed, {follow * 1e3:.1f} ms followed: {follow / replay:.2f}x")


MEASURES = {
    "steps": steps,
    "shapes": shapes,
    "models": models,
    "followed": followed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=MEASURES, help="default: each in turn")
    chosen = parser.parse_args().measure
    if chosen:
        print(f"{chosen:<14}", end="")
        MEASURES[chosen]()
    else:
        for name in MEASURES:  # A peak belongs to a process, so each has its own.
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)


if __name__ == "__main__":
    main()
