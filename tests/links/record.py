"""Record what the programs of this folder compute with Chainer.

Run it from the repository's root, in an environment with Chainer 7.8.1 and NumPy 1.23:

    python -m tests.links.record
"""

import importlib
from pathlib import Path

import chainer.link_hooks  # noqa: F401
import numpy as np

from tests.functions.record import stand_in_for_staticgraph


def main():
    stand_in_for_staticgraph()
    for topic in ("single", "training", "vision"):
        programs = importlib.import_module(f"tests.links.programs_{topic}").PROGRAMS
        arrays = {}
        for name, program in programs.items():
            np.random.seed(0)
            results = program(lambda function: function)
            # One array a program keeps the file small.
            arrays[name] = np.concatenate([np.ravel(x) for x in results.values()], dtype="f")
            arrays[f"{name}:layout"] = [
                f"{key} {np.shape(x)}".encode() for key, x in results.items()
            ]
        np.savez_compressed(Path(__file__).with_name(f"{topic}.npz"), **arrays)


if __name__ == "__main__":
    main()
