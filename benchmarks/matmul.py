"""Our matrix product beside NumPy's BLAS, in GFLOP/s. Set both thread counts alike."""

import argparse
import time

import numpy as np

from staticgraph.compiler import compile_graph
from staticgraph.ir import ops, trace
from staticgraph.support.aligned import aligned_empty

FORMS = {"a @ b": "mk,kn->mn", "a @ b.T": "mk,nk->mn", "a.T @ b": "km,kn->mn"}
SIZES = ["2048,2048,2048", "1000,1000,1000", "100,1000,1000", "1024,512,128", "256,32,32"]


def best_seconds(run, budget):
    best, end = float("inf"), time.perf_counter() + budget
    while time.perf_counter() < end:
        start = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - start)
    return best


def compare(subscripts, sizes, budget):
    operands = []
    for letters in subscripts.split("->")[0].split(","):
        operands.append(aligned_empty([sizes[axis] for axis in letters], np.float32))
        operands[-1][...] = np.random.default_rng(0).normal(size=operands[-1].shape)
    a, b = operands
    executable = compile_graph(trace(lambda x, y: ops.contract(subscripts, x, y), a, b))
    ours, theirs = executable.allocate(0), executable.allocate(0)
    left, right = a.T if subscripts[0] == "k" else a, b.T if subscripts[3] == "n" else b
    seconds = [best_seconds(lambda: executable.run(a, b, ours), budget)]
    seconds.append(best_seconds(lambda: np.matmul(left, right, out=theirs), budget))
    time.sleep(0.3)  # BLAS threads go on spinning for a while.
    np.testing.assert_allclose(ours, theirs, atol=1e-2)
    return [2 * sizes["m"] * sizes["n"] * sizes["k"] / s / 1e9 for s in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="M,N,K")
    parser.add_argument("--seconds", type=float, default=0.5, help="timed per figure")
    args = parser.parse_args()
    print(f"{'m, n, k':<18}{'form':<10}{'ours':>7}{'BLAS':>7}{'ratio':>7}")
    for text in args.sizes:
        sizes = dict(zip("mnk", map(int, text.split(",")), strict=True))
        for form, subscripts in FORMS.items():
            ours, blas = compare(subscripts, sizes, args.seconds)
            print(f"{text:<18}{form:<10}{ours:7.0f}{blas:7.0f}{ours / blas:7.2f}")


if __name__ == "__main__":
    main()
