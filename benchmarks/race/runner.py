"""Race staticgraph against its peers, one subprocess per measurement. See docs/benchmarks.md."""

import argparse
import contextlib
import datetime
import itertools
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.race.engines import CHECKED_STEPS, ENGINES, OURS, REFERENCES, TOLERANCE, variants
from benchmarks.race.report import duration, report
from benchmarks.race.tuned import workloads as wl

HERE = os.path.dirname(os.path.abspath(__file__))


def spawn(variable, job, threads, cache, timeout):
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    for key in (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "PJRT_NPROC",
        "STATICGRAPH_NUM_THREADS",
    ):
        env[key] = str(threads)
    for key in ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "STATICGRAPH_CACHE_DIR"):
        env[key] = cache
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    # Stop glibc from unmapping and refaulting large temporaries on every step, for all engines.
    env.update(
        MALLOC_MMAP_THRESHOLD_=str(32 << 20),
        MALLOC_TRIM_THRESHOLD_=str(1 << 30),
        MALLOC_TOP_PAD_=str(64 << 20),
        CHAINER_TYPE_CHECK="0",
        JAX_PLATFORMS="cpu",
    )
    if threads == 1:
        env["XLA_FLAGS"] = env.get("XLA_FLAGS", "") + " --xla_cpu_multi_thread_eigen=false"
    python = os.environ.get(variable, sys.executable)
    noise = None if os.environ.get("RACE_DEBUG") else subprocess.DEVNULL
    with tempfile.NamedTemporaryFile("r") as output:
        command = [python, "-m", "benchmarks.race.worker", json.dumps(job), output.name]
        try:
            child = subprocess.Popen(
                command, env=env, stdout=noise, stderr=noise, start_new_session=True
            )
        except OSError:
            return {"error": f"{variable} is not an interpreter"}
        try:
            child.wait(timeout)
        except subprocess.TimeoutExpired:
            return {"error": f"no result within {timeout:g} s"}
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)  # with any compiler it started
                child.wait()
        text = output.read()
    return (
        json.loads(text) if text else {"error": f"exit status {child.returncode}; try RACE_DEBUG=1"}
    )


def deviation(losses, reference):
    """The largest per-step difference, relative to that step's largest reference value."""
    a, b = (np.reshape(x, (CHECKED_STEPS, -1)) for x in (losses, reference))
    if a.shape != b.shape or not np.isfinite(a).all():
        return float("inf")
    return float((abs(a - b).max(1) / abs(b).max(1)).max())


def race_engine(engine, w, reference, known, args):
    """Try every variant at the likelier thread count, then the winner at the other."""
    if engine == "onnxruntime" and w.family != "infer":
        return {"error": "inference only"}
    tries = []
    with tempfile.TemporaryDirectory() as shared:
        caches = []

        def attempt(variant, threads):
            # Inductor's start-up is paid once: its later tries reuse the first one's cache.
            cold = engine != "torch-compile" or not tries
            cache = shared if engine == "torch-compile" else tempfile.mkdtemp(dir=shared)
            caches.append(cache)
            job = ["steps", engine, w.name, w.size, variant, args.seconds]
            result = spawn(ENGINES[engine][0], job, threads, cache, args.timeout)
            result.update(variant=variant, threads=threads, cold=cold)
            if reference and "error" not in result:
                result["deviation"] = gap = deviation(result["losses"], reference)
                if gap > TOLERANCE:
                    result["error"] = f"WRONG: losses differ by {gap:.1e}"
            tries.append(result)
            print(
                f"  {w.size} {w.name} {engine} {variant} x{threads}:",
                result.get("error")
                or f"{duration(result['step_s'])}, first step {duration(result['first_step_s'])}",
                file=sys.stderr,
                flush=True,
            )

        def best():
            return min(
                (t for t in tries if "error" not in t), key=lambda t: t["step_s"], default=None
            )

        if known:
            attempt(*known)
        else:
            likely, other = (2, 1) if w.flops() > 5e7 else (1, 2)
            for variant in variants(engine, w):
                attempt(variant, likely)
            if best():
                attempt(best()["variant"], other)
        for _ in range(args.repeats if best() else 0):
            attempt(best()["variant"], best()["threads"])
        result = dict(best() or tries[0])
        if engine in OURS and best():
            # A second process, which finds its kernels on disk.
            job = ["steps", engine, w.name, w.size, result["variant"], 0]
            cache = caches[tries.index(best())]
            again = spawn(ENGINES[engine][0], job, result["threads"], cache, args.timeout)
            result["cached_first_step_s"] = again.get("first_step_s")
    if not result.pop("cold"):
        result["first_step_s"] = tries[0].get("first_step_s")
    keys = ("variant", "threads", "cold", "step_s", "first_step_s", "error")
    result["tries"] = [{k: t[k] for k in keys if k in t} for t in tries]
    return result


def reference_losses(row):
    ran = (row[engine] for engine in REFERENCES if engine in row)
    return next((result["losses"] for result in ran if "error" not in result), None)


def machine():
    fields = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        fields = dict(map(str.strip, line.split(":", 1)) for line in file if ":" in line)
    flags = fields.get("flags", fields.get("Features", "")).split()
    return {
        "cpu": fields.get("model name", fields.get("CPU part", "unknown")),
        "family": fields.get("cpu family"),
        "model": fields.get("model"),
        "arch": platform.machine(),
        "cores": os.cpu_count(),
        "simd": [f for f in ("avx2", "fma", "avx512f", "asimd", "sve") if f in flags],
    }


def load(path):
    if not path or not os.path.exists(path):
        return {"results": {}}
    with open(path) as file:
        return json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, known, default in (
        ("workloads", wl.NAMES, wl.NAMES),
        ("engines", ENGINES, ENGINES),
        ("sizes", wl.SIZES, ["public"]),
    ):
        parser.add_argument("--" + option, nargs="*", choices=list(known), default=list(default))
    parser.add_argument(
        "--json", metavar="FILE", help="save results; adds to a FILE from the same kind of CPU"
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="timed per measurement")
    parser.add_argument(
        "--repeats", type=int, default=0, help="extra runs of each winner; the best counts"
    )
    parser.add_argument("--timeout", type=float, default=170, help="seconds allowed per subprocess")
    parser.add_argument(
        "--quick", action="store_true", help="run each peer only as listed in winners.json"
    )
    args = parser.parse_args([word for arg in sys.argv[1:] for word in arg.split(",")])

    winners, record = load(os.path.join(HERE, "winners.json")), load(args.json)
    if record.get("machine", machine()) != machine():
        parser.error(f"{args.json} holds timings from another kind of CPU")
    record.update(machine=machine(), date=datetime.date.today().isoformat())
    if not record.get("gemm_gflops"):
        with tempfile.TemporaryDirectory() as cache:
            peaks = {
                lib: spawn("RACE_PEERS_PYTHON", ["gemm", lib], 2, cache, args.timeout)
                for lib in ("numpy", "torch")
            }
        record["gemm_gflops"] = {
            lib: round(r["gflops"], 1) for lib, r in peaks.items() if "gflops" in r
        }

    for size, name in itertools.product(args.sizes, args.workloads):
        w = wl.Workload(name, size)
        row = record["results"].setdefault(size, {}).setdefault(name, {})
        for engine in (e for e in ENGINES if e in args.engines):
            known = winners[name].get(engine) if args.quick else None
            row[engine] = race_engine(engine, w, reference_losses(row), known, args)
            if args.json:
                with open(args.json, "w") as file:
                    json.dump(record, file, indent=1)
    report(record, args.sizes, args.workloads)


if __name__ == "__main__":
    main()
