"""Compares many programs, decorated against undecorated. The status is 1 if any differs."""

import argparse
import sys
import time

from tests.capture.programs.running import compare
from tests.capture.programs.writing import write


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.capture.programs", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many programs")
    parser.add_argument("--show", action="store_true", help="print each program's source")
    options = parser.parse_args()
    if options.count < 1:
        parser.error("count must be at least 1")

    verdicts, began = [], time.process_time()
    for seed in range(options.start, options.start + options.count):
        program = write(seed)
        if options.show:
            print(program.source)
        verdicts.append(compare(program))
        if difference := verdicts[-1].difference:
            print(f"seed {seed}: {' '.join(program.features)}\n    {difference}", flush=True)

    count, differences = len(verdicts), sum(v.difference is not None for v in verdicts)
    print(
        f"{count} programs, {differences} differences; "
        f"{sum(v.replayed for v in verdicts) / count:.0%} replayed without Python, "
        f"{sum(v.replayed_before_change for v in verdicts) / count:.0%} just before a change; "
        f"{(time.process_time() - began) / count * 1000:.0f} ms of CPU time each"
    )
    return differences > 0


if __name__ == "__main__":
    sys.exit(main())
