"""Race staticgraph against its peers, one subprocess per measurement. See docs/benchmarks.md."""

import argparse
import compileall
import contextlib
import datetime
import itertools
import json
import operator
import os
import platform
import signal
import subprocess
import sys
import tempfile

import numpy as np

import staticgraph
import staticgraph_kernels
from benchmarks.race.engines import ENGINES, NAMES, OURS, REFERENCES, SUITES, load
from benchmarks.race.report import duration, report
from benchmarks.race.workload import SIZES

HERE = os.path.dirname(os.path.abspath(__file__))


def environment(threads, cache):
    """Return the variables of a measurement whose caches are all in one folder."""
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
    return env


def spawn(variable, job, threads, cache, timeout):
    env = environment(threads, cache)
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


def deviation(outputs, reference):
    """The largest difference in any output, relative to its largest value. Integers must match."""
    gaps = []
    for a, b in zip(map(np.array, outputs), map(np.array, reference), strict=True):
        if a.shape != b.shape or not np.isfinite(a).all():
            return float("inf")
        is_tokens = b.ndim and b.dtype.kind == "i"
        gaps.append((a != b).any() if is_tokens else abs(a - b).max() / abs(b).max())
    return float(max(gaps))


def first_losses(results):
    return next((result["losses"] for result in results if "error" not in result), None)


def race_engine(engine, w, reference, known, args):
    """Try every variant at the likeliest thread count, then the winner at the others.

    A stream has two figures, and each counts from the try that was best at it.
    """
    tries, caches = [], []
    figures = ("step_s", "tail_s") if w.is_stream else ("step_s",)
    with tempfile.TemporaryDirectory() as shared:

        def attempt(variant, threads):
            # Where compiles are not timed, Inductor's later tries reuse the first one's cache.
            reuses = engine == "torch-compile" and not w.is_stream
            caches.append(shared if reuses else tempfile.mkdtemp(dir=shared))
            job = ["steps", engine, w.name, w.size, variant, args.seconds]
            result = spawn(ENGINES[engine][0], job, threads, caches[-1], args.timeout)
            result.update(variant=variant, threads=threads, cold=not (reuses and tries))
            if (expected := reference or first_losses(tries)) and "error" not in result:
                result["deviation"] = gap = deviation(result["losses"], expected)
                if gap > w.tolerance:
                    result["error"] = f"WRONG: losses differ by {gap:.1e}"
            tries.append(result)
            print(
                f"  {w.size} {w.name} {engine} {variant} x{threads}:",
                result.get("error")
                or f"{duration(result['step_s'])}, first step {duration(result['first_step_s'])}",
                file=sys.stderr,
                flush=True,
            )

        def winners():
            """Return the best try at each figure, or none if all have failed."""
            sound = [t for t in tries if "error" not in t]
            return [min(sound, key=operator.itemgetter(key)) for key in figures if sound]

        if known:
            attempt(*known)
        else:
            likely, *others = w.thread_counts()
            for variant in w.variants(engine):
                attempt(variant, likely)
            for form in itertools.product(sorted({t["variant"] for t in winners()}), others):
                attempt(*form)
        for _ in range(args.repeats):
            for form in sorted({(t["variant"], t["threads"]) for t in winners()}):
                attempt(*form)
        best = winners()
        result = dict((best or tries)[0])
        if best and not reference:  # It is the others' reference, so give its plainest form's.
            result["losses"] = first_losses(tries)
            result.pop("deviation", None)
        if best and w.is_stream:
            result["tail_s"] = best[1]["tail_s"]
        elif best and engine in OURS:
            # A second process, which finds its kernels on disk.
            job = ["steps", engine, w.name, w.size, result["variant"], 0]
            cache = caches[tries.index(best[0])]
            again = spawn(ENGINES[engine][0], job, result["threads"], cache, args.timeout)
            result["cached_first_step_s"] = again.get("first_step_s")
    if not result.pop("cold"):
        result["first_step_s"] = tries[0].get("first_step_s")
    keys = ("variant", "threads", "cold", *figures, "first_step_s", "error")
    result["tries"] = [{k: t[k] for k in keys if k in t} for t in tries]
    return result


def reference_losses(row):
    return first_losses(row[engine] for engine in REFERENCES if engine in row)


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


def read(path):
    if not path or not os.path.exists(path):
        return {"results": {}}
    with open(path) as file:
        return json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, known, default in (
        ("workloads", [*SUITES, *NAMES], SUITES),
        ("engines", ENGINES, ENGINES),
        ("sizes", SIZES, ["public"]),
    ):
        parser.add_argument("--" + option, nargs="*", choices=list(known), default=list(default))
    parser.add_argument(
        "--json", metavar="FILE", help="save results; adds to a FILE from the same kind of CPU"
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="timed per measurement")
    parser.add_argument(
        "--repeats", type=int, default=0, help="extra runs of each winner; the best counts"
    )
    parser.add_argument("--timeout", type=float, default=400, help="seconds allowed per subprocess")
    parser.add_argument(
        "--quick", action="store_true", help="run each peer only as listed in winners.json"
    )
    args = parser.parse_args([word for arg in sys.argv[1:] for word in arg.split(",")])
    names = [name for word in args.workloads for name in SUITES.get(word, [word])]

    # pip has compiled the peers' sources. Ours would otherwise be compiled in a first step.
    for package in staticgraph, staticgraph_kernels:
        compileall.compile_dir(package.__path__[0], quiet=1)
    winners, record = read(os.path.join(HERE, "winners.json")), read(args.json)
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

    for size, name in itertools.product(args.sizes, names):
        w = load(name, size)
        row = record["results"].setdefault(size, {}).setdefault(name, {})
        for engine in (e for e in ENGINES if e in args.engines and w.variants(e)):
            known = winners.get(name, {}).get(engine) if args.quick else None
            row[engine] = race_engine(engine, w, reference_losses(row), known, args)
            if args.json:
                with open(args.json, "w") as file:
                    json.dump(record, file, indent=1)
    report(record, args.sizes, names)


if __name__ == "__main__":
    main()
