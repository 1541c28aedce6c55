"""Time long loops: a scan against its length and against unrolling, and a Python loop's first call.

Each figure comes from a new process with an empty kernel cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from benchmarks.race.runner import environment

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
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def training_step(way):
    model = Reader()
    optimizer = sg.optimizers.SGD(1e-4).setup(model)

    def step(xs, labels):
        zeros = np.zeros((BATCH, UNITS), np.float32)
        model.cleargrads()
        loss = getattr(model, way)((zeros, zeros, np.zeros((), np.float32)), xs, labels)[2]
        loss.backward()
        optimizer.update()
        return loss

    return step


def measure(way, length):
    rng = np.random.default_rng(0)
    xs = rng.standard_normal((length, BATCH, FEATURES), np.float32)
    data = xs, rng.integers(0, CLASSES, (length, BATCH), np.int32)
    step = sg.static_graph(plain := training_step(way))
    eager = min(seconds(plain, *data) for _ in range(2))
    first, second, *later = (seconds(step, *data) for _ in range(8))
    (code,) = step.decoration.cache.codes()
    found = {"eager": eager, "first": first, "second": second, "later": min(later)}
    print(json.dumps(found | {"arena": code.text.arena_bytes}))


def spawn(way, length, threads, skipped=""):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, "--measure", way, str(length)]
        settings = environment(threads, folder) | {"STATICGRAPH_SKIP_PASSES": skipped}
        return json.loads(subprocess.check_output(command, env=settings))


ROWS = {
    "scan-30": ("scan", 30),
    "scan-300": ("scan", 300),
    "scan-3000": ("scan", 3000),
    "unrolled-300": ("python", 300, "roll-loops"),
    "python-1500": ("python", 1500),
    "forget-1500": ("forget", 1500),
    "recompute-3000": ("recompute", 3000),
    "nested-3000": ("nested", 3000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], int(args.measure[1]))
    print(f"{'':<16}{'eager':>9}{'first call':>12}{'second':>9}{'a step later':>14}{'arena':>11}")
    for name in args.rows:
        way, length, *skipped = ROWS[name]
        run = spawn(way, length, args.threads, *skipped)
        print(
            f"{name:<16}{run['eager']:7.2f} s{run['first']:10.2f} s{run['second']:7.2f} s"
            f"{run['later'] / length * 1e6:11.1f} µs{run['arena'] / 2**20:7.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
