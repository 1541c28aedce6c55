"""Run libraries that were written for Chainer, unmodified, and compare with Chainer itself.

RACE_CHAINER_PYTHON names an interpreter with Chainer 7.8.1. The libraries are found on PYTHONPATH.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
OURS = [sys.executable, "-m", "staticgraph", "run"]
# None has dropout, whose random numbers are not Chainer's.
CHECKED = [
    "resnet20_cifar10", "densenet40_k12_bc_cifar10", "seresnet20_cifar10",
    "resnext20_16x4d_cifar10", "mobilenetv2_wd4", "shufflenetv2_wd2",
]  # fmt: skip
CHAINERCV = ["SSD300", "FasterRCNNVGG16", "SegNetBasic"]
TIMED = ["resnet20_cifar10", "densenet40_k12_bc_cifar10", "mobilenetv2_wd4"]
# float32's rounding flips a few ReLUs, which moves a deep network's gradients, in Chainer too.
TOLERANCES = {"float64": 1e-8, "float32": 5e-2}


def run_everywhere(model, options, dtype="float32"):
    """Return the results from Chainer, then from staticgraph eager and decorated."""
    chainer = [os.environ["RACE_CHAINER_PYTHON"]]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        weights, out = f"{folder}/weights.npz", f"{folder}/out.npz"
        for command, extra in (chainer, []), (OURS, []), (OURS, ["--decorated"]):
            arguments = [HERE / "vision.py", model, weights, out, *options, *extra]
            environment = {**os.environ, "CHAINER_DTYPE": dtype}
            subprocess.run([*command, *arguments], env=environment, check=True)
            with np.load(out) as results:
                found.append(dict(results))
    return found


def errors_of(found, expected):
    return [np.linalg.norm(found[key] - x) / np.linalg.norm(x) for key, x in expected.items()]


def check(args):
    print("Relative error of outputs, gradients and inference, against Chainer in float64")
    print(f"{'':<36}{'Chainer':<20}{'eager':<20}decorated")
    passed = True
    for model in args.models or CHECKED:
        results = {dtype: run_everywhere(model, [], dtype) for dtype in TOLERANCES}
        for dtype, tolerance in TOLERANCES.items():
            errors = [errors_of(each, results["float64"][0]) for each in results[dtype]]
            cells = " | ".join(" ".join(f"{error:.0e}" for error in row) for row in errors)
            way = "replays" if results[dtype][2]["replayed"] else "runs Python"
            matches = np.max(errors) < tolerance
            print(f"{model:<28}{dtype} {cells}  {way}{'' if matches else '  DIFFERS'}", flush=True)
            passed &= matches
    if not passed:
        raise SystemExit("some results differ from Chainer's")


def detect(args):
    chainer, worst = [os.environ["RACE_CHAINER_PYTHON"]], 0.0
    for model in args.models or CHAINERCV:
        found = []
        with tempfile.TemporaryDirectory() as folder:
            for command, extra in (chainer, []), (OURS, []), (OURS, ["--decorated"]):
                out = f"{folder}/out.npz"
                subprocess.run([*command, HERE / "detection.py", model, out, *extra], check=True)
                with np.load(out) as results:
                    found.append(dict(results))
        errors = [errors_of(each, found[0]) for each in found[1:]]
        for key, eager, decorated in zip(found[0], *errors, strict=True):
            print(f"{model:<17}{key:<22}eager {eager:.0e}  decorated {decorated:.0e}", flush=True)
        worst = np.max([worst, *np.ravel(errors)])
    if not worst < TOLERANCES["float32"]:
        raise SystemExit("some results differ from Chainer's")


def train(args):
    subprocess.run([*OURS, HERE / "dqn.py"], check=True)
    for flags in [], ["--static"]:
        subprocess.run([*OURS, *flags, HERE / "graph_network.py"], check=True)


def time_steps(args):
    print(f"| Training step, batch {args.batch} | Chainer | Eager | Decorated | Speed-up |")
    print("|---|---|---|---|---|")
    for model in args.models or TIMED:
        options = [f"--batch={args.batch}", f"--seconds={args.seconds}"]
        times = [each["seconds"] for each in run_everywhere(model, options)]
        cells = " | ".join(f"{seconds * 1e3:.1f} ms" for seconds in times)
        print(f"| `{model}` | {cells} | {times[0] / times[2]:.1f}x |", flush=True)


def main():
    jobs = {"check": check, "chainercv": detect, "train": train, "time": time_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--models", nargs="*", help="chainercv2's names, or those of ChainerCV")
    parser.add_argument("--batch", type=int, default=8, help="of a timed step")
    parser.add_argument("--seconds", type=float, default=3.0, help="timed per figure")
    args = parser.parse_args()
    if args.job != "train" and "RACE_CHAINER_PYTHON" not in os.environ:
        parser.error("set RACE_CHAINER_PYTHON to an interpreter that has Chainer 7.8.1")
    jobs[args.job](args)


if __name__ == "__main__":
    main()
