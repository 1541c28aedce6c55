"""Race staticgraph against torch.compile and jax.jit on a GPU. See docs/benchmarks.md.

Every contestant is a process. They compile side by side, and are then timed one at a time.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.race import on_gpu
from benchmarks.race.report import duration
from benchmarks.race.runner import deviation
from benchmarks.race.tuned import in_chainer
from benchmarks.race.tuned import workloads as wl
from benchmarks.race.tuned.workloads import CHECKED_STEPS, TOLERANCE
from benchmarks.race.worker import run_for

PEERS = ("torch-compile", "jax-jit")
BURST = 50  # Steps between reads, in the second of the two timings.


def contest(engine, name, variant):
    """Report the first losses, then two medians for each number of seconds on standard input."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    w = wl.Workload(name, "public")
    start, send, read = on_gpu.BUILDERS[engine](w, set(variant.split("+")))
    batches = itertools.cycle([tuple(map(send, batch)) for batch in w.batches()])

    def step(*batch):
        return read(start(*batch))

    def burst(*batch):
        for _ in range(BURST - 1):
            start(*next(batches))
        return step(*batch)

    (first,), output = run_for(step, batches, 0, 1)
    outputs = [output, *(step(*next(batches)) for _ in range(CHECKED_STEPS - 1))]
    print(json.dumps({"first_step_s": first, "losses": np.array(outputs).tolist()}), file=replies)
    for seconds in map(float, sys.stdin):
        run_for(step, batches, seconds / 4, 3)
        each, bursts = (
            statistics.median(run_for(f, batches, seconds, 3)[0]) for f in (step, burst)
        )
        print(json.dumps([each, bursts / BURST]), file=replies)


class Contestant:
    def __init__(self, name, engine, variant):
        self.result = {"workload": name, "engine": engine, "variant": variant, "times_s": []}
        self.job, self.process = [engine, name, variant], None

    def start(self, folder, timeout):
        own = os.path.join(folder, "-".join(self.job))
        caches = ("STATICGRAPH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
        env = os.environ | {name: f"{own}-{name}" for name in caches}
        threads = "6" if "cell" in self.job[2] else "1"  # An unrolled loop has many kernels.
        env.update(TORCHINDUCTOR_COMPILE_THREADS=threads, OMP_NUM_THREADS="1")
        python = os.environ.get("RACE_PEERS_PYTHON") if self.job[0] != "staticgraph" else None
        self.log, pipe = own + ".log", subprocess.PIPE
        with open(self.log, "w") as log:
            command = [python or sys.executable, "-m", __spec__.name, "--contestant", *self.job]
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env)
        self.result.update(self.reply(timeout) or {})

    def reply(self, timeout):
        alarm = threading.Timer(timeout, self.process.kill)
        alarm.start()
        line = self.process.stdout.readline()
        alarm.cancel()
        if line:
            return json.loads(line)
        with open(self.log) as log:
            self.result["error"] = log.read()[-1500:]
        if self.process.wait() == -signal.SIGKILL:
            self.result["error"] = f"no result within {timeout:g} s"
        return None

    def time(self, seconds):
        if "error" not in self.result:
            self.process.stdin.write(f"{seconds}\n".encode())
            self.process.stdin.flush()
            self.result["times_s"] += filter(None, [self.reply(30 + 2 * seconds)])

    def stop(self):
        if self.process is not None:
            self.process.kill()


def reference_losses(name):
    """The first losses in eager mode on the CPU."""
    import staticgraph

    w = wl.Workload(name, "public")
    with staticgraph.using_config("train", True), staticgraph.using_config("enable_backprop", True):
        step = in_chainer.make_step(staticgraph, w, w.weights(), "eager")
        return [step(*batch) for batch in w.batches()[:CHECKED_STEPS]]


def report(results):
    print(f"{'':38}{'read each':>10}{f'read 1/{BURST}':>11}{'first step':>12}{'loss diff':>11}")
    for name, rows in itertools.groupby(results, lambda row: row["workload"]):
        print(name)
        best = {}
        for row in rows:
            label = f"  {row['engine']:<14}{row['variant']:<22}"
            if "error" in row:
                print(label, row["error"].strip().splitlines()[-1][:120])
                continue
            times = np.median(row["times_s"], 0)
            best[row["engine"]] = np.minimum(times, best.get(row["engine"], times))
            each, queued, first = map(duration, (*times, row["first_step_s"]))
            print(f"{label}{each:>10}{queued:>11}{first:>12}{row['deviation']:>11.0e}")
        for group in (PEERS, ("torch-graph",)):
            if "staticgraph" in best and (times := [best[e] for e in group if e in best]):
                each, queued = np.min(times, 0) / best["staticgraph"]
                print(f"  {'against ' + ', '.join(group):<36}{each:>9.2f}x{queued:>10.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=wl.NAMES, default=wl.NAMES)
    parser.add_argument("--engines", nargs="*", choices=on_gpu.BUILDERS, default=on_gpu.BUILDERS)
    parser.add_argument("--seconds", type=float, default=0.2, help="timed per round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compile so many at once")
    parser.add_argument("--timeout", type=float, default=300, help="seconds allowed to compile")
    parser.add_argument("--json", metavar="FILE")
    args = parser.parse_args()
    field = [
        Contestant(name, engine, variant)
        for name, engine in itertools.product(args.workloads, args.engines)
        for variant in on_gpu.variants(engine, wl.Workload(name, "public"))
    ]
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.ExitStack() as stack,
    ):
        for contestant in field:
            stack.callback(contestant.stop)
        with ThreadPoolExecutor(args.jobs) as pool:
            # Inductor takes longest, so it starts first.
            order = sorted(field, key=lambda c: not {"whole", "module"} & {*c.job[2].split("+")})
            started = pool.map(lambda contestant: contestant.start(folder, args.timeout), order)
            references = {name: reference_losses(name) for name in args.workloads}
            list(started)
        print(f"compiled in {time.monotonic() - began:.0f} s", file=sys.stderr)
        for row in (c.result for c in field if "error" not in c.result):
            row["deviation"] = gap = deviation(row.pop("losses"), references[row["workload"]])
            if gap > TOLERANCE:
                row["error"] = f"WRONG: losses differ by {gap:.1e}"
        for _, contestant in itertools.product(range(args.rounds), field):
            contestant.time(args.seconds)
            if args.json:  # After each timing, since a borrowed machine may be taken away.
                with open(args.json, "w") as file:
                    json.dump([each.result for each in field], file, indent=1)
    report([contestant.result for contestant in field])


if __name__ == "__main__":
    contest(*sys.argv[2:]) if sys.argv[1:2] == ["--contestant"] else main()
