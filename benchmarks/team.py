"""What it costs to hand a kernel's parts to the team and wait for them, by thread count."""

import argparse
import time

import numpy as np

from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu.frame import Frame, KernelText
from staticgraph_kernels.cpu.host import current_cpu
from staticgraph_kernels.cpu.jit import compiled
from staticgraph_kernels.cpu.program import ARENA, CpuProgram, Generator, Launch
from staticgraph_kernels.llvm import module_text

STEPS, LINKS = 1000, 300


def chain():
    """Each part waits for a chain of divisions, long enough for every worker to begin its own."""
    frame = Frame()
    slot = frame.variable("double")
    frame.do(f"store volatile double 1.0, ptr {slot}")
    with frame.loop(0, LINKS):
        value = frame.let(f"fdiv double 3.0, {frame.let(f'load volatile double, ptr {slot}')}")
        frame.do(f"store volatile double {value}, ptr {slot}")
    frame.finish()
    return KernelText(module_text(frame))


class Chains(Generator):
    """A kernel is described by its number of parts."""

    def tabulated(self, kernel):
        return kernel, []

    def compile(self, forms, cpu):
        code = compiled(chain().text, chain, DiskCache())
        return {parts: code._replace(parts=parts) for parts in forms}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    args, cpu = parser.parse_args(), current_cpu()
    counts = sorted({min(1 << n, cpu.threads) for n in range(9)})
    tables = [
        CpuProgram([Launch(parts, [(ARENA, 0, 0)])] * STEPS, [], 0, cpu, 0, Chains()).table([])
        for parts in counts
    ]
    arena, times = np.zeros(1), np.empty((args.rounds, len(counts)))
    for row in times:
        for column, table in enumerate(tables):
            start = time.perf_counter_ns()
            table.walk([arena], 0, STEPS)
            row[column] = (time.perf_counter_ns() - start) / STEPS
    print("threads  ns a step  more than one thread")
    for parts, column in zip(counts, times.T, strict=True):
        print(f"{parts:7}{np.median(column):11.0f}{np.median(column - times[:, 0]):22.0f}")


if __name__ == "__main__":
    main()
