"""Eager against `@static_graph` on the race's models. It needs no peer."""

import argparse
import itertools
import statistics
import time

import staticgraph
from benchmarks.race.report import duration
from benchmarks.race.tuned import workloads
from benchmarks.race.tuned.in_chainer import make_step
from benchmarks.race.workload import SIZES


def median_step(workload, mode, seconds):
    step = make_step(staticgraph, workload, workload.weights(), mode)
    batches, times = itertools.cycle(workload.batches()), []
    for _ in range(3):
        step(*next(batches))
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        batch, start = next(batches), time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    staticgraph.config.train = staticgraph.config.enable_backprop = True
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--size", default="public", choices=SIZES)
    parser.add_argument("--seconds", type=float, default=1.0, help="timed per figure")
    args = parser.parse_args()
    print(f"{'workload':<14}{'eager':>10}{'forward decorated':>22}{'step decorated':>22}")
    for name in args.workloads:
        workload = workloads.Workload(name, args.size)
        eager, *static = (
            median_step(workload, m, args.seconds) for m in ("eager", "chain", "step")
        )
        cells = "".join(f"{duration(seconds):>14}{eager / seconds:7.1f}x" for seconds in static)
        print(f"{name:<14}{duration(eager):>10}{cells}")


if __name__ == "__main__":
    main()
