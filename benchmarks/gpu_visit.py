"""Make the most of a few minutes on a GPU: the most telling tests, the race, then the other tests.

Each stage has a share of the time, and passes on what it leaves. Every result is on disk as soon as
it is known, so a machine that is taken away loses nothing. See docs/cuda.md.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PYTEST = "pytest", "-v", "-m", "gpu", "-n", "auto", "--maxprocesses", "12", "--tb=short"
SMALL_MODELS = "tiny_mlp", "mnist_mlp", "policy_infer", "pinn"
LARGE_MODELS = "resnet8", "char_lstm", "transformer"
SECONDS_TO_REPORT = 5


class Stage(NamedTuple):
    name: str
    share: float
    module: tuple[str, ...]
    """What follows `python -m`."""


def stages(folder: Path) -> list[Stage]:
    def race(name: str, share: float, workloads: tuple[str, ...], *more: str) -> Stage:
        options = "--workloads", *workloads, "--json", str(folder / f"{name}.json"), *more
        return Stage(name, share, ("benchmarks.race.gpu_race", *options))

    kernels = "tests/cuda/test_kernels.py", "tests/cuda/test_edges.py", "-k", "not test_row"
    return [
        Stage("machine", 1, ("staticgraph", "info")),
        Stage("sample", 8, (*PYTEST, "@tests/cuda/sample.txt")),
        Stage("kernels", 7, (*PYTEST, *kernels)),
        race("ours-alone", 4, SMALL_MODELS + LARGE_MODELS, "--engines", "staticgraph"),
        race("race-small", 12, SMALL_MODELS, "--timeout", "80"),
        race("race-large", 16, LARGE_MODELS, "--timeout", "120"),
        Stage("all-tests", 12, PYTEST),
    ]


def run(stage: Stage, seconds: float, log: Path) -> int | None:
    """Return the exit status, or None if time ran out. Interrupted, pytest prints its failures."""
    environment = os.environ | {"STATICGRAPH_TEST_GPU": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *stage.module],
            stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True,
        )  # fmt: skip
    try:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(seconds)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_REPORT)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its workers would hold the GPU.
        process.wait()


def visit(plan: list[Stage], seconds: float, folder: Path) -> bool:
    """Return whether nothing failed. A stage that ran out of time is judged by what it did."""
    folder.mkdir(parents=True, exist_ok=True)
    end, is_sound = time.monotonic() + seconds, True
    with (folder / "summary.jsonl").open("w", buffering=1) as summary:
        for number, stage in enumerate(plan):
            began, log = time.monotonic(), folder / f"{stage.name}.log"
            part = stage.share / sum(later.share for later in plan[number:])
            status = run(stage, max(0, end - began) * part, log)
            tests = Counter(re.findall(r"\] (PASSED|FAILED|ERROR|SKIPPED) ", log.read_text()))
            is_sound &= not (status or tests["FAILED"] or tests["ERROR"])
            outcome = "out of time" if status is None else "failed" if status else "done"
            took = round(time.monotonic() - began, 1)
            line = json.dumps({"stage": stage.name, "outcome": outcome, "seconds": took, **tests})
            print(line, flush=True)
            print(line, file=summary)
    return is_sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-visit")
    args = parser.parse_args()
    folder = args.out.resolve()
    return int(not visit(stages(folder), 60 * args.minutes, folder))


if __name__ == "__main__":
    sys.exit(main())
