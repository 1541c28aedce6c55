"""Record Chainer's results for the op table, for all topics or the named ones.

Run it from the repository's root, in an environment with Chainer 7.8.1, NumPy 1.23 and SciPy:

    python -m tests.functions.record [TOPIC ...]
"""

import sys
import types

import chainer
import numpy as np


def stand_in_for_staticgraph():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "chainer":
            sys.modules[name.replace("chainer", "staticgraph", 1)] = module
    # Rows for what Chainer lacks are built, though never run.
    for module in (chainer.functions, chainer.links):
        module.__getattr__ = _placeholder


def _placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return types.SimpleNamespace(__name__=name)


def main(topics):
    stand_in_for_staticgraph()
    from tests.functions import table

    for topic in topics or table.topics():
        arrays = {}
        for case in table.cases_of(topic):
            try:
                results = table.outcome(case) if case.chainer else []
            except Exception as error:
                print(f"Chainer cannot run {case}: {error!r}")
                continue
            arrays.update({f"{case}#{index}": array for index, array in enumerate(results)})
        np.savez_compressed(table.recording_of(topic), **arrays)
        print(f"{topic}: {len(arrays)} arrays")


if __name__ == "__main__":
    main(sys.argv[1:])
