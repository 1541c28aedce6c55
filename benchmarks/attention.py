"""Attention's kernels beside the products and softmax that they replace: time and memory."""

import argparse
import os
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F

SIZES = ["8,256,256,64", "8,1024,1024,64", "8,2048,2048,64"]


def measured(arrays, causal, trains, skipped):
    """Return a function that times one call, and the most bytes that one of its kernels spans."""

    @sg.static_graph
    def step(*arrays):
        xs = [sg.Variable(x) for x in arrays[:3]]
        y = F.scaled_dot_product_attention(*xs, causal=causal)
        return [x.array for x in sg.grad([y], xs, [sg.Variable(arrays[3])])] if trains else y.array

    def seconds():
        start = time.perf_counter()
        step(*arrays)
        return time.perf_counter() - start

    os.environ["STATICGRAPH_SKIP_PASSES"] = skipped
    with sg.profile() as profile:
        step(*arrays)
    return seconds, max(kernel.bytes for kernel in profile.kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="HEADS,QUERIES,KEYS,DEPTH")
    parser.add_argument("--seconds", type=float, default=0.5, help="timed per row")
    args = parser.parse_args()
    print("| Size | Pass | Fused, ms | Apart, ms | Ratio | Fused, MB | Apart, MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for size in args.sizes:
        heads, queries, keys, depth = map(int, size.split(","))
        rng = np.random.default_rng(0)
        arrays = [
            rng.standard_normal((heads, n, depth), "f") for n in (queries, keys, keys, queries)
        ]
        for name, causal, trains in (
            ("forward", False, False),
            ("causal, with gradients", True, True),
        ):
            ways = [measured(arrays, causal, trains, skipped) for skipped in ("", "attention")]
            times, end = [], time.perf_counter() + args.seconds
            while len(times) < 3 or time.perf_counter() < end:
                times.append([seconds() for seconds, _ in ways])
            fused, apart = np.median(times, axis=0) * 1e3
            cells = [f"{fused:.3g}", f"{apart:.3g}", f"{apart / fused:.2f}"]
            cells += [f"{spanned / 1e6:.1f}" for _, spanned in ways]
            print(f"| {size} | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
