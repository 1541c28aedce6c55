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

from benchmarks.race import engines

KEPT_VALUES = 128  # Of each array that is compared, evenly spaced.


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


def sampled(result):
    """Return each array of a step's result as a number or a short list."""
    arrays = map(np.asarray, result if isinstance(result, tuple) else (result,))
    return [(a.ravel()[:: -(-a.size // KEPT_VALUES)] if a.ndim else a).tolist() for a in arrays]


def peak_megabytes():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def time_steps(engine, name, size, variant, seconds):
    w = engines.load(name, size)
    batches = w.batches()
    step, versions = engines.builder(engine, w)(engine, w, variant)
    times, outputs = [], []
    for batch in batches if w.is_stream else [batches[i] for i in w.checked]:
        (took,), last = run_for(step, iter([batch]), 0, 1)
        times.append(took)
        if len(times) <= len(w.checked):
            outputs += sampled(last)
    result = {"first_step_s": times[0], "losses": outputs}
    if w.is_stream:
        peak = peak_megabytes()
        result.update(
            step_s=statistics.fmean(times), tail_s=statistics.fmean(times[-engines.TAIL :])
        )
    else:
        run_for(step, itertools.cycle(batches), seconds / 5, 1)
        peak = peak_megabytes()  # Before the samples pile up.
        times, last = run_for(step, itertools.cycle(batches), seconds, 5)
        result.update(step_s=statistics.median(times))
    if not all(np.isfinite(values).all() for values in sampled(last)):
        raise FloatingPointError("the last result is not finite")
    if hasattr(step, "stats"):
        result["stats"] = step.stats()
    return result | {
        "p10_s": float(np.percentile(times, 10)),
        "p90_s": float(np.percentile(times, 90)),
        "steps": len(times),
        "peak_rss_mb": round(peak),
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
