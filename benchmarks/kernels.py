"""Profile one of the race's workloads, kernel by kernel."""

import argparse
import itertools
import time

import staticgraph
from benchmarks.race import engines
from benchmarks.race.workload import SIZES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=engines.NAMES)
    parser.add_argument("--size", default="public", choices=SIZES)
    parser.add_argument("--mode", default="step", choices=["step", "chain"])
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=0.7)
    args = parser.parse_args()
    for name in args.workloads:
        workload = engines.load(name, args.size)
        if not workload.variants(engine := f"staticgraph-{args.mode}"):
            parser.error(f"{name} has no --mode {args.mode}")
        step, _ = engines.builder(engine, workload)(engine, workload, "plain")
        batches = itertools.cycle(workload.batches())

        def run_for(seconds, step=step, batches=batches):
            times = []
            while sum(times[-1:]) * len(times) < seconds or not times:
                batch, start = next(batches), time.perf_counter()
                step(*batch)
                times.append(time.perf_counter() - start)
            return sorted(times)[len(times) // 2]

        first = [run_for(0) for _ in range(3)]
        median = run_for(args.seconds)
        with staticgraph.profile() as profile:
            run_for(args.seconds)
        starts = ", ".join(f"{seconds:.2f} s" for seconds in first)
        print(f"{name}: {median * 1e6:.1f} µs a step; the first three took {starts}")
        print(profile.table(args.rows), end="\n\n")
        staticgraph.config.train = staticgraph.config.enable_backprop = True


if __name__ == "__main__":
    main()
