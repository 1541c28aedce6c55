"""Steps that touch a part: a few rows of a table, one row of a cache, the head of a network."""

import argparse
import statistics
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.wide import in_staticgraph, workloads

WAYS = {"eager": lambda function: function, "decorated": sg.static_graph}


def side_by_side(steps, rounds, calls):
    """Return each step's median in microseconds. They take turns, and are given a call's number."""
    times = [[] for _ in steps]
    for turn in range(rounds + 1):
        for step, seen in zip(steps, times, strict=True):
            for call in range(turn * calls, (turn + 1) * calls):
                start = time.perf_counter()
                step(call)
                seen.append(time.perf_counter() - start)
    return [statistics.median(seen[calls:]) * 1e6 for seen in times]


def print_pair(title, names, times):
    figures = ", ".join(f"{name} {took:,.1f} us" for name, took in zip(names, times, strict=True))
    print(f"{title}: {figures}: {times[1] / times[0]:.2f}x", flush=True)


def table_step(decorate, optimizer, rows, calls):
    """A classifier on 300 rows of width 32, which are drawn anew for each step."""
    model = L.Classifier(sg.Sequential(L.EmbedID(rows, 32, initialW=0.1), L.Linear(32, 10)))
    model.compute_accuracy = False
    optimizer.setup(model)
    ids, labels = np.random.randint(0, rows, (calls, 300)), np.random.randint(0, 10, 300)
    step = decorate(lambda x, t: optimizer.update(model, x, t))
    return lambda call: step(ids[call], labels)


def tables(size):
    for kind in sg.optimizers.SGD, sg.optimizers.LazyAdam:
        for way, decorate in WAYS.items():
            steps = [table_step(decorate, kind(), rows, 600) for rows in (2000, size)]
            names = "2,000 rows", f"{size:,} rows"
            print_pair(f"{kind.__name__}, {way}", names, side_by_side(steps, 5, 100))


def write_step(decorate, rows):
    cache, key = np.ones((rows, 32), np.float32), np.ones(32, np.float32)
    positions = [np.array(position) for position in np.random.randint(0, rows, 1200)]

    @decorate
    def put(cache, key, position):
        cache[position] = key
        cache[0, :3] += 1
        return cache[:64] @ key

    return lambda call: put(cache, key, positions[call])


def writes(size):
    for way, decorate in WAYS.items():
        steps = [write_step(decorate, rows) for rows in (2000, size)]
        names = "2,000 rows", f"{size:,} rows"
        print_pair(f"a write to one row, {way}", names, side_by_side(steps, 5, 200))


def tuning_step(decorate, is_frozen):
    sizes = workloads.Workload("resnet50_infer", "public")
    vars(sizes).update(width=16, depths=[1, 1, 1, 1], classes=10)
    model = in_staticgraph.initialized(in_staticgraph.MODELS[sizes.name](sizes))
    optimizer = sg.optimizers.MomentumSGD().setup(model)
    if is_frozen:
        model.freeze()
        model.head.unfreeze()
    x, t = np.random.randn(8, 3, 64, 64).astype(np.float32), np.random.randint(0, 10, 8)
    step = decorate(lambda x, t: optimizer.update(lambda: F.softmax_cross_entropy(model(x), t)))
    return lambda call: step(x, t)


def frozen(size):
    for way, decorate in WAYS.items():
        steps = [tuning_step(decorate, is_frozen) for is_frozen in (False, True)]
        print_pair(f"a ResNet, {way}", ("whole", "trunk frozen"), side_by_side(steps, 3, 4))


MEASURES = {"tables": tables, "writes": writes, "frozen": frozen}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=MEASURES, help="default: each in turn")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger array")
    options = parser.parse_args(argv)
    for name in [options.measure] if options.measure else MEASURES:
        MEASURES[name](options.rows)


if __name__ == "__main__":
    main()
