"""Time long loops: a scan against its length and against unrolling, and a Python loop's first call.

Each measure has a new process with one thread and an empty kernel cache. Times are CPU time.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.runner import environment
from staticgraph import compiler

BATCH, FEATURES, UNITS, CLASSES = 16, 16, 64, 10
SEGMENT = 50


class Reader(sg.Chain):
    """An LSTM with a loss at every step."""

    def __init__(self):
        super().__init__(
            on_x=L.Linear(FEATURES, 4 * UNITS),
            on_h=L.Linear(UNITS, 4 * UNITS, nobias=True),
            out=L.Linear(UNITS, CLASSES),
        )

    def step(self, state, given):
        (c, h, loss), (x, labels) = state, given
        c, h = F.lstm(c, self.on_x(x) + self.on_h(h))
        return (c, h, loss + F.softmax_cross_entropy(self.out(h), labels)), None

    def scan(self, state, xs, labels):
        return F.scan(self.step, state, (xs, labels))[0]

    def recompute(self, state, xs, labels):
        return F.scan(self.step, state, (xs, labels), recompute=True)[0]

    def nested(self, state, xs, labels):
        segments = [x.reshape(-1, SEGMENT, *x.shape[1:]) for x in (xs, labels)]
        return F.scan(lambda c, x: (self.scan(c, *x), None), state, segments, recompute=True)[0]

    def python(self, state, xs, labels):
        for t in range(len(xs)):
            state, _ = self.step(state, (xs[t], labels[t]))
        return state

    def forget(self, state, xs, labels):
        for t in range(0, len(xs), SEGMENT):
            given = xs[t : t + SEGMENT], labels[t : t + SEGMENT]
            state = F.forget(lambda *x: self.python(x[:3], *x[3:]), *state, *given)
        return state


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def training_step(way, length):
    model, rng = Reader(), np.random.default_rng(0)
    optimizer = sg.optimizers.SGD(1e-4).setup(model)
    xs = rng.standard_normal((length, BATCH, FEATURES), np.float32)

    def step(xs, labels):
        zeros = np.zeros((BATCH, UNITS), np.float32)
        model.cleargrads()
        loss = getattr(model, way)((zeros, zeros, np.zeros((), np.float32)), xs, labels)[2]
        loss.backward()
        optimizer.update()
        return loss

    return step, (xs, rng.integers(0, CLASSES, (length, BATCH), np.int32))


def first_call(way, length):
    plain, data = training_step(way, length)
    step, compile_graph, compiles = sg.static_graph(plain), compiler.compile_graph, []

    def timed(*arguments):
        start, executable = time.process_time(), compile_graph(*arguments)
        compiles.append(time.process_time() - start)
        return executable

    with mock.patch.object(compiler, "compile_graph", timed):
        first = seconds(step, *data)
    arena = step.decoration.cache.codes()[0].text.arena_bytes / 2**20
    eager = f", an eager call {seconds(plain, *data):.2f} s" if way == "python" else ""
    print(
        f"first call {first:.2f} s, compiling {sum(compiles):.2f} s, arena {arena:.1f} MiB{eager}"
    )


def speeds():
    """Time each way in turn in one process, so that all meet the same noise."""
    ways = [("scan", 300), ("python", 300), ("unrolled", 300), ("forget", 300), ("scan", 3000)]
    ways += ("recompute", 3000), ("nested", 3000)
    steps = []
    for way, length in ways:
        os.environ["STATICGRAPH_SKIP_PASSES"] = "roll-loops" * (way == "unrolled")
        plain, data = training_step("python" if way == "unrolled" else way, length)
        steps.append(functools.partial(sg.static_graph(plain), *data))
        steps[-1]()
    times = np.median([list(map(seconds, steps)) for _ in range(21)], 0)
    for (way, length), each in zip(ways, times, strict=True):
        print(f"\n  {way}-{length}: {each / length * 1e6:.1f} µs a step", end="")
    print()


FIRST_CALLS = [
    "scan-30", "scan-3000", "recompute-3000", "nested-3000", "python-1500", "forget-1500",
]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=[*FIRST_CALLS, "speeds"])
    parser.add_argument("--here", action="store_true", help="measure one, in this process")
    args = parser.parse_args()
    for name in args.measures:
        if not args.here:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", __spec__.name, "--here", name]
                subprocess.run(command, env=environment(1, folder), check=True)
            continue
        print(f"{name:<16}", end="")
        way, _, length = name.partition("-")
        first_call(way, int(length)) if length else speeds()


if __name__ == "__main__":
    main()
