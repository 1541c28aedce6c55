"""Decoding with weights in 32, 16 and 8 bits. Narrow weights change results, so it is no race."""

import argparse
import itertools
import statistics

import numpy as np

from benchmarks.race import engines
from benchmarks.race.worker import run_for

ENGINE = "staticgraph-step"
VARIANTS = "plain", "frozen", "frozen+float16", "frozen+int8"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="public")
    parser.add_argument("--seconds", type=float, default=1.5, help="timed per figure")
    args = parser.parse_args()
    w = engines.load("decode", args.size)
    batches, first = w.batches(), None
    print(f"{'form':<16}{'ms':>8}{'speed':>8}  tokens until one differs")
    for variant in VARIANTS:
        step, _ = engines.builder(ENGINE, w)(ENGINE, w, variant)
        tokens, _ = step(*batches[0])
        seconds = statistics.median(run_for(step, itertools.cycle(batches), args.seconds, 3)[0])
        first = first or (seconds, tokens)
        same = np.cumprod(tokens == first[1]).sum()
        print(
            f"{variant:<16}{seconds * 1e3:8.1f}{first[0] / seconds:7.2f}x  {same} of {len(tokens)}"
        )


if __name__ == "__main__":
    main()
