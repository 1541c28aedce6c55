"""Time whole runs of changing programs, eager against decorated, and compare where they end.

Each run is a new process with an empty kernel cache, so compiles count.
"""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import staticgraph as sg
from benchmarks.changing.programs import PROGRAMS, STEPS
from benchmarks.race.runner import environment

TOLERANCE = 1e-2
ROW = "{:<10}{:>6}{:>9}{:>11}{:>8}{:>12}{:>8}{:>10}{:>11}{:>9}{:>9}  {}"
HEAD = "", "steps", "eager", "decorated", "ratio", "last third", "traces", "followed", "fallbacks"


def state_of(model):
    """Return a copy of each parameter and persistent array."""
    (serializer := sg.serializers.DictionarySerializer()).save(model)
    return {key: np.array(value, np.float64) for key, value in serializer.target.items()}


def outcome(program, step):
    """Return each call's time and result, and how far each of the model's arrays has moved."""
    before, results, clock = state_of(program.model), [], [time.perf_counter()]
    for result in program.run(step):
        results.append(np.array(result))
        clock.append(time.perf_counter())
    moves = {f"move/{key}": end - before[key] for key, end in state_of(program.model).items()}
    return {"seconds": np.diff(clock), "results": np.array(results), **moves}


def measure(name, steps, mode, output):
    np.random.seed(0)
    program = PROGRAMS[name](np.random.default_rng(0), int(steps))
    warnings.simplefilter("ignore", sg.FallbackWarning)  # They are counted.
    if mode == "eager":
        np.savez(output, **outcome(program, program.step))
    else:
        step = sg.static_graph(program.step)
        np.savez(output, **outcome(program, step), **dataclasses.asdict(sg.stats(step)))


def spawn(name, steps, mode, threads):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run.npz")
        command = [sys.executable, "-m", __spec__.name, name, str(steps), mode, output]
        subprocess.run(command, env=environment(threads, folder), check=True)
        with np.load(output) as run:
            return dict(run)


def gap(found, expected):
    """Return the norm of the difference over the expected norm. It is infinite for NaN."""
    error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
    return 0.0 if error == 0 else error / size if size > 0 and np.isfinite(error) else np.inf


def gaps(run, eager):
    """Return the gap of the results, and the worst array's, relative to how far it has moved."""
    moves = [gap(run[key], eager[key]) for key in eager if key.startswith("move/")]
    return gap(run["results"], eager["results"]), max(moves)


def compare(name, steps, args):
    """Print a program's row, and tell whether every decorated run ended where eager mode did."""
    modes = "eager", "decorated"
    pairs = [[spawn(name, steps, mode, args.threads) for mode in modes] for _ in range(args.rounds)]
    seconds = np.array([[run["seconds"] for run in pair] for pair in pairs])
    eager, decorated = seconds.sum(2).min(0)
    late = np.divide(*seconds[..., -steps // 3 :].sum(2).min(0))
    worst = np.max([gaps(run, reference) for reference, run in pairs], axis=0)
    counts = (int(pairs[0][1][kind]) for kind in HEAD[-3:])
    times = f"{eager:.2f} s", f"{decorated:.2f} s", f"{eager / decorated:.2f}x", f"{late:.2f}x"
    agrees = worst.max() <= TOLERANCE
    verdict = *(f"{each:.0e}" for each in worst), "ok" if agrees else "WRONG"
    print(ROW.format(name, steps, *times, *counts, *verdict), flush=True)
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--steps", type=int, help="default: 300, and 1,500 for the trees")
    parser.add_argument("--rounds", type=int, default=1, help="each side's fastest run counts")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    print(ROW.format(*HEAD, "results", "weights", ""))
    if not all(
        [compare(name, args.steps or STEPS[PROGRAMS[name]], args) for name in args.programs]
    ):
        raise SystemExit(f"a decorated run differs from eager mode by more than {TOLERANCE:g}")


if __name__ == "__main__":
    measure(*sys.argv[1:])
