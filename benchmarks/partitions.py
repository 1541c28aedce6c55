"""How well a race workload's kernels are cut for a number of threads, which need not exist.

One thread runs and times each part, and a kernel counts as its slowest part. So the result shows
uneven parts, repeated work and kernels left whole. It knows nothing of bandwidth or of barriers.
"""

import argparse
import os
import time

import staticgraph
from benchmarks.race import engines
from benchmarks.race.workload import SIZES
from staticgraph_kernels.cpu import runtime
from staticgraph_kernels.cpu.portable import PortableRuntime


class OnePartAtATime(PortableRuntime):
    """Its clock moves as if all the parts of a kernel ran at once."""

    now = 0

    def nanoseconds(self):
        return self.now

    def share(self, run, parts):
        times, status = [], 0
        for part in range(parts):
            start = time.thread_time_ns()
            status |= run(part)
            times.append(time.thread_time_ns() - start)
        self.now += max(times)
        return status


def profiled(workload, threads, steps):
    os.environ["STATICGRAPH_NUM_THREADS"] = str(threads)
    step, _ = engines.builder("staticgraph-step", workload)("staticgraph-step", workload, "plain")
    batch = next(iter(workload.batches()))
    for _ in range(2):
        step(*batch)
    with staticgraph.profile() as profile:
        for _ in range(steps):
            step(*batch)
    staticgraph.config.train = staticgraph.config.enable_backprop = True
    return profile


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=engines.NAMES)
    parser.add_argument("--size", default="public", choices=SIZES)
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rows", type=int, default=0, help="list this many costliest kernels")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    runtime._runtime = OnePartAtATime(runtime.aligned_bytes)
    for name in args.workloads:
        workload, alone = engines.load(name, args.size), None
        for threads in (1, *args.threads):
            profile = profiled(workload, threads, args.steps)
            seconds = sum(kernel.seconds * kernel.runs for kernel in profile.kernels) / args.steps
            alone, arena = alone or seconds, max(runtime.runtime().needs.values())
            print(
                f"{name} on {threads}: {seconds * 1e6:.0f} µs, at most {alone / seconds:.1f}x, "
                f"arena {arena / 2**20:.1f} MiB"
            )
            if args.rows and threads > 1:
                print(profile.table(args.rows), end="\n\n")
            runtime.runtime().needs.clear()


if __name__ == "__main__":
    main()
