"""One measurement, in a process of its own: its arguments are the job and an output file."""

import importlib
import itertools
import json
import os
import platform
import re
import resource
import statistics
import sys
import time

import numpy as np

from benchmarks.race.engines import CHECKED_STEPS, ENGINES
from benchmarks.race.tuned import workloads as wl


def run_for(step, batches, duration, at_least):
    """Returns the time of each step, and the last one's result."""
    clock = time.perf_counter
    times, end = [], clock() + duration
    while len(times) < at_least or clock() < end:
        batch = next(batches)
        before = clock()
        result = step(*batch)
        times.append(clock() - before)
    return times, result


def time_steps(engine, name, size, variant, seconds):
    _, module, imports = ENGINES[engine]
    for package in imports:
        importlib.import_module(package)
    module = importlib.import_module(f"benchmarks.race.tuned.{module}")
    w = wl.Workload(name, size)
    weights, batches = w.weights(), itertools.cycle(w.batches())
    clock = time.perf_counter

    start = clock()
    step, versions = module.build(engine, w, weights, variant)
    built = clock()
    outputs = [np.array(step(*next(batches)))]
    first = clock() - built
    outputs += [np.array(step(*next(batches))) for _ in range(CHECKED_STEPS - 1)]

    run_for(step, batches, seconds / 5, 1)
    peak_rss = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    )  # before the samples pile up
    times, last = run_for(step, batches, seconds, 5)
    if not np.isfinite(last).all():
        raise FloatingPointError("the last result is not finite")
    return {
        "step_s": statistics.median(times),
        "mean_s": statistics.fmean(times),
        "p10_s": float(np.percentile(times, 10)),
        "p90_s": float(np.percentile(times, 90)),
        "steps": len(times),
        "setup_s": built - start,
        "first_step_s": first,
        "peak_rss_mb": round(peak_rss),
        "losses": [o.ravel().tolist() if o.ndim else float(o) for o in outputs],
        "versions": dict(versions, numpy=np.__version__, python=platform.python_version()),
    }


def gemm_gflops(library):
    n = 2048
    a, b, out = (np.random.RandomState(i).rand(n, n).astype(np.float32) for i in range(3))
    xp = importlib.import_module(library)
    if library == "torch":
        a, b, out = map(xp.from_numpy, (a, b, out))
    times = []
    for _ in range(10):
        start = time.perf_counter()
        xp.matmul(a, b, out=out)
        times.append(time.perf_counter() - start)
    return {"gflops": 2 * n**3 / min(times) / 1e9}


def worker(job, output):
    function, *args = json.loads(job)
    try:
        result = {"steps": time_steps, "gemm": gemm_gflops}[function](*args)
    except Exception as error:
        if os.environ.get("RACE_DEBUG"):
            raise
        message = re.sub(r"(?<![\w)])(/[\w.+-]+){2,}", "<path>", " ".join(str(error).split()))
        result = {"error": f"{type(error).__name__}: {message}"[:160]}
    with open(output, "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    worker(*sys.argv[1:])
